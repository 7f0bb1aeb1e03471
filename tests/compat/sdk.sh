#!/bin/bash
# The samples of Intel's SDK, each built with SGX_MODE=HW in its folder under $SGX_SAMPLES.
# shellcheck source=tests/compat/cases.sh
. "${0%/*}/cases.sh"

enter() {
	needs SGX_SAMPLES
	needs SGX_PSW
	if [[ -d $SGX_SAMPLES && ! -d $SGX_SAMPLES/$1 ]]; then
		echo "$SGX_SAMPLES has no $1"
		exit 77
	fi
	cd "$SGX_SAMPLES/$1"
	export LD_LIBRARY_PATH=$SGX_PSW
}

# sample FOLDER PATTERN...
sample() {
	enter "$1"
	run ./app
	shift
	printed "$@"
}

case_SampleEnclave() { sample SampleEnclave 'executing thread synchronization' 'successfully returned'; }
case_Cxx11SGXDemo() { sample Cxx11SGXDemo 'successfully returned'; }
case_Cxx14SGXDemo() { sample Cxx14SGXDemo 'successfully returned'; }
case_Cxx17SGXDemo() { sample Cxx17SGXDemo 'successfully returned'; }
case_SealUnseal() { sample SealUnseal 'Sealing data succeeded' 'Unseal succeeded'; }
case_SampleEnclavePCL() { sample SampleEnclavePCL 'successfully returned'; }

case_SampleEnclaveGMIPP() {
	sample SampleEnclaveGMIPP 'SM4 - ctr .*PASS' 'successfully returned'
	never_printed FAIL
}

case_PowerTransition() {
	sample PowerTransition 'Thread .*>: [0-9]+'
	never_printed '[Ee]rror|[Ff]ail'
}

case_Switchless() {
	sample Switchless 'switchless\*\* OCall that' 'switchless\*\* ECall that'
	[[ $(grep -c 'Time elapsed' <<<"$output") == 4 ]] || fail 'a benchmark did not end'
}

case_SampleAEXNotify() {
	sample SampleAEXNotify 'We counted [1-9][0-9]* async enclave exits' 'successfully returned'
	local outside
	outside=$(grep -o '.* (calculated outside' <<<"$output" | tail -n 1)
	printed "${outside% (*} .calculated inside"
}

case_LocalAttestation() {
	enter LocalAttestation/bin
	run ./app
	printed 'establish secure channel' 'Succeed to exchange secure message' 'Succeed to close Session'
}

case_SampleCommonLoader() {
	enter SampleCommonLoader
	run ./sample
	printed 'Success!'
}

case_EdmmApiTests() {
	enter EdmmApiTests
	run ./test_mm_api
	printed 'All threads ran successfully' 'All tests pass'
}

main 3600 "$1"
