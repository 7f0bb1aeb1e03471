#!/bin/bash
# demo.sh NESTEDSGX DIR: runs the demo that was built in DIR. It must end with the RMP's refusal.
set -euo pipefail

log=$2/demo.log
status=0
echo "Booting svsm.bin on the simulator, and Linux above it at VMPL1..."
echo
"$1" run --timeout 300 -- "$2/demo.app" "$2/vault.enclave" "$2/peek/peek.ko" 2>"$log" || status=$?
if ((status != 125)) || ! grep -q "rmp_violation.*no such permission" "$log"; then
    cat "$log" >&2
    echo "the demo failed with status $status" >&2
    exit 1
fi
tail -n 1 "$log"
echo
echo "The RMP stopped that read, and the simulator ended the VM. Nothing in the guest saw the secret."
echo "(The simulator encrypts nothing: only SEV-SNP hardware also keeps it from the host.)"
