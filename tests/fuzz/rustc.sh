#!/bin/bash
# rustc.sh RUSTC ARGUMENT...: adds libFuzzer's counters to our crates and to the parsers that they use.
# Counters in the cryptography would only slow it down.
case ${CARGO_CRATE_NAME-} in
nestedsgx_amd_sp) ;;
nestedsgx_* | der | pem | x509_cert)
    exec "$@" -Cpasses=sancov-module \
        -Cllvm-args=-sanitizer-coverage-{level=3,inline-8bit-counters,pc-table,trace-compares}
    ;;
esac
exec "$@"
