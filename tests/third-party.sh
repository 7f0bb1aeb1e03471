#!/bin/bash
# Other people's programs, unchanged, as cases for run-cases.
set -euo pipefail

# The program has no option that picks a test, so this is all sixteen.
kernel_selftests() {
    local log status=0
    log=$(cd "$SELFTESTS" && ./test_sgx 2>&1) || status=$?
    echo "$log"
    ((status == 0))
    grep -qx '# Totals: pass:16 fail:0 xfail:0 xpass:0 skip:0 error:0' <<<"$log"
}

sgx_detect() {
    local log line
    if [[ ! -x ${SGX_DETECT-} ]]; then
        echo "no sgx-detect: run \`make sgx-detect\`, or set SGX_DETECT"
        exit 77
    fi
    log=$("$SGX_DETECT" --plaintext --verbose 2>&1)
    echo "$log"
    # It passes the first only with SGX1.
    for line in '^yes SGX instruction set' 'yes SGX2' 'yes Debug mode' 'yes Production mode$'; do
        grep -Eq "$line" <<<"$log" || { echo "no line matches: $line" && false; }
    done
}

case ${1-} in
--list) printf '%s\n' 'kernel_selftests 900' 'sgx_detect 300' ;;
kernel_selftests | sgx_detect) "$1" ;;
*) echo "usage: $0 --list | CASE" >&2 && exit 2 ;;
esac
