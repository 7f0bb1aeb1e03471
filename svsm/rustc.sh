#!/bin/bash
# Cargo runs the compiler through this, so that the images do not depend on where their sources
# lie. Paths reach an image in panic messages, and through the `metadata` option, which Cargo
# derives from a package's folder and which decides the names and the order of symbols.
set -eu

[ -n "${CARGO_MANIFEST_DIR:-}" ] || exec "$@"

package=$CARGO_PKG_NAME-$CARGO_PKG_VERSION
command=()
for argument in "$@"; do
    case $argument in
    metadata=*) command+=("metadata=$package") ;;
    *) command+=("$argument") ;;
    esac
done
exec "${command[@]}" --remap-path-prefix "$CARGO_MANIFEST_DIR=$package"
