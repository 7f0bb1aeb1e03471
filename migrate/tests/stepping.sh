# shellcheck shell=bash
# In a guest: runs `nestedsgx migrate` from one step to another, so that a fault can come between.

# begin ARGUMENT...
begin() {
    rm -f /run/steps
    mkfifo /run/steps
    nestedsgx migrate "$@" 2>/run/steps &
    command=$!
    exec 7</run/steps
}

# Lets the command run until it prints this step.
stop_at() {
    local step
    kill -CONT "$command"
    while read -r step <&7; do
        [[ $step == "nestedsgx: $1"* ]] && kill -STOP "$command" && return
        echo "$step" >&2
    done
    return 1
}

conclude() {
    kill -CONT "$command"
    cat <&7 >&2
    wait "$command"
}

kill_command() {
    kill -KILL "$command"
    wait "$command" 2>/dev/null
    (($? == 137))
}

unfinished() {
    nestedsgx migrate --status | cut -d ' ' -f 1
}
