#!/bin/bash
# guest.sh NUMBER FOLDER: sets up machine 1 or 2, and then runs each line of stdin as a command.
# It answers with the command's status, and leaves its output in FOLDER/NUMBER.{out,err}.
set -eu
PATH=$PATH:/usr/sbin
number=$1 folder=$2

# Otherwise the credentials would be saved on the host when the machine stops.
mount --mkdir -t tmpfs tmpfs /etc/nestedsgx
cp "$folder/ca.crt" /etc/nestedsgx/
cp "$folder/$number.crt" /etc/nestedsgx/agent.crt
cp "$folder/$number.key" /etc/nestedsgx/agent.key
ip address add "10.0.3.$number/24" dev eth1
ip link set eth1 mtu 32000 up

# start_agent_by COMMAND...
start_agent_by() {
    : >/run/agent.log
    "$@" </dev/null >>/run/agent.log 2>&1 &
    agent=$!
    until grep -q listening /run/agent.log; do
        kill -0 $agent || { cat /run/agent.log >&2 && return 1; }
        sleep 0.2
    done
}

# start_agent [OPTION...]
# shellcheck disable=SC2120 # the commands give options
start_agent() {
    start_agent_by nestedsgx agent --listen "10.0.3.$number:7447" "$@"
}

# start_program PID PROGRAM...: starts a daemon with that PID. Later processes get higher ones.
# Its output goes to $log, if that is set.
start_program() (
    echo $(($1 - 1)) >/proc/sys/kernel/ns_last_pid
    shift
    setsid "$@" </dev/null >>"${log:-/dev/null}" 2>&1 &
)

start_agent
set +e
echo 0
while read -r line; do
    eval "$line" </dev/null >"$folder/$number.out" 2>"$folder/$number.err"
    echo $?
done
