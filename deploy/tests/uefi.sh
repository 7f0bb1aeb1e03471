#!/bin/bash
# uefi.sh PARTS KERNEL WORK [OPTION...]: boots a disk through OVMF on the simulator, and runs the
# example enclave from it. The disk is laid out like Debian's cloud images: shim and GRUB on an ESP,
# and Debian's kernel on an ext4 root. PARTS and KERNEL are from vm/setup.sh. The options are for
# `nestedsgx launch`.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
parts=$1 kernel=$2 work=$3 lib=${NESTEDSGX%/*}/../lib/nestedsgx
root=$work/root initramfs=$work/initramfs esp=$work/esp
rm -rf "$work"
mkdir -p "$root"/{bin,boot/grub,dev,proc,sys} "$initramfs"/{bin,dev,root} "$esp"/EFI/{BOOT,debian}

modules='virtio_blk crc16 crc32c_generic mbcache jbd2 ext4'
for name in $modules; do
    find "$kernel/modules/" -name "$name.ko.xz" -exec xz -dc {} + >"$initramfs/$name.ko"
done
cp "$parts/usr/bin/busybox" "$initramfs/bin/"
install /dev/stdin "$initramfs/init" <<EOF
#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev
for name in $modules; do insmod /\$name.ko; done
mount -t ext4 /dev/vda1 /root && exec switch_root /root /init
EOF
(cd "$initramfs" && find . | cpio --quiet -o -H newc) >"$root/boot/initrd.img"

cp "$kernel/vmlinuz" "$root/boot/"
cp "$parts/usr/bin/busybox" "$root/bin/"
cp "$lib"/{nestedsgx.ko,example/*} "$root/"
ldd "$lib/example/demo.app" | grep -o '/[^ ]*' | xargs cp -L --parents -t "$root"
install /dev/stdin "$root/init" <<'EOF'
#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev && mount -t proc proc /proc && mount -t sysfs sys /sys &&
    test -d /sys/firmware/efi/efivars && insmod /nestedsgx.ko && /demo.app /vault.enclave &&
    echo "all is well at VMPL$(cat /sys/devices/system/cpu/sev/vmpl) on $(nproc) of $(cat /sys/devices/system/cpu/present)"
poweroff -f
EOF
cat >"$root/boot/grub/grub.cfg" <<'EOF'
linux /boot/vmlinuz console=ttyS0 nosgx panic=-1 no_timer_check tsc=reliable mitigations=off cryptomgr.notests
initrd /boot/initrd.img
boot
EOF

cp "$parts/usr/lib/shim/shimx64.efi.signed" "$esp/EFI/BOOT/BOOTX64.EFI"
cp "$parts/usr/lib/grub/x86_64-efi-signed/grubx64.efi.signed" "$esp/EFI/BOOT/grubx64.efi"
printf 'search --label root --set root\nconfigfile /boot/grub/grub.cfg\n' >"$esp/EFI/debian/grub.cfg"

disk=$work/disk.raw
truncate -s 98M "$disk"
sfdisk -q "$disk" <<<$'label: gpt\nstart=33MiB size=64MiB type=L\nstart=1MiB size=32MiB type=U'
mformat -i "$disk@@1M" -T 65536 ::
mcopy -i "$disk@@1M" -s "$esp/EFI" ::
mkfs.ext4 -q -F -L root -E offset=$((33 << 20)) -d "$root" "$disk" 64M

# The simulator has no addresses above 512 GiB, where OVMF would put its 64-bit PCI window.
timeout 600 "$NESTEDSGX" launch --qemu deploy/tests/simulated-qemu.sh --no-network \
    --memory 512M --epc 32M --ovmf "$parts/usr/share/ovmf/OVMF.fd" --disk "$disk" \
    --qemu-arg=-fw_cfg --qemu-arg=opt/ovmf/X-PciMmio64Mb,string=0 "${@:4}" \
    </dev/null 2>&1 | cat >"$work/console.log" || true

measurement=$("$NESTEDSGX" measure | grep -Eo '[0-9a-f]{96}')
for expected in "launch.*$measurement" 'efi: EFI v.* by .*EDK II' 'all is well at VMPL[1-3] ' poweroff; do
    grep -a "$expected" "$work/console.log" || { echo "no '$expected' in $work/console.log" >&2 && false; }
done
