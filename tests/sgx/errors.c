/* Bad arguments get the errno that Linux's own driver gives. */
#include <sys/personality.h>

#include "growth.h"

#define BAD_POINTER 8

static int create(const struct sgx_secs *secs)
{
	struct sgx_enclave_create create = { (uintptr_t)secs };

	return ioctl(open("/dev/sgx_enclave", O_RDWR), SGX_IOC_ENCLAVE_CREATE, &create);
}

#define WITH(value, change) ({ __typeof__(value) it = value; it.change; it; })
#define CREATE_WITH(change) ({ struct sgx_secs changed = WITH(good, change); create(&changed); })

CASE(create_checks_its_arguments)
{
	struct enclave *e = open_image("bare");
	struct sgx_secs good = WITH(e->secs, base = 1ul << 40);

	CHECK(!create(&good));
	CHECK_ERRNO(create((void *)BAD_POINTER), EFAULT);
	CHECK_ERRNO(ioctl(open(e->device, O_RDWR), SGX_IOC_ENCLAVE_CREATE, BAD_POINTER), EFAULT);
	CHECK_ERRNO(ioctl(open(e->device, O_RDWR), _IO(SGX_MAGIC, 0x7f)), ENOTTY);
	CHECK_ERRNO(CREATE_WITH(size = 3 * SGX_PAGE), EINVAL);
	CHECK_ERRNO(CREATE_WITH(size = 0), EINVAL);
	CHECK_ERRNO(CREATE_WITH(size = SGX_PAGE), EIO);
	CHECK_ERRNO(CREATE_WITH(base += SGX_PAGE), EIO);
	CHECK_ERRNO(CREATE_WITH(base = 1ul << 60), EIO);
	CHECK_ERRNO(CREATE_WITH(miscselect = 1u << 31), EIO);
	CHECK_ERRNO(CREATE_WITH(attributes.flags |= SGX_INIT), EIO);
	CHECK_ERRNO(CREATE_WITH(attributes.flags |= 1ul << 40), EIO);
	CHECK_ERRNO(CREATE_WITH(reserved1[0] = 1), EIO);
	CHECK_ERRNO(CREATE_WITH(configsvn = 1), EIO);

	CHECK(!enclave_create(e));
	CHECK_ERRNO(ioctl(e->fd, SGX_IOC_ENCLAVE_CREATE, &(uint64_t){ (uintptr_t)&good }), EINVAL);
}

CASE(a_small_ssa_frame_or_a_broken_xfrm_is_refused)
{
	struct sgx_secs good = WITH(open_image("bare")->secs, base = 1ul << 40);

	CHECK(!create(&good));
	CHECK_ERRNO(CREATE_WITH(ssa_frame_size = 0), EIO);
	CHECK_ERRNO(CREATE_WITH(attributes.xfrm = 1), EIO);
	CHECK_ERRNO(CREATE_WITH(attributes.xfrm = 5), EIO);
	/* Half of MPX, part of AVX-512, AVX-512 without AVX, half of AMX, and all of AMX in one page. */
	CHECK_ERRNO(CREATE_WITH(attributes.xfrm = 0xf), EIO);
	CHECK_ERRNO(CREATE_WITH(attributes.xfrm = 0x27), EIO);
	CHECK_ERRNO(CREATE_WITH(attributes.xfrm = 0xe3), EIO);
	CHECK_ERRNO(CREATE_WITH(attributes.xfrm = 0x20007), EIO);
	CHECK_ERRNO(CREATE_WITH(attributes.xfrm = 0x60007), EIO);
}

#define IOCTL_WITH(command, change) \
	({ __typeof__(good) changed = WITH(good, change); ioctl(e->fd, command, &changed); })
#define ADD_WITH(change) IOCTL_WITH(SGX_IOC_ENCLAVE_ADD_PAGES, change)
#define ADD_WITH_SECINFO(...)                                               \
	({ struct sgx_secinfo info = { __VA_ARGS__ }; ADD_WITH(secinfo = (uintptr_t)&info); })

CASE(add_pages_checks_its_arguments)
{
	struct enclave *e = open_image("bare");
	struct sgx_secinfo data = { .flags = SGX_REG | SGX_R };
	uint8_t *source = new_memory(3 * SGX_PAGE, MAP_PRIVATE);
	struct sgx_enclave_add_pages good = { (uintptr_t)source, 0, SGX_PAGE, (uintptr_t)&data, 0, 0 };

	e->fd = open(e->device, O_RDWR);
	CHECK_ERRNO(ADD_WITH(count = 0), EINVAL);
	CHECK(!enclave_create(e));
	CHECK_ERRNO(ioctl(e->fd, SGX_IOC_ENCLAVE_ADD_PAGES, BAD_POINTER), EFAULT);
	CHECK_ERRNO(ADD_WITH(src += 8), EINVAL);
	CHECK_ERRNO(ADD_WITH(src = SGX_PAGE), EFAULT);
	CHECK_ERRNO(ADD_WITH(offset = 8), EINVAL);
	CHECK_ERRNO(ADD_WITH(offset = e->secs.size), EINVAL);
	CHECK_ERRNO(ADD_WITH(offset = -SGX_PAGE), EINVAL);
	CHECK_ERRNO(ADD_WITH(length = 0), EINVAL);
	CHECK_ERRNO(ADD_WITH(length = 100), EINVAL);
	CHECK_ERRNO(ADD_WITH(secinfo = BAD_POINTER), EFAULT);
	CHECK_ERRNO(ADD_WITH_SECINFO(.flags = SGX_R), EINVAL);
	CHECK_ERRNO(ADD_WITH_SECINFO(.flags = SGX_TRIM), EINVAL);
	CHECK_ERRNO(ADD_WITH_SECINFO(.flags = SGX_REG | SGX_W), EINVAL);
	CHECK_ERRNO(ADD_WITH_SECINFO(.flags = SGX_TCS | SGX_R), EINVAL);
	CHECK_ERRNO(ADD_WITH_SECINFO(.flags = SGX_REG | SGX_PENDING), EINVAL);
	CHECK_ERRNO(ADD_WITH_SECINFO(.flags = SGX_REG, .reserved[6] = 1), EINVAL);
	memset(source, 0xff, SGX_PAGE);
	CHECK_ERRNO(ADD_WITH_SECINFO(.flags = SGX_TCS), EIO);

	/* A request that meets a page that is already there says how far it got. */
	CHECK(!ADD_WITH(offset = 2 * SGX_PAGE));
	good.length = 3 * SGX_PAGE;
	CHECK_ERRNO(ioctl(e->fd, SGX_IOC_ENCLAVE_ADD_PAGES, &good), EBUSY);
	CHECK_EQ(good.count, 2 * SGX_PAGE);

	e = load("probe");
	CHECK_ERRNO(ADD_WITH(offset = e->image->unused), EINVAL);
}

CASE(init_checks_its_arguments)
{
	struct enclave *e = open_image("bare");

	e->fd = open(e->device, O_RDWR);
	CHECK_ERRNO(enclave_init(e), EINVAL);
	CHECK(!enclave_create(e) && !enclave_add_pages(e));
	CHECK_ERRNO(ioctl(e->fd, SGX_IOC_ENCLAVE_INIT, BAD_POINTER), EFAULT);
	CHECK_ERRNO(ioctl(e->fd, SGX_IOC_ENCLAVE_INIT, &(uint64_t){ BAD_POINTER }), EFAULT);

	/* The vendor */
	e->image->sigstruct.header[16] = 1;
	CHECK_ERRNO(enclave_init(e), EINVAL);
	e->image->sigstruct.header[16] = 0;

	CHECK(!enclave_init(e));
	CHECK_ERRNO(enclave_init(e), EINVAL);
}

CASE(mmap_is_no_more_permissive_than_the_pages)
{
	struct enclave *e = load("probe");
	const int shared = MAP_SHARED | MAP_FIXED;

	CHECK_ERRNO(mmap(e->base, SGX_PAGE, PROT_READ, MAP_PRIVATE | MAP_FIXED, e->fd, 0), EINVAL);
	CHECK_ERRNO(mprotect(e->base, SGX_PAGE, READ_WRITE), EACCES);
	CHECK_ERRNO(mprotect(heap_of(e), SGX_PAGE, PROT_READ | PROT_EXEC), EACCES);
	CHECK_ERRNO(mmap(heap_of(e), SGX_PAGE, PROT_READ | PROT_EXEC, shared, e->fd, 0), EACCES);
	CHECK_ERRNO(mmap(NULL, SGX_PAGE, PROT_READ, MAP_SHARED, e->fd, 0), EACCES);
	personality(READ_IMPLIES_EXEC);
	CHECK_ERRNO(mmap(heap_of(e), SGX_PAGE, PROT_NONE, shared, e->fd, 0), EACCES);
}

#define CHECK_RANGE_ERRORS(command)                                            \
	do {                                                                   \
		CHECK_ERRNO(ioctl(e->fd, command, BAD_POINTER), EFAULT);       \
		CHECK_ERRNO(IOCTL_WITH(command, offset += 8), EINVAL);         \
		CHECK_ERRNO(IOCTL_WITH(command, offset = e->secs.size), EINVAL); \
		CHECK_ERRNO(IOCTL_WITH(command, length = 0), EINVAL);          \
		CHECK_ERRNO(IOCTL_WITH(command, length = -SGX_PAGE), EINVAL);  \
		CHECK_ERRNO(IOCTL_WITH(command, count = 1), EINVAL);           \
		CHECK_ERRNO(IOCTL_WITH(command, offset = e->image->unused), EFAULT); \
	} while (0)

CASE(restrict_permissions_checks_its_arguments)
{
	struct enclave *e = load("probe");
	struct sgx_enclave_restrict_permissions good = { e->image->heap, SGX_PAGE, SGX_R, 0, 0 };

	CHECK_RANGE_ERRORS(SGX_IOC_ENCLAVE_RESTRICT_PERMISSIONS);
	CHECK_ERRNO(IOCTL_WITH(SGX_IOC_ENCLAVE_RESTRICT_PERMISSIONS, result = 1), EINVAL);
	CHECK_ERRNO(restrict_page(e, heap_of(e), SGX_W), EINVAL);
	CHECK_ERRNO(restrict_page(e, heap_of(e), 8), EINVAL);
	CHECK_ERRNO(restrict_page(e, enclave_tcs(e, 0), SGX_R), EINVAL);
}

CASE(modify_types_checks_its_arguments)
{
	struct enclave *e = load("probe");
	struct sgx_enclave_modify_types good = { e->image->heap, SGX_PAGE, SGX_TRIM >> 8, 0, 0 };

	CHECK_RANGE_ERRORS(SGX_IOC_ENCLAVE_MODIFY_TYPES);
	CHECK_ERRNO(IOCTL_WITH(SGX_IOC_ENCLAVE_MODIFY_TYPES, result = 1), EINVAL);
	CHECK_ERRNO(retype_page(e, heap_of(e), SGX_REG), EINVAL);
	CHECK_ERRNO(retype_page(e, heap_of(e), 0x10000), EINVAL);
	CHECK_ERRNO(retype_page(e, enclave_tcs(e, 0), SGX_TCS), EINVAL);
	CHECK_ERRNO(retype_page(e, e->base, SGX_TCS), EPERM);
}

CASE(remove_pages_checks_its_arguments)
{
	struct enclave *e = load("probe");
	struct sgx_enclave_remove_pages good = { e->image->heap, SGX_PAGE, 0 };

	CHECK_RANGE_ERRORS(SGX_IOC_ENCLAVE_REMOVE_PAGES);
}

CASE(nothing_changes_or_enters_before_init)
{
	struct enclave *e = open_image("probe");
	long result;

	CHECK(!enclave_create(e) && !enclave_add_pages(e) && !enclave_map(e));
	CHECK_ERRNO(restrict_page(e, heap_of(e), SGX_R), EINVAL);
	CHECK_ERRNO(retype_page(e, heap_of(e), SGX_TRIM), EINVAL);
	CHECK_ERRNO(remove_page(e, heap_of(e)), EINVAL);
	CHECK_ERRNO(enclave_try_call(e, 0, READ, NULL, &result), EFAULT);
	CHECK_EQ(enclave_fault.leaf, EENTER);
	CHECK_EQ(enclave_fault.vector, VECTOR_GP);
}
