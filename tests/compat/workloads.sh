#!/bin/bash
# Redis, a TLS server and file reads, in $OCCLUM_HOT_INSTANCE and then outside any enclave, with the
# same binary and C library. Runs in the guest, and prints the JSON of `nestedsgx bench`.
# $WORKLOADS selects some, and $SCALE multiplies the requests. Each is timed $ROUNDS times, and then
# once at ten times the size.
# shellcheck source=tests/compat/cases.sh
. "${0%/*}/cases.sh"

needs OCCLUM
needs OCCLUM_HOT_INSTANCE
cd "$OCCLUM_HOT_INSTANCE"

declare -A REQUESTS=([redis]=1000 [reads]=200 [tls]=2)

inside() { "$OCCLUM" run "$@"; }
outside() { image/lib/ld-musl-x86_64.so.1 "image$1" "${@:2}"; }

# Each workload has three parts: start PLACE, serve COUNT and stop.

redis_start() {
	"$1" /bin/redis-server --bind 127.0.0.1 --port 6400 --save '' >/dev/null &
	await redis-cli -p 6400 ping
}

redis_serve() {
	redis-benchmark -p 6400 -t set,get -n $(($1 / 2)) -c 20 -d 1024 -r 5000 --csv | grep -c '^"[SG]ET","[1-9]' |
		grep -qx 2
}

redis_stop() { redis-cli -p 6400 shutdown nosave; }

# The example's certificate is for tests, and names no address.
fetch() { curl --silent --insecure --fail --noproxy '*' "https://127.0.0.1:4433/$1"; }

tls_start() {
	"$1" /bin/ssl_server >/dev/null &
	await fetch ''
}

tls_serve() { [[ $(fetch "[1-$1]" | grep -c 'Successful connection') == "$1" ]]; }

# It has no way to be asked.
tls_stop() { kill -KILL -- -$!; }

reads_start() {
	local file=reads.bin
	head -c 16M /dev/urandom >$file
	[[ $1 == outside ]] || file=/host/$file
	coproc "$1" /bin/probe reads "$file"
}

reads_serve() {
	local answer
	echo "$1" >&"${COPROC[1]}"
	read -r answer <&"${COPROC[0]}"
	[[ $answer == read ]]
}

reads_stop() { echo end >&"${COPROC[1]}"; }

# The monitor's count of exits from enclaves, but for those at the end of a time slice.
exits() { "$NESTEDSGX" list --json | jq '[.enclaves[] | .eexits + .page_faults + .exceptions] | add // 0'; }

# round WORKLOAD PLACE COUNT SIZE: a line of JSON.
round() {
	local exits switches start end
	exits=$(exits)
	switches=$(vmpl_switches)
	start=${EPOCHREALTIME/[.,]/}
	"$1_serve" $(($3 * $4))
	end=${EPOCHREALTIME/[.,]/}
	switches=$(($(vmpl_switches) - switches))
	exits=$(($(exits) - exits))
	printf '{"workload":"%s","place":"%s","requests":%d,"size":%d,"us":%d,"switches":%d,"exits":%d}\n' \
		"$1" "$2" $(($3 * $4)) "$4" $((end - start)) $switches $exits | tee -a rounds.jsonl
}

# measure WORKLOAD PLACE COUNT
measure() {
	"$1_start" "$2"
	"$1_serve" "$3"
	for _ in $(seq "${ROUNDS:-3}"); do round "$@" 1; done
	round "$@" 10
	"$1_stop"
	wait $! || true
}

# Each server gets a process group.
set -m
: >rounds.jsonl
for workload in ${WORKLOADS:-redis reads tls}; do
	for place in inside outside; do
		measure "$workload" $place $((REQUESTS[$workload] * ${SCALE:-1}))
	done
done >&2
jq --slurp --from-file "$OLDPWD/${0%.sh}.jq" rounds.jsonl
