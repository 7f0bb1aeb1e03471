#!/bin/bash
# Gramine, installed under $GRAMINE. compat.mk signs probe.c for it.
# shellcheck source=tests/compat/cases.sh
. "${0%/*}/cases.sh"

# probe MANIFEST COMMAND [ARGUMENT]
probe() {
	needs GRAMINE
	run env -C build/compat/gramine "$GRAMINE/bin/gramine-sgx" "$@"
	printed "^$2: ok"
}

case_hello() {
	probe static hello
	printed '^Hello, world'
}

case_threads_files_and_sockets() { probe static threads /plain; }
case_fork() { probe static fork; }
case_threads_with_edmm() { probe edmm threads /plain; }
case_fork_with_edmm() { probe edmm fork; }

case_encrypted_files() {
	probe static store /sealed/compat-secret
	[[ -s /dev/shm/compat-secret ]] || fail 'no file was stored'
	! grep -q 'in plain text' /dev/shm/compat-secret || fail 'the file is not encrypted'
	probe static load /sealed/compat-secret
	# Another MRENCLAVE has another key.
	run bash -c "! env -C build/compat/gramine '$GRAMINE/bin/gramine-sgx' edmm load /sealed/compat-secret"
	printed 'Permission denied'
}

case_quote() {
	probe static quote /plain/compat-quote
	local mrenclave
	mrenclave=$(od -An -v -tx1 -j960 -N32 build/compat/gramine/static.sig | tr -d ' \n')
	run "$NESTEDSGX" verify /run/compat-quote --allow-simulated --measurement "$FIRMWARE_MEASUREMENT" \
		--mrenclave "$mrenclave" --report-data c0de
}

# As OCALLs these would cost two switches each. Timers add some to both runs.
case_reading_the_clock_stays_in_the_enclave() {
	needs GRAMINE
	local readings=200000 start middle end
	start=$(vmpl_switches)
	probe static clock 0
	middle=$(vmpl_switches)
	probe static clock $readings
	end=$(vmpl_switches)
	echo "$((middle - start)) switches without the readings, $((end - middle)) with $readings"
	((end - middle - (middle - start) < readings / 20))
}

main 900 "$1"
