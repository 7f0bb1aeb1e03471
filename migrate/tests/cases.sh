# shellcheck shell=bash
# What the tests of migration share. The server is process $pid on machine $here.
# shellcheck source=migrate/demo/machines.sh
source migrate/demo/machines.sh

pid=20000 here=1 passed=0 failed=0

# run_cases FUNCTION...: CASES may name some of them.
run_cases() {
    local name began
    for name; do
        [[ ,${CASES:-$name}, == *,"$name",* ]] || continue
        began=$SECONDS
        if "$name" >"$folder/case.log" 2>&1; then
            echo "ok      $name ($((SECONDS - began)) s)"
            passed=$((passed + 1))
            [[ -z ${SHOW_OUTPUT-} ]] || cat "$folder/case.log"
        else
            echo "FAILED  $name"
            failed=$((failed + 1))
            cat "$folder/case.log"
            on 1 'tail /run/agent.log'
            on 2 'tail /run/agent.log'
        fi
    done
}

conclude_cases() {
    echo "$passed passed, $failed failed"
    ((failed == 0))
}

there() {
    echo $((3 - here))
}

to_there() {
    echo "$pid --to 10.0.3.$(there):7447"
}

# The same, by way of the relay.
to_relay() {
    echo "$pid --to 10.0.3.$(there):7448"
}

# start_relay [KIND SCRIPT]: the destination's shell expands the script.
start_relay() {
    on "$(there)" "start_relay ${1:+$1 \"$2\"}"
}

# The server runs on its machine alone, and no migration is left on either.
is_settled() {
    [[ $(ask "$here" 'GET 1') == 4711 ]] &&
        on "$(there)" "! kill -0 $pid 2>/dev/null && ! nestedsgx migrate --status | grep ." &&
        on "$here" '! nestedsgx migrate --status | grep .'
}

has_moved() {
    here=$(there)
    is_settled
}

# migrate ARGUMENT...: leaves the report in $report.
migrate() {
    report=$(on "$here" "nestedsgx migrate --json $*") && echo "$report" && has_moved
}

# move OPTION...
move() {
    migrate "$(to_there)" --close-tcp "$@"
}

figure() {
    sed -n "s/^ *\"$1\": \([0-9]*\),\?$/\1/p" <<<"$report"
}

# refused CAUSE COMMAND: it must end with status 1, and name the cause.
refused() {
    local status=0
    on "$here" "$2" || status=$?
    cp "$folder/$here.err" "$folder/refused.err"
    ((status == 1)) && tail -n 1 "$folder/refused.err" | grep -q -e "$1"
}

# is_refused CAUSE [OPTION...]: with the server still running here.
is_refused() {
    refused "$1" "nestedsgx migrate $(to_there) ${*:2}" && is_settled
}

keys() {
    echo "$(ask "$here" KEY) $(ask "$here" 'OLD KEY')"
}

# with_client COMMAND...: no acknowledged write may be lost.
with_client() {
    local status=0
    start_client
    "$@" || status=$?
    stop_client && ((status == 0))
}

# equip NUMBER: gives a machine that has just booted the functions that the cases call there.
equip() {
    on "$1" "programs=$programs; for part in stepping meddling neighbour; do source migrate/tests/\$part.sh; done"
}

# restart ENCLAVE [OPTION...]: a new server in the place of the one that runs, if any does.
restart() {
    on "$here" "kill -KILL $pid 2>/dev/null; await_end $pid" && pid=$((pid + 1000)) && prepare "$@"
}

# Puts both machines and a third host on a subnet, and gives this one the server's two addresses.
open_subnet() {
    on 1 'join_subnet && start_neighbour' && on 2 join_subnet && on "$here" take_service_addresses
}

# shellcheck disable=SC2034 # the cases use it
both_addresses='--move-address 10.0.4.50 --move-address fd00:4::50'

# The connections are answered, and their addresses are here and not there.
are_connected() {
    on 1 are_counting && [[ $(on "$here" service_addresses) == 2 && $(on "$(there)" service_addresses) == 0 ]]
}

# prepare ENCLAVE [OPTION...]
prepare() {
    equip 1 && equip 2 &&
        start_server "$here" "$pid" "$@" && [[ $(ask "$here" 'SET 1 4711') == 0 ]]
}
