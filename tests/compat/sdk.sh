#!/bin/bash
# The samples of Intel's SDK, each built with SGX_MODE=HW in its folder under $SGX_SAMPLES.
# shellcheck source=tests/compat/samples.sh
. "${0%/*}/samples.sh"

case_SampleEnclave() { sample SampleEnclave 'executing thread synchronization' 'successfully returned'; }
case_Cxx11SGXDemo() { sample Cxx11SGXDemo 'successfully returned'; }
case_Cxx14SGXDemo() { sample Cxx14SGXDemo 'successfully returned'; }
case_Cxx17SGXDemo() { sample Cxx17SGXDemo 'successfully returned'; }
case_SealUnseal() { sample SealUnseal 'Sealing data succeeded' 'Unseal succeeded'; }
case_ProtobufSGXDemo() { sample ProtobufSGXDemo '^x.id=101$' 'successfully returned'; }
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

# It ignores what its ECALLs return, so the switches must show that the ordinary calls were made.
case_Switchless() {
	local ordinary=1000000 start switches
	start=$(vmpl_switches)
	sample Switchless 'switchless\*\* OCall that' 'switchless\*\* ECall that'
	[[ $(grep -c 'Time elapsed' <<<"$output") == 4 ]] || fail 'a benchmark did not end'
	switches=$(($(vmpl_switches) - start))
	echo "$switches VMPL switches for $ordinary ordinary calls and as many switchless ones"
	((switches >= 2 * ordinary && switches < 4 * ordinary))
}

printed_a_session() {
	printed 'establish secure channel' 'Succeed to exchange secure message' 'Succeed to close Session'
}

case_LocalAttestation() {
	enter LocalAttestation/bin
	run ./app
	printed_a_session
}

case_LocalAttestation_between_two_processes() {
	enter LocalAttestation/bin
	# The responder serves until it is told to stop.
	./appresponder &
	await grep -q ' 00010000 .*/tmp/UNIX.domain$' /proc/net/unix
	run ./appinitiator
	kill $!
	printed_a_session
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

trust_firmware() {
	export NESTEDSGX_VERIFY_SETTINGS=/run/compat-verify.toml
	printf 'allow-simulated = true\nallow-debug = true\nmeasurement = "%s"\n' "$1" >$NESTEDSGX_VERIFY_SETTINGS
}

# attested_server PORT: starts SampleAttestedTLS's, on our quote libraries. It uses SGX SSL.
attested_server() {
	enter SampleAttestedTLS
	local lib=${NESTEDSGX%/*}/../lib/nestedsgx
	export LD_LIBRARY_PATH=$lib/dcap:$SGX_PSW LD_PRELOAD=$lib/intel-vendor.so
	trust_firmware "$FIRMWARE_MEASUREMENT"
	server/host/tls_server_host server/enc/tls_server_enclave.signed.so "-port:$1" -server-in-loop &
	await listening "$1"
}

listening() { grep -q ":$(printf %04X "$1") 00000000:0000 0A" /proc/net/tcp; }

case_SampleAttestedTLS() {
	local client='non_enc_client/tls_non_enc_client -server:127.0.0.1 -port:12345'
	attested_server 12345
	run bash -c "$client"
	printed 'verifying certificate end' 'Verified: the contents of server payload' ' success$'
	trust_firmware "$(printf %096d 1)"
	run bash -c "! $client"
	printed 'NestedSGX.*measurement' 'Quote Verification Failed'
}

# An enclave verifies through Intel's QvE, and must be told that there is none.
case_SampleAttestedTLS_between_enclaves_is_refused() {
	attested_server 12341
	# Its status is 0 even then.
	run client/host/tls_client_host client/enc/tls_client_enclave.signed.so -server:127.0.0.1 -port:12341
	printed 'there is no quote verification enclave' 'Could not establish a TLS session'
}

# The SDK's memory manager holds a spin lock across its OCALLs. Whenever its holder is preempted, up to
# 49 threads spin through their time slices. So each runs until it blocks, and none waits for a file.
case_EdmmApiTests() {
	enter EdmmApiTests
	ldd test_mm_api | grep -o '/[^ ]*' | xargs cat test_mm_api >/dev/null
	run chrt --fifo 1 taskset 1 ./test_mm_api
	printed 'All threads ran successfully' 'All tests pass'
}

main 3600 "$1"
