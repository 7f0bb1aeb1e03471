# shellcheck shell=bash
# Two simulated machines, 1 (A) and 2 (B), with one owner, different chips and a cable between them.
# The caller sets $programs, the folder with the built server, client and enclave.

: "${NESTEDSGX:?}" "${programs:?}"
folder=$(mktemp -d "$programs/run.XXXXXX")
# QEMU cannot take a long path for a socket.
sockets=$(mktemp -d)
declare -a commands answers machines
# A random port for each machine's server, below the range of outgoing connections.
port=$((20000 + RANDOM % 5000 * 2))

stop_machines() {
    kill "${machines[@]}" ${client:+"$client"} 2>/dev/null || true
    wait
    rm -rf "$folder" "$sockets"
}
trap stop_machines EXIT

# certify NAME [OPTION...]
certify() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2 -subj "/CN=$1" \
        -keyout "$folder/$1.key" -out "$folder/$1.crt" "${@:2}" 2>/dev/null
}

# certify_machine NAME AUTHORITY NUMBER
certify_machine() {
    certify "$1" -CA "$folder/$2.crt" -CAkey "$folder/$2.key" \
        -addext basicConstraints=CA:false -addext "subjectAltName=IP:10.0.3.$3"
}

# sign_policy NAME OWNER [LINE...]: the lines name the firmware. By default it is the installed one.
sign_policy() {
    local lines=("${@:3}")
    (($# > 2)) || lines=("measurements = [\"$("$NESTEDSGX" measure | awk '$1 == "measurement" { print $2 }')\"]")
    [[ -e $folder/$2.pem ]] || "$NESTEDSGX" policy keygen "$folder/$2.pem" >/dev/null
    printf '%s\n' 'number = 1' 'allow = ["export", "import", "skip-zero-pages"]' "${lines[@]}" \
        '[[platform]]' 'product = "Simulated"' 'min-tcb = "snp=24"' >"$folder/$1.toml"
    "$NESTEDSGX" policy sign "$folder/$1.toml" --key "$folder/$2.pem" --output "$folder/$1.policy"
}

# boot NUMBER [OPTION...]: machine 1 comes first, because it makes the cable's socket.
boot() {
    local number=$1 listens=off to from
    ((number == 2)) || listens=on
    [[ $* == *--state* ]] || set -- "$@" --new-chip
    rm -f "$sockets/$number".{in,out}
    mkfifo "$sockets/$number".{in,out}
    "$NESTEDSGX" run --timeout "${LIFETIME:-1500}" --publish "$((port + number - 1)):7000" \
        --qemu-arg=-netdev \
        --qemu-arg="stream,id=cable,server=$listens,addr.type=unix,addr.path=$sockets/cable" \
        --qemu-arg=-device \
        --qemu-arg="virtio-net-pci,netdev=cable,mac=52:54:00:00:03:0$number,romfile=,disable-legacy=on,iommu_platform=on" \
        "${@:2}" -- migrate/demo/guest.sh "$number" "$folder" \
        <"$sockets/$number.in" >"$sockets/$number.out" 2>"$folder/$number.log" &
    machines[number]=$!
    exec {to}>"$sockets/$number.in" {from}<"$sockets/$number.out"
    commands[number]=$to answers[number]=$from
    until [[ -S $sockets/cable ]]; do
        kill -0 "${machines[number]}" 2>/dev/null || await "$number"
        sleep 0.1
    done
}

# Waits for a machine to come up, or for its command, and gives that status.
await() {
    local status
    read -r status <&"${answers[$1]}" && return "$status"
    echo "machine $1 has ended:" >&2
    cat "$folder/$1.log" >&2
    exit 1
}

# on NUMBER COMMAND: runs a line of shell in a machine.
on() {
    local status=0
    echo "$2" >&"${commands[$1]}"
    await "$1" || status=$?
    cat "$folder/$1.err" >&2
    cat "$folder/$1.out"
    return $status
}

certify_agents() {
    certify ca
    certify_machine 1 ca 1
    certify_machine 2 ca 2
}

# start_machines [OPTION...]
start_machines() {
    certify_agents
    sign_policy both owner
    boot 1 --policy "$folder/both.policy" "$@"
    boot 2 --policy "$folder/both.policy" "$@"
    await 1
    await 2
}

# ask NUMBER LINE: prints the answer of that machine's server.
ask() {
    local answer
    { echo "$2" >&3 && read -r -t 60 answer <&3; } 2>/dev/null 3<>"/dev/tcp/127.0.0.1/$((port + $1 - 1))" &&
        echo "$answer"
}

# start_server NUMBER PID ENCLAVE [OPTION...]
start_server() {
    on "$1" "start_program $2 $programs/server.app $programs/$3 7000 ${*:4}"
    until ask "$1" 'GET 1' >/dev/null; do
        on "$1" "sleep 0.3; kill -0 $2" || return
    done
}

start_client() {
    rm -f "$sockets/client"
    mkfifo "$sockets/client"
    "$programs/client" $port $((port + 1)) <"$sockets/client" >"$folder/client.out" &
    client=$!
    exec {client_input}>"$sockets/client"
}

# Prints the client's verdict, and fails if a write was lost.
stop_client() {
    local status=0
    exec {client_input}>&-
    wait "$client" || status=$?
    client=
    cat "$folder/client.out"
    return $status
}
