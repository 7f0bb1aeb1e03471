#!/bin/bash
# runtimes.sh PROGRAMS: moves a program of Intel's SDK there and back, in the default mode.
# docs/compatibility.md lists the variables that say where the SDK is.
# shellcheck disable=SC2317 # run_cases calls the functions
set -uo pipefail
programs=$1
# shellcheck source=migrate/tests/cases.sh
source migrate/tests/cases.sh

# counts_on PROGRAM...: it answers INCR as Redis does, before and after each move.
counts_on() {
    local count status=0
    pid=$((pid + 1000))
    on "$here" "start_program $pid $*"
    until count=$(ask "$here" 'INCR n'); do
        on "$here" "sleep 2; kill -0 $pid" || return
    done
    count=${count//[^0-9]/}
    for _ in there back; do
        on "$here" "nestedsgx migrate $(to_there) --close-tcp --max-rounds 1" && here=$(there) &&
            [[ $(ask "$here" 'INCR n') == :$((++count))$'\r' ]] || status=1
    done
    on "$here" "kill -KILL -$pid"
    return $status
}

sdk() {
    counts_on env "LD_LIBRARY_PATH=$SGX_PSW" "HOTCALLS_ENCLAVE=$HOTCALLS_ENCLAVE" "$programs/sdk" 7000 "$@"
}

sdk_with_ordinary_calls() { sdk; }
sdk_with_hotcalls() { sdk --hot; }

if [[ ! -v SGX_SDK ]]; then
    echo "SKIP: moving a program of Intel's SDK: SGX_SDK is not set"
    exit
fi
start_machines --epc 32M
run_cases sdk_with_ordinary_calls sdk_with_hotcalls
conclude_cases
