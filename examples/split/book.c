/* Each page of the heap has a heading, and then words that follow from its number and edition. */
#include "book.h"
#include "enclave.h"
#include "enclave_protection.h"

#define WORDS 508

struct page {
	char heading[32];
	uint64_t words[WORDS];
};

static const char secret[32] = "a secret of the enclave", public[32] = "a public page", none[32];
static struct passage published;

static const char *heading(uint64_t number, uint64_t edition)
{
	return !edition ? none : number - published.first < published.count ? public : secret;
}

/* The first word, and the step from each to the next. */
static uint64_t stride(uint64_t number, uint64_t edition)
{
	return edition ? (number << 20 | edition) * 0x9e3779b97f4a7c15 : 0;
}

static void write_page(struct page *page, uint64_t number, uint64_t edition)
{
	uint64_t step = stride(number, edition);

	memcpy(page->heading, heading(number, edition), sizeof(page->heading));
	for (size_t i = 0; i < WORDS; i++)
		page->words[i] = step * (i + 1);
}

static bool is_wrong(const struct page *page, uint64_t number, uint64_t edition)
{
	uint64_t step = stride(number, edition), differences = 0;

	for (size_t i = 0; i < WORDS; i++)
		differences |= page->words[i] ^ step * (i + 1);
	return differences || memcmp(page->heading, heading(number, edition), sizeof(page->heading));
}

/* The secrets go first, so the host gains nothing by choosing the pages. */
static long publish(struct page *pages, struct passage passage)
{
	static bool once;

	if (__atomic_exchange_n(&once, true, __ATOMIC_SEQ_CST))
		return -1;
	published = passage;
	memset(pages, 0, passage.count * sizeof(*pages));
	return enclave_protect(pages, passage.count * sizeof(*pages), ENCLAVE_INTEGRITY_ONLY);
}

long enclave_main(unsigned long function, void *argument)
{
	struct page *pages = (struct page *)enclave_heap();
	uint64_t size = enclave_heap_size() / sizeof(*pages);
	struct passage passage;
	long wrong = 0;

	if (!copy_in(&passage, argument, sizeof(passage)) || passage.first > size ||
	    passage.count > size - passage.first)
		return -1;
	if (function == BOOK_PUBLISH)
		return publish(pages + passage.first, passage);
	for (uint64_t number = passage.first; number < passage.first + passage.count; number++) {
		if (function == BOOK_WRITE)
			write_page(&pages[number], number, passage.edition);
		else if (function == BOOK_CHECK)
			wrong += is_wrong(&pages[number], number, passage.edition);
		else
			(void)*(volatile uint64_t *)pages[number].words;
	}
	return wrong;
}
