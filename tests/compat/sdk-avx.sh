#!/bin/bash
# The sample of Intel's SDK that needs `--sim xsavec=on`, which would slow the others' calls.
# shellcheck source=tests/compat/samples.sh
. "${0%/*}/samples.sh"

case_SampleAEXNotify() {
	sample SampleAEXNotify 'We counted [1-9][0-9]* async enclave exits' 'successfully returned'
	local outside
	outside=$(grep -o '.* (calculated outside' <<<"$output" | tail -n 1)
	printed "${outside% (*} .calculated inside"
}

main 3600 "$1"
