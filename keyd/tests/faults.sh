#!/bin/bash
# faults.sh PROGRAMS STORE: backups of a busy server, and backups and restores that go wrong. STORE
# has the programs of migration's demo. Each case goes on from the one before.
# shellcheck disable=SC2317 # run_cases calls the functions
set -uo pipefail
programs=$1 store=$2
# shellcheck source=keyd/tests/cases.sh
source keyd/tests/cases.sh

with=(--key-service "$service")
journals=/run/nestedsgx/migrations

# killed_when_held NUMBER ARGUMENT...: the command is killed while CRIU holds the processes.
killed_when_held() {
    local began="until compgen -G '$journals/*/began'; do kill -0 \$command || break; sleep 0.02; done"
    on "$1" "nestedsgx ${*:2} ${with[*]} & command=\$!; $began; kill -STOP \$command" &&
        on "$1" "until compgen -G '$journals/*/held'; do sleep 0.1; done" &&
        on "$1" "kill -KILL \$command; wait \$command; while compgen -G '$journals/*/'; do sleep 0.2; done" &&
        is_tidy "$1"
}

backed_up_with_a_connection_open() {
    local answer
    {
        echo 'GET 1' >&5 && read -r answer <&5 && guest 1 backup 20000 -o store.backup "${with[@]}" &&
            echo 'SET 1 4712' >&5 && read -r -t 60 answer <&5 && ((answer == 4711))
    } 5<>"/dev/tcp/127.0.0.1/$port"
}

a_busy_server_keeps_its_connections_and_its_writes() {
    programs=$store with_client backed_up_with_a_connection_open && is_tidy 1
}

a_killed_backup_lets_the_server_run_on() {
    killed_when_held 1 backup 20000 -o "$folder/killed.backup" &&
        [[ ! -e $folder/killed.backup && $(ask 1 'GET 1') == 4712 ]]
}

a_backup_that_cannot_be_made_loses_nothing() {
    local before
    before=$(cksum <"$folder/store.backup")
    on 1 'mkdir /run/small && mount -t tmpfs -o size=1M tmpfs /run/small' &&
        fails 'No space' 1 backup 20000 -o /run/small/backup "${with[@]}" && on 1 '! ls /run/small | grep .' &&
        fails 'replaces no file' 1 backup 20000 -o store.backup "${with[@]}" &&
        fails 'cannot reach' 1 backup 20000 -o new.backup --key-service 127.0.0.1:7448 &&
        [[ $(cksum <"$folder/store.backup") == "$before" && $(ask 1 'GET 1') == 4712 ]] && is_tidy 1
}

a_file_that_appears_meanwhile_is_not_replaced() {
    local status=0
    (until compgen -G "$folder/raced.*.partial" >/dev/null; do sleep 0.05; done && echo mine >"$folder/raced.backup") &
    fails 'File exists' 1 backup 20000 -o raced.backup "${with[@]}" || status=1
    kill $! 2>/dev/null
    ((status == 0)) && [[ $(<"$folder/raced.backup") == mine ]] && is_tidy 1
}

a_pid_that_is_taken_costs_no_release() {
    officer release "$(key_of store.backup)" --to b &&
        fails 'ID 20000 is taken' 1 restore store.backup "${with[@]}" &&
        officer status | grep "$(key_of store.backup)"
}

a_cut_backup_reaches_no_criu() {
    head -c -1 "$folder/store.backup" >"$folder/cut.backup" &&
        fails 'altered or cut short.*used up' 2 restore cut.backup "${with[@]}" &&
        on 2 '! kill -0 20000' && is_tidy 2
}

a_killed_restore_leaves_no_process() {
    officer release "$(key_of store.backup)" --to b && killed_when_held 2 restore "$folder/store.backup" &&
        on 2 'for _ in {1..50}; do kill -0 20000 || break; sleep 0.2; done; ! kill -0 20000'
}

# The thread that never leaves the enclave ends the server if its registers and memory disagree.
the_busy_server_is_restored_as_it_was() {
    officer release "$(key_of store.backup)" --to b && guest 2 restore store.backup "${with[@]}" &&
        [[ $(ask 2 'GET 1') == 4711 ]] && on 1 'stop_program 20000' && programs=$store with_client sleep 2 &&
        on 2 'kill -0 20000 && stop_program 20000'
}

the_mark_of_a_restore_moves_with_the_enclave() {
    start_counter 1 25000 && guest 1 backup 25000 -o counter.backup "${with[@]}" &&
        on 1 'stop_program 25000' && officer release "$(key_of counter.backup)" --to a &&
        guest 1 restore counter.backup "${with[@]}" &&
        guest 1 migrate 25000 --to 10.0.3.2:7447 --close-tcp "${with[@]}" &&
        verify_quote 2 25000 | grep RESTORED
}

a_migration_gets_its_share_after_a_lost_answer() {
    local status=0
    stop 3 KILL
    TOKEN_MODULE=$softhsm TOKEN_FAULTS=$folder start_service "$programs/../unsteady_token.so"
    touch "$folder/kill-C_CreateObject"
    guest 2 migrate 25000 --to 10.0.3.1:7447 --close-tcp "${with[@]}" &
    local command=$!
    wait "${machines[3]}"
    start_service "$softhsm"
    wait $command || status=1
    ((status == 0)) && counts 1 25000 1 && (($(audit_has 'granted migration from b to a' | wc -l) == 2))
}

set_up_service
boot_machines --memory 512M --epc 32M
enrol 1 a && enrol 2 b || exit
programs=$store start_server 1 20000 store.enclave --watch && [[ $(ask 1 'SET 1 4711') == 0 ]] || exit
run_cases a_busy_server_keeps_its_connections_and_its_writes a_killed_backup_lets_the_server_run_on \
    a_file_that_appears_meanwhile_is_not_replaced \
    a_backup_that_cannot_be_made_loses_nothing a_pid_that_is_taken_costs_no_release \
    a_cut_backup_reaches_no_criu a_killed_restore_leaves_no_process the_busy_server_is_restored_as_it_was \
    the_mark_of_a_restore_moves_with_the_enclave a_migration_gets_its_share_after_a_lost_answer
conclude_cases
