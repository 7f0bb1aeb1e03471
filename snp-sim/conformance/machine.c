/* The guest's means of talking to the processor and the host. */
#include "guest.h"

extern u64 gdt[], top_table[], pointer_table[];
extern u8 gates[], image_start[], image_end[];

volatile struct fault fault;
volatile u64 hv_count;
u64 window[512] PAGE_ALIGNED;

static u64 window_directory[512] PAGE_ALIGNED;
static u64 idt[64];
static u32 tss[26];
static u8 stacks[3][2 * PAGE] PAGE_ALIGNED;
static action *volatile vmpl1_action;

u64 read_msr(u32 msr)
{
	u32 low, high;

	asm volatile("rdmsr" : "=a"(low), "=d"(high) : "c"(msr));
	return (u64)high << 32 | low;
}

u64 msr_request(u64 request)
{
	asm volatile("wrmsr; rep; vmmcall"
		     : : "c"(0xc0010130), "a"((u32)request), "d"(request >> 32) : "memory");
	return read_msr(0xc0010130);
}

void ghcb_set(u32 field, u64 value)
{
	GHCB(field) = value;
	AT(u8, SHARED(GHCB_GPA) + 0x3f0 + field / 64) |= 1 << (field / 8 % 8);
}

/* Returns SW_EXITINFO1. */
u64 ghcb_request(u64 code, u64 info1, u64 info2)
{
	ghcb_set(0x390, code);
	ghcb_set(0x398, info1);
	ghcb_set(INFO2, info2);
	GHCB(0xff8) = 2 << 16;
	msr_request(GHCB_GPA);
	GHCB(0x3f0) = GHCB(0x3f8) = 0;
	return GHCB(0x398);
}

u64 host_write_msr(u32 msr, u64 value)
{
	ghcb_set(RCX, msr);
	ghcb_set(RAX, (u32)value);
	ghcb_set(RDX, value >> 32);
	return ghcb_request(0x7c, 1, 0);
}

u64 change_state(u64 gpa, bool large, u64 operation)
{
	GHCB(0x800) = 0;
	GHCB(0x808) = gpa | operation << 52 | (u64)large << 56;
	ghcb_set(SCRATCH, GHCB_GPA + 0x800);
	ghcb_request(0x80000010, 0, 0);
	return GHCB(INFO2);
}

u64 pvalidate(u64 address, u64 large, u64 validate)
{
	bool carry;

	asm volatile(".byte 0xf2, 0x0f, 0x01, 0xff"
		     : "+a"(address), "=@ccc"(carry) : "c"(large), "d"(validate) : "memory");
	return address | (carry ? UNCHANGED : 0);
}

u64 rmpadjust(u64 address, u64 large, u64 vmpl, u64 rights)
{
	asm volatile(".byte 0xf3, 0x0f, 0x01, 0xfe"
		     : "+a"(address) : "c"(large), "d"(vmpl | rights << 8) : "memory", "cc");
	return address;
}

void accept(u64 gpa)
{
	change_state(gpa, false, PRIVATE);
	pvalidate(gpa, 0, 1);
	for (u64 at = 0; at < PAGE; at += 8)
		AT(u64, gpa + at) = 0;
}

static void set_segment(u64 at, u64 selector, u64 attributes, u64 limit, const void *base)
{
	AT(u64, at) = selector | attributes << 16 | limit << 32;
	AT(u64, at + 8) = (u64)base;
}

void make_vmsa(u64 gpa, u8 vmpl, action *entry)
{
	accept(gpa);
	set_segment(gpa + 0x10, 8, 0xa9b, UINT32_MAX, 0);
	set_segment(gpa + 0x20, 16, 0xc93, UINT32_MAX, 0);
	set_segment(gpa + 0x60, 0, 0, 55, gdt);
	set_segment(gpa + 0x80, 0, 0, sizeof(idt) - 1, idt);
	set_segment(gpa + 0x90, 40, 0x8b, sizeof(tss) - 1, tss);
	AT(u8, gpa + 0xca) = vmpl;
	AT(u64, gpa + 0xd0) = 0x1d00;
	AT(u64, gpa + 0x148) = 0x40220;
	AT(u64, gpa + 0x150) = (u64)top_table | c_bit;
	AT(u64, gpa + 0x158) = 0x80010031;
	AT(u64, gpa + 0x170) = 2;
	AT(u64, gpa + 0x178) = (u64)entry;
	AT(u64, gpa + 0x1d8) = (u64)stacks[1 + vmpl] + sizeof(stacks[0]) - 8;
	AT(u64, gpa + 0x3b0) = vmpl ? 1 : read_msr(0xc0010131) >> 2;
	AT(u64, gpa + 0x3e8) = 7;
	AT(u32, gpa + 0x408) = 0x1f80;
	rmpadjust(gpa, 0, 1, IS_VMSA);
}

u64 create_vcpu(u64 gpa, u64 apic_id, u64 vmpl, bool now)
{
	ghcb_set(RAX, AT(u64, gpa + 0x3b0));
	return ghcb_request(0x80000013, apic_id << 32 | vmpl << 16 | now, gpa);
}

static void vmpl1_loop(void)
{
	for (;;) {
		attempt(vmpl1_action);
		msr_request(0x016);
	}
}

void start_vmpl1(void)
{
	for (u8 *page = image_start; page < image_end; page += PAGE)
		rmpadjust((u64)page, 0, 1, ALL);
	make_vmsa(VMPL1_VMSA, 1, vmpl1_loop);
	create_vcpu(VMPL1_VMSA, 0, 1, false);
}

void at_vmpl1(action *what)
{
	vmpl1_action = what;
	msr_request(1ul << 32 | 0x016);
}

static void write_port(u64 port, u8 value)
{
	ghcb_set(RAX, value);
	ghcb_request(0x7b, port << 16 | 0x10, 0);
}

u64 counter(u8 index)
{
	write_port(0x5f0, index);
	ghcb_request(0x7b, 0x5f8ul << 16 | 0x41, 0);
	return GHCB(RAX);
}

static void print(const char *text)
{
	while (*text)
		write_port(0x3f8, *text++);
}

void report(const char *name, u64 value)
{
	print(name);
	print(": 0x");
	for (int shift = (63 - __builtin_clzl(value | 1)) & ~3; shift >= 0; shift -= 4)
		write_port(0x3f8, "0123456789abcdef"[value >> shift & 15]);
	print("\n");
}

void expect(const char *name, u64 got, u64 wanted)
{
	print(got == wanted ? "ok " : "FAILED ");
	report(name, got);
}

/* The value shown is the vector, then four digits of error code. */
void expect_fault(const char *name, long vector, u64 code)
{
	expect(name, (u64)fault.vector << 16 | fault.code, (u64)vector << 16 | code);
}

void set_up(void)
{
	struct __attribute__((packed)) {
		uint16_t limit;
		void *base;
	} idt_pointer = { sizeof(idt) - 1, idt };

	pointer_table[1] = 0x87;
	pointer_table[2] = (u64)window_directory | c_bit | 7;
	pointer_table[3] = 3 * GIB | 0x87;
	pointer_table[4] = 4 * GIB | c_bit | 0x87;
	window_directory[0] = (u64)window | c_bit | 7;
	for (u64 vector = 0; vector < 32; vector++) {
		u64 gate = (u64)gates + 16 * vector, type = vector == BP ? 0xee : 0x8e;

		idt[2 * vector] = (gate & 0xffff) | 8 << 16 | type << 40 | gate >> 16 << 48;
	}
	tss[1] = (u64)stacks[0] + sizeof(stacks[0]);
	gdt[5] = (sizeof(tss) - 1) | (u64)tss << 16 | 0x89ul << 40;
	asm volatile("lidt %0; ltr %w1" : : "m"(idt_pointer), "r"(40) : "memory");
	msr_request(GHCB_GPA | 0x012);
	GHCB(0x3f0) = GHCB(0x3f8) = 0;
}
