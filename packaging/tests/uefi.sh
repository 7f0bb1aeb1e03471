#!/bin/bash
# uefi.sh PARTS KERNEL BUILD [OPTION...]: boots a disk through OVMF on the simulator, where an
# enclave attests and seals a secret. Then it boots the same disk without OVMF, to use the secret.
# The disk is laid out like Debian's cloud images: shim and GRUB on an ESP, and Debian's kernel on
# an ext4 root. PARTS and KERNEL are from vm/setup.sh. The options are for `nestedsgx launch`.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
parts=$1 kernel=$2 work=$3/uefi lib=$3/lib/nestedsgx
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
cp "$NESTEDSGX" "$lib"/{nestedsgx.ko,example/*} "$3"/examples/provision/{holder.enclave,program.app,server} "$root/"
ldd "$root"/{*.app,server,nestedsgx} | grep -o '/[^ ]* (' | tr -d '(' | sort -u | xargs cp -L --parents -t "$root"
install packaging/tests/in-uefi.sh "$root/init"
measured() { "$NESTEDSGX" measure --json "${@:2}" | grep -oP "\"$1\": *\"\K[0-9a-f]+"; }
measurement=$(measured measurement)
echo "measurement=$measurement mrenclave=$(measured mrenclave "$root/holder.enclave")" >"$root/expected"
head -c 32 /dev/urandom >"$root/secret"
arguments='panic=-1 no_timer_check tsc=reliable mitigations=off cryptomgr.notests'
printf '%s\n' "linux /boot/vmlinuz console=ttyS0 nosgx $arguments" 'initrd /boot/initrd.img' boot \
    >"$root/boot/grub/grub.cfg"

cp "$parts/usr/lib/shim/shimx64.efi.signed" "$esp/EFI/BOOT/BOOTX64.EFI"
cp "$parts/usr/lib/grub/x86_64-efi-signed/grubx64.efi.signed" "$esp/EFI/BOOT/grubx64.efi"
printf 'search --label root --set root\nconfigfile /boot/grub/grub.cfg\n' >"$esp/EFI/debian/grub.cfg"

disk=$work/disk.raw
truncate -s 98M "$disk"
sfdisk -q "$disk" <<<$'label: gpt\nstart=33MiB size=64MiB type=L\nstart=1MiB size=32MiB type=U'
mformat -i "$disk@@1M" -T 65536 ::
mcopy -i "$disk@@1M" -s "$esp/EFI" ::
mkfs.ext4 -q -F -L root -E offset=$((33 << 20)) -d "$root" "$disk" 64M

boot() {
    log=$work/$1.log
    timeout 600 "$NESTEDSGX" launch --qemu packaging/tests/simulated-qemu.sh --no-network --disk "$disk" \
        "${@:2}" </dev/null 2>&1 | cat >"$log" || true
}

expect() {
    grep -ai "$1" "$log" || { echo "no '$1' in $log" >&2 && false; }
}

# The simulator has no addresses above 512 GiB, where OVMF would put its 64-bit PCI window.
boot ovmf --ovmf "$parts/usr/share/ovmf/OVMF.fd" \
    --qemu-arg=-fw_cfg --qemu-arg=opt/ovmf/X-PciMmio64Mb,string=0 "${@:4}"
expect 'efi: EFI v.* by .*EDK II'
expect 'the secret is delivered'
expect 'all is well'

boot direct --kernel "$root/boot/vmlinuz" --initrd "$root/boot/initrd.img" --kernel-arg "$arguments" "${@:4}"
expect "$(printf hello | openssl mac -digest SHA256 -macopt "hexkey:$(basenc --base16 "$root/secret")" HMAC)"
expect 'all is well'
