//! The processor that QEMU emulates. Outside the guest it runs with GIF clear.

use crate::events::stop;
use core::arch::x86_64::{__cpuid_count, _rdrand64_step};
use core::arch::{asm, global_asm};
use nestedsgx_snp_model::cpuid::Leaf;
use nestedsgx_snp_model::vmsa::SUPPORTED_XCR0;
use spin::Once;

// An NMI can arrive only in `take_nmi` and `wait_for_nmi`. Its handler says so in EAX, and steps
// over a HLT that it has just missed.
global_asm!(
    ".globl nmi_entry, fault_entry, sleep_until_nmi",
    "sleep_until_nmi:",
    "xor eax, eax",
    "stgi",
    "2: hlt",
    "clgi",
    "ret",
    "nmi_entry:",
    "lea rax, [rip + 2b]",
    "cmp rax, [rsp]",
    "jne 3f",
    "inc qword ptr [rsp]",
    "3: mov eax, 1",
    "iretq",
    "fault_entry:",
    "mov rdi, [rsp]",
    "mov rsi, [rsp + 8]",
    "mov rdx, cr2",
    "and rsp, -16",
    "call {fault}",
    fault = sym fault,
);

unsafe extern "C" {
    static nmi_entry: u8;
    static fault_entry: u8;
    static image_start: u8;
    safe fn sleep_until_nmi() -> bool;
}

extern "C" fn fault(first: u64, second: u64, cr2: u64) -> ! {
    let image = &raw const image_start;
    stop!(
        SimulatorError,
        "exception in the simulator at {image:p}: frame {first:#x} {second:#x}, CR2 {cr2:#x}"
    )
}

pub fn set_up() {
    static IDT: Once<[u128; 32]> = Once::new();
    let idt = IDT.call_once(|| {
        core::array::from_fn(|vector| {
            let entry = match vector {
                2 => &raw const nmi_entry,
                _ => &raw const fault_entry,
            } as u128;
            entry & 0xffff | 8 << 16 | 0x8e << 40 | (entry >> 16) << 48
        })
    });
    let pointer = (idt.as_ptr() as u128) << 16 | (size_of_val(idt) as u128 - 1);
    if cpuid(0x8000_000a, 0)[3] & 1 == 0 || cpuid(0x8000_0008, 0)[0] & 0xff != 48 {
        stop!(
            LaunchFailed,
            "start QEMU with -accel tcg -cpu max,phys-bits=48,la57=off"
        );
    }
    // SAFETY: the table is static, and boot.s has enabled SVM and XSAVE.
    unsafe {
        asm!("lidt [{}]", "clgi", in(reg) &pointer);
        asm!("xsetbv", in("ecx") 0, in("eax") SUPPORTED_XCR0 as u32, in("edx") 0);
    }
}

/// Consumes an NMI if one is pending.
pub fn take_nmi() -> bool {
    let taken: u64;
    // SAFETY: the handler changes only RAX, and this block may use the stack.
    unsafe { asm!("xor eax, eax", "stgi", "nop", "clgi", out("rax") taken) };
    taken != 0
}

/// Sleeps. Returns whether it consumed an NMI.
pub fn wait_for_nmi() -> bool {
    sleep_until_nmi()
}

pub fn stop_for_good() -> ! {
    loop {
        // SAFETY: it only waits. GIF is clear, so no event is taken.
        unsafe { asm!("hlt", options(nomem, nostack)) };
    }
}

/// Takes on the bits of the guest's CR4 that mean nothing to the simulator's own pages. TCG would
/// flush its TLB once more at each `VMRUN` and each exit if they differed.
pub fn follow_cr4(guest: u64) {
    /// PSE, PGE, SMEP and SMAP.
    const FOLLOWED: u64 = 1 << 4 | 1 << 7 | 3 << 20;
    let own: u64;
    // SAFETY: long mode ignores PSE, and no page of the simulator's is global or for ring 3.
    unsafe {
        asm!("mov {}, cr4", out(reg) own, options(nomem, nostack));
        if (own ^ guest) & FOLLOWED != 0 {
            asm!("mov cr4, {}", in(reg) own & !FOLLOWED | guest & FOLLOWED, options(nostack));
        }
    }
}

pub fn cpuid(leaf: u32, subleaf: u32) -> Leaf {
    #[allow(unused_unsafe, reason = "it is unsafe in older compilers")]
    // SAFETY: every x86-64 processor has CPUID.
    let result = unsafe { __cpuid_count(leaf, subleaf) };
    [result.eax, result.ebx, result.ecx, result.edx]
}

pub fn random() -> [u8; 32] {
    core::array::from_fn(|_| {
        let mut value = 0;
        // SAFETY: QEMU's `max` processor has RDRAND.
        while unsafe { _rdrand64_step(&mut value) } == 0 {}
        value as u8
    })
}

pub fn read_msr(msr: u32) -> u64 {
    let (low, high): (u32, u32);
    // SAFETY: reading has no effect, and TCG gives zero for an MSR that it does not know.
    unsafe { asm!("rdmsr", in("ecx") msr, out("eax") low, out("edx") high, options(nostack)) };
    u64::from(high) << 32 | u64::from(low)
}

/// # Safety
/// The simulator must be able to run with the new value.
pub unsafe fn write_msr(msr: u32, value: u64) {
    // SAFETY: the caller's promise.
    unsafe { asm!("wrmsr", in("ecx") msr, in("eax") value as u32, in("edx") (value >> 32) as u32) };
}

/// Exchanges DR0 to DR3, which VMRUN leaves alone.
pub fn swap_breakpoints(new: [u64; 4]) -> [u64; 4] {
    let mut old = [0; 4];
    // SAFETY: the simulator's own DR7 enables no breakpoint.
    unsafe {
        asm!("mov {}, dr0", "mov dr0, {}", out(reg) old[0], in(reg) new[0]);
        asm!("mov {}, dr1", "mov dr1, {}", out(reg) old[1], in(reg) new[1]);
        asm!("mov {}, dr2", "mov dr2, {}", out(reg) old[2], in(reg) new[2]);
        asm!("mov {}, dr3", "mov dr3, {}", out(reg) old[3], in(reg) new[3]);
    }
    old
}

pub fn read_port(port: u16, bytes: usize) -> u32 {
    let mut value: u32 = 0;
    // SAFETY: the guest could make the same access itself.
    unsafe {
        match bytes {
            1 => asm!("in al, dx", in("dx") port, inout("eax") value),
            2 => asm!("in ax, dx", in("dx") port, inout("eax") value),
            _ => asm!("in eax, dx", in("dx") port, inout("eax") value),
        }
    }
    value
}

pub fn write_port(port: u16, bytes: usize, value: u32) {
    // SAFETY: the guest could make the same access itself.
    unsafe {
        match bytes {
            1 => asm!("out dx, al", in("dx") port, in("eax") value),
            2 => asm!("out dx, ax", in("dx") port, in("eax") value),
            _ => asm!("out dx, eax", in("dx") port, in("eax") value),
        }
    }
}
