/* The bare enclave: no runtime and no stack, for tests that look at registers. RDI picks one. */
#ifndef TESTS_BARE_H
#define TESTS_BARE_H

/* Adds 1 to RSI, copies XMM1 to RDX and RSI to XMM2, and touches no memory. */
#define BARE_ECHO 1
/* Put BARE_SECRET in every register and set every flag. Then UD2, or loop for ever. */
#define BARE_FILL_AND_FAULT 2
#define BARE_FILL_AND_LOOP 3
/* Lowers the outside stack pointer in its SSA frame by RSI, then UD2. */
#define BARE_LOWER_STACK 4
/* Loops until AEX-Notify has called it RSI times. Returns the count in RSI. */
#define BARE_COUNT_NOTIFICATIONS 5
/* Three INC RSI, of three bytes each. Returns the address of the first in RDX. */
#define BARE_STEPS 6
/* Returns the FS base in RSI and the GS base in RDX. */
#define BARE_BASES 7

/* It is a canonical address, so it fits the segment bases too. */
#define BARE_SECRET 0x00005ec2e75ec2e7

#endif
