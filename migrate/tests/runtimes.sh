#!/bin/bash
# runtimes.sh PROGRAMS: moves programs of Intel's SDK and of Occlum there and back, in the default
# mode. docs/compatibility.md lists the variables that say where those are.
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

# Both machines must see the files that it writes, so it runs from a copy in the shared folder.
redis() {
    local copy=$folder/instance-$pid
    cp -a "$1" "$copy" &&
        counts_on env -C "$copy" "$OCCLUM" run /bin/redis-server --port 7000 --protected-mode no --save "''"
}

sdk_with_ordinary_calls() { sdk; }
sdk_with_hotcalls() { sdk --hot; }
redis_on_occlum() { redis "$OCCLUM_INSTANCE"; }
redis_on_occlum_with_hotcalls() { redis "$OCCLUM_HOT_INSTANCE"; }

cases=()
for entry in SGX_SDK:sdk_with_ordinary_calls SGX_SDK:sdk_with_hotcalls \
    OCCLUM_INSTANCE:redis_on_occlum OCCLUM_HOT_INSTANCE:redis_on_occlum_with_hotcalls; do
    if [[ -v ${entry%:*} ]]; then
        cases+=("${entry#*:}")
    else
        echo "SKIP: ${entry#*:}: ${entry%:*} is not set"
    fi
done
((${#cases[@]})) || exit 0
start_machines --memory 1500M --epc 320M
run_cases "${cases[@]}"
conclude_cases
