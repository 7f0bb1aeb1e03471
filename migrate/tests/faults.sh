#!/bin/bash
# faults.sh PROGRAMS: a fault at each step of a migration, and destinations that must be refused.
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
    on "$here" "ss --kill --no-header dst 10.0.3.$(there) | grep ."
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
        pid=$((pid + 1000)) && prepare store.enclave
}

a_port_that_is_taken_is_refused() {
    on "$(there)" "start_program 25000 $programs/server.app $programs/small.enclave 7000" || return
    until ask "$(there)" 'GET 1'; do on "$(there)" 'sleep 1; kill -0 25000' || return; done
    refused 'CRIU failed.*bind.*not moved' "nestedsgx migrate $(to_there) --close-tcp --mode post-copy" &&
        on "$(there)" 'kill 25000' && is_settled
}

# refuses_destination CAUSE OPTION...: boots machine 2 again, with those options.
refuses_destination() {
    ((here == 1)) || move --mode post-copy || return
    kill "${machines[2]}"
    wait "${machines[2]}"
    boot 2 --epc 32M "${@:2}" && await 2 &&
        refused "$1.*not moved" "nestedsgx migrate $(to_there)" && is_settled
}

a_destination_without_a_policy_is_refused() {
    refuses_destination 'no policy'
}

another_owner_is_refused() {
    sign_policy foreign stranger && refuses_destination 'another owner' --policy "$folder/foreign.policy"
}

a_lower_tcb_is_refused() {
    refuses_destination 'TCB is lower' --policy "$folder/both.policy" --sim tcb=4.0.23.219 \
        --cpusvn 04000000000018db00000000aabbccdd
}

start_machines --epc 32M
prepare store.enclave || exit
run_cases a_cut_link_only_delays a_killed_agent_only_delays a_killed_command_only_delays \
    a_killed_command_is_called_off_in_the_pause a_port_that_is_taken_is_refused \
    only_force_drops_a_committed_migration \
    a_destination_without_a_policy_is_refused another_owner_is_refused a_lower_tcb_is_refused
conclude_cases
