# shellcheck shell=bash
# In a guest: sees, changes and repeats what a source sends to the agent. relay.c has the details.
: "${programs:?}" "${number:?}"

# start_relay [KIND SCRIPT]
start_relay() {
    [[ -z ${relay-} ]] || { kill "$relay" && wait "$relay"; }
    rm -rf /run/relay
    mkdir /run/relay
    (($# == 0)) || echo "$2" >"/run/relay/$1.sh"
    env -C /run/relay "$PWD/$programs/relay" "10.0.3.$number" &>/run/relay/log &
    relay=$!
    until [[ -e /run/relay/listening.7448 ]]; do
        kill -0 $relay && sleep 0.1 || return
    done
}

# For a script of the relay's: waits until the test makes the file `go`.
# shellcheck disable=SC2034 # the cases use it
hold=': >waiting; until [ -e go ]; do sleep 0.1; done'

await_file() {
    local deadline=$((SECONDS + 300))
    until [[ -e $1 ]]; do
        ((SECONDS < deadline)) && sleep 0.1 || return
    done
}

# replay NUMBER: sends the relay's first connection to that machine's agent, and prints its refusals.
replay() {
    # The agent hangs up at the last frame, which is too large.
    { cat /run/relay/requests.0 && printf '\377%.0s' {1..8}; } |
        openssl s_client -quiet -connect "10.0.3.$1:7447" -CAfile /etc/nestedsgx/ca.crt \
            -cert /etc/nestedsgx/agent.crt -key /etc/nestedsgx/agent.key 2>/dev/null |
        grep -a -o -e '"Err":"[^"]*"' -e '"pid":[0-9]*' | uniq
}

# spoil_heap ENCLAVE PERL: a script that runs PERL on $page and $offset of each page of the heap.
spoil_heap() {
    local heap size
    read -r heap size < <(od -An -tu8 -j16 -N16 "$1")
    cat <<EOF
perl -0777 -i -pe 'for (\$at = 0; \$at < length; \$at += 40 + \$size) {
    (\$offset, \$form) = unpack "QQ", substr \$_, \$at, 16;
    \$size = \$form & 4 ? 0 : 4096;
    (\$heap, \$heap_size) = ($heap, $size);
    next if \$offset < \$heap || \$offset >= \$heap + \$heap_size;
    \$page = substr \$_, \$at + 40, \$size;
    $2;
    substr(\$_, \$at, 8) = pack "Q", \$offset;
    substr(\$_, \$at + 40, \$size) = \$page;
}' "\$1"
EOF
}

# Until `umount /usr/sbin/criu`, CRIU warns as it does if its buffer for registers is too small.
shrink_criu() {
    cp /usr/sbin/criu /run/real-criu
    printf '%s\n' '#!/bin/sh' 'exec /run/real-criu "$@"' |
        sed "1a echo 'Warn  (cpu.c:135): cpu: fpu: max xsave frame exceed xsave_struct (11008 512)' >&2" >/run/criu-mock
    chmod +x /run/criu-mock
    grep -q 'fpu: max xsave frame exceed xsave_struct (%u %u)' /run/real-criu &&
        mount --bind /run/criu-mock /usr/sbin/criu
}
