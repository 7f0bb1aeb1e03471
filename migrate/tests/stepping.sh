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

# cut_connections ADDRESS: a command that was stopped late may not have reconnected since the last cut.
cut_connections() {
    until ss --kill --no-header dst "$1" | grep .; do
        kill -CONT "$command" && sleep 0.1 && kill -STOP "$command" || return
    done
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

await_end() {
    while kill -0 "$1" 2>/dev/null; do sleep 0.1; done
}

# start_agent_as_unit UNIT OPTIONS: as systemd would, with those OPTIONS in the unit's file for them.
start_agent_as_unit() {
    local line file
    line=$(sed -n 's/^ExecStart=//p' "$1") file=$(sed -n 's/^EnvironmentFile=-//p' "$1")
    echo "OPTIONS=\"$2\"" >"$file"
    start_agent_by env -i -C / PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin sh -c ". $file; exec $line"
}

scrape() {
    { printf 'GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n' >&3 && cat <&3; } 3<>/dev/tcp/127.0.0.1/9447
}

# save_certificates FOLDER: the host's table, as an operator would have it: a file for each.
save_certificates() {
    local request=/sys/kernel/config/tsm/report/table index=0 name offset length
    mkdir -p $request "$1"
    cat $request/privlevel_floor >$request/privlevel
    head -c 64 /dev/zero >$request/inblob
    cat $request/auxblob >/run/table
    for name in vcek ask ark; do
        read -r offset length < <(od -An -tu4 -j $((24 * index + 16)) -N8 /run/table)
        index=$((index + 1))
        tail -c +$((offset + 1)) /run/table | head -c "$length" >"$1/$name.der"
    done
}
