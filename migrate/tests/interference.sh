#!/bin/bash
# interference.sh PROGRAMS: a fault at each step of a migration, and what must be refused.
# The machines stay up, so the cases that need other ones are in peers.sh.
# shellcheck disable=SC2317 # run_cases calls the functions
set -uo pipefail
programs=$1
# shellcheck source=migrate/tests/cases.sh
source migrate/tests/cases.sh

# at_each_step FAULT: one migration, with the fault at every step.
at_each_step() {
    local step
    on "$here" "begin $(to_there) --close-tcp --mode post-copy" || return
    for step in attesting checking pausing restoring committed running; do
        echo "at $step:"
        on "$here" "stop_at $step" && "$1" || return
    done
    on "$here" conclude && has_moved
}

cut_link() {
    on "$here" "cut_connections 10.0.3.$(there)"
}

kill_agent() {
    on "$(there)" "kill -KILL \$agent; wait \$agent; start_agent"
}

kill_source() {
    on "$here" "kill_command && begin --resume \$(unfinished)"
}

a_cut_link_only_delays() {
    with_client at_each_step cut_link
}

a_killed_agent_only_delays() {
    with_client at_each_step kill_agent
}

a_killed_command_only_delays() {
    with_client at_each_step kill_source
}

# while_copying FAULT: in a round before the pause, once pages are on their way.
while_copying() {
    start_relay pages "\$hold" && on "$here" "begin $(to_relay) --close-tcp --mode pre-copy --max-rounds 2" &&
        on "$(there)" 'await_file /run/relay/waiting' && "$1" && on "$(there)" ': >/run/relay/go' &&
        on "$here" conclude && has_moved
}

each_fault_while_copying() {
    while_copying cut_link && while_copying kill_agent && while_copying kill_source
}

a_fault_before_the_pause_only_delays() {
    with_client each_fault_while_copying
}

the_agent_listens_on_loopback_unless_told_otherwise() {
    on "$here" "kill \$agent; wait \$agent; start_agent_by nestedsgx agent" &&
        [[ $(on "$here" "ss -ltnH sport 7447 | awk '{ print \$4 }'") == 127.0.0.1:7447 ]] &&
        on "$here" "kill \$agent; wait \$agent; start_agent"
}

a_killed_command_is_called_off_in_the_pause() {
    on "$here" "begin $(to_there) --close-tcp; stop_at restoring && kill_command" &&
        on "$here" 'nestedsgx migrate --status' | grep paused &&
        on "$here" "nestedsgx migrate --cancel \$(unfinished)" && is_settled
}

only_force_drops_a_committed_migration() {
    local cancel="nestedsgx migrate --cancel \$(unfinished)"
    local is_gone="while kill -0 $pid; do sleep 1; done; ! unfinished | grep ."
    on "$here" "begin $(to_there) --close-tcp --mode post-copy; stop_at committed && kill_command" &&
        ! on "$(there)" "$cancel" && grep -e --force "$folder/$(there).err" &&
        on "$(there)" "$cancel --force && { $is_gone; }" && on "$here" "$cancel --force && { $is_gone; }" &&
        restart small.enclave
}

a_port_that_is_taken_is_refused() {
    on "$(there)" "start_program 25000 $programs/server.app $programs/small.enclave 7000" || return
    until ask "$(there)" 'GET 1'; do on "$(there)" 'sleep 1; kill -0 25000' || return; done
    refused 'CRIU failed.*bind.*not moved' "nestedsgx migrate $(to_there) --close-tcp --mode post-copy" &&
        on "$(there)" 'kill 25000' && is_settled
}

# CRIU lets the threads go as it dies, and they find their enclave frozen.
an_entry_during_the_pause_waits_and_does_not_fault() {
    restart small.enclave --watch && start_relay restore "\$hold" &&
        on "$here" "begin $(to_relay) --close-tcp $quick" && on "$(there)" 'await_file /run/relay/waiting' &&
        on "$here" "kill -KILL \$(pgrep -x criu); sleep 2; grep -x 'TracerPid:.0' /proc/$pid/status" &&
        on "$here" 'nestedsgx migrate --status' | grep paused && on "$(there)" ': >/run/relay/go' &&
        refused 'CRIU no longer holds.*not moved' conclude && is_settled
}

processes_that_run_before_the_commit_wait_for_it() {
    start_relay start "kill -KILL \\\$(pgrep -x criu); sleep 2; grep TracerPid /proc/$pid/status >tracer" &&
        migrate "$(to_relay) --close-tcp $quick" &&
        on "$here" "grep -x 'TracerPid:.0' /run/relay/tracer && ! grep 'restored again' /run/agent.log" &&
        restart small.enclave
}

# The second restore finds another file in the place of the program.
a_restore_that_cannot_be_repeated_fails_and_loses_nothing() {
    local program=$PWD/$programs/server.app
    start_relay start "rm start.sh; kill -KILL $pid; mount --bind /bin/true $program" &&
        refused 'cannot be restored again.*--resume' "nestedsgx migrate $(to_relay) --close-tcp $quick" &&
        on "$(there)" "! kill -0 $pid && umount $program" && migrate "--resume \$(unfinished)"
}

# is_replay_refused NUMBER: of what the relay here has seen, to that machine.
is_replay_refused() {
    on "$here" "replay $1" >"$folder/refusals"
    cat "$folder/refusals"
    head -n 1 "$folder/refusals" | grep 'of another session' && ! grep pid "$folder/refusals" &&
        on "$1" "nestedsgx migrate --cancel \$(unfinished)" && is_settled
}

a_session_serves_neither_again_nor_a_second_destination() {
    start_relay && migrate "$(to_relay) --close-tcp --mode stop-copy --streams 1" &&
        is_replay_refused "$here" && is_replay_refused "$(there)"
}

# The watching thread writes between the first copy and the pause.
# shellcheck disable=SC2016 # the relay's shell expands it
a_stale_page_is_refused_and_sent_again() {
    restart small.enclave --watch &&
        start_relay pages '[ -e first ] || cp \$1 first; cp first \$1' &&
        refused 'still lacks.*--resume' \
            "nestedsgx migrate $(to_relay) --close-tcp --mode hybrid --max-rounds 1 --streams 1" &&
        on "$(there)" 'rm /run/relay/pages.sh' && migrate "--resume \$(unfinished)" && restart small.enclave
}

# is_spoiled_by PERL: the server would answer, rightly or not, if it were given the page.
is_spoiled_by() {
    start_relay pages "\$(spoil_heap $programs/small.enclave '$1')" &&
        on "$here" "nestedsgx migrate $(to_relay) --close-tcp $quick" && here=$(there) &&
        on "$here" "kill -0 $pid" && ! ask "$here" 'GET 1' &&
        on "$here" "timeout 60 tail --pid $pid -s 0.2 -f /dev/null" && restart small.enclave
}

# No slot's last byte is ever read.
an_altered_page_is_never_used() {
    # shellcheck disable=SC2016 # it is Perl
    is_spoiled_by 'substr($page, -1) ^= "x"'
}

a_page_for_another_address_is_never_used() {
    # shellcheck disable=SC2016
    is_spoiled_by '$offset = $heap + ($offset - $heap + 4096) % $heap_size'
}

a_missing_plugin_is_named() {
    local plugin=${NESTEDSGX%/*}/../lib/nestedsgx/criu
    on "$here" "mount -t tmpfs none $plugin" && is_refused 'plugin for CRIU lacks.*nestedsgx.so' &&
        on "$here" "umount $plugin"
}

a_foreign_device_is_named_and_the_failed_dump_stops_nothing() {
    on "$here" "kill $pid; await_end $pid" && pid=$((pid + 1000)) &&
        prepare small.enclave '9</dev/sev-guest' &&
        is_refused 'uses /dev/sev-guest.*CRIU failed.*not moved' --close-tcp "$quick" &&
        grep pausing "$folder/refused.err" && restart small.enclave
}

a_criu_without_room_for_the_registers_is_refused_on_either_machine() {
    local machine cause=^nestedsgx:
    for machine in "$here" "$(there)"; do
        on "$machine" shrink_criu && is_refused "$cause the processor's XSAVE area.*room for 512" &&
            ! grep pausing "$folder/refused.err" && on "$machine" 'umount /usr/sbin/criu' || return
        cause='destination refuses:'
    done
}

# with_connections COMMAND...: two, to a server with IPv4 alone.
with_connections() {
    local status=0
    [[ -v has_subnet ]] || { open_subnet && has_subnet=; } || return
    on 1 "start_counters \$service4 \$service4" && "$@" || status=1
    on 1 stop_counters && ((status == 0))
}

# Back on the first machine, they meet the fence that it had left.
there_and_back_connected() {
    migrate "$(to_there) $both_addresses $quick" && are_connected &&
        start_relay start "kill -KILL $pid" && migrate "$(to_relay) $both_addresses $quick" &&
        (($(figure connections) == 2)) && are_connected
}

connections_move_there_and_back_also_through_a_second_restore() {
    with_connections there_and_back_connected
}

# The destination restores the connections, and then kills them.
called_off_connected() {
    start_relay restore "\$hold" && on "$here" "begin $(to_relay) $both_addresses $quick" &&
        on "$(there)" 'await_file /run/relay/waiting' && on "$here" "kill \$command" &&
        on "$(there)" ': >/run/relay/go' && refused 'cancelled.*not moved' conclude && is_settled && are_connected
}

connections_outlive_a_migration_that_is_called_off() {
    with_connections called_off_connected
}

# The address is on an interface with no cable, where it stays tentative until that comes up.
checked_addresses() {
    local add="ip address add fd00:4::50/128 dev"
    is_refused 'itself uses it' --move-address "10.0.3.$here" &&
        is_refused 'uses the address fd00:4::50, which this machine lacks' --keep-tcp &&
        on "$(there)" "$add service" && is_refused 'another machine on its link has it' --keep-tcp &&
        on "$(there)" "ip address delete fd00:4::50/128 dev service && modprobe veth" &&
        on "$(there)" "ip link add near up type veth peer name far && $add near" &&
        is_refused 'fd00:4::50 on near is still tentative' --keep-tcp && ! grep pausing "$folder/refused.err" &&
        start_relay check 'ip link set far up' &&
        on "$here" "nestedsgx migrate $(to_relay) --keep-tcp --check" && on "$(there)" 'ip link delete near' &&
        is_settled && are_connected
}

addresses_are_checked_before_anything_stops() {
    [[ -v has_subnet ]] || { open_subnet && has_subnet=; } || return
    restart small.enclave --ipv6 && on 1 "start_counters \$service6" && checked_addresses && on 1 stop_counters
}

quick='--mode post-copy --streams 1'
start_machines --epc 32M
prepare store.enclave || exit
run_cases a_cut_link_only_delays a_killed_agent_only_delays a_killed_command_only_delays \
    a_killed_command_is_called_off_in_the_pause only_force_drops_a_committed_migration \
    a_fault_before_the_pause_only_delays the_agent_listens_on_loopback_unless_told_otherwise \
    a_port_that_is_taken_is_refused an_entry_during_the_pause_waits_and_does_not_fault \
    processes_that_run_before_the_commit_wait_for_it a_restore_that_cannot_be_repeated_fails_and_loses_nothing \
    a_session_serves_neither_again_nor_a_second_destination a_stale_page_is_refused_and_sent_again \
    an_altered_page_is_never_used a_page_for_another_address_is_never_used a_missing_plugin_is_named \
    a_foreign_device_is_named_and_the_failed_dump_stops_nothing \
    a_criu_without_room_for_the_registers_is_refused_on_either_machine \
    connections_move_there_and_back_also_through_a_second_restore \
    connections_outlive_a_migration_that_is_called_off addresses_are_checked_before_anything_stops
conclude_cases
