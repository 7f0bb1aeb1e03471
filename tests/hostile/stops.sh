#!/bin/bash
# Hostile hosts that need guests of their own, for `run-cases --on-host`.
set -euo pipefail

# stops PATTERN OPTION... -- PROGRAM...
stops() {
    local status=0
    output=$("$NESTEDSGX" run --new-chip --timeout 280 --memory 512M "${@:2}" 2>&1) || status=$?
    echo "$output"
    ((status == 125))
    grep -q 'all is well so far' <<<"$output"
    grep -Eq -- "$1" <<<"$output"
}

a_page_taken_from_an_enclave_shows_zeros_and_then_stops_the_vm() {
    stops "svsm: fatal: the host took away a page of the monitor's" --sim hostile=take-orders \
        -- "$TESTS/hostile/fatal.app" take_an_enclaves_page_for_the_guest
}

the_guests_own_stale_translation_does_not_reach_a_new_vmsa() {
    stops 'rmp_violation.*VMPL1 (read|write)' --cpus 3 --sim hostile=take-orders \
        -- "$TESTS/hostile/fatal.app" go_on_writing_a_new_vmsa
    if grep -q 'the VMSA was written' <<<"$output"; then return 1; fi
}

seal_key() {
    "$NESTEDSGX" run --timeout 280 --memory 512M --state "$TESTS/hostile/state" "$@" \
        -- "$TESTS/keys/current_key.app" "$TESTS/enclaves/probe.enclave"
}

a_boot_under_a_lying_host_gives_the_seal_key_of_an_honest_one() {
    local misdeeds=(replay-messages resume-{vmpl0,guest} forge-interrupts stale-tlbs skip-page-states)
    local honest key misdeed log=$TESTS/hostile/log
    honest=$(seal_key)
    key=$(IFS=, && seal_key --verbose --sim "hostile=${misdeeds[*]}" 2>"$log") || cat "$log"
    [[ ${#honest} == 32 && $key == "$honest" ]]
    for misdeed in "${misdeeds[@]}"; do
        grep "hostile host: $misdeed" "$log"
    done
    if grep 'breach:' "$log"; then return 1; fi
}

every_vcpu_starts_whether_the_host_switches_to_it_or_fails_to_wake_it() {
    local option
    for option in ap-creation-switches=on hostile=drop-ipis; do
        output=$("$NESTEDSGX" run --new-chip --timeout 280 --memory 512M --cpus 3 --verbose --sim $option \
            -- sh -c 'nproc | sed s/^/online:/' 2>&1)
        grep 'online:3' <<<"$output"
    done
    grep 'hostile host: drop-ipis' <<<"$output"
}

cases=(
    a_page_taken_from_an_enclave_shows_zeros_and_then_stops_the_vm
    the_guests_own_stale_translation_does_not_reach_a_new_vmsa
    a_boot_under_a_lying_host_gives_the_seal_key_of_an_honest_one
    every_vcpu_starts_whether_the_host_switches_to_it_or_fails_to_wake_it
)

if [ "${1-}" = --list ]; then
    printf '%s 600\n' "${cases[@]}"
elif [[ " ${cases[*]} " = *" ${1-} "* ]]; then
    "$1"
else
    echo "usage: $0 --list | CASE" >&2 && exit 2
fi
