#!/bin/bash
# Cases that need a guest of their own, for `run-cases --on-host`.
set -euo pipefail

guest() {
    "$NESTEDSGX" run --new-chip --timeout 280 "$@"
}

# Passes its input on, and fails unless a line matches.
expect() {
    local text
    text=$(cat)
    echo "$text"
    grep -Eq -- "$1" <<<"$text" || { echo "nothing above matches: $1" >&2 && false; }
}

linux_runs_at_vmpl1() {
    # shellcheck disable=SC2016 # for the guest's shell
    guest --cpus "$1" -- sh -c 'dmesg | grep -E "SEV|smp:"; echo "online: $(nproc)"' |
        expect 'Memory Encryption Features active:.* SEV-SNP' |
        expect 'SNP running at VMPL1' |
        expect "^online: $1\$"
}

the_rmp_stops_a_kernel() {
    local status=0 output address
    output=$(guest -- "$TESTS/sgx/kernel_access.app" "$PEEK" "$1" "$2" 2>&1) || status=$?
    echo "$output"
    ((status == 125))
    address=$(sed -n 's/^address: //p' <<<"$output")
    expect "rmp_violation.*VMPL1 $1 at $address: this VMPL has no such permission" <<<"$output" >/dev/null
}

case ${1-} in
--list)
    printf '%s 300\n' linux_runs_at_vmpl1_on_{1,2,4}_vcpus \
        the_rmp_stops_a_kernel_{read,write}_of_{epc,firmware}
    ;;
linux_runs_at_vmpl1_on_*) linux_runs_at_vmpl1 "$(cut -d _ -f 6 <<<"$1")" ;;
the_rmp_stops_a_kernel_*) the_rmp_stops_a_kernel "$(cut -d _ -f 6 <<<"$1")" "${1##*_}" ;;
*) echo "usage: $0 --list | CASE" >&2 && exit 2 ;;
esac
