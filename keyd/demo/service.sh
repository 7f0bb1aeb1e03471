# shellcheck shell=bash
# A key service on SoftHSM2 on this host, set up as in docs/key-service.md, and two simulated
# machines that reach it. It builds on migrate/demo/machines.sh, which the caller has sourced.
# `say` is given each command before it runs.
# shellcheck disable=SC2154 # migrate/demo/machines.sh has set them

folder=$(realpath "$folder")
programs=$(realpath "$programs")
service=10.0.4.100:7448
softhsm=/usr/lib/softhsm/libsofthsm2.so
token=(--module "$softhsm" --token nestedsgx --pin-file pin)
export SOFTHSM2_CONF=$folder/softhsm2.conf

say() { :; }

# at WHO ARGUMENT...: runs `nestedsgx` on this host.
at() {
    say "$1\$ nestedsgx ${*:2}"
    (cd "$folder" && "$NESTEDSGX" "${@:2}")
}

officer() {
    at officer keyd "$@" --key-service "127.0.0.1:$(<"$folder/port")" --ca ca.crt
}

# guest NUMBER ARGUMENT...: runs `nestedsgx` in a machine.
guest() {
    say "$(tr 12 AB <<<"$1")# nestedsgx ${*:2}"
    on "$1" "(cd $folder && nestedsgx ${*:2})"
}

# start_service MODULE
start_service() {
    local port=
    say "service\$ nestedsgx keyd serve --log audit.log ${token[*]} ... &"
    : >"$folder/keyd.log"
    (cd "$folder" && exec "$NESTEDSGX" keyd serve --listen 127.0.0.1:0 --log audit.log \
        --cert keyd.crt --key keyd.key --ca clients.crt --module "$1" "${token[@]:2}") \
        2>>"$folder/keyd.log" </dev/null &
    machines[3]=$!
    until [[ $port ]]; do
        kill -0 "${machines[3]}" || { cat "$folder/keyd.log" >&2 && exit 1; }
        sleep 0.1
        port=$(sed -n 's/.*listening on 127.0.0.1://p' "$folder/keyd.log")
    done
    echo "$port" >"$folder/port"
}

# stop NUMBER SIGNAL: a machine, or 3 for the service.
stop() {
    (($1 != 3)) || rm "$folder/port"
    kill "-$2" "${machines[$1]}"
    wait "${machines[$1]}" 2>/dev/null || true
    unset "machines[$1]"
}

make_keys() {
    local name
    certify ca
    certify_machine 1 ca 1
    certify_machine 2 ca 2
    certify keyd -CA "$folder/ca.crt" -CAkey "$folder/ca.key" -addext basicConstraints=CA:false \
        -addext extendedKeyUsage=serverAuth -addext subjectAltName=IP:10.0.4.100,IP:127.0.0.1
    for name in owner officer; do
        at "$name" policy keygen "$name.pem" >/dev/null
        openssl pkey -in "$folder/$name.pem" -pubout -out "$folder/$name.pub"
    done
    openssl req -x509 -key "$folder/officer.pem" -subj /CN=officer -days 365 \
        -addext basicConstraints=CA:false -out "$folder/officer.crt"
    cat "$folder/ca.crt" "$folder/officer.crt" >"$folder/clients.crt"
}

set_up_service() {
    local measurement
    make_keys
    mkdir "$folder/tokens"
    echo "directories.tokendir = $folder/tokens" >"$SOFTHSM2_CONF"
    openssl rand -hex 16 >"$folder/pin"
    openssl rand -hex 16 >"$folder/so-pin"
    at service keyd init "${token[@]}" --so-pin-file so-pin --log audit.log \
        --owner owner.pub --officer officer.pub --output keyd.pub >/dev/null
    start_service "$softhsm"
    measurement=$("$NESTEDSGX" measure | awk '$1 == "measurement" { print $2 }')
    printf '%s\n' 'number = 1' 'allow = ["export", "import", "backup", "escrow"]' \
        "measurements = [\"$measurement\"]" 'key-service = "keyd.pub"' \
        '[[platform]]' 'product = "Simulated"' >"$folder/policy.toml"
    at owner policy sign policy.toml --key owner.pem --output policy.bin
    officer policy policy.bin
}

# Each gets a third network card, which reaches the service and nothing else.
# boot_machines [OPTION...]
boot_machines() {
    local number relay="'$PWD/keyd/demo/relay.sh' '$folder/port'"
    for number in 1 2; do
        boot $number --policy "$folder/policy.bin" --qemu-arg=-netdev \
            --qemu-arg="user,id=keys,restrict=on,ipv6=off,net=10.0.4.0/24,guestfwd=tcp:$service-cmd:${relay//,/,,}" \
            --qemu-arg=-device \
            --qemu-arg=virtio-net-pci,netdev=keys,romfile=,disable-legacy=on,iommu_platform=on "$@"
    done
    for number in 1 2; do
        await $number
        on $number 'source keyd/demo/guest.sh'
    done
}

# enrol NUMBER NAME
enrol() {
    [[ -s $folder/$2.enrolment ]] || guest "$1" keyd enrolment ">$2.enrolment"
    officer enrol "$2" "$2.enrolment"
}

# start_counter NUMBER PID [ENCLAVE]
start_counter() {
    on "$1" "start_counter $2 $programs/teller.app $programs/${3-counter.enclave}"
}

# tell NUMBER PID LINE
tell() {
    on "$1" "tell $2 '$3'"
}

key_of() {
    "$NESTEDSGX" restore --show "$folder/$1" | awk '$1 == "key" { print $2 }'
}

# verify_quote NUMBER PID [OPTION...]
verify_quote() {
    [[ $(tell "$1" "$2" "quote $folder/quote") == 0 ]] &&
        at anyone verify quote --allow-simulated --allow-backup --allow-escrow --allow-restored \
            --owner "$("$NESTEDSGX" policy owner "$folder/owner.pub")" "${@:3}"
}
