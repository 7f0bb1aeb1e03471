#!/bin/bash
# soak.sh PROGRAMS MINUTES REST: calls an enclave that is four times its share of the EPC, and moves it
# back and forth in each mode. After every move, the machine that it left must have all its pages back.
# REST is the seconds to idle between moves.
set -euo pipefail
programs=$1 minutes=$2 rest=$3
LIFETIME=$((minutes * 60 + 1200))
# shellcheck source=migrate/demo/machines.sh
source migrate/demo/machines.sh

modes=(stop-copy pre-copy post-copy hybrid)
workloads=(key-value btree hash-join graph-search)
pid=20000 here=1 moves=0 calls=0 evictions=0
declare -a idle

fail() {
    echo "FAILED after $moves moves: $1" >&2
    exit 1
}

figure() {
    sed -n "s/^ *\"$1\": \([0-9]*\),\?$/\1/p"
}

# The guest's shared memory that is in no mounted file system, in KiB. Evicted pages rest there.
backing() {
    on "$1" 'cat /proc/sys/vm/stat_refresh; grep ^Shmem: /proc/meminfo; df -k --output=used / /run /dev/shm' |
        awk 'NR == 1 { kib = $2 } NR > 2 { kib -= $1 } END { print kib }'
}

accounts() {
    local list
    list=$(on "$1" 'nestedsgx list --json')
    echo "$(figure enclaves <<<"$list") enclaves, $(figure free_pages <<<"$list") free EPC pages," \
        "$(figure free_table_pages <<<"$list") free table pages, $(backing "$1") KiB of shared memory"
}

# The driver frees an enclave a moment after its process has ended.
check_idle() {
    local now
    for _ in {1..20}; do
        now=$(accounts "$1")
        [[ $now != "${idle[$1]}" ]] || return 0
        sleep 1
    done
    fail "machine $1 had ${idle[$1]}, and now has $now"
}

stop_server() {
    on $here "kill $pid; while kill -0 $pid 2>/dev/null; do sleep 0.2; done"
    check_idle $here
}

serve() {
    pid=$((20000 + moves % 8 * 1000)) steps=0
    on $here "start_program $pid $programs/server.app $programs/4M.enclave $1 7000"
    until ask $here COUNT >/dev/null; do
        on $here "sleep 1; kill -0 $pid" || fail "the server has ended"
    done
}

work() {
    local answer count=200
    {
        seq -f 'STEP %.0f' $((steps + 1)) $((steps + count)) >&3
        for ((end = steps + count; steps < end; steps++)); do
            read -r -t 300 answer <&3 || fail "step $((steps + 1)) has no answer"
            ((answer == steps + 1)) || fail "step $((steps + 1)) gave $answer"
        done
        echo VERIFY >&3
        read -r -t 300 answer <&3 || fail "VERIFY has no answer"
        ((answer == 0)) || fail "the enclave's data is wrong"
    } 3<>"/dev/tcp/127.0.0.1/$((port + here - 1))"
    calls=$((calls + count + 1))
    evictions=$((evictions + $(on $here 'nestedsgx list --json' | figure evictions)))
    (($(backing $here) > 2048)) || fail "the count of shared memory misses the evicted pages"
}

start_machines --epc 8M --watchdog 0
for machine in 1 2; do
    on $machine 'echo 1M >/sys/module/nestedsgx/parameters/process_limit'
    idle[machine]=$(accounts $machine)
    echo "Machine $machine starts with ${idle[machine]}."
done

SECONDS=0
serve "${workloads[0]}"
while ((SECONDS < minutes * 60)); do
    # Each mode goes both ways, and meets each workload in time.
    mode=${modes[moves / 2 % 4]}
    work
    on $here "nestedsgx migrate $pid --to 10.0.3.$((3 - here)):7447 --mode $mode --close-tcp" \
        >"$folder/move.log" 2>&1 || fail "$(cat "$folder/move.log")"
    moves=$((moves + 1))
    check_idle $here
    here=$((3 - here))
    echo "$SECONDS s: move $moves, by $mode"
    if ((moves % 7 == 0)); then
        work
        stop_server
        serve "${workloads[moves / 7 % 4]}"
    fi
    sleep "$rest"
done
work
stop_server
echo "ok      no page leaked in $SECONDS s: $moves moves, $calls calls and $evictions evictions"
