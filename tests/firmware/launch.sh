#!/bin/bash
# Launches that the firmware must refuse, and what a launch measures. For `run-cases --on-host`.
set -euo pipefail

# Runs a launch that must fail, and prints all its logs.
refused() {
    local status=0
    "$NESTEDSGX" run --new-chip --verbose --timeout 100 "$@" -- true 2>&1 || status=$?
    ((status == 125))
}

# The first argument is what the firmware must say. The logs stay in $output.
stops_with() {
    output=$(refused "${@:2}")
    echo "$output"
    grep -Eq -- "^svsm: fatal: .*$1" <<<"$output"
    if grep -q 'Linux version' <<<"$output"; then return 1; fi
}

bad_level=(--qemu-arg=-fw_cfg "--qemu-arg=opt/org.nestedsgx/guest-vmpl,string=0")

# The bad level ends the VM as soon as it has been measured.
launched() {
    refused "${bad_level[@]}" "$@" | sed -n 's/^snp-sim: launch measurement //p' | grep .
}

computed() {
    "$NESTEDSGX" measure "$IGVM" | grep -Eo '[0-9a-f]{96}'
}

it_does_not_start_without_restricted_injection() {
    stops_with 'Restricted Injection is off' --sim restricted-injection=off
}

it_does_not_start_without_debug_swap() {
    stops_with 'DebugSwap is off' --sim debug-swap=off
}

a_missing_ghcb_feature_is_named() {
    stops_with 'GHCB feature "AP Creation"' --sim ghcb-features=0x31
    stops_with 'GHCB feature "Restricted Injection"' --sim ghcb-features=0x33
    stops_with 'GHCB feature "Multi-VMPL"' --sim ghcb-features=0x1f
}

the_guest_cannot_be_given_vmpl0() {
    stops_with 'guest-vmpl is 0' "${bad_level[@]}"
}

# The memory is split at the PCI hole, which only the firmware knows.
an_epc_that_does_not_fit_is_refused_with_the_sizes() {
    stops_with 'EPC of 2560 MiB does not fit in [0-9]+ MiB' --epc 2560M --memory 4G
}

the_measurement_is_the_computed_one_whatever_the_vcpus_and_the_epc() {
    local expected
    expected=$(computed)
    [ "$(launched --cpus 1)" = "$expected" ]
    [ "$(launched --cpus 2 --epc 8M)" = "$expected" ]
    [ "$(launched --cpus 4 --kernel-arg quiet)" = "$expected" ]
}

extra_vmsas_and_other_features_change_the_measurement_and_fail_an_id_block() {
    local expected measured option
    expected=$(computed)
    work=$(mktemp -d) && trap 'rm -r "$work"' EXIT
    "$NESTEDSGX" policy keygen "$work/key"
    "$NESTEDSGX" measure "$IGVM" --id-block "$work/id" --key "$work/key" --guest-svn 1
    for option in extra-vmsas=1 debug-swap=off; do
        measured=$(launched --cpus 2 --sim "$option")
        [ "$measured" != "$expected" ]
        refused --cpus 2 --sim "$option" --id-block "$work/id" | grep BAD_MEASUREMENT
    done
}

# The host puts its code in the room for OVMF, and runs a second vCPU if that has a VMSA.
only_the_legacy_launch_runs_the_hosts_code_at_vmpl0_and_not_under_our_measurement() {
    folder=$(mktemp -d)
    trap 'rm -r "$folder"' EXIT
    "$NESTEDSGX" launch --print --ovmf "$OVMF" --write-igvm "$folder/igvm" --state "$folder/state"
    local host=(--igvm "$folder/igvm" --cpus 2 --sim hostile=run-reset-vector)
    output=$(refused "${host[@]}" --sim vmsa-launch=legacy-unchecked)
    grep 'reason 7:1 (APIC ID 1, VMPL0, ring 0, RIP 0xffff' <<<"$output"
    grep 'launch measurement' <<<"$output" | grep -v "$(computed)"

    stops_with 'guest-vmpl is 0' "${host[@]}" --sim vmsa-launch=direct "${bad_level[@]}"
    grep "launch measurement $(computed)" <<<"$output"
    if grep 'hostile host' <<<"$output"; then return 1; fi
    refused "${host[@]}" --sim vmsa-launch=legacy | grep 'without direct VMSAs'
}

it_serves_nothing_under_another_measurement_than_the_computed_one() {
    local cause='launch measurement is not the computed one'
    stops_with "$cause" --cpus 2 --sim vmsa-launch=legacy-unchecked
    # A host cannot pass the check by failing the request for the report.
    stops_with "$cause" --sim extra-vmsas=1 --sim dropped-requests=3 --sim throttle=5
    [[ $(without_a_kernel --ovmf "$OVMF" --qemu-arg=-fw_cfg \
        --qemu-arg=opt/snp-sim/vmsa-launch,string=legacy-unchecked) = *"$cause"* ]]
}

# Prints the logs of `nestedsgx launch` with no kernel. Only its VM's end makes it return.
without_a_kernel() {
    local state
    state=$(mktemp -d)
    timeout 100 "$NESTEDSGX" launch --qemu packaging/tests/simulated-qemu.sh --cpus 1 --no-network "$@" \
        --state "$state" </dev/null 2>&1 || true
    rm -r "$state"
}

ovmf_starts_from_the_igvm_file_and_leaves_its_measurement() {
    folder=$(mktemp -d)
    trap 'rm -r "$folder"' EXIT
    "$NESTEDSGX" launch --print --ovmf "$OVMF" --write-igvm "$folder/igvm" --state "$folder/state"
    [ "$(IGVM=$folder/igvm computed)" = "$(computed)" ]
    # QEMU would leave this much memory in one piece, across OVMF's PCI window.
    [[ $(without_a_kernel --igvm "$folder/igvm" --memory 2560M) = *"$(computed)"*'all is in place'* ]]
}

a_launch_with_no_usable_ovmf_is_refused_with_its_cause() {
    [[ $(without_a_kernel --igvm "$IGVM") = *'has no OVMF in it'* ]]
    [[ $(without_a_kernel --ovmf "$0") = *'give an OVMF.fd'* ]]
    [[ $(without_a_kernel --ovmf "$NESTEDSGX") = *'at most 4 MiB'* ]]
    [[ $(without_a_kernel --ovmf "$OVMF" --print) = *'add --write-igvm'* ]]
    [[ $(without_a_kernel --ovmf "$OVMF" --kernel-arg quiet) = *'cannot be used with'* ]]
    [[ $(without_a_kernel --ovmf "$OVMF" --memory 2560M --qemu-arg=-machine --qemu-arg=max-ram-below-4g=4G) = \
        *'svsm: fatal: cannot start OVMF: there is RAM between 2 and 4 GiB'* ]]
}

# The host must have acted, and the firmware must say this.
misdeed_stops_with() {
    stops_with "$2" --sim "hostile=$1"
    grep -q "hostile host: $1" <<<"$output"
}

a_memory_map_that_cannot_be_true_is_refused() {
    misdeed_stops_with overlapping-map 'memory map has ranges that overlap'
    misdeed_stops_with distant-map 'memory map has RAM above'
    misdeed_stops_with splintered-map 'memory map has more than'
}

# On hardware the firmware would wait in PVALIDATE for the host to supply a page.
ram_that_is_only_in_the_memory_map_is_never_used() {
    refused --sim hostile=phantom-map | grep 'rmp_violation.*VMPL0 .*no memory there to validate'
}

a_firmware_page_that_is_remapped_or_aliased_stops_the_vm() {
    misdeed_stops_with remap-stack 'exception 29 .*error code 0x404'
    misdeed_stops_with alias-pages 'exception 29 .*error code 0x404'
}

an_event_that_cannot_be_survived_stops_the_vm() {
    misdeed_stops_with nest-hv '#HV before the last one was handled'
    misdeed_stops_with forge-machine-check 'machine check'
}

a_boot_does_not_go_on_past_a_refusal_or_a_senseless_reply() {
    misdeed_stops_with refuse-requests 'the host refused'
    misdeed_stops_with scramble-replies 'the host refused'
}

cases=(
    ovmf_starts_from_the_igvm_file_and_leaves_its_measurement
    a_launch_with_no_usable_ovmf_is_refused_with_its_cause
    it_does_not_start_without_{restricted_injection,debug_swap}
    a_missing_ghcb_feature_is_named
    the_guest_cannot_be_given_vmpl0
    an_epc_that_does_not_fit_is_refused_with_the_sizes
    the_measurement_is_the_computed_one_whatever_the_vcpus_and_the_epc
    extra_vmsas_and_other_features_change_the_measurement_and_fail_an_id_block
    only_the_legacy_launch_runs_the_hosts_code_at_vmpl0_and_not_under_our_measurement
    it_serves_nothing_under_another_measurement_than_the_computed_one
    a_memory_map_that_cannot_be_true_is_refused
    ram_that_is_only_in_the_memory_map_is_never_used
    a_firmware_page_that_is_remapped_or_aliased_stops_the_vm
    an_event_that_cannot_be_survived_stops_the_vm
    a_boot_does_not_go_on_past_a_refusal_or_a_senseless_reply
)

if [ "${1-}" = --list ]; then
    printf '%s 300\n' "${cases[@]}"
elif [[ " ${cases[*]} " = *" ${1-} "* ]]; then
    "$1"
else
    echo "usage: $0 --list | CASE" >&2 && exit 2
fi
