#!/bin/bash
# What sealed data outlives, over several boots, with the example of docs/tutorial.md.
# For `run-cases --on-host`. The functions named boot_* run in the guest.
set -euo pipefail

keys=$TESTS/keys
example=$TESTS/../examples/provision
holder=$example/holder.enclave
later_tcb=4.0.25.219

die() {
    echo "$*" >&2
    exit 1
}

# guest FUNCTION OPTION...
guest() {
    echo "== $*" >&2
    [[ $* == *--state* ]] || set -- "$@" --new-chip
    "$NESTEDSGX" run --timeout 280 "${@:2}" -- "$0" --in-guest "$1"
}

# refused PATTERN COMMAND...
refused() {
    local output
    ! output=$("${@:2}" 2>&1) || die "this succeeded: ${*:2}: $output"
    grep -Eq -- "$1" <<<"$output" || die "${*:2}: wanted \"$1\", and got: $output"
}

sign() {
    "$example/program.app" "$1" sign "$work/$2" hello
}

# opens ENCLAVE SEALED
opens() {
    [[ $(sign "$@") == "$(<"$work/mac")" ]] || die "$2 does not open for $1"
}

measured() {
    "$NESTEDSGX" measure --json "${@:2}" | grep -oP "\"$1\": *\"\K[0-9a-f]+"
}

# server PORT EXPECTATION...
server() {
    "$example/server" 127.0.0.1 "$1" "$work/secret" allow-simulated=true \
        "mrenclave=$(<"$work/mrenclave")" "${@:2}"
}

await_line() {
    until grep -qs "$1" "$2"; do
        kill -0 $! || die "$(<"$2")"
        sleep 0.2
    done
}

# provision SEALED EXPECTATION..., with the server in the guest too.
provision() {
    local log status=0
    log=$(mktemp -p /run)
    "$example/program.app" "$holder" receive 7000 "$work/$1" >"$log" 2>&1 &
    await_line waiting "$log"
    server 7000 "${@:2}" || status=$?
    wait $! || cat "$log"
    return $status
}

current_key() {
    "$keys/current_key.app" "$TESTS/enclaves/peer.enclave"
}

prepare() {
    export work=$keys/$1
    rm -rf "$work"
    mkdir -p "$work"
    head -c 32 /dev/urandom >"$work/secret"
    printf hello | openssl mac -digest SHA256 -macopt "hexkey:$(basenc --base16 "$work/secret")" HMAC |
        tr A-F a-f >"$work/mac"
    measured mrenclave "$holder" >"$work/mrenclave"
    # Another build: one letter of a message differs.
    LC_ALL=C sed 's/must be a decimal number/must be a decimal numbeR/' \
        "$(dirname "$NESTEDSGX")/../lib/nestedsgx/svsm.igvm" >"$work/altered.igvm"
    export firmware altered
    firmware=$(measured measurement)
    altered=$(measured measurement "$work/altered.igvm")
    [[ $firmware != "$altered" ]] || die "the altered firmware measures the same"
}

save_certificates() {
    local report=/sys/kernel/config/tsm/report/certificates
    mkdir $report
    head -c 64 /dev/zero >$report/inblob
    echo 1 >$report/privlevel
    cat $report/auxblob >"$1"
}

boot_first() {
    "$example/program.app" "$holder" receive 7000 "$work/sealed"
    current_key >"$work/current-key"
    save_certificates "$work/certificates"
}

boot_after_a_tcb_update() {
    opens "$holder" sealed
    opens "$keys/newer.enclave" sealed
    refused SGX_INVALID_ISVSVN sign "$keys/older.enclave" sealed
    for other in stranger debug other-product; do
        refused "wrong key" sign "$keys/$other.enclave" sealed
    done
    "$example/program.app" "$keys/newer.enclave" reseal "$work/sealed" "$work/resealed"
    refused SGX_INVALID_ISVSVN sign "$holder" resealed
    # gramineproject/gramine#855.
    [[ $(current_key) == "$(<"$work/current-key")" ]] || die "the update changed the current key"
}

boot_on_another_chip() {
    # edgelesssys/ego#166.
    refused SGX_INVALID_CPUSVN sign "$holder" sealed
    # coconut-svsm/svsm#69: the quote comes, without the table that the host says is too large.
    refused "VCEK" provision none "measurement=$firmware"
}

# With confidential-containers/trustee#456: the host has no certificates, and the operator does.
boot_under_altered_firmware() {
    opens "$holder" sealed
    refused "secret stays here" provision none "certs=$work/certificates" "measurement=$firmware"
    [[ ! -e $work/none ]]
    provision its-own "certs=$work/certificates" "measurement=$altered"
    opens "$holder" its-own
}

sealed_data_follows_the_chip_the_firmware_and_the_signer() {
    local port
    prepare unsigned
    # Below the ports that Linux hands out by itself.
    port=$(shuf -i 20000-32000 -n 1)
    guest boot_first --state "$work/state" --publish "$port:7000" --sim throttle=1 >"$work/log" 2>&1 &
    await_line waiting "$work/log"
    server "$port" "measurement=$firmware" || { kill $! && false; }
    wait $! || die "$(<"$work/log")"
    guest boot_after_a_tcb_update --state "$work/state" --sim tcb=$later_tcb
    guest boot_on_another_chip --sim certificates=oversized
    # As on a real chip, which cannot derive from the measurement that the folder records.
    refused "stored under the firmware $firmware.*launch that firmware" \
        guest true --state "$work/state" --igvm "$work/altered.igvm" --sim "key-measurement=$altered"
    guest boot_under_altered_firmware --state "$work/state" --igvm "$work/altered.igvm" \
        --sim certificates=empty --sim throttle=5 --sim dropped-requests=3
}

boot_signed() {
    local owner id_key
    owner=owner=$(<"$keys/owner") id_key=id-key=$(<"$work/id-key")
    # Whoever holds the ID key can read what is sealed, so the measurement is not enough.
    refused "secret stays here" provision none "$owner" "measurement=$firmware"
    provision first "$owner" "$id_key" "measurement=$firmware" min-policy=1
}

boot_upgraded() {
    opens "$holder" first
    "$example/program.app" "$holder" reseal "$work/first" "$work/second"
    opens "$holder" second
    ! cmp -s -i 4 -n 16 "$work/first" "$work/second" || die "the CPUSVN was not advanced"
}

# With virtee/snpguest#156.
sealed_data_outlives_a_signed_upgrade_a_tcb_update_and_a_new_policy() {
    prepare signed
    "$NESTEDSGX" policy keygen "$work/id.pem" >/dev/null
    measured id_key --id-block "$work/1.id" --key "$work/id.pem" --guest-svn 1 >"$work/id-key"
    measured id_key "$work/altered.igvm" --id-block "$work/2.id" --key "$work/id.pem" --guest-svn 2
    local old=(--state "$work/state" --policy "$keys/policy-1" --id-block "$work/1.id")
    local new=(--state "$work/state" --policy "$keys/policy-2" --id-block "$work/2.id"
        --igvm "$work/altered.igvm")

    guest boot_signed "${old[@]}"
    refused BAD_MEASUREMENT guest true "${old[@]}" --igvm "$work/altered.igvm"
    guest boot_upgraded "${new[@]}" --sim tcb=$later_tcb --advance-cpusvn
    # First the TCB alone goes back, then the firmware alone.
    refused "later TCB or firmware" guest true "${new[@]}"
    refused "later TCB or firmware" guest true "${old[@]}" --sim tcb=$later_tcb
}

files_that_are_no_policy_or_id_block_are_refused_before_the_boot() {
    export work=$keys/refusals
    mkdir -p "$work"
    "$NESTEDSGX" policy new >"$work/unsigned.toml"
    head -c -1 "$keys/policy-1" >"$work/cut"
    refused "policy sign" guest true --policy "$work/unsigned.toml"
    refused "cut short" guest true --policy "$work/cut"
    refused "too large" guest true --policy /dev/zero
    refused "4192 bytes" guest true --id-block "$keys/policy-1"
    refused "32 hex digits" guest true --cpusvn 01
    refused "BOOTLOADER.TEE" guest true --sim tcb=1
}

# make_policy KEY NUMBER NAME
make_policy() {
    echo "number = $2" >"$keys/policy.toml"
    "$NESTEDSGX" policy sign "$keys/policy.toml" --key "$keys/$1.pem" --output "$keys/policy-$3"
}

make_policies() {
    rm -f "$keys"/{owner,other}.pem "$keys"/policy-*
    "$NESTEDSGX" policy keygen "$keys/owner.pem" >"$keys/owner"
    "$NESTEDSGX" policy keygen "$keys/other.pem" >/dev/null
    for number in 1 2 3; do
        make_policy owner $number $number
    done
    make_policy other 9 other
}

case ${1-} in
--list)
    echo sealed_data_follows_the_chip_the_firmware_and_the_signer 900
    echo sealed_data_outlives_a_signed_upgrade_a_tcb_update_and_a_new_policy 900
    echo files_that_are_no_policy_or_id_block_are_refused_before_the_boot 120
    ;;
--make-policies) make_policies ;;
--in-guest) "$2" ;;
sealed_data_* | files_that_*) "$1" ;;
*) echo "usage: $0 --list | CASE" >&2 && exit 2 ;;
esac
