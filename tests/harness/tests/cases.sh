#!/bin/bash
# A test program with one case of each kind. It also stands in for `nestedsgx run`.
case $1 in
run)
    [[ ${BOOT-} != fails ]] || exit 125
    while [[ $1 != -- ]]; do shift; done
    exec "${@:2}"
    ;;
--list) printf '%s\n' passes fails skips 'hangs 1' ends_the_guest passes_again ;;
passes*) ;;
fails) echo "the reason" && exit 1 ;;
skips) echo "nothing to test" && exit 77 ;;
hangs) sleep 600 ;;
ends_the_guest) kill -KILL $PPID ;;
esac
