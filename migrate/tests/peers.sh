#!/bin/bash
# peers.sh PROGRAMS: cases that each boot machine 2 anew, as a destination of another kind.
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
    refuses_destination "lower than the policy's min-tcb" "${policy[@]}" --sim tcb=4.0.23.219
}

other_firmware_is_refused() {
    make_next_firmware &&
        refuses_destination "does not name the peer's firmware" "${policy[@]}" --igvm "$folder/next.igvm"
}

a_debug_guest_is_refused() {
    make_debug_firmware && refuses_destination 'with debugging' "${policy[@]}" --igvm "$folder/debug.igvm"
}

restart_agent() {
    on 2 "kill \$agent; wait \$agent; start_agent $*"
}

# A replica on machine 2 has sealed, so its twin arrives only once the operator has had 2 join.
a_machine_that_has_sealed_in_another_fleet_is_refused_until_it_joins() {
    local own
    reboot 2 "${policy[@]}" --state "$folder/chip" --cpus 4 && on 2 "save_certificates $folder/certs" &&
        key=$(ask 1 KEY) && here=2 && prepare small.enclave && own=$(ask 2 KEY) && [[ $own != "$key" ]] &&
        here=1 && refused 'another fleet.*--allow-key-change' "nestedsgx migrate $(to_there) --close-tcp" &&
        ! grep pausing "$folder/refused.err" && [[ $(ask 2 KEY) == "$own" ]] &&
        here=2 && refused 'stop them first' 'nestedsgx fleet join 10.0.3.1:7447 --allow-key-change' &&
        on 2 "kill $pid; await_end $pid; nestedsgx fleet join 10.0.3.1:7447 --allow-key-change"
    local status=$?
    here=1
    return $status
}

an_enclave_under_load_moves_to_and_from_four_vcpus() {
    restart store.enclave --watch && with_client there_and_back && restart small.enclave
}

there_and_back() {
    move --mode post-copy && move --mode hybrid --max-rounds 1
}

# The enclave that asks is another build than the one that moved, and stores no CPUSVN.
the_fleet_outlives_a_reboot() {
    reboot 2 "${policy[@]}" --state "$folder/chip" --sim certificates=empty && here=2 &&
        prepare small.enclave && [[ $(ask 2 KEY) == "$key" ]]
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

certify_agents
sign_policy both owner
policy=(--policy "$folder/both.policy")
reboot 1 "${policy[@]}" && start_server 1 $pid small.enclave && [[ $(ask 1 'SET 1 4711') == 0 ]] || exit
run_cases a_destination_without_a_policy_is_refused another_owner_is_refused a_lower_tcb_is_refused \
    other_firmware_is_refused a_debug_guest_is_refused
# Each of these goes on where the one before has ended.
run_cases a_machine_that_has_sealed_in_another_fleet_is_refused_until_it_joins \
    an_enclave_under_load_moves_to_and_from_four_vcpus the_fleet_outlives_a_reboot \
    a_host_without_certificates_is_refused_with_the_cure an_unknown_root_is_refused \
    the_operator_supplies_the_certificates
conclude_cases
