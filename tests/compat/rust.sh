#!/bin/bash
# The two SGX toolchains for Rust.
# shellcheck source=tests/compat/cases.sh
. "${0%/*}/cases.sh"

# $TEACLAVE_SAMPLE is the bin folder of the built sample hello-rust.
case_teaclave_hello() {
	needs TEACLAVE_SAMPLE
	needs SGX_PSW
	run env -C "$TEACLAVE_SAMPLE" LD_LIBRARY_PATH="$SGX_PSW" ./app
	printed 'This is a normal world string passed into Enclave' 'This is a in-Enclave Rust string' \
		'say_something success'
}

# $FORTANIX_ENCLAVE is an SGXS file that prints "Hello, world!".
case_fortanix_hello() {
	needs FORTANIX_RUNNER
	needs FORTANIX_ENCLAVE
	run "$FORTANIX_RUNNER" "$FORTANIX_ENCLAVE"
	printed '^Hello, world!'
}

main 600 "$1"
