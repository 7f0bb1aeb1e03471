#!/bin/bash
# runtimes.sh PROGRAMS: moves programs of other runtimes there and back. MODES may name some modes.
# docs/compatibility.md lists the variables that say where the runtimes are.
# shellcheck disable=SC2317 # run_cases calls the functions
set -uo pipefail
programs=$1
# shellcheck source=migrate/tests/cases.sh
source migrate/tests/cases.sh

# counts LINE: the program answers as Redis does to INCR.
counts() {
    [[ $(ask "$here" "$1") == :$((++count))$'\r' ]]
}

# moves MODE...
moves() {
    local mode
    for mode; do
        for _ in there back; do
            on "$here" "nestedsgx migrate $(to_there) --close-tcp --mode $mode --max-rounds 1 --streams 2" &&
                here=$(there) && counts 'INCR n' || return
        done
    done
}

# launch PROGRAM...: in the place of the one before.
launch() {
    on "$here" "kill -KILL -$pid 2>/dev/null; await_end $pid"
    pid=$((pid + 1000))
    on "$here" "log=$folder/$pid.log start_program $pid $*"
    until count=$(ask "$here" 'INCR n'); do
        on "$here" "sleep 2; kill -0 $pid" || { cat "$folder/$pid.log" && return 1; }
    done
    count=${count//[^0-9]/}
}

sdk() {
    launch env "LD_LIBRARY_PATH=$SGX_PSW" "HOTCALLS_ENCLAVE=$HOTCALLS_ENCLAVE" "$programs/sdk" 7000 "$@" &&
        moves "${modes[@]}"
}

sdk_with_ordinary_calls() { sdk; }
sdk_with_hotcalls() { sdk --hot; }

# The instance holds Occlum's encrypted files, so it must be where both machines see its changes.
redis_on_occlum() {
    cp -a "$OCCLUM_INSTANCE/." "$folder/occlum" &&
        launch env -C "$folder/occlum" "$OCCLUM" run /bin/redis-server \
            --bind 0.0.0.0 --port 7000 --protected-mode no --save "''" &&
        moves "${modes[@]}"
}

a_gramine_parent_and_child_attest_each_other_afterwards() {
    launch env -C "$programs/gramine" "$GRAMINE/bin/gramine-sgx" gramine &&
        moves hybrid && grep -E '^enclaves +2$' "$folder/$(there).out" && counts FORK
}

# needing VARIABLE CASE...
needing() {
    local name
    for name in "${@:2}"; do
        if [[ -v $1 ]]; then cases+=("$name"); else echo "SKIP: $name: $1 is not set"; fi
    done
}

read -r -a modes <<<"${MODES:-stop-copy pre-copy post-copy hybrid}"
cases=()
needing SGX_SDK sdk_with_ordinary_calls sdk_with_hotcalls
needing GRAMINE a_gramine_parent_and_child_attest_each_other_afterwards
needing OCCLUM_INSTANCE redis_on_occlum
((${#cases[@]})) || exit 0
start_machines --epc 96M
equip 1 && equip 2 || exit
run_cases "${cases[@]}"
conclude_cases
