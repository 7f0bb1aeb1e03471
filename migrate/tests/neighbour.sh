# shellcheck shell=bash
# In a guest: a second subnet on the cable, with a third host on it, which keeps connections open.
: "${number:?}"

service4=10.0.4.50 service6=fd00:4::50

# host_number NUMBER INTERFACE: prints the commands for `ip -batch` that put it on the subnet.
host_number() {
    printf '%s\n' "address add 10.0.4.$1/24 dev $2" "address add fd00:4::$1/64 dev $2 nodad" "link set $2 up"
}

join_subnet() {
    modprobe macvlan && ip link add service link eth1 mtu 1500 type macvlan mode bridge &&
        host_number "$number" service | ip -batch -
}

take_service_addresses() {
    ip address add $service4/24 dev service && ip address add $service6/64 dev service nodad preferred_lft 0
}

# Prints how many of the two this machine has.
service_addresses() {
    ip -brief address | grep -o -e $service4 -e $service6 | wc -l
}

start_neighbour() {
    unshare --net sleep infinity </dev/null &>/dev/null &
    neighbour=$!
    while [[ /proc/$neighbour/ns/net -ef /proc/self/ns/net ]]; do sleep 0.1; done
    ip link add link eth1 name cable mtu 1500 netns $neighbour type macvlan mode bridge &&
        host_number 9 cable | nsenter --net -t "$neighbour" ip -batch - &&
        # It never asks again where an address is, so it finds a moved one only if it is told.
        nsenter --net -t "$neighbour" tee /proc/sys/net/ipv{4,6}/neigh/cable/base_reachable_time_ms <<<9000000
}

# count_up ADDRESS KEY: one connection, which must answer each write with the one before.
count_up() {
    local count old
    exec 3<>"/dev/tcp/$1/7000"
    echo "GET $2" >&3
    read -r count <&3
    while echo "SET $2 $((count + 1))" >&3 && read -r old <&3 && ((old == count++)); do
        : >"/run/counted.$2"
        read -r -t 0.5 <&3
        (($? > 128)) || break
    done
}

# start_counters ADDRESS...
start_counters() {
    counters=()
    local address
    for address; do
        nsenter --net -t "$neighbour" bash -c "$(declare -f count_up); count_up $address $((100 + ${#counters[@]}))" \
            </dev/null &>/dev/null &
        counters+=($!)
    done
    are_counting
}

# Each connection is answered twice more, so at least once from now on.
are_counting() {
    local index deadline=$((SECONDS + 300))
    for _ in 1 2; do
        rm -f /run/counted.*
        for index in "${!counters[@]}"; do
            until [[ -e /run/counted.$((100 + index)) ]]; do
                kill -0 "${counters[index]}" && ((SECONDS < deadline)) && sleep 0.2 || return
            done
        done
    done
}

stop_counters() {
    kill "${counters[@]}"
    wait "${counters[@]}"
    while ss -tnH state connected exclude time-wait sport 7000 | grep -q .; do sleep 0.2; done
}
