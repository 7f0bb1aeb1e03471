#!/bin/busybox sh
# shellcheck shell=dash
# The init of uefi.sh's disk.
/bin/busybox --install -s /bin
set -e
trap 'sync; poweroff -f' EXIT
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
insmod /nestedsgx.ko
/nestedsgx fleet load
/demo.app /vault.enclave

if [ -e /sealed ]; then
    /program.app /holder.enclave sign /sealed hello
else
    ip link set lo up
    /program.app /holder.enclave receive 7000 /sealed &
    until netstat -ltn | grep -q :7000; do
        kill -0 $!
        sleep 1
    done
    xargs /server 127.0.0.1 7000 /secret allow-simulated=true </expected
    wait $!
fi
[ "$(cat /sys/devices/system/cpu/online)" = "$(cat /sys/devices/system/cpu/present)" ]
echo "all is well at VMPL$(cat /sys/devices/system/cpu/sev/vmpl) on $(nproc) vCPUs"
