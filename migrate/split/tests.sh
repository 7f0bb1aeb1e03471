#!/bin/bash
# tests.sh PROGRAMS: splits two enclaves of one process, and then mistreats their sub-hosts.
# Each case starts where the one before it ended.
# shellcheck disable=SC2317 # the loop at the end calls the functions
set -uo pipefail
programs=$1
# shellcheck source=migrate/split/sub_hosts.sh
source migrate/split/sub_hosts.sh

# The first book has 5120 pages, and B's EPC 1024. Those from 4096 on are public, and from 4352 zero.
persistence=(--appendonly yes --appendfsync always)

eventually() {
    local deadline=$((SECONDS + 300))
    until "$@"; do
        ((SECONDS < deadline)) || { echo "never true: $*" && return 1; }
        sleep 0.2
    done
}

pagers() {
    on "$here" 'nestedsgx pager list --json' | tee "$folder/pagers"
}

# shows TEXT
shows() {
    pagers >/dev/null && grep -q -e "$1" "$folder/pagers"
}

# Of the first book.
count() {
    pagers | number "$1"
}

# split OPTION...: moves the reader, and leaves the report in $report and the migration's ID in $id.
split() {
    report=$(on "$here" "$(migration --json --spill-file "$folder/sub-hosts" "$@")") || return
    echo "$report"
    id=$(sed -n 's/^nestedsgx: migration \([0-9a-f]*\) of .*/\1/p' "$folder/$here.err")
    here=$((3 - here))
}

# stored_between FIRST END: how many of these pages of the first book the sub-hosts have.
stored_between() {
    { stored 0 "$id-0" && stored 1 "$id-0"; } | awk "\$1 >= $heap + $1 && \$1 < $heap + $2" | wc -l
}

is_empty() {
    [[ -z $(sub_host 0 KEYS "$1")$(sub_host 1 KEYS "$1") ]]
}

# find_copy PAGE: sets $holder, $key and $field.
find_copy() {
    local page=$((heap + $1))
    holder=$((page / 512 % 2)) key=nestedsgx:1:$id-0:$((page / 512))
    field=$(sub_host $holder HKEYS "$key" | grep "^$page:") && [[ $field != *$'\n'* ]]
}

# read_copy PAGE FILE
read_copy() {
    find_copy "$1" && sub_host $holder HGET "$key" "$field" >"$folder/$2" && truncate -s 4096 "$folder/$2"
}

# write_copy PAGE FILE
write_copy() {
    find_copy "$1" && sub_host $holder -x HSET "$key" "$field" <"$folder/$2" >/dev/null
}

# Starts a request that will have to wait.
begin() {
    tell "$1" >"$folder/answer" &
    request=$!
}

is_waiting() {
    [[ ! -s $folder/answer ]]
}

ends_well() {
    eventually test -s "$folder/answer" && wait "$request" && [[ $(<"$folder/answer") == 0 ]]
}

# all_is_right EDITION
all_is_right() {
    succeeds "CHECK 0 0 4096 $1" 'CHECK 0 4096 256 1' 'CHECK 0 4352 768 0'
}

cold_pages_go_straight_to_both_sub_hosts() {
    split --keep 2M || return
    (($(number spilled_pages <<<"$report") > 3800 && $(number bytes_sent <<<"$report") < 6 << 20)) &&
        (($(stored 0 | wc -l) > 1500 && $(stored 1 | wc -l) > 1500))
}

pages_in_use_go_to_the_main_host() {
    succeeds 'HOT 0 0 0' 'CHECK 0 3000 256 1' && (($(stored_between 3000 3256) == 0)) &&
        (($(stored_between 3256 4256) >= 1000 - 256 && $(count fetched) < 64))
}

every_page_is_right_on_an_epc_of_a_fifth_the_size() {
    all_is_right 1 && (($(count fetched) > 3800 && $(count far) > 3000))
}

zero_pages_are_not_stored() {
    succeeds 'CHECK 0 0 2048 1' && (($(count zero) > 0 && $(stored_between 4352 5120) == 0))
}

# Only the pages of the thread itself, such as its stack, are written to.
a_clean_page_is_not_written_twice() {
    local written kept
    written=$(count written) kept=$(number kept <"$folder/pagers")
    succeeds 'CHECK 0 2048 2048 1' && (($(count written) - written < 32)) &&
        (($(number kept <"$folder/pagers") - kept > 1500))
}

has_a_full_backlog() {
    sleep 1
    (($(count backlog) >= 2048))
}

a_full_sub_host_delays_the_enclave_and_does_not_fill_the_main_host() {
    local backlog
    read_copy 100 stale && sub_host 0 CONFIG SET maxmemory 1 && sub_host 1 CONFIG SET maxmemory 1 || return
    begin 'WRITE 0 0 4096 2'
    eventually has_a_full_backlog && eventually shows 'it is full' && backlog=$(count backlog) && is_waiting || return
    sub_host 0 CONFIG SET maxmemory 0 && sub_host 1 CONFIG SET maxmemory 0 &&
        ((backlog <= 2048 + 256)) && ends_well && eventually shows '"backlog": 0,'
}

has_one_copy_of_each() {
    (($(stored_between 0 2048) == 2048))
}

a_page_that_was_written_leaves_no_old_copy() {
    eventually has_one_copy_of_each
}

# The append-only files have all that was ever written, by the source and by the main host.
sub_hosts_see_only_what_the_enclave_has_published() {
    ! grep -rq 'a secret of the enclave' "$folder"/sub-host-? && grep -rq 'a public page' "$folder"/sub-host-?
}

# is_caught PAGE FILE: the enclave waits until the sub-host gives the right copy again.
is_caught() {
    read_copy "$1" good && ! cmp -s "$folder/good" "$folder/$2" && write_copy "$1" "$2" || return
    begin "CHECK 0 $1 1 2"
    eventually shows "altered, stale or misplaced copy of the page at offset $(printf %#x $(((heap + $1) << 12)))" &&
        is_waiting && write_copy "$1" good && ends_well
}

a_stale_page_is_caught() {
    is_caught 100 stale && (($(number refused <"$folder/pagers") > 0))
}

an_altered_page_is_caught() {
    read_copy 200 altered && printf 'altered!' | dd of="$folder/altered" bs=1 seek=999 conv=notrunc &&
        is_caught 200 altered
}

a_swapped_page_is_caught() {
    read_copy 301 other && is_caught 300 other
}

an_altered_public_page_is_caught_too() {
    read_copy 4200 good && cp "$folder/good" "$folder/altered" && grep -q 'a public page' "$folder/good" &&
        printf 'A' | dd of="$folder/altered" conv=notrunc && write_copy 4200 altered || return
    begin 'CHECK 0 4200 1 1'
    eventually shows "copy of the page at offset $(printf %#x $(((heap + 4200) << 12)))" &&
        is_waiting && write_copy 4200 good && ends_well
}

a_sub_host_that_stalls_and_then_crashes_only_delays() {
    find_copy 400 && kill -STOP "${sub_hosts[holder]}" || return
    begin 'CHECK 0 400 100 2'
    sleep 1
    is_waiting && kill -CONT "${sub_hosts[holder]}" && ends_well || return
    find_copy 600 && kill -KILL "${sub_hosts[holder]}" || return
    begin 'CHECK 0 600 100 2'
    eventually shows 'Connection refused' && is_waiting &&
        eventually run_sub_host "$holder" "${persistence[@]}" && ends_well
}

# The first kill comes between a write and its acknowledgement.
a_pager_may_be_killed_at_any_time_and_needs_no_agent() {
    on "$here" "kill \$agent" && sub_host 0 CLIENT PAUSE 600000 WRITE || return
    begin 'WRITE 0 0 2048 2'
    eventually has_a_write_waiting && on "$here" "kill -KILL \$(pgrep -f 'pager work $id-0')" &&
        sub_host 0 CLIENT UNPAUSE && ends_well || return
    on "$here" "kill -KILL \$(pgrep -f 'pager (supervise|work) $id-0')" && eventually shows stopped || return
    begin 'CHECK 0 2048 512 2'
    on "$here" 'nestedsgx pager restart' | grep 'started *1' && ends_well && on "$here" start_agent
}

has_a_write_waiting() {
    [[ $(sub_host 0 INFO clients) == *blocked_clients:[1-9]* ]]
}

passwords_are_in_no_log_and_no_file_that_others_can_read() {
    on "$here" "grep -rlq $password /run/nestedsgx && ! find /run -type f -perm /044 -exec grep -l $password {} + | grep ." &&
        on "$here" "! { cat /run/agent.log; dmesg; nestedsgx pager list; ps -eo args; } | grep '${password%?}[${password: -1}]'"
}

# One page is another's until the pager has said so.
a_split_enclave_moves_again_and_its_old_copies_are_deleted() {
    local old=$id trouble=/run/nestedsgx/pagers/$id-0/fetching
    read_copy 3900 good && write_copy 3900 other &&
        on "$here" "until grep -s misplaced $trouble; do sleep 1; done >$folder/seen &" || return
    { eventually test -s "$folder/seen" && write_copy 3900 good; } &
    split --keep 0 --lost-after 1 --watch 0 --mode post-copy && wait $! && eventually is_empty "*$old*" &&
        (($(stored_between 0 4096) == 4096))
}

a_page_that_is_lost_for_good_ends_its_enclave_alone() {
    sub_host 0 UNLINK "nestedsgx:1:$id-1:0" && [[ $(tell 'CHECK 1 0 64 1') == lost ]] &&
        [[ $(tell 'CHECK 1 0 0 1') == lost ]] && shows '"state": "lost"' &&
        grep 'no longer has the page at offset' "$folder/pagers" &&
        on "$here" "dmesg | grep 'is lost: sub-host 10.0.4.2:${sub_ports[0]} no longer has'" &&
        succeeds 'CHECK 0 0 64 2' && eventually is_empty "*$id-1*"
}

a_gathered_enclave_needs_no_sub_host() {
    on "$here" "nestedsgx pager gather $pid" && is_empty '*' && kill -KILL "${sub_hosts[@]}" && all_is_right 2
}

start_sub_hosts "${persistence[@]}"
LIFETIME=1500 start_split_machines '--epc 16M --memory 512M' '--epc 4M --memory 512M'
start_reader medium.enclave small.enclave && heap=$(tell 'HEAP 0') &&
    succeeds 'PUBLISH 0 4096 256' 'WRITE 0 4352 768 0' 'WRITE 1 0 64 1' 'WRITE 0 0 4352 1' 'HOT 0 3000 256' || exit

passed=0
for name in cold_pages_go_straight_to_both_sub_hosts pages_in_use_go_to_the_main_host \
    every_page_is_right_on_an_epc_of_a_fifth_the_size zero_pages_are_not_stored \
    a_clean_page_is_not_written_twice \
    a_full_sub_host_delays_the_enclave_and_does_not_fill_the_main_host \
    a_page_that_was_written_leaves_no_old_copy sub_hosts_see_only_what_the_enclave_has_published \
    a_stale_page_is_caught an_altered_page_is_caught a_swapped_page_is_caught \
    an_altered_public_page_is_caught_too a_sub_host_that_stalls_and_then_crashes_only_delays \
    a_pager_may_be_killed_at_any_time_and_needs_no_agent \
    passwords_are_in_no_log_and_no_file_that_others_can_read \
    a_split_enclave_moves_again_and_its_old_copies_are_deleted \
    a_page_that_is_lost_for_good_ends_its_enclave_alone a_gathered_enclave_needs_no_sub_host; do
    began=$SECONDS
    if ! "$name" >"$folder/case.log" 2>&1; then
        echo "FAILED  $name"
        cat "$folder/case.log"
        on "$here" 'nestedsgx pager list; tail -n 20 /run/agent.log; dmesg | tail -n 30'
        echo "$passed passed, 1 failed"
        exit 1
    fi
    echo "ok      $name ($((SECONDS - began)) s)"
    [[ -z ${SHOW_OUTPUT-} ]] || cat "$folder/case.log"
    passed=$((passed + 1))
done
echo "$passed passed, 0 failed"
