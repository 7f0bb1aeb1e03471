/* Every page is written, so that it is mapped like a used one, but stays zero. Steps do nothing. */
#include "kind.h"

static volatile uint64_t *words;
static size_t count;

static void fill(void *heap, size_t bytes)
{
	words = heap;
	count = bytes / sizeof(*words);
	for (size_t i = 0; i < count; i++)
		words[i] = 0;
}

static long step(uint64_t number)
{
	(void)number;
	return 0;
}

static long verify(void)
{
	uint64_t any = 0;

	for (size_t i = 0; i < count; i++)
		any |= words[i];
	return any ? -1 : 0;
}

const struct kind zeros = { "zeros", fill, step, verify };
