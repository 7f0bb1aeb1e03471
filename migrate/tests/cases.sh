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

# move OPTION...: leaves the report in $report.
move() {
    report=$(on "$here" "nestedsgx migrate $(to_there) --close-tcp --json $*") && echo "$report" && has_moved
}

figure() {
    sed -n "s/^ *\"$1\": \([0-9]*\),\?$/\1/p" <<<"$report"
}

# refused CAUSE COMMAND: it must end with status 1, and name the cause.
refused() {
    local status=0
    on "$here" "$2" || status=$?
    ((status == 1)) && tail -n 1 "$folder/$here.err" | grep -q -e "$1"
}

# with_client COMMAND...: no acknowledged write may be lost.
with_client() {
    local status=0
    start_client
    "$@" || status=$?
    stop_client && ((status == 0))
}

# prepare ENCLAVE [--watch]
prepare() {
    on 1 'source migrate/tests/stepping.sh' && on 2 'source migrate/tests/stepping.sh' &&
        start_server "$here" "$pid" "$@" && [[ $(ask "$here" 'SET 1 4711') == 0 ]]
}
