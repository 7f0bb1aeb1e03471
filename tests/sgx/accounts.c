#include "accounts.h"

#include <sys/io.h>

#define COUNTER_INDEX_PORT 0x5f0
#define COUNTER_VALUE_PORT 0x5f8

struct nestedsgx_machine_info machine_info(void)
{
	static int fd = -1;
	struct nestedsgx_machine_info info;

	if (fd < 0)
		fd = open(NESTEDSGX_DEVICE, O_RDWR);
	CHECK(!ioctl(fd, NESTEDSGX_IOC_MACHINE_INFO, &info));
	return info;
}

struct nestedsgx_enclave_info enclave_info(const struct enclave *e)
{
	struct nestedsgx_enclave_info info;

	CHECK(!ioctl(e->fd, NESTEDSGX_IOC_ENCLAVE_INFO, &info));
	return info;
}

struct nestedsgx_machine_info idle_machine(void)
{
	AWAIT(!machine_info().enclaves);

	struct nestedsgx_machine_info info = machine_info();

	CHECK_EQ(info.epc_free, info.epc_pages);
	return info;
}

void check_all_returned(struct nestedsgx_machine_info before)
{
	COMPARE(idle_machine().table_free, >=, before.table_free);
}

uint64_t simulator_latch(void)
{
	return (uint64_t)inl(COUNTER_VALUE_PORT + 4) << 32 | inl(COUNTER_VALUE_PORT);
}

uint64_t simulator_counter(uint8_t index)
{
	CHECK(!ioperm(COUNTER_INDEX_PORT, 16, 1));
	outb(index, COUNTER_INDEX_PORT);
	return simulator_latch();
}

uint64_t vmpl_switches(void)
{
	return simulator_counter(0);
}

int add_zeros(int fd, uint64_t offset, uint64_t length, uint64_t *count)
{
	struct sgx_secinfo secinfo = { .flags = SGX_REG | SGX_R | SGX_W };
	void *zeros = new_memory(length, MAP_PRIVATE);
	struct sgx_enclave_add_pages add = { (uintptr_t)zeros, offset, length, (uintptr_t)&secinfo, 0, 0 };
	int status = ioctl(fd, SGX_IOC_ENCLAVE_ADD_PAGES, &add);

	munmap(zeros, length);
	*count = add.count;
	return status;
}

void add_page_by_page(int fd, struct sgx_enclave_add_pages all)
{
	void *buffer = new_memory(SGX_PAGE, MAP_PRIVATE);

	for (uint64_t at = 0; at < all.length; at += SGX_PAGE) {
		struct sgx_enclave_add_pages one = { (uintptr_t)buffer, all.offset + at, SGX_PAGE,
						     all.secinfo, all.flags, 0 };

		if (all.src)
			memcpy(buffer, (void *)(all.src + at), SGX_PAGE);
		CHECK(!ioctl(fd, SGX_IOC_ENCLAVE_ADD_PAGES, &one));
		CHECK_EQ(one.count, SGX_PAGE);
	}
	munmap(buffer, SGX_PAGE);
}

int create_empty(uint64_t size)
{
	struct sgx_secs secs = { size, 1ul << 45, 1, .attributes = { SGX_MODE64BIT, 3 } };
	struct sgx_enclave_create create = { (uintptr_t)&secs };
	int fd = open("/dev/sgx_enclave", O_RDWR);

	CHECK(fd >= 0);
	if (ioctl(fd, SGX_IOC_ENCLAVE_CREATE, &create)) {
		close(fd);
		return -1;
	}
	return fd;
}
