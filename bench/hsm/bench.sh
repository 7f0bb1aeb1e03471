#!/bin/bash
# bench.sh PROGRAMS MODULE JSON: times migrations that run at once between one pair of machines,
# and then with a slow token. COUNTS says how many at once, and DELAYS how many milliseconds MODULE
# adds to each call of the token.
set -euo pipefail
programs=$1 module=$2 json=$3
read -ra counts <<<"${COUNTS-1 2 3 4 5 6 7 8 9 10}"
read -ra delays <<<"${DELAYS-5 50}"
# shellcheck source=migrate/demo/machines.sh
source migrate/demo/machines.sh
# shellcheck source=keyd/demo/service.sh
source keyd/demo/service.sh

most=${counts[-1]} rows=()
# For each counter's PID: its machine, and its count.
place=() count=()

# move FROM PID...: leaves the two times in $total and $waited.
move() {
    local pid to=$((3 - $1)) times
    times=$(on "$1" "migrate_at_once '--to 10.0.3.$to:7447 --key-service $service --close-tcp --streams 1' ${*:2}")
    read -r total waited <<<"$times"
    for pid in "${@:2}"; do
        place[pid]=$to count[pid]=$((count[pid] + 1))
        (($(tell $to "$pid" next) == count[pid]))
    done
}

# measure NUMBER DELAY: moves that many counters from the machine that has most, after adding any
# that it lacks.
measure() {
    local pid from on=('' '' '') chosen
    for pid in "${!place[@]}"; do on[place[pid]]+=" $pid"; done
    from=$((${#on[1]} >= ${#on[2]} ? 1 : 2))
    read -ra chosen <<<"${on[from]}"
    while ((${#chosen[@]} < $1)); do
        pid=$((10000 + 100 * ${#place[@]}))
        start_counter $from $pid
        # Later processes must not take a counter's PID, on either machine.
        on $from 'echo 20000 >/proc/sys/kernel/ns_last_pid'
        place[pid]=$from count[pid]=0 chosen+=("$pid")
    done
    move $from "${chosen[@]:0:$1}"
    printf '%7d %8d %12d %13d\n' "$1" "$2" "$total" "$waited"
}

# row NAME VALUE BASE METHOD
row() {
    rows+=("$(awk -v name="$1" -v value="$2" -v base="$3" -v method="$4" 'BEGIN {
        printf "{\"name\":\"%s\",\"value\":%.2f,\"unit\":\"ratio\",", name, value / base
        printf "\"method\":\"ratio in one VM: %s\",\"goal\":null,\"met\":null}", method }')")
}

set_up_service
boot_machines --memory 640M --epc 32M
enrol 1 a >/dev/null
enrol 2 b >/dev/null
# There and back once, so that nothing that is timed happens for the first time.
measure 1 0 >/dev/null
measure 1 0 >/dev/null

echo "at once delay ms  all done ms  for share ms"
for number in "${counts[@]}"; do
    measure "$number" 0
    row "hsm.time_of_$number" "$total" "${first:=$total}" "until $number migrations at once end, to ${counts[0]}"
done
quick=$total
for delay in "${delays[@]}"; do
    stop 3 TERM
    TOKEN_MODULE=$softhsm TOKEN_DELAY_US=$((delay * 1000)) start_service "$module"
    measure "$most" "$delay"
    row "hsm.time_with_${delay}ms" "$total" "$quick" "$most at once with that delay in each call of the token, to none"
done
at auditor audit audit.log "${token[@]}" | awk '/granted/ { n++ } END { print n " migrations, each in the verified log." }'
echo "(These times are the simulator's, and say nothing about hardware.)"
(IFS=, && echo "{\"version\":1,\"results\":[${rows[*]}]}") >"$json"
