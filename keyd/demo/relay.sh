#!/bin/bash
# relay.sh FILE: QEMU runs this for each connection that a guest makes to the key service. FILE has
# the service's port on loopback while it runs.
set -e
exec 2>/dev/null
read -r port <"$1"
exec 3<>"/dev/tcp/127.0.0.1/$port"
cat <&0 >&3 &
cat <&3 || true
kill $!
