# shellcheck shell=bash
# What the tests with guests share, beside migration's.
# shellcheck source=migrate/tests/cases.sh
source migrate/tests/cases.sh
# shellcheck source=keyd/demo/service.sh
source keyd/demo/service.sh

# fails CAUSE NUMBER ARGUMENT...: `nestedsgx` must end with status 1 there, and name the cause.
fails() {
    here=$2 refused "$1" "(cd $folder && nestedsgx ${*:3})"
}

# counts NUMBER PID EXPECTED
counts() {
    [[ $(tell "$1" "$2" next) == "$3" ]]
}

# No session, CRIU or half-written file is left on a machine.
is_tidy() {
    on "$1" "! pgrep -x criu && ! ls /run/nestedsgx/migrations $folder | grep -E '^[0-9a-f]{16}\$|partial'"
}

audit_has() {
    at auditor audit audit.log "${token[@]}" >"$folder/audit.txt" && grep -e "$1" "$folder/audit.txt"
}
