#!/bin/bash
# run.sh FUZZER TARGET FOLDER SECONDS: fuzzes for that much CPU time, however busy the machine is.
# FOLDER keeps the corpus from run to run, the log, and any input that failed.
set -euo pipefail
fuzzer=$1 target=$2 folder=$3 seconds=$4

mkdir -p "$folder/corpus"
FUZZ_TARGET=$target FUZZ_CORPUS=$folder/corpus "$fuzzer" "$folder/corpus" -artifact_prefix="$folder/" \
    -timeout=300 -report_slow_units=300 -print_final_stats=1 2>"$folder/log" &
engine=$!
trap 'kill $engine 2>/dev/null || true' EXIT
used=0
while ((used < seconds)) && sleep 2 && now=$(ps -o times= -p $engine); do
    used=$now
done
kill -USR1 $engine 2>/dev/null || true
if ! wait $engine; then
    tail -n 30 "$folder/log"
    echo "FAILED  $target. To repeat it: cargo run -p nestedsgx-fuzz $target FILE"
    exit 1
fi
awk -v target="$target" -v used="$used" '
    /INITED/ { seeded = $4 }
    $3 == "cov:" { edges = $4 }
    /number_of_executed_units/ { runs = $2 }
    END { printf "ok      %s: %d runs in %d s of CPU, from %d edges to %d\n", target, runs, used, seeded, edges }
' "$folder/log"
