#!/bin/bash
# The samples of Intel's SDK, each built with SGX_MODE=HW in its folder under $SGX_SAMPLES.
# shellcheck source=tests/compat/samples.sh
. "${0%/*}/samples.sh"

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
	enter PowerTransition
	# Three threads count to 150,000 together, and print each step.
	run bash -o pipefail -c './app | tail -n 20'
	printed 'Thread .*>: 150000$'
	never_printed '[Ee]rror|[Ff]ail'
}

case_Switchless() {
	sample Switchless 'switchless\*\* OCall that' 'switchless\*\* ECall that'
	[[ $(grep -c 'Time elapsed' <<<"$output") == 4 ]] || fail 'a benchmark did not end'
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

# It needs EPID from its first call, and must be told so rather than crash.
case_RemoteAttestation_is_refused() {
	enter RemoteAttestation
	run bash -c "! LD_LIBRARY_PATH='$SGX_PSW:sample_libcrypto' ./app"
	printed 'Error, call sgx_get_extended_epid_group_id fail'
}

case_EdmmApiTests() {
	enter EdmmApiTests
	run ./test_mm_api
	printed 'All threads ran successfully' 'All tests pass'
}

main 3600 "$1"
