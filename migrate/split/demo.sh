#!/bin/bash
# demo.sh PROGRAMS: moves an enclave of 512 MiB to a machine that has room for a quarter of it.
set -euo pipefail
programs=$1
# shellcheck source=migrate/split/sub_hosts.sh
source migrate/split/sub_hosts.sh

pages=$((512 << 8)) hot=$((16 << 8))

show() {
    printf '\n%s# %s\n' "$(tr 12 AB <<<"$here")" "$1"
    on "$here" "$1"
}

show_sub_hosts() {
    echo "The sub-hosts hold $(($(stored 0 | wc -l) >> 8)) and $(($(stored 1 | wc -l) >> 8)) MiB."
}

echo "Starting two Redis servers, and booting two simulated machines:"
echo "A has an EPC of 576 MiB. B has one of 128 MiB, and 384 MiB of other memory."
start_sub_hosts --appendonly yes
LIFETIME=7200 start_split_machines '--epc 576M --memory 1G' '--epc 128M --memory 512M'
echo "An enclave on A fills 512 MiB with secrets, and keeps using 16 MiB of them..."
start_reader large.enclave
succeeds "WRITE 0 0 $pages 1" "HOT 0 $((pages / 2)) $hot"

show "$(migration --spill-file "$folder/sub-hosts")"
here=2
show 'nestedsgx pager list'
show_sub_hosts

printf '\nThe enclave, now on B, changes 16 MiB, and then checks every byte of its memory...\n'
succeeds 'HOT 0 0 0' "WRITE 0 $((pages - hot)) $hot 2" "CHECK 0 0 $((pages - hot)) 1" \
    "CHECK 0 $((pages - hot)) $hot 2"
echo "All $pages pages are right."
show 'nestedsgx list'
show 'nestedsgx pager list'

show "kill $pid"
on 2 'while nestedsgx pager list | grep -q .; do sleep 0.5; done'
show_sub_hosts
echo "(These times are the simulator's, and say nothing about hardware.)"
