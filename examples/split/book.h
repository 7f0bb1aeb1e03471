/* Between the book, an enclave that can check every byte of its heap, and its reader. */
#ifndef BOOK_H
#define BOOK_H

#include <stdint.h>

/* Each takes a struct passage, and gives -1 if that is not inside the heap. */
enum {
	BOOK_WRITE,
	/* Gives the number of pages that are not of this edition. */
	BOOK_CHECK,
	/* Reads one word of each page. */
	BOOK_TOUCH,
	/* Wipes the pages and marks them as needing integrity only. It works once. */
	BOOK_PUBLISH,
};

/* Pages of the heap. In edition 0 they are zero. */
struct passage {
	uint64_t first, count, edition;
};

#endif
