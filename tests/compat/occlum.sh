#!/bin/bash
# Occlum, whose `occlum` script is $OCCLUM. The built instances $OCCLUM_INSTANCE and
# $OCCLUM_HOT_INSTANCE, the second with HotCalls, hold probe.c as /bin/probe, and /bin/redis-server.
# shellcheck source=tests/compat/cases.sh
. "${0%/*}/cases.sh"

enter() {
	needs OCCLUM
	needs "$1"
	cd "${!1}"
}

# probe INSTANCE COMMAND [ARGUMENT]
probe() {
	enter "$1"
	shift
	run "$OCCLUM" run /bin/probe "$@"
	printed "^$1: ok"
}

redis() {
	enter "$1"
	local port=6400 start
	"$OCCLUM" run /bin/redis-server --bind 127.0.0.1 --port $port --save '' &
	await redis-cli -p $port ping
	start=$(vmpl_switches)
	run redis-benchmark -p $port -t set,get,incr -n 500 -c 20 --csv
	echo "$(($(vmpl_switches) - start)) VMPL switches for 1500 requests"
	printed '^"SET","[1-9]' '^"GET","[1-9]' '^"INCR","[1-9]'
	run redis-cli -p $port get counter:__rand_int__
	printed '^500$'
	redis-cli -p $port shutdown nosave
	wait $!
}

case_hello() { probe OCCLUM_INSTANCE hello; }
case_hello_with_hotcalls() { probe OCCLUM_HOT_INSTANCE hello; }
case_threads_files_and_sockets() { probe OCCLUM_INSTANCE threads /root; }
case_threads_files_and_sockets_with_hotcalls() { probe OCCLUM_HOT_INSTANCE threads /root; }
case_exit_with_blocked_threads() { probe OCCLUM_INSTANCE blocked 500; }
case_exit_with_blocked_threads_with_hotcalls() { probe OCCLUM_HOT_INSTANCE blocked 500; }
case_a_threads_clock_is_its_own_with_hotcalls() { probe OCCLUM_HOT_INSTANCE thread-clock 200; }
case_redis() { redis OCCLUM_INSTANCE; }
case_redis_with_hotcalls() { redis OCCLUM_HOT_INSTANCE; }

# Each reading is an OCALL, and as an ordinary one costs two switches.
case_hotcalls_keep_the_clock_in_the_enclave() {
	local readings=200000 start middle end
	needs OCCLUM_HOT_INSTANCE
	start=$(vmpl_switches)
	probe OCCLUM_HOT_INSTANCE clock 0
	middle=$(vmpl_switches)
	probe OCCLUM_HOT_INSTANCE clock $readings
	end=$(vmpl_switches)
	echo "$((middle - start)) switches without the readings, $((end - middle)) with $readings"
	((end - middle - (middle - start) < readings / 2))
}

main 900 "$1"
