#!/bin/bash
# evacuate.sh PROGRAMS: empties a machine that has two servers, and a third with mounts of its own.
set -euo pipefail
programs=$1
# shellcheck source=migrate/demo/machines.sh
source migrate/demo/machines.sh

# evacuate STATUS OUTCOMES OPTION...
evacuate() {
    local report status=0
    report=$(on 1 "nestedsgx evacuate --json ${*:3}") || status=$?
    echo "$report"
    [[ $status == "$1" && $(sed -n 's/.*"outcome": "\(.*\)".*/\1/p' <<<"$report" | xargs) == "$2" ]]
}

# await_enclaves COUNT
await_enclaves() {
    on 1 "until (( \$(nestedsgx list | grep -cE 'debug|production') == $1 )); do sleep 1; done; sleep 2"
}

start_machines --memory 512M --epc 16M
start_server 1 20000 small.enclave
ask 1 'SET 1 4711'
on 1 "start_program 21000 $programs/server.app $programs/small.enclave 7001"
await_enclaves 2
on 1 "start_program 22000 unshare --mount $programs/server.app $programs/small.enclave 7002"
await_enclaves 3

evacuate 1 'failed failed container' --to 10.0.3.2:7447 -- --ca "$folder/1.key"
[[ $(ask 1 'GET 1') == 4711 ]]
evacuate 1 'moved moved container' --to 10.0.3.2:7447 -- --close-tcp
evacuate 0 container --to 10.0.3.2:7447 --leave-containers
[[ $(ask 2 'GET 1') == 4711 ]]
on 2 'kill -0 20000 21000'
on 1 'kill -0 22000'

# An orphan stays behind when the leader of its session moves.
server="$programs/server.app $programs/small.enclave"
on 1 "start_program 23000 sh -c '($server 7003 &); exec $server 7004'"
await_enclaves 3
evacuate 1 'container unowned' --to 10.0.3.2:7447 --leave-containers -- --close-tcp
on 2 'kill -0 23000'
