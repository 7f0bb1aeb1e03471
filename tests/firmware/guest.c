/* What the firmware owes a guest, whatever the host's habits. */
#include <sys/klog.h>

#include "../../examples/secret/kernel.h"
#include "../sgx/accounts.h"

static int vcpus(void)
{
	return sysconf(_SC_NPROCESSORS_ONLN);
}

static int guest_vmpl(void)
{
	return atoi(getenv("GUEST_VMPL") ?: "1");
}

static const char *kernel_log(void)
{
	enum { READ_ALL = 3 };
	static char text[1 << 18];

	CHECK(klogctl(READ_ALL, text, sizeof(text) - 1) > 0);
	return text;
}

/* This thread wakes only if both timers work: VMPL0's to stop the enclave, and then the guest's. */
static void share_a_vcpu_with_a_looping_enclave(struct enclave *e, int cpu)
{
	struct visitor visitor;

	pin_to_cpu(cpu);
	start_counting(&visitor, e, 0, HOLD_STATE);
	for (int turn = 0; turn < 10; turn++) {
		uint64_t seen = visitor.count;

		AWAIT(visitor.count != seen);
	}
	struct request answer = end_visit(&visitor);

	CHECK(answer.value && !answer.faults);
}

CASE(linux_runs_at_the_level_that_the_launch_chose)
{
	char line[32];

	snprintf(line, sizeof(line), "SNP running at VMPL%d", guest_vmpl());
	CHECK(strstr(kernel_log(), line));
}

CASE(every_vcpu_preempts_an_enclave)
{
	struct enclave *e = load("probe");

	for (int cpu = 0; cpu < vcpus(); cpu++)
		share_a_vcpu_with_a_looping_enclave(e, cpu);
}

/* With `hold-ticks`. The short call arms the timer, which runs out during the sleep. */
CASE(a_tick_that_the_host_holds_back_does_not_let_an_enclave_keep_its_vcpu)
{
	struct enclave *e = load("probe");

	pin_to_cpu(0);
	for (int round = 0; round < 3; round++) {
		run(e, READ, heap_of(e));
		usleep(20000);
		share_a_vcpu_with_a_looping_enclave(e, 0);
	}
}

CASE(linux_has_debug_swap)
{
	CHECK(strstr(kernel_log(), "SEV-SNP DebugSwap"));
}

/* Unloading what was never loaded succeeds wherever loading is allowed. */
CASE(kexec_and_kdump_are_refused)
{
	for (unsigned long for_crash = 0; for_crash <= 1; for_crash++)
		CHECK(syscall(SYS_kexec_load, 0, 0, NULL, for_crash) == -1 && errno == EPERM);
}

enum { LFENCES = 5, IBPBS = 11, UNRESTRICTED_EXITS, VERWS, RETURN_STACK_ENTRIES, ENCLAVE_REGISTERS };

/* How much a counter rises in ten calls into each of two enclaves, in turn. */
static uint64_t rise_of(int counter, struct enclave *first, struct enclave *second)
{
	uint64_t before = 0;

	pin_to_cpu(0);
	/* The first turn faults the pages in. */
	for (int turn = -1; turn < 10; turn++) {
		if (!turn)
			before = simulator_counter(counter);
		run(first, READ, heap_of(first));
		run(second, READ, heap_of(second));
	}
	return simulator_counter(counter) - before;
}

CASE(a_change_of_enclave_has_a_barrier_and_a_repeated_call_has_none)
{
	struct enclave *a = load("probe"), *b = load("probe");

	COMPARE(rise_of(IBPBS, a, b), >=, 20);
	/* Linux may have a page validated meanwhile, which has one. */
	COMPARE(rise_of(IBPBS, a, a), <, 5);
	CHECK_EQ(simulator_counter(UNRESTRICTED_EXITS), 0);
}

/* Only the storm's single steps show these. A call leaves ring 0 for the enclave and for the host. */
CASE(the_storm_sees_buffers_cleared_the_return_stack_filled_and_no_enclave_register)
{
	struct enclave *a = load("probe"), *b = load("probe");

	COMPARE(rise_of(RETURN_STACK_ENTRIES, a, b), >=, 20 * 64);
	COMPARE(rise_of(VERWS, a, a), >=, 20 * 2);
	CHECK_EQ(simulator_counter(ENCLAVE_REGISTERS), 0);
	/* After the checks of the calling area, and of the thread's page on the way in and out. */
	COMPARE(rise_of(LFENCES, a, a), >=, 20 * 3);
}

CASE(apic_ids_have_a_gap)
{
	unsigned int eax, ebx, ecx, edx;

	CHECK_EQ(vcpus(), 4);
	pin_to_cpu(3);
	__cpuid(1, eax, ebx, ecx, edx);
	CHECK_EQ(ebx >> 24, 4);
}

/* Once each: Linux 6.12 leaks a GHCB each time, and panics if a vCPU comes back a second time. */
CASE(timers_go_on_after_hot_plug)
{
	struct enclave *e = load("probe");

	for (int cpu = 1; cpu < vcpus(); cpu++) {
		char path[64];

		/* It leaves VMPL0's timer running. */
		pin_to_cpu(cpu);
		run(e, READ, heap_of(e));
		pin_to_cpu(0);
		snprintf(path, sizeof(path), "/sys/devices/system/cpu/cpu%d/online", cpu);
		write_file(path, "0");
		write_file(path, "1");
		share_a_vcpu_with_a_looping_enclave(e, cpu);
	}
}

static long unaccepted_kib(void)
{
	FILE *file = fopen("/proc/meminfo", "r");
	long kib = -1;
	char line[80];

	CHECK(file);
	while (fgets(line, sizeof(line), file))
		sscanf(line, "Unaccepted: %ld", &kib);
	fclose(file);
	return kib;
}

/* Linux makes about 1,100 whatever the size, for 2 MiB that it shares a page at a time. */
CASE(the_boot_makes_no_switch_for_each_page)
{
	printf("%lu VMPL switches\n", vmpl_switches());
	COMPARE(vmpl_switches(), <, 5000);
}

CASE(high_memory_is_validated_on_first_use)
{
	struct enclave *e = load("probe");
	long before = unaccepted_kib();
	uint64_t *page;

	COMPARE(before, >, 100 << 10);
	do {
		page = new_memory(MIB, MAP_PRIVATE);
		memset(page, 1, MIB);
	} while (unaccepted_kib() > before - (16 << 10));
	CHECK_EQ(run(e, READ, page), *page);
}

CASE(no_call_is_lost_or_run_twice)
{
	struct enclave *e = load("probe");
	uint32_t sum = 0;

	for (uint32_t call = 1; call <= 50; call++) {
		run(e, ADD, &sum, 1);
		CHECK_EQ(sum, call);
		/* Lets the timer run out while the guest runs. */
		if (call % 10 == 0)
			usleep(5000);
	}
}

/* A tick brings at most one #HV, so the rest are the storm's: one for each instruction so far. */
CASE(the_storm_has_struck)
{
	enum { TIMER_EVENTS = 1, HV_INJECTIONS };
	long struck = simulator_counter(HV_INJECTIONS) - simulator_counter(TIMER_EVENTS);

	printf("%ld instructions\n", struck);
	COMPARE(struck, >, 1000);
}

CASE(core_calls_refuse_what_is_not_the_guests)
{
	int module = open(beside_program("core_calls/core_calls.ko"), O_RDONLY);
	struct enclave *e = load("probe");
	char options[64];

	CHECK(module >= 0);
	run(e, WRITE, heap_of(e), 42);
	snprintf(options, sizeof(options), "epc=%#lx vmpl=%d", epc_address(), guest_vmpl());
	if (syscall(SYS_finit_module, module, options, 0))
		FAIL("%m\n%s", strstr(kernel_log(), "core_calls") ?: "");
	CHECK_EQ(run(e, READ, heap_of(e)), 42);
}

/* Linux's own calibration is the witness. */
CASE(cpuid_gives_the_tsc_frequency)
{
	const char *line = strstr(kernel_log(), "tsc: Detected ");
	unsigned int denominator, numerator, crystal, edx;

	CHECK(__get_cpuid(0x15, &denominator, &numerator, &crystal, &edx) && denominator);
	if (!line)
		skip("Linux could not calibrate the TSC on this busy machine");

	long megahertz = (uint64_t)crystal * numerator / denominator / 1000000;

	COMPARE(labs(megahertz - atol(line + strlen("tsc: Detected "))), <=, megahertz / 20);
}
