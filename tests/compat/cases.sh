# shellcheck shell=bash
# The protocol of run-cases for a script. Each function named case_NAME is a case.

set -euo pipefail

fail() {
	echo "$*"
	exit 1
}

# Skips unless the variable is set. A path that is set and wrong is a failure.
needs() {
	if [[ -z ${!1:-} ]]; then
		echo "$1 is not set"
		exit 77
	fi
}

# Runs a command, which must succeed, and keeps what it prints for `printed`.
run() {
	local status=0
	output=$("$@" 2>&1) || status=$?
	echo "$output"
	((status == 0)) || fail "$1 ended with status $status"
}

# The last command printed a line that matches each pattern.
printed() {
	local pattern
	for pattern; do
		grep -Eq -- "$pattern" <<<"$output" || fail "it did not print: $pattern"
	done
}

never_printed() {
	! grep -Eq -- "$1" <<<"$output" || fail "it printed: $1"
}

# Repeats a command until it succeeds, while the last background job lives.
await() {
	until "$@" &>/dev/null; do
		kill -0 $! || fail 'the server ended'
		sleep 2
	done
}

# The simulator's first counter (docs/simulator.md).
vmpl_switches() {
	perl -e 'open my $port, "+<", "/dev/port" or die "/dev/port: $!";
		sysseek $port, 0x5f0, 0; syswrite $port, chr 0;
		sysseek $port, 0x5f8, 0; sysread $port, my $count, 8;
		print unpack("Q<", $count), "\n"'
}

# main SECONDS ARGUMENT: lists the cases with that time-out, or runs one.
main() {
	if [[ $2 == --list ]]; then
		compgen -A function case_ | sed "s/^case_\(.*\)/\1 $1/"
	else
		"case_$2"
	fi
}
