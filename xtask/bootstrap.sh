#!/bin/bash
# packages NAME...  installs the Debian packages that are missing: the only step that needs root.
# rust DIR          if PATH has no Rust that is new enough, links Debian's into DIR.
set -euo pipefail

fail() {
    echo "set-up: $*" >&2
    exit 1
}

packages() {
    local name missing=() sudo=()
    command -v dpkg-query >/dev/null || fail "this needs Debian 12 or 13 (a container will do)"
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
        install --no-install-recommends "${missing[@]}" >/dev/null
}

rust_is_usable() {
    local needed found
    needed=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$(dirname "$0")/../Cargo.toml")
    found=$(rustc --version 2>/dev/null | cut -d ' ' -f 2) &&
        printf '%s\n' "$needed" "$found" | sort --check=quiet --version-sort &&
        cargo clippy --version >/dev/null 2>&1 && cargo fmt --version >/dev/null 2>&1
}

rust() {
    packages ca-certificates gcc libc6-dev
    rust_is_usable && return
    packages rustc-web cargo-web rust-web-clippy rustfmt-web
    mkdir -p "$1"
    ln -sf /usr/bin/{cargo,cargo-clippy,cargo-fmt,clippy-driver,rustc,rustdoc,rustfmt} "$1"
}

case ${1-} in
packages | rust) "$@" ;;
*) fail "usage: $0 packages NAME... | rust DIR" ;;
esac
