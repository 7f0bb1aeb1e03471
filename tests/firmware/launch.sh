#!/bin/bash
# Launches that the firmware must refuse, and what a launch measures. For `run-cases --on-host`.
set -euo pipefail

# Runs a launch that must fail, and prints all its logs.
refused() {
    local status=0
    "$NESTEDSGX" run --verbose --timeout 100 "$@" -- true 2>&1 || status=$?
    ((status == 125))
}

# The first argument is what the firmware must say.
stops_with() {
    local output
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

extra_vmsas_and_other_features_change_the_measurement() {
    local expected measured option
    expected=$(computed)
    for option in extra-vmsas=1 debug-swap=off; do
        measured=$(launched --cpus 2 --sim "$option")
        [ "$measured" != "$expected" ]
    done
}

# Prints the logs of `nestedsgx launch` with no kernel. Only its VM's end makes it return.
without_a_kernel() {
    timeout 100 "$NESTEDSGX" launch --qemu deploy/tests/simulated-qemu.sh --cpus 1 --no-network "$@" \
        </dev/null 2>&1 || true
}

ovmf_starts_from_the_igvm_file_and_leaves_its_measurement() {
    folder=$(mktemp -d)
    trap 'rm -r "$folder"' EXIT
    "$NESTEDSGX" launch --print --ovmf "$OVMF" --write-igvm "$folder/igvm"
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

cases=(
    ovmf_starts_from_the_igvm_file_and_leaves_its_measurement
    a_launch_with_no_usable_ovmf_is_refused_with_its_cause
    it_does_not_start_without_{restricted_injection,debug_swap}
    a_missing_ghcb_feature_is_named
    the_guest_cannot_be_given_vmpl0
    an_epc_that_does_not_fit_is_refused_with_the_sizes
    the_measurement_is_the_computed_one_whatever_the_vcpus_and_the_epc
    extra_vmsas_and_other_features_change_the_measurement
)

if [ "${1-}" = --list ]; then
    printf '%s 300\n' "${cases[@]}"
elif [[ " ${cases[*]} " = *" ${1-} "* ]]; then
    "$1"
else
    echo "usage: $0 --list | CASE" >&2 && exit 2
fi
