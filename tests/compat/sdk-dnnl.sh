#!/bin/bash
# The sample of Intel's SDK that needs 2.25 GiB of EPC. DNNL_LOG shows how far it has come.
# shellcheck source=tests/compat/samples.sh
. "${0%/*}/samples.sh"

case_SampleDNNL() {
	enter SampleDNNL
	# shellcheck disable=SC2016 # the inner shell expands it
	run bash -o pipefail -c 'stdbuf -oL ./app | tee "$DNNL_LOG"'
	[[ $(grep -Ec 'DNNL: .* passe[ds]$' <<<"$output") == 10 ]] || fail 'not all ten examples passed'
	never_printed 'failed|Error'
}

main 14400 "$1"
