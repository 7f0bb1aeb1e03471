#!/bin/bash
# guest.sh PACKAGES WORK: follows docs/hardware.md on the simulator. It installs the packages in a
# Debian 13, where DKMS builds the driver for each kernel series on offer (or those in SERIES),
# and boots the newest from its disk with `nestedsgx launch`. WORK/root is kept for the next run.
set -euo pipefail
packages=$1 work=$2 root=$2/root
((EUID == 0)) || { echo "SKIP: making a Debian system takes root" && exit; }

inside() {
    unshare --mount --pid --fork --mount-proc="$root/proc" chroot "$root" \
        env -i PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive "$@"
}

add() {
    inside apt-get -qq install --no-install-recommends -t trixie-backports "$@"
}

# The newest release of each series that has both an image and headers.
releases() {
    inside apt-cache pkgnames linux- | sed -En 's/^linux-(image|headers)-([0-9].*-cloud-amd64)$/\2/p' |
        sort -V | uniq -d | awk -F . '{ newest[$1 "." $2] = $0 } END { for (s in newest) print newest[s] }' |
        sort -V | grep -E "^(${SERIES:-.*})\."
}

if [[ ! -d $root ]]; then
    mkdir -p "$work" && rm -rf "$root.partial"
    mirror='deb http://deb.debian.org/debian'
    mmdebstrap --quiet --variant=apt --dpkgopt=force-unsafe-io --skip=cleanup/apt/lists \
        --include=systemd-sysv,udev,dkms,gcc,initramfs-tools,zstd trixie "$root.partial" \
        "$mirror trixie main" "$mirror trixie-backports main"
    mv "$root.partial" "$root"
fi
mapfile -t releases < <(releases)
newest=${releases[-1]}
add criu softhsm2 "linux-image-$newest" "${releases[@]/#/linux-headers-}"
rm -rf "$root/opt" && mkdir -p "$root/opt/build" "$root/etc/nestedsgx"
cp "$packages"/nestedsgx{,-dkms,-guest}_*.deb "$root/opt/"
(cd "$root" && printf '/%s\n' opt/*.deb) | { mapfile -t files && add --reinstall "${files[@]}"; }
for release in "${releases[@]}"; do
    inside dkms status -m nestedsgx -k "$release" | grep ': installed'
done

rm -rf "$work"/{owner.pem,disk*}
"$NESTEDSGX" policy keygen "$work/owner.pem" >"$root/opt/owner"
"$NESTEDSGX" policy new >"$work/policy.toml"
"$NESTEDSGX" policy sign "$work/policy.toml" --key "$work/owner.pem" -o "$root/etc/nestedsgx/policy"
"$NESTEDSGX" measure --id-block "$work/release.id" --key "$work/owner.pem" --guest-svn 1
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=node 2>/dev/null \
    -keyout "$root/etc/nestedsgx/agent.key" -out "$root/etc/nestedsgx/agent.crt"
for name in ca keyd keyd-clients; do cp "$root"/etc/nestedsgx/{agent,$name}.crt; done
cp "$root"/etc/nestedsgx/{agent,keyd}.key
openssl pkey -in "$work/owner.pem" -pubout -out "$root/opt/owner.pub"
cp packaging/tests/in-guest.sh packaging/kubernetes/agent.yaml "$root/opt/"
cp -R --parents build/tests/{run-cases,sgx,enclaves/{probe,small,bare,notify}.enclave} "$root/opt/"
mkfs.ext4 -q -d "$root" "$work/disk, raw" 4G

# The CPUSVN is beyond the machine's unless the ID block, with its GUEST_SVN of 1, is in force.
timeout 1800 "$NESTEDSGX" launch --qemu packaging/tests/simulated-qemu.sh --no-network --cpus 1 \
    --memory 768M --epc 32M --disk "$work/disk, raw" \
    --kernel "$root/boot/vmlinuz-$newest" --initrd "$root/boot/initrd.img-$newest" \
    --policy "$root/etc/nestedsgx/policy" --id-block "$work/release.id" \
    --cpusvn 04000000000018db0100000001020304 \
    --kernel-arg 'root=/dev/vda rw panic=-1 no_timer_check tsc=reliable mitigations=off cryptomgr.notests' \
    --kernel-arg 'systemd.run=/opt/in-guest.sh systemd.wants=basic.target systemd.default_timeout_start_sec=600' \
    --kernel-arg 'systemd.run_success_action=poweroff-force systemd.run_failure_action=poweroff-force' \
    </dev/null 2>&1 | tee "$work/console.log" | grep -a 'in-guest' || true
grep -aq 'in-guest.*all is well' "$work/console.log" || { echo "see $work/console.log" >&2 && false; }
