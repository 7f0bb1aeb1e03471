#!/bin/bash
# example.sh PREFIX: runs the example of the installation there, with the checkout and the cache
# hidden, and no environment.
set -euo pipefail

# shellcheck disable=SC2016 # for the inner shell
unshare --mount --map-root-user sh -ec '
    mount -t tmpfs none "$PWD"
    mount -t tmpfs none "${XDG_CACHE_HOME:-$HOME/.cache}/nestedsgx"
    cd "$1"
    exec env -i PATH=/usr/bin:/bin bin/nestedsgx run --new-chip --timeout 300 -- \
        lib/nestedsgx/example/demo.app lib/nestedsgx/example/vault.enclave' sh "$1" </dev/null |
    grep 'refused (the pointer is inside the enclave)'
