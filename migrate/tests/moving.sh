#!/bin/bash
# moving.sh PROGRAMS: moves enclaves between two machines that stay up for all cases.
# shellcheck disable=SC2317 # run_cases calls the functions
set -uo pipefail
programs=$1
# shellcheck source=migrate/tests/cases.sh
source migrate/tests/cases.sh

there_and_back() {
    move --mode "$@" && move --mode "$@" && grep -q "\"mode\": \"$1\"" <<<"$report"
}

# The bytes of the last pause that were not CRIU's images.
paused_for() {
    echo $(($(figure pause_bytes) - $(figure criu_bytes)))
}

stop_copy_sends_every_page_in_the_pause() {
    with_client there_and_back stop-copy && (($(paused_for) > 8 << 20))
}

pre_copy_sends_most_pages_before_the_pause() {
    with_client there_and_back pre-copy --streams 1 --max-rounds 2 --pause-target 0 &&
        (($(figure rounds) == 2 && $(paused_for) < 2 << 20 && $(figure demands) == 0))
}

post_copy_sends_no_page_in_the_pause_and_repeats_only_demands() {
    with_client there_and_back post-copy &&
        (($(paused_for) < 1 << 15 && $(figure demands) > 0)) &&
        (($(figure pages_sent) <= $(figure enclave_bytes) / 4096 + 16 * $(figure demands)))
}

hybrid_sends_no_page_in_the_pause() {
    with_client there_and_back hybrid --max-rounds 1 &&
        (($(figure rounds) == 1 && $(paused_for) < 1 << 15))
}

keys() {
    echo "$(ask "$here" KEY) $(ask "$here" 'OLD KEY')"
}

the_sealing_key_follows_to_a_new_process() {
    local before
    before=$(keys) && [[ $before =~ ^[0-9]+\ [0-9]+$ ]] &&
        move --mode post-copy --earlier-cpusvn "$(printf %032d 0)" && [[ $(keys) == "$before" ]] &&
        on "$here" "test -s /var/lib/nestedsgx/keyring && kill \$agent $pid && { wait; start_agent; }" &&
        pid=$((pid + 1000)) && prepare store.enclave && [[ $(keys) == "$before" ]]
}

a_check_stops_nothing() {
    on "$here" "nestedsgx migrate $(to_there) --check" | grep passed &&
        ! grep pausing "$folder/$here.err" && is_settled
}

a_certificate_from_another_authority_is_refused() {
    certify other && certify_machine stranger other "$here" &&
        refused 'TLS failed' "nestedsgx migrate $(to_there) --cert $folder/stranger.crt --key $folder/stranger.key" &&
        refused 'TLS failed' "nestedsgx migrate $(to_there) --ca $folder/other.crt" && is_settled
}

a_pid_that_is_taken_is_refused() {
    on "$(there)" "start_program $pid sleep 600" &&
        refused "ID $pid is taken" "nestedsgx migrate $(to_there)" &&
        on "$(there)" "kill $pid; while kill -0 $pid; do sleep 0.1; done" && is_settled
}

an_open_connection_is_refused_and_survives() {
    local answer
    {
        echo 'GET 1' >&5 && read -r answer <&5 &&
            refused --close-tcp "nestedsgx migrate $(to_there) --mode post-copy" &&
            echo 'GET 1' >&5 && read -r -t 60 answer <&5 && ((answer == 4711))
    } 5<>"/dev/tcp/127.0.0.1/$((port + here - 1))" && is_settled
}

a_signal_before_the_commit_cancels() {
    refused 'cancelled.*not moved' \
        "begin $(to_there) --close-tcp --mode post-copy; stop_at restoring; kill \$command; conclude" &&
        is_settled
}

a_killed_command_is_resumed_after_the_commit() {
    on "$here" "begin $(to_there) --close-tcp --mode post-copy; stop_at committed && kill_command" &&
        on "$here" 'nestedsgx migrate --status --json' | grep '"step": "committed"' &&
        refused 'is committed' "nestedsgx migrate --cancel \$(unfinished)" &&
        on "$here" "nestedsgx migrate --resume \$(unfinished)" && has_moved
}

a_family_moves_in_its_own_pid_namespace() {
    local count root="\$(pgrep -o -x family.app)"
    on "$here" "kill $pid; start_program 30000 unshare --pid --fork setsid $programs/family.app $programs/small.enclave 7000" || return
    until count=$(ask "$here" count) && ((count < 4711)); do
        on "$here" 'sleep 1; kill -0 30000' || return
    done
    for _ in there back; do
        report=$(on "$here" "nestedsgx migrate $root --to 10.0.3.$(there):7447 --close-tcp --json") &&
            here=$(there) && count=$((count + 1)) &&
            (($(figure enclaves) == 3 && $(ask "$here" count) == count)) || return
    done
}

start_machines --epc 32M
prepare store.enclave --watch || exit
run_cases stop_copy_sends_every_page_in_the_pause pre_copy_sends_most_pages_before_the_pause \
    post_copy_sends_no_page_in_the_pause_and_repeats_only_demands \
    hybrid_sends_no_page_in_the_pause \
    the_sealing_key_follows_to_a_new_process a_check_stops_nothing \
    a_certificate_from_another_authority_is_refused a_pid_that_is_taken_is_refused \
    an_open_connection_is_refused_and_survives a_signal_before_the_commit_cancels \
    a_killed_command_is_resumed_after_the_commit a_family_moves_in_its_own_pid_namespace
conclude_cases
