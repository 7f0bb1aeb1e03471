#!/bin/bash
# cited-tests.sh PAGE...: fails if a page cites, as `a_name_of_five_words`, a test that does not exist.
set -euo pipefail

status=0
while read -r name; do
    if ! grep -rqw "$name" --include='*.rs' --include='*.c' --include='*.sh' \
        --exclude-dir=target --exclude-dir=build .; then
        echo "no test is named $name" >&2
        status=1
    fi
done < <(grep -ohP '(?<=\x60)[a-z0-9]+(_[a-z0-9]+){4,}(?=\x60)' "$@" | sort -u)
exit "$status"
