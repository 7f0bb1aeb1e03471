# shellcheck shell=bash
# In a guest: the way to the key service, and to the counters.

ip address add 10.0.4.15/24 dev eth2
ip link set eth2 up

# tell PID LINE: a counter listens on the port that is its PID.
tell() {
    local answer
    { echo "$2" >&3 && read -r answer <&3; } 3<>"/dev/tcp/127.0.0.1/$1" && echo "$answer"
}

# start_counter PID PROGRAM ENCLAVE
start_counter() {
    start_program "$1" "$2" "$3" "$1"
    until tell "$1" hello >/dev/null 2>&1; do
        sleep 0.1
        kill -0 "$1" || return
    done
}

stop_program() {
    kill "$1"
    while kill -0 "$1" 2>/dev/null; do sleep 0.1; done
}

# migrate_at_once OPTIONS PID...: prints the time until the last has ended, and the longest wait for
# the key service, in milliseconds.
migrate_at_once() {
    local pid commands=() began=${EPOCHREALTIME/./}
    for pid in "${@:2}"; do
        # shellcheck disable=SC2086 # they are several words
        nestedsgx migrate "$pid" $1 >"/run/bench.$pid" 2>&1 &
        commands[pid]=$!
    done
    for pid in "${@:2}"; do
        wait "${commands[pid]}" || { cat "/run/bench.$pid" >&2 && return 1; }
    done
    echo -n "$(((${EPOCHREALTIME/./} - began) / 1000)) "
    sed -n 's/.*granted key .* in \([0-9]*\) ms/\1/p' /run/bench.* | sort -n | tail -n 1
    rm /run/bench.*
}
