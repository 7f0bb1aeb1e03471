# shellcheck shell=bash
# In a guest, as root: holds what a network device sends to a rate, with Linux's token bucket.

# hold_link DEVICE MEGABITS_A_SECOND. The bucket lasts one timer tick at 1 Gbit/s, and the queue
# holds all that TCP may have in flight, so nothing is dropped.
hold_link() {
    tc qdisc replace dev "$1" root tbf rate "$2mbit" burst 512kb limit 32mb
}
