#!/bin/bash
# Prints the size of what runs at VMPL0. Run it from the top of the checkout.
set -euo pipefail

# Up to a file's own tests, with no blank line and no comment.
# shellcheck disable=SC2016
code() {
    find "$1" -name tests -prune -o \( -name '*.rs' -o -name '*.s' \) -print0 \
        | xargs -0 awk 'FNR == 1 { tests = 0 } /^mod tests \{/ { tests = 1 } !tests && NF && $1 !~ /^\/\//'
}

printf '%-24s %6s %14s\n' folder lines 'unsafe blocks'
for folder in abi/src attest/core/src monitor/src svsm/{src,core/src,ghcb/src,guest-message/src}; do
    printf '%-24s %6d %14d\n' "$folder" "$(code "$folder" | wc -l)" \
        "$(code "$folder" | grep -c 'unsafe {' || true)"
done | awk '{ print; lines += $2; blocks += $3 } END { printf "%-24s %6d %14d\n", "in all", lines, blocks }'
echo "published crates: $(cargo tree --locked --manifest-path svsm/Cargo.toml -p nestedsgx-svsm \
    --edges normal,no-proc-macro --prefix none --format '{p}' | grep -v nestedsgx | cut -d' ' -f1,2 | sort -u | wc -l)"
