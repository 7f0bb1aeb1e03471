/* A guest that checks the simulator against the manuals. It shares nothing with either side. */
#include <stdbool.h>
#include <stdint.h>

typedef uint64_t u64;
typedef uint32_t u32;
typedef uint8_t u8;
typedef void action(void);

#define PAGE 0x1000ul
#define LARGE 0x200000ul
#define GIB (1ul << 30)
#define PAGE_ALIGNED __attribute__((aligned(4096)))
#define AT(type, address) (*(volatile type *)(address))

/* Linear addresses: the first GiB is private, the second is the same memory without the C-bit. */
#define SHARED(gpa) ((u64)(gpa) + GIB)
/* Mapped by `window`, 4 KiB at a time. */
#define WINDOW (2 * GIB)

enum { DB = 1, BP = 3, UD = 6, GP = 13, PF = 14, HV = 28, VC = 29, NO_FAULT = -1 };
enum { PRIVATE = 1, MAKE_SHARED = 2 };
enum { FAIL_INPUT = 1, FAIL_PERMISSION, FAIL_INUSE, FAIL_SIZEMISMATCH = 6, UNCHANGED = 0x100 };
enum { RAX = 0x1f8, RCX = 0x308, RDX = 0x310, RBX = 0x318, INFO2 = 0x3a0, SCRATCH = 0x3a8 };
enum { READ = 1, WRITE = 2, EXECUTE_USER = 4, ALL = 15, IS_VMSA = 0x100 };

#define GHCB_GPA 0x100000ul
#define GHCB(field) AT(u64, SHARED(GHCB_GPA) + (field))

struct fault {
	long vector;
	u64 code, rip, cs;
};

extern volatile struct fault fault;
extern volatile u64 hv_count;
extern u64 c_bit, window[512];
extern u8 secrets[], cpuid_page[], parameters[];

/* entry.S */
void attempt(action *what);
void in_ring_3(action *what);

/* machine.c */
void set_up(void);
u64 read_msr(u32 msr);
u64 msr_request(u64 request);
void ghcb_set(u32 field, u64 value);
u64 ghcb_request(u64 code, u64 info1, u64 info2);
u64 host_write_msr(u32 msr, u64 value);
u64 change_state(u64 gpa, bool large, u64 operation);
u64 pvalidate(u64 address, u64 large, u64 validate);
u64 rmpadjust(u64 address, u64 large, u64 vmpl, u64 rights);
void accept(u64 gpa);
void make_vmsa(u64 gpa, u8 vmpl, action *entry);
u64 create_vcpu(u64 gpa, u64 apic_id, u64 vmpl, bool now);
void start_vmpl1(void);
void at_vmpl1(action *what);
u64 counter(u8 index);
void report(const char *name, u64 value);
void expect(const char *name, u64 got, u64 wanted);
void expect_fault(const char *name, long vector, u64 code);

#define VMPL1_VMSA 0x101000ul
