# shellcheck shell=bash
# Two simulated machines and two sub-hosts, 0 and 1: Debian's redis-server, on this machine's
# loopback. The guests reach that as 10.0.4.2. The reader is process $pid on machine $here.
# shellcheck source=migrate/demo/machines.sh
source migrate/demo/machines.sh

pid=20000 here=1 password=p$RANDOM$RANDOM$RANDOM
declare -a sub_hosts sub_ports

stop_everything() {
    kill -KILL "${sub_hosts[@]}" 2>/dev/null || true
    stop_machines 2>/dev/null
}
trap stop_everything EXIT

# run_sub_host NUMBER [OPTION...]: fails if its port is taken.
run_sub_host() {
    local home=$folder/sub-host-$1
    mkdir -p "$home"
    : >"$home/log"
    redis-server --bind 127.0.0.1 --port "${sub_ports[$1]}" --dir "$home" --logfile log --save '' \
        --requirepass "$password" "${@:2}" >/dev/null &
    sub_hosts[$1]=$!
    until grep -q 'Ready to accept' "$home/log"; do
        kill -0 "${sub_hosts[$1]}" 2>/dev/null || return
        sleep 0.1
    done
}

# start_sub_hosts [OPTION...]: leaves their URLs in $folder/sub-hosts.
start_sub_hosts() {
    local number try
    for number in 0 1; do
        for try in 1 2 3 4 5 none; do
            [[ $try != none ]] || { cat "$folder/sub-host-$number/log" >&2 && exit 1; }
            sub_ports[number]=$((10000 + RANDOM % 10000))
            run_sub_host $number "$@" && break
        done
        echo "redis://:$password@10.0.4.2:${sub_ports[number]}" >>"$folder/sub-hosts"
    done
}

# sub_host NUMBER ARGUMENT...
sub_host() {
    REDISCLI_AUTH=$password redis-cli -p "${sub_ports[$1]}" --raw "${@:2}"
}

# stored NUMBER [PATTERN]: the page number of each copy that a sub-host has.
stored() {
    sub_host "$1" KEYS "nestedsgx:1:${2:-*}:[0-9]*" | sed -n 's/^./HKEYS &/p' | sub_host "$1" |
        sed -n 's/:.*//p'
}

# start_split_machines 'OPTIONS OF A' 'OPTIONS OF B'
start_split_machines() {
    local number options
    certify_agents
    sign_policy both owner
    for number in 1 2; do
        read -ra options <<<"${!number}"
        boot $number --policy "$folder/both.policy" --watchdog 0 "${options[@]}" \
            --qemu-arg=-netdev --qemu-arg=user,id=sub-hosts,net=10.0.4.0/24,ipv6=off --qemu-arg=-device \
            --qemu-arg=virtio-net-pci,netdev=sub-hosts,romfile=,disable-legacy=on,iommu_platform=on
    done
    for number in 1 2; do
        await $number
        on $number 'ip address add 10.0.4.15/24 dev eth2 && ip link set eth2 up'
    done
}

# tell LINE: prints the reader's answer, however long that takes.
tell() {
    local answer
    { echo "$1" >&3 && read -r answer <&3; } 2>/dev/null 3<>"/dev/tcp/127.0.0.1/$((port + here - 1))" &&
        echo "$answer"
}

# succeeds LINE...
succeeds() {
    local line answer
    for line; do
        answer=$(tell "$line")
        [[ $answer == 0 ]] || { echo "$line gave \"$answer\"" >&2 && return 1; }
    done
}

# start_reader BOOK...
start_reader() {
    on "$here" "start_program $pid $programs/reader.app 7000 ${*/#/$programs/}"
    until ask "$here" 'HEAP 0' >/dev/null; do
        on "$here" "sleep 0.5; kill -0 $pid" || return
    done
}

# migration OPTION...: the command that moves the reader to the other machine.
migration() {
    echo "nestedsgx migrate $pid --to 10.0.3.$((3 - here)):7447 --close-tcp $*"
}

# number NAME: the first of that name in the JSON on stdin.
number() {
    awk -F '[:,] *' -v name="\"$1\"" '$1 ~ name && !found++ { print $2 }'
}
