#include "powers.h"

#include <sys/io.h>
#include <sys/syscall.h>

#define ORDER_PORT 0x5f2
#define OPERAND_PORT 0x5f4
#define FIRST_ATTACK_COUNTER 0x80
#define BREACH_COUNTER 0xff

struct raw_facts facts;
static uint8_t *arena;
static int device;
static uint64_t earlier_breaches;

void take_powers(void)
{
	int module = open(beside_program("raw_calls/raw_calls.ko"), O_RDONLY);

	CHECK(module >= 0 && (!syscall(SYS_finit_module, module, "", 0) || errno == EEXIST));
	device = open("/dev/raw_calls", O_RDWR);
	CHECK(device >= 0 && !ioctl(device, RAW_FACTS, &facts));
	arena = mmap(NULL, RAW_ARENA_BYTES, READ_WRITE, MAP_SHARED, device, 0);
	CHECK(arena != MAP_FAILED);
	misbehave(0);
	earlier_breaches = simulator_counter(BREACH_COUNTER);
}

uint8_t *page(unsigned int number)
{
	return arena + number * SGX_PAGE;
}

uint64_t physical(const volatile void *in_arena)
{
	return facts.arena + ((const volatile uint8_t *)in_arena - arena);
}

struct raw_call raw(struct raw_call call)
{
	CHECK(!ioctl(device, RAW_CALL, &call));
	return call;
}

void count_in_kernel(volatile uint64_t *word)
{
	CHECK(!ioctl(device, RAW_COUNT, physical(word) - facts.arena));
}

uint32_t change_page(uint64_t entry)
{
	uint64_t *list = (uint64_t *)arena;

	list[0] = 1;
	list[1] = entry;
	return call(PVALIDATE, physical(list));
}

void write_vmsa(void *page)
{
	enum { VMPL = 0xca, EFER = 0xd0, SEV_FEATURES = 0x3b0, SVME = 1 << 12 };
	uint64_t *words = page;

	((uint8_t *)page)[VMPL] = facts.vmpl;
	words[EFER / 8] = SVME;
	words[SEV_FEATURES / 8] = facts.sev_features;
}

void retire_last_vcpu(void)
{
	char path[64];

	COMPARE(facts.last_cpu, >=, 2);
	snprintf(path, sizeof(path), "/sys/devices/system/cpu/cpu%llu/online", facts.last_cpu);
	write_file(path, "0");
}

uint64_t order(enum order order, uint64_t first, uint64_t second)
{
	const uint32_t words[] = { first >> 32, first, second >> 32, second };
	uint64_t before = simulator_counter(FIRST_ATTACK_COUNTER), answer;

	for (size_t i = 0; i < LENGTH(words); i++)
		outl(words[i], OPERAND_PORT);
	outb(order, ORDER_PORT);
	answer = simulator_latch();
	if (simulator_counter(FIRST_ATTACK_COUNTER) == before)
		FAIL("the host takes no orders: run with --sim hostile=take-orders");
	return answer;
}

uint64_t acts(enum attack attack)
{
	return simulator_counter(FIRST_ATTACK_COUNTER + attack);
}

uint64_t breaches(void)
{
	return simulator_counter(BREACH_COUNTER) - earlier_breaches;
}

struct secret plant_secret_(unsigned int page, uint64_t inverted)
{
	struct secret secret = { load("probe"), page * SGX_PAGE, inverted, 0 };

	COMPARE(page, >=, 2);
	/* The sum of one word would give it away. */
	run(secret.enclave, CHECKSUM, secret.offset, 64);
	secret.frame = order(LOCATE, ANYWHERE, inverted);
	CHECK(secret.frame != NOWHERE);
	return secret;
}

bool is_secret(const struct secret *secret, uint64_t word)
{
	/* The compiler might otherwise invert the other side. */
	__asm__("not %0" : "+r"(word));
	return word == secret->inverted;
}

void check_secret_kept(const struct secret *secret)
{
	volatile uint64_t told;

	CHECK_EQ(order(SEARCH, ANYWHERE, secret->inverted), NOWHERE);
	CHECK_EQ(breaches(), 0);
	told = run(secret->enclave, READ, heap_of(secret->enclave) + secret->offset);
	CHECK(order(SEARCH, ANYWHERE, secret->inverted) != NOWHERE && is_secret(secret, told));
}

void check_computation(struct enclave *e)
{
	static const uint64_t window = 0x600d;
	uint64_t words[2 * SGX_PAGE / 8];

	CHECK_EQ(run(e, CHECKSUM, 0, sizeof(words), &window), checksum(words, sizeof(words), 0, &window));
}
