#!/bin/bash
# instructions.sh IMAGE: checks that the shipped image has the processor's cryptographic instructions.
# That it uses them is held by the count of instructions for each sealed page (docs/performance.md).
set -euo pipefail

code=$(objdump -D -b binary -m i386:x86-64 -M intel --no-show-raw-insn "$1")
passed=0 failed=0
while IFS=: read -r name pattern; do
    # Data can look like an instruction, but not this often.
    count=$(grep -Ec "[[:space:]]$pattern" <<<"$code" || true)
    echo "$name: $count"
    if ((count >= 16)); then passed=$((passed + 1)); else failed=$((failed + 1)); fi
done <<'END'
AES-NI:v?aesenc +xmm
carry-less multiply:v?pclmul[a-z]+ +xmm
VAES:vaesenc +ymm
wide carry-less multiply:vpclmul[a-z]+ +ymm
SHA-NI:sha256rnds2 +xmm
END
echo "$passed passed, $failed failed"
((failed == 0))
