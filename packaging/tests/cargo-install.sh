#!/bin/bash
# cargo-install.sh [OPTION...]: installs the last commit as a user would, and runs the example.
set -euo pipefail
top=$(mktemp -d)
trap 'rm -rf "$top"' EXIT

git clone --quiet . "$top/repository"
cargo install --locked --git "file://$top/repository" --root "$top/prefix" "$@" nestedsgx
# Cargo's own copy goes too.
rm -rf "$top/repository"
for copy in "${CARGO_HOME:-$HOME/.cargo}"/git/db/repository-*; do
    ! grep -qF "$top/repository" "$copy/FETCH_HEAD" || rm -rf "$copy" "${copy/\/db\//\/checkouts\/}"
done
packaging/tests/example.sh "$top/prefix"
