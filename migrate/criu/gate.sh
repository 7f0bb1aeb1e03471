#!/bin/sh
# CRIU's action script. It holds a finished dump or restore until the migration is decided.
set -eu
cd "$NESTEDSGX_JOURNAL"

case $CRTOOLS_SCRIPT_ACTION in
pre-dump | pre-restore)
    : >began
    ;;
post-dump | pre-resume)
    exec 3<>verdict
    : >held
    read -r status <&3
    exit "$status"
    ;;
post-resume)
    : >running
    ;;
esac
