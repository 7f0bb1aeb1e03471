#!/bin/bash
# bench.sh PROGRAMS TOOL PART: boots two machines, and records one part's moves in PROGRAMS/PART.json.
set -euo pipefail
programs=$1 tool=$2 part=$3
: "${TINY_MIB:?}" "${SMALL_MIB:?}" "${LARGE_MIB:?}" "${LINK_MBIT:?}"
records=$programs/$part.json
rm -f "$records" "$records.partial"
LIFETIME=${LIFETIME:-3600}
# shellcheck source=migrate/demo/machines.sh
source migrate/demo/machines.sh

pid=20000 here=1
probe="LD_PRELOAD=/run/bench/probe.so PROBE_OUTPUT=/run/probe.json"

fail() {
    echo "FAILED: $1" >&2
    exit 1
}

# start MIB [OPTION...]: machines for an enclave of that size, in the EPC and beside it.
start() {
    start_machines --epc "$(($1 + 16))M" --memory "$(($1 * 9 / 4 + 512))M" --watchdog 0 \
        --kernel-arg accept_memory=eager "${@:2}"
    for machine in 1 2; do
        # A real machine has its programs on a local disk, not on its host.
        on $machine "mkdir /run/bench && cp $programs/probe.so $programs/workloads/{server.app,*.enclave} /run/bench"
        on $machine "source bench/migrate/link.sh && hold_link eth1 $LINK_MBIT"
    done
}

# serve WORKLOAD MIB: in place of the server that ran so far.
serve() {
    workload=$1 mib=$2
    on $here "kill $pid 2>/dev/null; while kill -0 $pid 2>/dev/null; do sleep 0.2; done"
    pid=$((pid + 1000))
    on $here "start_program $pid /run/bench/server.app /run/bench/${mib}M.enclave $workload 7000"
    until ask $here COUNT >/dev/null; do
        on $here "sleep 1; kill -0 $pid" || fail "the server has ended"
    done
}

start_client() {
    rm -f "$sockets"/client.{in,out}
    mkfifo "$sockets"/client.{in,out}
    "$tool" client $((port + here - 1)) $((port + 2 - here)) <"$sockets/client.in" >"$sockets/client.out" &
    client=$!
    exec {client_input}>"$sockets/client.in" {client_output}<"$sockets/client.out"
    read -r -u "$client_output" || fail "the client has ended"
}

stop_client() {
    exec {client_input}>&-
    seen=$(cat <&"$client_output")
    wait "$client" || fail "the client found a fault"
    exec {client_output}<&-
    client=
}

# Reading a large enclave can take longer than `ask` waits.
is_right_on() {
    local answer
    { echo VERIFY >&3 && read -r answer <&3; } 3<>"/dev/tcp/127.0.0.1/$((port + $1 - 1))" && [[ $answer == 0 ]]
}

link_bytes() {
    on $here 'cat /sys/class/net/eth1/statistics/tx_bytes'
}

# move MODE: to the other machine, whose agent is new, so that its peak memory is this move's.
move() {
    local there=$((3 - here)) seen=null report sent
    echo "Moving $workload of $mib MiB by $1..."
    on $there "kill \$agent; wait \$agent; rm -f /run/probe.json; $probe start_agent" 2>/dev/null
    sent=$(link_bytes)
    [[ $part == counts ]] || start_client
    report=$(on $here "rm -f /run/probe.json; $probe nestedsgx migrate $pid --to 10.0.3.$there:7447 --mode $1 --close-tcp --json" 2>"$folder/progress") ||
        fail "$(cat "$folder/progress")"
    [[ $part == counts ]] || stop_client
    is_right_on $there || fail "the enclave's data is wrong"
    cat >>"$records.partial" <<-END
		{"part": "$part", "workload": "$workload", "heap_mib": $mib, "client": $seen, "report": $report,
		"link_mbit": $LINK_MBIT, "link_bytes": $(($(link_bytes) - sent)),
		"source": $(on $here 'cat /run/probe.json'), "destination": $(on $there 'cat /run/probe.json')}
	END
    here=$there
}

case $part in
workloads)
    start "$TINY_MIB"
    for name in key-value btree hash-join graph-search; do
        serve $name "$TINY_MIB"
        for mode in stop-copy pre-copy post-copy hybrid; do move $mode; done
    done
    ;;
counts)
    # These counts do not depend on what the pages hold, and zero pages move much faster.
    for size in "$SMALL_MIB" "$LARGE_MIB"; do
        start "$LARGE_MIB" --count-instructions
        serve zeros "$size"
        for mode in post-copy hybrid; do move $mode; done
        kill "${machines[@]}"
        wait
        rm -f "$sockets/cable" "$folder/both.policy"
    done
    ;;
times)
    start "$LARGE_MIB"
    modes=${MODES:-stop-copy post-copy hybrid}
    serve key-value "$SMALL_MIB"
    for mode in ${modes/stop-copy/}; do move "$mode"; done
    serve key-value "$LARGE_MIB"
    for mode in $modes; do move "$mode"; done
    ;;
*) fail "there is no part $part" ;;
esac
mv "$records.partial" "$records"
