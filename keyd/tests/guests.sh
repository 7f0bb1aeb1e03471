#!/bin/bash
# guests.sh PROGRAMS: real monitors and a key service. Each case goes on from the one before.
# shellcheck disable=SC2317 # run_cases calls the functions
set -uo pipefail
programs=$1
# shellcheck source=keyd/tests/cases.sh
source keyd/tests/cases.sh

to_b=(migrate 20000 --to 10.0.3.2:7447 --close-tcp)
with=(--key-service "$service")

an_end_that_is_not_enrolled_is_refused() {
    enrol 2 b && fails 'the source attests, but is not enrolled' 1 "${to_b[@]}" "${with[@]}" &&
        enrol 1 a && officer revoke b &&
        fails 'the destination attests, but is not enrolled' 1 "${to_b[@]}" "${with[@]}" &&
        enrol 2 b && counts 1 20000 1
}

without_the_service_the_source_runs_on() {
    local status=0
    stop 3 KILL
    fails 'give --key-service' 1 "${to_b[@]}" &&
        fails 'cannot reach the key service.*not moved' 1 "${to_b[@]}" "${with[@]}" &&
        counts 1 20000 2 && is_tidy 1 && is_tidy 2 || status=1
    start_service "$softhsm"
    return $status
}

a_migration_is_audited() {
    guest 1 "${to_b[@]}" "${with[@]}" && counts 2 20000 3 && audit_has 'granted migration from a to b'
}

a_backup_leaves_the_enclave_running_and_unmarked() {
    guest 2 backup 20000 -o counter.backup "${with[@]}" && counts 2 20000 4 &&
        verify_quote 2 20000 --refuse-restored && is_tidy 2 &&
        grep -q ld-linux "$programs/teller.app" && ! grep -e ld-linux -e teller "$folder/counter.backup"
}

a_rotated_root_is_fetched_through_the_service() {
    guest 1 fleet rotate && fails 'give --key-service' 2 fleet join 10.0.3.1:7447 &&
        guest 2 fleet join 10.0.3.1:7447 "${with[@]}" &&
        [[ $(guest 2 fleet show --json) == "$(guest 1 fleet show --json)" ]]
}

# Machine a does not have the root under which this is sealed.
an_escrow_has_no_memory() {
    guest 2 fleet rotate && start_counter 2 21000 other.enclave && counts 2 21000 1 &&
        [[ $(tell 2 21000 "seal $folder/sealed") == 1 ]] &&
        guest 2 backup --escrow -o other.escrow "${with[@]}" &&
        (($(stat -c %s "$folder/other.escrow") < 4096))
}

a_backup_restores_on_another_chip_once_for_each_release() {
    stop 2 KILL
    fails 'no unused release' 1 restore counter.backup "${with[@]}" &&
        officer release "$(key_of counter.backup)" --to a &&
        guest 1 restore counter.backup "${with[@]}" && counts 1 20000 4 && is_tidy 1 &&
        audit_has 'granted restore on a'
}

a_restore_shows_in_the_quote() {
    verify_quote 1 20000 --json | grep '"restored": true' &&
        { verify_quote 1 20000 --json --refuse-restored || true; } | grep '"cause": "restored"'
}

the_release_is_used_up() {
    on 1 'stop_program 20000' && fails 'no unused release' 1 restore counter.backup "${with[@]}"
}

escrowed_keys_open_sealed_data_on_another_chip() {
    start_counter 1 21000 other.enclave && [[ $(tell 1 21000 "unseal $folder/sealed") == -1 ]] &&
        on 1 'stop_program 21000' && fails 'no unused release' 1 restore other.escrow "${with[@]}" &&
        officer release "$(key_of other.escrow)" --to a && guest 1 restore other.escrow "${with[@]}" &&
        start_counter 1 22000 other.enclave && [[ $(tell 1 22000 "unseal $folder/sealed") == 1 ]]
}

set_up_service
boot_machines --memory 512M --epc 16M
start_counter 1 20000 || exit
run_cases an_end_that_is_not_enrolled_is_refused without_the_service_the_source_runs_on \
    a_migration_is_audited a_backup_leaves_the_enclave_running_and_unmarked \
    a_rotated_root_is_fetched_through_the_service an_escrow_has_no_memory \
    a_backup_restores_on_another_chip_once_for_each_release a_restore_shows_in_the_quote \
    the_release_is_used_up escrowed_keys_open_sealed_data_on_another_chip
conclude_cases
