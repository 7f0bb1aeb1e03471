/*
 * How the kit's two halves talk across EENTER and EEXIT. RDI holds one of the values below, and
 * RSI and RDX hold its operands. At each entry R8 points at OCALL_BYTES of the host's memory.
 */
#ifndef KIT_CONVENTION_H
#define KIT_CONVENTION_H

#define ENTER_CALL 1		/* RSI: the function, RDX: its argument */
#define ENTER_OCALL_RETURN 2	/* RSI: the result */
#define ENTER_EXCEPTION 3

#define EXIT_RETURN 1		/* RSI: the result, or whether the exception was handled */
#define EXIT_OCALL 2		/* RSI: the function, RDX: how many bytes are in the buffer */
#define EXIT_REFUSED 3		/* the entry does not fit the thread's state */

#define OCALL_BYTES 4096

/*
 * A thread's pages, as ../sign/src/layout.rs lays them out: a stack for each SSA frame, each above
 * a guard page, then the TCS, the SSA frames, and the page that FS and GS point at.
 */
#define SSA_FRAMES 3
#define TCS_TO_THREAD ((1 + SSA_FRAMES) * 4096)
#define THREAD_STACK_SPAN 8

#endif
