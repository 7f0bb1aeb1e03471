#!/bin/bash
# bench.sh PROGRAMS MIB...: for each heap size and mode, moves the key-value server under load once.
set -euo pipefail
programs=$1
shift
# shellcheck source=migrate/tests/cases.sh
source migrate/tests/cases.sh

largest=$(printf '%s\n' "$@" | sort -n | tail -n 1)
LIFETIME=86400
start_machines --epc $((largest + 32))M --memory $((2 * largest + 1024))M
fields='pause_ms criu_ms total_ms pause_bytes criu_bytes bytes_sent enclave_bytes demands'
echo "MiB mode $fields"
for size; do
    pid=$((pid + 1000))
    prepare "store-$size.enclave"
    for mode in ${MODES:-stop-copy pre-copy post-copy hybrid}; do
        with_client move --mode "$mode" >"$folder/move.log" 2>&1 || { cat "$folder/move.log" && exit 1; }
        echo "$size $mode $(for field in $fields; do figure "$field"; done | xargs) ($(<"$folder/client.out"))"
    done
    on "$here" "kill $pid"
done
