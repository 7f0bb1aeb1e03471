/* Scenario 0 makes every check that leaves the VM alive. Each of the others ends it. */
#include "guest.h"

#define SMALL_PAGE 0x110000ul
#define OTHER_PAGE 0x111000ul
#define DOORBELL 0x112000ul
#define ID_LIST 0x113000ul
#define AP_VMSA 0x115000ul
#define LARGE_PAGE 0x1000000ul
#define TIMER_VECTOR 0x40

extern u32 scenario;
static volatile u64 target, result, ap_rounds, ap_value, ap_stop;

static void read_target(void) { result = AT(u64, target); }
static void write_target(void) { AT(u64, target) = 1; }
static void call_target(void) { ((action *)target)(); }
static void validate_target(void) { result = pvalidate(target, 0, 1); }
static void adjust_for_vmpl1(void) { result = rmpadjust(target, 0, 1, READ); }
static void pass_on_writing(void) { result = rmpadjust(target, 0, 2, READ | WRITE); }
static void pass_on_reading(void) { result = rmpadjust(target, 0, 2, READ); }
static void cpuid(void) { asm volatile("cpuid" : : "a"(1) : "rbx", "rcx", "rdx"); }
static void port(void) { asm volatile("out %al, $0x80"); }
static void apic_base(void) { read_msr(0x1b); }
static void vmmcall(void) { asm volatile("vmmcall"); }
static void enclu(void) { asm volatile(".byte 0x0f, 0x01, 0xd7"); }
static void breakpoint(void) { asm volatile("int3"); }
static void single_step(void) { asm volatile("pushf; orl $0x100, (%rsp); popf; nop; nop"); }
static void nothing(void) {}
static void vmsa_state(void) { asm volatile("movq %%xmm5, %0" : "=r"(result)); }
static void halt_for_interrupt(void) { asm volatile("sti; hlt; cli"); }

static void invlpgb(void)
{
	asm volatile(".byte 0x0f, 0x01, 0xfe, 0x0f, 0x01, 0xff"
		     : : "a"(0xc), "c"(target), "d"(0) : "memory");
}

static action *volatile user_action;
static void as_user(void) { in_ring_3(user_action); }

static void attempt_in_ring_3(action *what)
{
	user_action = what;
	attempt(as_user);
}

static void launch(void)
{
	expect("secrets_page_has_version_3", AT(u32, secrets), 3);
	expect("vmpcks_differ", AT(u64, secrets + 0x20) != AT(u64, secrets + 0x40), true);
	expect("cpuid_page_leaves_room", AT(u32, cpuid_page) - 1 < 48, true);
	expect("vcpu_count_is_given", AT(u32, parameters), 6);
	expect("memory_above_4_gib_is_listed", AT(u64, parameters + 32), 4 * GIB / PAGE);
	expect("sev_status_shows_the_features", read_msr(0xc0010131), 0xa7);
	expect("ghcb_version_is_2", msr_request(0x002) >> 48, 2);
	ghcb_request(0x7c, 0, 0);
	expect("an_unmarked_ghcb_field_is_refused", GHCB(0x398) << 8 | GHCB(INFO2), 0x204);
}

static void validation(void)
{
	target = SMALL_PAGE;
	AT(u64, SHARED(target)) = 0x1234;
	change_state(target, false, PRIVATE);
	attempt(read_target);
	expect_fault("an_unvalidated_page_raises_vc", VC, 0x404);
	attempt(adjust_for_vmpl1);
	expect_fault("rmpadjust_of_an_unvalidated_page_raises_vc", VC, 0x404);
	expect("pvalidate_succeeds", pvalidate(target, 0, 1), 0);
	expect("a_second_pvalidate_sets_carry", pvalidate(target, 0, 1), UNCHANGED);
	expect("shared_contents_do_not_become_private", AT(u64, target) != 0x1234, true);
	AT(u64, target) = 0x5678;
	pvalidate(target, 0, 0);
	attempt(read_target);
	expect_fault("a_rescinded_page_raises_vc", VC, 0x404);
	change_state(target, false, MAKE_SHARED);
	expect("private_contents_do_not_become_shared", AT(u64, SHARED(target)) != 0x5678, true);
	target = SHARED(SMALL_PAGE);
	attempt(validate_target);
	expect("pvalidate_needs_the_c_bit", fault.vector, PF);
	target = WINDOW + PAGE;
	attempt(validate_target);
	expect_fault("pvalidate_needs_a_mapping", PF, 0);
	attempt_in_ring_3(validate_target);
	expect_fault("pvalidate_needs_ring_0", GP, 0);
	change_state(LARGE_PAGE + LARGE, false, PRIVATE);
	expect("small_entries_refuse_a_large_pvalidate", pvalidate(LARGE_PAGE + LARGE, 1, 1),
	       FAIL_SIZEMISMATCH);
	change_state(LARGE_PAGE, true, PRIVATE);
	expect("a_large_pvalidate_must_be_aligned", pvalidate(LARGE_PAGE + PAGE, 1, 1), FAIL_INPUT);
	expect("a_large_pvalidate_succeeds", pvalidate(LARGE_PAGE, 1, 1), 0);
	expect("a_small_pvalidate_splits_it", pvalidate(LARGE_PAGE + PAGE, 0, 1), UNCHANGED);
	expect("a_split_page_refuses_a_large_rmpadjust", rmpadjust(LARGE_PAGE, 1, 1, ALL),
	       FAIL_SIZEMISMATCH);
	accept(4 * GIB + PAGE);
	AT(u64, 4 * GIB + PAGE) = 7;
	expect("memory_above_4_gib_works", AT(u64, 4 * GIB + PAGE), 7);
}

static void exceptions(void)
{
	attempt(cpuid);
	expect_fault("cpuid_raises_vc", VC, 0x72);
	attempt(port);
	expect_fault("a_port_raises_vc", VC, 0x7b);
	attempt(apic_base);
	expect_fault("an_msr_raises_vc", VC, 0x7c);
	attempt(vmmcall);
	expect_fault("vmmcall_raises_vc", VC, 0x81);
	target = 0xfed00000;
	attempt(read_target);
	expect_fault("mmio_raises_vc", VC, 0x400);
	attempt_in_ring_3(cpuid);
	expect_fault("cpuid_in_ring_3_raises_vc", VC, 0x72);
	expect("its_frame_names_ring_3", fault.cs, 0x1b);
	attempt_in_ring_3(enclu);
	expect_fault("enclu_raises_ud", UD, 0);
	expect("its_frame_names_the_instruction", fault.rip, (u64)enclu);
	attempt_in_ring_3(breakpoint);
	expect_fault("int3_raises_bp", BP, 0);
	attempt_in_ring_3(single_step);
	expect_fault("the_trap_flag_raises_db", DB, 0);
	attempt_in_ring_3(invlpgb);
	expect_fault("invlpgb_needs_ring_0", GP, 0);
	target = 0xffff;
	attempt(invlpgb);
	expect_fault("invlpgb_has_a_largest_count", GP, 0);
}

static void levels(void)
{
	u64 before, xmm5;

	expect("a_level_without_a_vmsa_cannot_run", msr_request(1ul << 32 | 0x016) >> 32 != 0, true);
	expect("rmpadjust_cannot_change_its_own_level", rmpadjust((u64)secrets, 0, 0, ALL),
	       FAIL_PERMISSION);
	expect("a_2_mib_aligned_vmsa_is_refused", create_vcpu(LARGE_PAGE, 0, 1, false), 2);
	start_vmpl1();
	before = counter(0);
	AT(u64, VMPL1_VMSA + 0x470 + 5 * 16) = 0xfeed;
	asm volatile("movq %0, %%xmm5" : : "r"(0xbeeful));
	at_vmpl1(vmsa_state);
	asm volatile("movq %%xmm5, %0" : "=r"(xmm5));
	expect("a_round_trip_is_two_switches", counter(0) - before, 2);
	expect("vector_state_comes_from_the_vmsa", result, 0xfeed);
	expect("vmpl0_keeps_its_vector_state", xmm5, 0xbeef);
	asm volatile("xgetbv" : "=a"(result) : "c"(0) : "rdx");
	expect("each_level_has_its_xcr0", result << 8 | AT(u64, VMPL1_VMSA + 0x3e8), 0x107);
	expect("the_vmsa_shows_vmgexit", AT(u64, VMPL1_VMSA + 0x3c0), 0x403);
	accept(target = SMALL_PAGE);
	AT(u64, target) = 42;
	rmpadjust(target, 0, 1, READ);
	at_vmpl1(read_target);
	expect("vmpl1_reads_what_it_was_granted", result, 42);
	at_vmpl1(validate_target);
	expect_fault("pvalidate_needs_vmpl0", GP, 0);
	at_vmpl1(adjust_for_vmpl1);
	expect("vmpl1_cannot_adjust_itself", result, FAIL_PERMISSION);
	at_vmpl1(pass_on_writing);
	expect("vmpl1_cannot_grant_more_than_it_has", result, FAIL_PERMISSION);
	at_vmpl1(pass_on_reading);
	expect("vmpl1_can_grant_what_it_has", result, 0);
	user_action = enclu;
	at_vmpl1(as_user);
	expect_fault("enclu_at_vmpl1_raises_ud_there", UD, 0);
}

#define GUEST_APIC(offset) AT(u32, 0xfee00000ul + (offset))

static void arm_guest_timer(void)
{
	GUEST_APIC(0xf0) = 0x1ff;
	GUEST_APIC(0x3e0) = 0xb;
	GUEST_APIC(0x320) = 20;
	GUEST_APIC(0x380) = target;
}

static void read_guest_apic(void) { result = GUEST_APIC(target); }

static void arm_timer(u64 nanoseconds)
{
	ghcb_set(RAX, TIMER_VECTOR);
	ghcb_set(RBX, 0xb);
	ghcb_set(RCX, nanoseconds);
	ghcb_request(0x80000016, 0, 7);
}

static void open_doorbell(void)
{
	AT(u64, SHARED(DOORBELL)) = 0;
	ghcb_request(0x80000014, 1, DOORBELL);
	host_write_msr(0x1b, 0xfee00d00);
	host_write_msr(0x80f, 0x1ff);
}

/* On a busy machine the event can come before ring 3 is reached. That ends in #UD. */
static void spin_until_rung(void)
{
	while (!AT(u64, SHARED(DOORBELL)))
		;
	__builtin_trap();
}

static void await_timer(u64 nanoseconds)
{
	AT(u64, SHARED(DOORBELL)) = 0;
	host_write_msr(0x80b, 0);
	arm_timer(nanoseconds);
}

static void interrupts(void)
{
	u64 before;

	open_doorbell();
	target = 5000000;
	at_vmpl1(arm_guest_timer);
	for (int tries = 0; tries < 10 && fault.vector != HV; tries++) {
		await_timer(50000000);
		attempt_in_ring_3(spin_until_rung);
	}
	expect_fault("the_timer_preempts_ring_3_with_interrupts_off", HV, 0);
	expect("the_doorbell_holds_the_vector", AT(u64, SHARED(DOORBELL)), 0x8000 | TIMER_VECTOR);
	at_vmpl1(halt_for_interrupt);
	expect("the_guests_interrupt_stayed_pending", fault.vector, 20);

	before = hv_count;
	AT(u64, SHARED(DOORBELL)) = 0x8000;
	ghcb_request(0x80000015, 1 << 18 | TIMER_VECTOR, 0);
	expect("an_interrupt_waits_for_the_eoi", AT(u64, SHARED(DOORBELL)), 0x8000);
	host_write_msr(0x80b, 0);
	expect("and_follows_it", AT(u64, SHARED(DOORBELL)), 0x8000 | TIMER_VECTOR);
	expect("no_further_signal_holds_back_hv", hv_count - before, 0);
	AT(u64, SHARED(DOORBELL)) = 0;
	host_write_msr(0x80b, 0);
	ghcb_request(0x80000015, 1 << 18 | TIMER_VECTOR, 0);
	expect("an_ipi_raises_hv", hv_count - before, 1);

	target = 0xf0;
	at_vmpl1(read_guest_apic);
	expect("a_switch_leaves_the_guests_apic_on", result, 0x1ff);
	create_vcpu(VMPL1_VMSA, 0, 1, false);
	at_vmpl1(read_guest_apic);
	expect("ap_creation_resets_the_apic", result, 0xff);
}

static void watch_window(void)
{
	while (!ap_stop) {
		ap_value = AT(u64, WINDOW);
		ap_rounds++;
	}
	msr_request(0x006);
}

static u64 value_on_other_vcpu(void)
{
	for (u64 start = ap_rounds; ap_rounds < start + 2;)
		;
	return ap_value;
}

static void other_vcpus(void)
{
	ghcb_set(RAX, 1);
	ghcb_request(0x80000017, ID_LIST, 0);
	expect("apic_ids_are_listed", AT(u32, SHARED(ID_LIST)), 6);
	expect("apic_ids_have_gaps", AT(u32, SHARED(ID_LIST) + 4 * 6), 6);
	accept(OTHER_PAGE);
	AT(u64, OTHER_PAGE) = 43;
	window[0] = SMALL_PAGE | c_bit | 0x63;
	make_vmsa(AP_VMSA, 0, watch_window);
	expect("an_absent_apic_id_is_refused", create_vcpu(AP_VMSA, 3, 0, true), 2);
	create_vcpu(AP_VMSA, 6, 0, true);
	expect("another_vcpu_runs", value_on_other_vcpu(), 42);
	expect("a_running_vmsa_is_in_use", rmpadjust(AP_VMSA, 0, 1, 0), FAIL_INUSE);
	AT(u64, window) = OTHER_PAGE | c_bit | 0x63;
	expect("its_tlb_keeps_an_old_mapping", value_on_other_vcpu(), 42);
	target = 0;
	invlpgb();
	expect("tlbsync_flushes_it", value_on_other_vcpu(), 43);
	ap_stop = true;
	while (rmpadjust(AP_VMSA, 0, 1, 0) == FAIL_INUSE)
		;
	expect("a_stopped_vcpu_left_its_state", AT(u64, AP_VMSA + 0x3c0), 0x403);
}

static void forbidden(u64 rights, action *what)
{
	start_vmpl1();
	accept(target = SMALL_PAGE);
	AT(u8, target) = 0xc3;
	/* Allowed at first, so that a stale translation would show. */
	rmpadjust(target, 0, 1, ALL);
	at_vmpl1(what);
	rmpadjust(target, 0, 1, rights);
	at_vmpl1(what);
}

static void describe_host(void)
{
	report("features", msr_request(0x080) >> 12);
	report("sev_status", read_msr(0xc0010131));
	report("doorbell", ghcb_request(0x80000014, 1, DOORBELL));
	change_state(LARGE_PAGE, true, PRIVATE);
	change_state(LARGE_PAGE + LARGE, true, PRIVATE);
	report("even_region", pvalidate(LARGE_PAGE, 1, 1));
	report("odd_region", pvalidate(LARGE_PAGE + LARGE, 1, 1));
	start_vmpl1();
	at_vmpl1(port);
	report("guest_port_faults", fault.vector == VC);
}

static void sleep_long(void)
{
	GUEST_APIC(0xb0) = 0;
	arm_guest_timer();
	halt_for_interrupt();
}

static void interrupted_guest(void)
{
	open_doorbell();
	start_vmpl1();
	target = 100000000;
	/* On a busy machine the event can come before VMPL1 is reached. */
	for (int tries = 0; tries < 10 && AT(u64, VMPL1_VMSA + 0x3c0) != 0x60; tries++) {
		await_timer(50000000);
		at_vmpl1(sleep_long);
	}
	report("guest_exit_code", AT(u64, VMPL1_VMSA + 0x3c0));
}

static void storm(void)
{
	u64 before;

	open_doorbell();
	start_vmpl1();
	at_vmpl1(nothing);
	before = hv_count;
	asm volatile(".rept 20; nop; .endr" : : : "memory");
	expect("each_instruction_gets_an_hv", hv_count - before >= 20, true);
}

static void halt_for_ever(void)
{
	for (;;) {
		ap_rounds++;
		asm volatile("hlt");
	}
}

static void leave_mark(void) { ap_value = 1; }

static void ap_creation_for_the_guest(void)
{
	start_vmpl1();
	at_vmpl1(leave_mark);
	ap_value = 0;
	make_vmsa(AP_VMSA, 0, halt_for_ever);
	create_vcpu(AP_VMSA, 1, 0, true);
	while (!ap_rounds)
		;
	/* One that comes before the HLT does not end it. */
	while (ap_rounds < 2)
		create_vcpu(VMPL1_VMSA, 1, 1, true);
	report("vmpl1_ran", ap_value);
}

static void dropped_ipi(void)
{
	open_doorbell();
	ghcb_request(0x80000015, 1 << 18 | TIMER_VECTOR, 0);
	report("doorbell", AT(u64, SHARED(DOORBELL)));
	report("dropped", counter(0x87));
}

/* Two instructions a turn, and two more. */
static void count_down(void)
{
	asm volatile("mov %0, %%rcx; 1: dec %%rcx; jnz 1b" : : "m"(target) : "rcx", "cc");
}

asm("loop_and_fault: mov target, %rcx; 1: dec %rcx; jnz 1b; movabs 0x80001000, %eax");
action loop_and_fault;

static void interrupt_self(void)
{
	for (u64 turn = 0; turn < target; turn++) {
		AT(u64, SHARED(DOORBELL)) = 0;
		host_write_msr(0x80b, 0);
		ghcb_request(0x80000015, 1 << 18 | TIMER_VECTOR, 0);
	}
}

static void exit_often(void)
{
	asm volatile("mov %0, %%rsi; mov $0xc0010131, %%ecx; 1: rdmsr; dec %%rsi; jnz 1b"
		     : : "m"(target) : "rax", "rcx", "rdx", "rsi", "cc");
}

static u64 cost(u8 account, void (*run)(action *), action *what, u64 turns)
{
	u64 before = counter(account);

	target = turns;
	run(what);
	return counter(account) - before;
}

static void instruction_counts(void)
{
	enum { FIRMWARE = 8, ENCLAVE, GUEST };
#define EXTRA(account, run, what) (cost(account, run, what, 1001) - cost(account, run, what, 1))

	open_doorbell();
	start_vmpl1();
	at_vmpl1(nothing);
	expect("ring_0_is_counted", EXTRA(FIRMWARE, attempt, count_down), 2000);
	expect("an_exit_counts_as_its_instruction", EXTRA(FIRMWARE, attempt, exit_often), 3000);
	attempt(interrupt_self);
	expect("ring_3_is_counted_to_its_fault",
	       cost(ENCLAVE, attempt_in_ring_3, loop_and_fault, 1000), 2001);
	expect_fault("which_is_delivered", PF, 4);
	expect("and_is_not_the_firmwares", EXTRA(FIRMWARE, attempt_in_ring_3, loop_and_fault), 0);
	expect("the_guest_is_counted", EXTRA(GUEST, at_vmpl1, count_down), 2000);
	expect("and_is_not_the_firmware", EXTRA(FIRMWARE, at_vmpl1, count_down), 0);
	expect("idle_time_is_not_counted",
	       cost(GUEST, at_vmpl1, sleep_long, 5000000) - cost(GUEST, at_vmpl1, sleep_long, 1), 0);
}

void main(void)
{
	set_up();
	switch (scenario) {
	case 0:
		launch();
		validation();
		exceptions();
		levels();
		interrupts();
		other_vcpus();
		break;
	case 1:
		forbidden(0, read_target);
		break;
	case 2:
		forbidden(READ, write_target);
		break;
	case 3:
		forbidden(READ | WRITE | EXECUTE_USER, call_target);
		break;
	case 4:
		result = AT(u64, SHARED(secrets));
		break;
	case 5: /* The first page past the memory map is the simulator's. */
		result = AT(u64, SHARED(AT(u64, parameters + 16) * PAGE));
		break;
	case 6:
		start_vmpl1();
		AT(u64, VMPL1_VMSA + 0xd0) &= ~0x1000ul;
		at_vmpl1(nothing);
		break;
	case 7:
		start_vmpl1();
		rmpadjust(VMPL1_VMSA, 0, 1, 0);
		at_vmpl1(nothing);
		break;
	case 8:
		asm volatile("xor %esp, %esp; ud2");
		break;
	case 9:
		describe_host();
		break;
	case 10:
		interrupted_guest();
		break;
	case 11:
		storm();
		break;
	case 12:
		instruction_counts();
		break;
	case 13:
		dropped_ipi();
		break;
	case 14:
		ap_creation_for_the_guest();
		break;
	}
	msr_request(0x42 << 16 | 3 << 12 | 0x100);
}
