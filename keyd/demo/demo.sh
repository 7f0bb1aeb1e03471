#!/bin/bash
# demo.sh PROGRAMS: from a blank token to an audited migration, and a restore after a machine's loss.
set -euo pipefail
programs=$1
# shellcheck source=migrate/demo/machines.sh
source migrate/demo/machines.sh
# shellcheck source=keyd/demo/service.sh
source keyd/demo/service.sh

exec 4>&1
say() { echo "  $1" >&4; }
scene() { printf '\n%s\n' "$1"; }
must_fail() { if "$@"; then echo "That should have been refused." >&2 && exit 1; fi; }
count_on() { echo "The enclave counts: $(tell "$1" 20000 next)"; }
migrate=(migrate 20000 --to 10.0.3.2:7447 --key-service "$service" --close-tcp)

scene "Setting up a key service on a blank SoftHSM2 token:"
set_up_service
scene "Booting two simulated machines, A and B, and starting an enclave on A..."
boot_machines --memory 512M --epc 16M
start_counter 1 20000
count_on 1

scene "B attests, but the officer has enrolled only A:"
enrol 1 a
must_fail guest 1 "${migrate[@]}"
scene "With both enrolled, the enclave moves:"
enrol 2 b
guest 1 "${migrate[@]}"
count_on 2

scene "A backup, and an escrow of the sealing keys alone, while it runs on:"
guest 2 backup 20000 --output counter.backup --key-service "$service"
guest 2 backup 20000 --escrow --output counter.escrow --key-service "$service"
count_on 2
scene "B is lost, and the service is killed and started again. A restore on A needs the officer:"
stop 2 KILL
stop 3 KILL
start_service "$softhsm"
must_fail guest 1 restore counter.backup --key-service "$service"
officer release "$(key_of counter.backup)" --to a
guest 1 restore counter.backup --key-service "$service"
count_on 1
scene "That number has come twice, so the enclave's quotes say that it was restored:"
verify_quote 1 20000 | grep -i restored
officer revoke b

scene "All of it is in the log:"
at auditor audit audit.log "${token[@]}"
scene "Without its last record, the log no longer reaches the head that the token holds:"
head -n -1 "$folder/audit.log" >"$folder/cut.log"
must_fail at auditor audit cut.log "${token[@]}" | tail -n 1
