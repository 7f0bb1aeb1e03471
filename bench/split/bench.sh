#!/bin/bash
# bench.sh PROGRAMS MIB RUNS: moves an enclave to an EPC of a quarter its size in several ways, and times
# the move and the work afterwards. The ways take turns, and each figure is the median of the runs.
set -euo pipefail
programs=$1 size=$2 runs=$3
# shellcheck source=migrate/split/sub_hosts.sh
source migrate/split/sub_hosts.sh

pages=$((size << 8)) hot=$((size << 4))
ways=(plain re-encrypting split selective)

now() {
    echo $((${EPOCHREALTIME/[.,]/} / 1000))
}

# spent PID...: their milliseconds on a processor.
spent() {
    local process
    for process; do
        cat "/proc/$process/stat"
    done | sed 's/.*) //' | awk -v tick="$(getconf CLK_TCK)" '{ sum += $12 + $13 } END { print int(sum * 1000 / tick) }'
}

# timed COMMAND...: adds to $figures how long it took, and the processor time of all four hosts.
timed() {
    local began before
    began=$(now) before=$(spent "${hosts[@]}")
    "$@"
    figures+=($(($(now) - began)) $(($(spent "${hosts[@]}") - before)))
}

move() {
    on 1 "$(migration --json "$1")" >"$folder/report" 2>"$folder/steps" || { cat "$folder/steps" >&2 && exit 1; }
    here=2
}

start_baseline() {
    local number listening
    certify baseline -CA "$folder/ca.crt" -CAkey "$folder/ca.key" \
        -addext basicConstraints=CA:false -addext subjectAltName=IP:10.0.4.2
    for number in 0 1; do
        : >"$folder/port-$number"
        "$programs/reencrypt" "$folder"/baseline.{crt,key} "${sub_ports[number]}" >"$folder/port-$number" &
        sub_hosts+=($!)
        until read -r listening <"$folder/port-$number"; do
            kill -0 $! && sleep 0.1
        done
        echo "rediss://:$password@10.0.4.2:$listening" >>"$folder/baseline"
    done
}

# measure WAY: appends a line of figures to its file.
measure() {
    local how='' used=$pages before figures=()
    here=1 pid=$((pid + 500))
    start_reader "${size}M.enclave"
    case $1 in
    re-encrypting) how="--spill-file $folder/baseline --spill-ca $folder/ca.crt --watch 0" ;;
    split | selective) how="--spill-file $folder/sub-hosts --watch 0" ;;
    esac
    # As in the paper: nearly half the memory is free, and the rest needs integrity only.
    if [[ $1 == selective ]]; then
        used=$((pages * 9 / 16))
        succeeds "PUBLISH 0 0 $pages"
    fi
    succeeds "WRITE 0 0 $used 1" "CHECK 0 0 $hot 1"

    before=$(spent "${sub_hosts[@]}")
    timed move "$how"
    timed succeeds "CHECK 0 0 $used 1" "CHECK 0 $used $((pages - used)) 0" "WRITE 0 0 $((pages / 2)) 2"
    figures+=($(($(spent "${sub_hosts[@]}") - before)) $(($(number bytes_sent <"$folder/report") >> 20)))
    echo "${figures[*]}" | tee -a "$folder/$1.figures" | sed "s/^/$1: /" >&2
    succeeds "CHECK 0 0 $hot 2"
    on 2 "kill $pid; while kill -0 $pid 2>/dev/null || nestedsgx pager list | grep -q .; do sleep 0.2; done"
}

start_sub_hosts --appendonly no
# Memory that is validated on first use would count against whichever way comes first.
machine="--memory $((2 * size + 400))M --kernel-arg accept_memory=eager"
LIFETIME=3000 start_split_machines "--epc $((size + 8))M $machine" "--epc $((size / 4))M $machine"
start_baseline
mapfile -t hosts < <(pgrep -P "${machines[1]},${machines[2]}")
hosts+=("${sub_hosts[@]}")
# The first migration of a machine also reads CRIU from its disk.
measure warm-up
for ((run = 0; run < runs; run++)); do
    for way in "${ways[@]}"; do
        measure "$way"
    done
done

row='%-14s %8s %8s %8s %8s %14s %12s\n'
# shellcheck disable=SC2059 # the format is ours
{
    printf "$row" '' 'move ms' 'its CPU' 'work ms' 'its CPU' "sub-hosts' CPU" 'MiB to main'
    for way in "${ways[@]}"; do
        medians=()
        for column in 1 2 3 4 5 6; do
            medians+=("$(cut -d ' ' -f $column "$folder/$way.figures" | sort -n | sed -n "$((runs / 2 + 1))p")")
        done
        printf "$row" "$way" "${medians[@]}"
    done
}
echo "(These times are the simulator's, and say nothing about hardware.)"
