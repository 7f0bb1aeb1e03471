#!/bin/bash
# What guest.sh expects of a guest that has booted with the packages.
set -euo pipefail
exec > >(sed -u 's/^/in-guest: /' >/dev/console) 2>&1
trap 'echo "line $LINENO failed: $BASH_COMMAND"; journalctl -n 15 -u "nestedsgx*"; sleep 2' ERR
cd /opt
uname -r

# It was launched as a machine of format version 1, whose root has no floor until it rotates.
[[ $(nestedsgx fleet show) == cpusvn*04000000000018db0100000001020304* ]]
[[ $(nestedsgx doctor) == *warning*'fleet rotate'* ]]
nestedsgx fleet rotate
report=$(nestedsgx doctor | tee /dev/stderr)
[[ $report == *VMPL2*'32 MiB'*'seal to 04000000000018db01000000'*"owner $(<owner)"* ]]
[[ $report != *warning* ]]

example=(/usr/lib/nestedsgx/example/{demo.app,vault.enclave})
setpriv --reuid nobody --groups sgx "${example[@]}"
if setpriv --reuid nobody --clear-groups "${example[@]}"; then false; fi
[[ $(stat -c %G /dev/sgx_provision) == sgx_prv ]]

# A request for the quoting target starts the service, which must be able to open the device.
perl -MIO::Socket::UNIX -e '$s = IO::Socket::UNIX->new("/var/run/aesmd/aesm.socket") or die $!;
    print $s pack("V/a", "\x7a\x00"); read($s, $size, 4); exit(unpack("V", $size) < 512)'

# The command of the DaemonSet leaves the cgroup that started it, and serves its probe.
[[ $(systemctl is-enabled nestedsgx-agent || true) == disabled ]]
read -ra agent < <(sed -n '/ command: /,/ args: /p' agent.yaml | tr -d '\n[],"' |
    sed 's/command://; s/args://; s/[$](NODE_IP)/127.0.0.1/g; s/$/\n/')
"${agent[@]}" &
until { exec 3<>/dev/tcp/127.0.0.1/7448; } 2>&-; do
    kill -0 $!
    sleep 1
done
printf 'GET /metrics HTTP/1.1\r\nHost: node\r\n\r\n' >&3
[[ $(cat <&3) == 'HTTP/1.1 200'*nestedsgx_* ]]
grep '\.scope$' "/proc/$!/cgroup"
kill $!
wait $! || true

# The key service starts under its unit's restrictions, and can write its log and its token.
token=(--module /usr/lib/softhsm/libsofthsm2.so --token nestedsgx)
pin=/etc/nestedsgx/keyd.pin
echo 12345678 >$pin
echo "OPTIONS=\"${token[*]}\"" >/etc/default/nestedsgx-keyd
nestedsgx keyd init "${token[@]}" --pin-file $pin --so-pin-file $pin --owner owner.pub \
    --officer owner.pub --output keyd.pub
systemctl start nestedsgx-keyd
until { exec 3<>/dev/tcp/127.0.0.1/7448; } 2>&-; do
    systemctl --quiet is-active nestedsgx-keyd
    sleep 1
done
nestedsgx audit "${token[@]}" --pin-file $pin

# The parts of the driver that differ between kernel series.
build/tests/run-cases --on-host build/tests/sgx/{entry,registers,outside}.app
echo "all is well"
sleep 2
