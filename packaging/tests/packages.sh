#!/bin/bash
# packages.sh PACKAGES: unpacks them, and runs the example where the checkout cannot be seen.
set -euo pipefail
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT

for package in "$1"/*.deb; do
    dpkg-deb --extract "$package" "$root"
done
# Every subcommand has its page and its completions.
for name in $("$root/usr/bin/nestedsgx" help | sed -n '/^Commands:/,/^$/s/^  \([a-z]\+\) .*/\1/p' | grep -vx help); do
    zgrep -q "^\.TH nestedsgx-$name " "$root/usr/share/man/man1/nestedsgx-$name.1.gz"
    for shell in bash-completion zsh fish; do
        grep -rqw "$name" "$root/usr/share/$shell"
    done
done
packaging/tests/example.sh "$root/usr"

# An upgrade or a removal keeps the firmware.
for script in preinst prerm; do
    rm -rf "$root/usr/lib/nestedsgx-firmware"
    dpkg-deb --info "$1"/nestedsgx-firmware_*.deb $script | DPKG_ROOT=$root sh -s upgrade
    cmp "$root/usr/lib/nestedsgx/svsm.igvm" "$root"/usr/lib/nestedsgx-firmware/*.igvm
done

# Only an upgrade from format version 1 notes a CPUSVN, and it replaces nothing that names one.
state=$root/var/lib/nestedsgx
upgrade_guest() {
    dpkg-deb --info "$1"/nestedsgx-guest_*.deb preinst | DPKG_ROOT=$root sh -s upgrade
}
upgrade_guest "$1"
[[ ! -e $state/cpusvn ]]
sed -i 's/^ExecStart=.*/ExecStart=nestedsgx policy load/' "$root/lib/systemd/system/nestedsgx-policy.service"
upgrade_guest "$1"
[[ $(cat "$state"/*) == 00000000000000000000000000000000 ]]
for name in cpusvn keyring fleet; do
    rm "$state"/*
    echo kept >"$state/$name"
    upgrade_guest "$1"
    [[ $(cat "$state"/*) == kept ]]
done
