#!/bin/bash
# demo.sh PROGRAMS: moves a key-value server from one simulated machine to another, under load.
set -euo pipefail
programs=$1
# shellcheck source=migrate/demo/machines.sh
source migrate/demo/machines.sh

echo "Booting two simulated machines, A and B, with different chips and one owner..."
start_machines --epc 32M
echo "Starting a key-value server in an enclave on A, and a client that writes to it..."
start_server 1 20000 store.enclave
start_client
sleep 2
command='nestedsgx migrate 20000 --to 10.0.3.2:7447 --close-tcp'
printf '\nA# %s\n' "$command"
on 1 "$command"
printf '\nB# nestedsgx list\n'
on 2 'nestedsgx list'
sleep 2
printf '\nThe client: '
stop_client
echo "(These times are the simulator's, and say nothing about hardware.)"
