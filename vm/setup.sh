#!/bin/bash
# Set-up on Debian 12. Each step does nothing if its work is done.
#
#   packages NAME...    installs those that are missing: the only step that needs root
#   rust DIR            if PATH has no Rust that is new enough, links Debian's into DIR
#   kernel DIR          unpacks the guest's kernel, modules and headers into DIR
#   kernel-source DIR   unpacks what the kernel's selftests need into DIR
#   uefi DIR            unpacks OVMF, shim, GRUB and BusyBox from later Debian releases into DIR
#
# Kernel packages are only ever downloaded and unpacked, never installed.
set -euo pipefail

series=6.12
sources=()

fail() {
    echo "set-up: $*" >&2
    exit 1
}

packages() {
    local name missing=() sudo=()
    command -v dpkg-query >/dev/null || fail "this needs Debian 12 (a container will do)"
    for name; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$name" 2>/dev/null) == installed* ]] ||
            missing+=("$name")
    done
    ((${#missing[@]})) || return 0
    # Inside `cargo install`, nobody expects a change to the system or sees sudo's prompt.
    [[ ${SETUP_INSTALLS-} != no ]] || fail "as root, run: apt-get install ${missing[*]}"
    if ((EUID != 0)); then
        command -v sudo >/dev/null || fail "as root, run: apt-get install ${missing[*]}"
        sudo=(sudo)
    fi
    echo "set-up: installing ${missing[*]}"
    # A broken source that has nothing of ours must not stop us. The install fails if it matters.
    "${sudo[@]}" apt-get -qq update || true
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 \
        install --no-install-recommends "${missing[@]}"
}

rust_is_usable() {
    local needed found
    needed=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$(dirname "$0")/../Cargo.toml")
    found=$(rustc --version 2>/dev/null | cut -d ' ' -f 2) &&
        printf '%s\n' "$needed" "$found" | sort --check=quiet --version-sort &&
        cargo clippy --version >/dev/null 2>&1 && cargo fmt --version >/dev/null 2>&1
}

rust() {
    rust_is_usable && return
    packages rustc-web cargo-web rust-web-clippy rustfmt-web
    mkdir -p "$1"
    ln -sf /usr/bin/{cargo,cargo-clippy,cargo-fmt,clippy-driver,rustc,rustdoc,rustfmt} "$1"
}

# Runs apt-get or apt-cache on package lists of our own, which are fresh and need no root.
private() {
    "$1" -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work/cache" \
        -o APT::Sandbox::User="$(id -un)" "${sources[@]}" "${@:2}"
}

# Prints the packages that $1 depends on whose names match $2.
dependencies() {
    private apt-cache depends "$1" | awk -v name="$2" '$1 == "Depends:" && $2 ~ name { print $2 }' |
        grep . || fail "apt has no $1: it is in Debian 12's security archive (bookworm-security)"
}

unpack() {
    local deb
    echo "set-up: unpacking $*"
    private apt-get -qq download "$@"
    for deb in ./*.deb; do
        dpkg-deb -x "$deb" root
    done
}

fill_kernel() {
    local image release parts
    image=$(dependencies "linux-image-$series-amd64" ^linux-image-)
    release=${image#linux-image-}
    parts=$(dependencies "linux-headers-$release" '^linux-(headers|kbuild)-')
    mapfile -t parts <<<"$parts"
    unpack "$image" "linux-headers-$release" "${parts[@]}"
    mv root out
    echo "$release" >out/release
    ln -s "boot/vmlinuz-$release" out/vmlinuz
    ln -s "boot/config-$release" out/config
    ln -s "usr/src/linux-headers-$release" out/headers
    ln -sr "$(find out -type d -path "*/lib/modules/$release")" out/modules
    # Debian's stub names the common headers by the place where they would be installed.
    sed -i "s|/usr/src/|$1/usr/src/|" out/headers/Makefile
}

fill_kernel_source() {
    unpack "linux-source-$series"
    mkdir out
    tar -xf "root/usr/src/linux-source-$series.tar.xz" -C out --strip-components=1 --no-same-owner \
        "linux-source-$series"/{Makefile,arch/x86/include,include,scripts,tools}
}

# Debian 13's OVMF is too old: see docs/firmware.md.
fill_uefi() {
    local archive='[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian'
    printf "deb $archive %s main\n" trixie forky >sources.list
    sources=(-o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=-)
    private apt-get -qq update
    unpack ovmf-generic/forky {shim-signed,grub-efi-amd64-signed,busybox-static}/trixie
    mv root out
}

# Has the function $2 fill out/, which then becomes $1: whole, or not at all.
cached() {
    local dir
    dir=$(realpath -m "$1")
    [[ -d $dir ]] && return
    mkdir -p "$(dirname "$dir")"
    exec 9>"$dir.lock"
    flock 9
    [[ -d $dir ]] && return
    work=$dir.partial
    rm -rf "$work"
    trap 'rm -rf "$work"' EXIT
    mkdir -p "$work/lists/partial" "$work/cache/archives/partial"
    cd "$work"
    private apt-get -qq update || true
    "$2" "$dir"
    mv out "$dir"
}

case ${1-} in
packages | rust) "$@" ;;
kernel) cached "$2" fill_kernel ;;
kernel-source) cached "$2" fill_kernel_source ;;
uefi) cached "$2" fill_uefi ;;
*) fail "usage: $0 packages NAME... | rust DIR | kernel DIR | kernel-source DIR | uefi DIR" ;;
esac
