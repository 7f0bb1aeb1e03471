#!/bin/bash
# moving.sh PROGRAMS: moves enclaves between two machines that stay up for all cases. They run two
# signed releases of the firmware, so each move is an upgrade or its way back.
# shellcheck disable=SC2317 # run_cases calls the functions
set -uo pipefail
programs=$1
# shellcheck source=migrate/tests/cases.sh
source migrate/tests/cases.sh
# shellcheck source=migrate/tests/firmware.sh
source migrate/tests/firmware.sh

# move_by MODE [OPTION...]: each mode goes the other way than the one before, unless HOPS is 2.
move_by() {
    for _ in $(seq "${HOPS:-1}"); do
        move --mode "$@" && grep -q "\"mode\": \"$1\"" <<<"$report" || return
    done
}

# The bytes of the last pause that were not CRIU's images.
paused_for() {
    echo $(($(figure pause_bytes) - $(figure criu_bytes)))
}

stop_copy_sends_every_page_in_the_pause() {
    with_client move_by stop-copy && (($(paused_for) > 4 << 20))
}

pre_copy_sends_most_pages_before_the_pause() {
    with_client move_by pre-copy --streams 1 --max-rounds 2 --pause-target 0 &&
        (($(figure rounds) == 2 && $(paused_for) < 2 << 20 && $(figure demands) == 0))
}

# Beside CRIU's images, and a group's description for each demand, it adds at most 2% to its pages.
post_copy_sends_no_page_in_the_pause_and_repeats_only_demands() {
    with_client move_by post-copy &&
        (($(paused_for) < 1 << 15 && $(figure demands) > 0)) &&
        (($(figure pages_sent) <= $(figure enclave_bytes) / 4096 + 16 * $(figure demands))) &&
        (($(figure bytes_sent) - $(figure criu_bytes) - 4800 * $(figure demands) <= $(figure pages_sent) * 4096 * 102 / 100))
}

hybrid_sends_no_page_in_the_pause() {
    with_client move_by hybrid --max-rounds 1 &&
        (($(figure rounds) == 1 && $(paused_for) < 1 << 15))
}

# The agent that takes over is started as systemd would.
the_sealing_key_follows_to_a_new_process() {
    local before unit=${NESTEDSGX%/*}/../lib/nestedsgx/nestedsgx-agent.service
    before=$(keys) && [[ $before =~ ^[0-9]+\ [0-9]+$ ]] && restart small.enclave --ipv6 &&
        move --mode post-copy --streams 1 --earlier-cpusvn "$(printf %032d 0)" && [[ $(keys) == "$before" ]] &&
        on "$here" "test -s /var/lib/nestedsgx/fleet && kill \$agent && ! wait \$agent" &&
        on "$here" "start_agent_as_unit $unit '--listen 10.0.3.$here:7447 --metrics 127.0.0.1:9447'" &&
        restart small.enclave --ipv6 && [[ $(keys) == "$before" ]] && watched=$here
}

the_unit_is_well_formed() {
    sed "s|^ExecStart=nestedsgx|ExecStart=$NESTEDSGX|" migrate/nestedsgx-agent.service >"$folder/agent.service" &&
        systemd-analyze verify --recursive-errors=no "$folder/agent.service" 2>&1 | { ! grep .; }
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

an_open_connection_is_refused_and_moves_with_its_address() {
    open_subnet && on 1 "start_counters \$service4 \$service6" && is_refused 'connection is open.*--close-tcp' &&
        migrate "$(to_there) $both_addresses --mode post-copy --streams 1" && (($(figure connections) == 2)) &&
        are_connected && on 1 stop_counters
}

# Each page is on the wire, and so is the process's ordinary memory with its command line.
processes_that_are_killed_before_they_run_are_restored_again_and_no_secret_shows() {
    local handled='/run/relay/requests.* /run/relay/answers.* /run/agent.log /var/lib/nestedsgx/fleet'
    start_relay start "kill -KILL $pid" && migrate "$(to_relay) --close-tcp --mode post-copy --streams 1" &&
        on "$here" "grep 'restored again' /run/agent.log && grep -l small.enclave $handled" &&
        (($(on "$here" 'cat /run/relay/requests.* | wc -c') > $(figure criu_bytes) + (64 << 10))) &&
        on "$here" "grep -l PLANTED $handled; (( \$? == 1 ))"
}

the_metrics_count_what_happened() {
    local text line
    text=$(on "$watched" scrape) && echo "$text" || return
    for line in 'HTTP/1.1 200 OK.' 'nestedsgx_agent_migrations_arrived_total 1' \
        'nestedsgx_agent_repeated_restores_total 1' 'nestedsgx_agent_received_pages_total [1-9][0-9]+' \
        'nestedsgx_migrations.role="destination",step="committed". 0' 'nestedsgx_enclaves 1' \
        "nestedsgx_epc_bytes $((32 << 20))"; do
        grep -E -x -e "$line" <<<"$text" || return
    done
}

a_signal_before_the_commit_cancels() {
    refused 'cancelled.*not moved' \
        "begin $(to_there) --close-tcp --mode post-copy --streams 1; stop_at restoring; kill \$command; conclude" &&
        is_settled
}

a_killed_command_is_resumed_after_the_commit() {
    on "$here" "begin $(to_there) --close-tcp --mode post-copy --streams 1; stop_at committed && kill_command" &&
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
        report=$(on "$here" "nestedsgx migrate $root --to 10.0.3.$(there):7447 --close-tcp --json --streams 2") &&
            here=$(there) && count=$((count + 1)) &&
            (($(figure enclaves) == 3 && $(ask "$here" count) == count)) || return
    done
}

# Machine 2 has the later firmware, so the fleet's new root must name the versions that both reach.
a_rotation_reaches_the_other_member_and_outlives_the_first() {
    local before after
    on "$here" 'pkill -KILL -x family.app; true' && here=2 && restart small.enclave && before=$(keys) &&
        on 2 'nestedsgx fleet rotate --cpusvn 04000000000018db0100000000000000' &&
        after=$(keys) && [[ ${after% *} != "${before% *}" && ${after#* } == "${before#* }" ]] &&
        on 1 'nestedsgx fleet join 10.0.3.2:7447' && on 1 'nestedsgx fleet join 10.0.3.2:7447 2>&1' | grep already &&
        kill "${machines[@]}" || return
    wait "${machines[@]}"
    rm -f "$sockets/cable"
    # Machine 1 alone comes back, after a TCB update and on the later firmware.
    # shellcheck disable=SC2046 # these are several options
    boot 1 --epc 32M --state "$folder/state" $(launch_release 2) --igvm "$folder/next.igvm" --sim tcb=4.0.25.219
    await 1 && here=1 && equip 1 && start_server 1 $pid small.enclave && [[ $(keys) == "$after" ]]
}

certify_agents
make_next_firmware && sign_releases "$firmware" "$folder/next.igvm" || exit
# shellcheck disable=SC2046 # these are several options
boot 1 --epc 32M --state "$folder/state" $(launch_release 1)
# shellcheck disable=SC2046
boot 2 --epc 32M $(launch_release 2) --igvm "$folder/next.igvm"
await 1
await 2
prepare medium.enclave --watch || exit
run_cases stop_copy_sends_every_page_in_the_pause pre_copy_sends_most_pages_before_the_pause \
    post_copy_sends_no_page_in_the_pause_and_repeats_only_demands \
    hybrid_sends_no_page_in_the_pause \
    the_sealing_key_follows_to_a_new_process a_check_stops_nothing \
    a_certificate_from_another_authority_is_refused a_pid_that_is_taken_is_refused \
    an_open_connection_is_refused_and_moves_with_its_address \
    processes_that_are_killed_before_they_run_are_restored_again_and_no_secret_shows \
    the_metrics_count_what_happened the_unit_is_well_formed a_signal_before_the_commit_cancels \
    a_killed_command_is_resumed_after_the_commit a_family_moves_in_its_own_pid_namespace \
    a_rotation_reaches_the_other_member_and_outlives_the_first
conclude_cases
