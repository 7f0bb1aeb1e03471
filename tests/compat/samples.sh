# shellcheck shell=bash
# Running a sample of Intel's SDK.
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
