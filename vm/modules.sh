#!/bin/bash
# modules.sh KERNEL_DIR OUT
# Fills OUT with the modules that the guest needs, unpacked, as /lib/modules/RELEASE would be.
# OUT/boot.list has those that init loads, by group and in order.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

# sev-guest asks for its cipher by name, so no dependency names those modules.
boot=('files overlay configfs' 'snp ghash-generic gcm sev-guest' 'network virtio_net')
on_demand='zram loop fuse tun veth macvlan sch_tbf unix_diag tcp_diag'
# For `nestedsgx bundle install`.
on_demand+=' qemu_fw_cfg'
# CRIU does not start without these. nf_tables asks for its checksum by name.
on_demand+=' udp_diag raw_diag netlink_diag af_packet_diag crc32c_generic nf_tables'

kernel=$1 out=$2
release=$(<"$kernel/release")
root=$out.partial
tree=$root/lib/modules/$release
rm -rf "$root" "$out"
mkdir -p "$tree"
cp "$kernel"/modules/modules.{order,builtin,builtin.modinfo} "$tree"

# Unpacks a module after those that it needs, and prints the path of each that is new.
add() {
    local path needed
    path=$(grep -m 1 "/${1//[-_]/[-_]}\.ko" "$tree/modules.order") || return 0 # built in
    path=${path%.xz}
    [[ -e $tree/$path ]] && return
    mkdir -p "$(dirname "$tree/$path")"
    xz -dc "$kernel/modules/$path.xz" >"$tree/$path"
    for needed in $(modinfo -F depends "$tree/$path" | tr , ' '); do
        add "$needed"
    done
    echo "$path"
}

for line in "${boot[@]}"; do
    for name in ${line#* }; do
        add "$name" | sed "s/^/${line%% *} /"
    done
done >"$tree/boot.list"
for name in $on_demand; do
    add "$name" >/dev/null
done
depmod -b "$root" "$release"
mv "$tree" "$out"
rm -r "$root"
