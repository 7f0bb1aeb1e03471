#!/bin/bash
# peers.sh PROGRAMS: cases that each boot machine 2 anew, as a destination of another kind.
# EARLIER_NESTEDSGX may name the installed command of an earlier release.
# shellcheck disable=SC2317 # run_cases calls the functions
set -uo pipefail
programs=$1
# shellcheck source=migrate/tests/cases.sh
source migrate/tests/cases.sh
# shellcheck source=migrate/tests/firmware.sh
source migrate/tests/firmware.sh

# reboot NUMBER OPTION...
reboot() {
    [[ -z ${machines[$1]-} ]] || { kill "${machines[$1]}" && wait "${machines[$1]}"; }
    boot "$1" --epc 32M "${@:2}" && await "$1" && equip "$1"
}

# refuses_destination CAUSE OPTION...
refuses_destination() {
    reboot 2 "${@:2}" && is_refused "$1.*not moved"
}

a_destination_without_a_policy_is_refused() {
    refuses_destination 'no policy'
}

another_owner_is_refused() {
    sign_policy foreign stranger && refuses_destination 'another owner' --policy "$folder/foreign.policy"
}

a_lower_tcb_is_refused() {
    refuses_destination 'TCB is lower' "${policy[@]}" --sim tcb=4.0.23.219 \
        --cpusvn 04000000000018db00000000aabbccdd
}

other_firmware_is_refused() {
    make_next_firmware &&
        refuses_destination "does not name the peer's firmware" "${policy[@]}" --igvm "$folder/next.igvm"
}

a_debug_guest_is_refused() {
    make_debug_firmware && refuses_destination 'with debugging' "${policy[@]}" --igvm "$folder/debug.igvm"
}

restart_agent() {
    on 2 "kill \$agent; wait \$agent; start_agent --state $folder/keys $*"
}

# No enclave has its key on machine 2 before that.
an_enclave_under_load_moves_to_and_from_four_vcpus() {
    reboot 2 "${policy[@]}" --state "$folder/chip" --cpus 4 && restart_agent &&
        on 2 "save_certificates $folder/certs" && key=$(ask 1 KEY) &&
        here=2 && prepare small.enclave && [[ $(ask 2 KEY) != "$key" ]] && on 2 "kill $pid; await_end $pid" &&
        here=1 && restart store.enclave --watch && with_client there_and_back && restart small.enclave
}

there_and_back() {
    move --mode post-copy && move --mode hybrid --max-rounds 1
}

# The enclave that asks is another build than the one that moved, and stores no CPUSVN.
the_keyring_outlives_a_reboot() {
    reboot 2 "${policy[@]}" --state "$folder/chip" --sim certificates=empty && here=2 &&
        prepare small.enclave && [[ $(ask 2 KEY) != "$key" ]] && restart_agent &&
        on 2 "kill $pid; await_end $pid" && prepare small.enclave && [[ $(ask 2 KEY) == "$key" ]]
    local status=$?
    here=1
    on 2 "kill $pid; await_end $pid" && ((status == 0))
}

a_host_without_certificates_is_refused_with_the_cure() {
    is_refused 'destination refuses.*lacks its VCEK.*--certs' && on 1 "save_certificates $folder/others" &&
        restart_agent --certs "$folder/others" && is_refused 'not for this chip'
}

an_unknown_root_is_refused() {
    cat "$folder"/certs/{vcek,ask}.der >"$folder/rootless" && restart_agent --certs "$folder/rootless" &&
        is_refused "no platform under the peer's root"
}

# The destination has a fleet's folder of DER. As a source it has one PEM file, saved on Windows.
the_operator_supplies_the_certificates() {
    local name
    for name in ark vcek ask; do
        openssl x509 -inform DER -in "$folder/certs/$name.der"
    done | sed '1s/^/\xef\xbb\xbf/; s/$/\r/' >"$folder/chain.pem"
    cp "$folder/others/vcek.der" "$folder/certs/another.der" && restart_agent &&
        on 2 "cp -r $folder/certs /etc/nestedsgx/" && move --mode post-copy --streams 1 &&
        on 2 'rm -r /etc/nestedsgx/certs' && is_refused 'lacks its VCEK' &&
        move --mode post-copy --streams 1 --certs "$folder/chain.pem"
}

# Machine 1 is wholly the earlier release: its firmware, driver, command and agent.
an_enclave_moves_from_an_earlier_release_and_back() {
    sign_releases "${EARLIER_NESTEDSGX%/*}/../lib/nestedsgx/svsm.igvm" "$firmware" || return
    rm "$sockets/cable"
    # shellcheck disable=SC2046 # these are several options
    NESTEDSGX=$EARLIER_NESTEDSGX reboot 1 $(launch_release 1) && reboot 2 $(launch_release 2) &&
        here=1 && prepare store.enclave --watch && key=$(ask 1 KEY) &&
        with_client upgrade_and_back
}

upgrade_and_back() {
    move && [[ $(ask 2 KEY) == "$key" ]] &&
        refused 'too old for --keep-tcp' "nestedsgx migrate $(to_there) --keep-tcp" && move
}

certify_agents
sign_policy both owner
policy=(--policy "$folder/both.policy")
reboot 1 "${policy[@]}" && start_server 1 $pid small.enclave && [[ $(ask 1 'SET 1 4711') == 0 ]] || exit
run_cases a_destination_without_a_policy_is_refused another_owner_is_refused a_lower_tcb_is_refused \
    other_firmware_is_refused a_debug_guest_is_refused
# Each of these goes on where the one before has ended.
run_cases an_enclave_under_load_moves_to_and_from_four_vcpus the_keyring_outlives_a_reboot \
    a_host_without_certificates_is_refused_with_the_cure an_unknown_root_is_refused \
    the_operator_supplies_the_certificates
if [[ -v EARLIER_NESTEDSGX ]]; then
    run_cases an_enclave_moves_from_an_earlier_release_and_back
else
    echo 'SKIP: moving from an earlier release: EARLIER_NESTEDSGX is not set'
fi
conclude_cases
