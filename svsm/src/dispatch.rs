//! What a vCPU does for the rest of its life: run the guest, and answer its calls.

use crate::boot::Firmware;
use crate::cpu::Cpu;
use crate::private::PrivateMemory;
use nestedsgx_abi::snp::ghcb::exit;
use nestedsgx_abi::snp::svsm::{CORE_PROTOCOL, status};
use nestedsgx_abi::{protocol, svsm_attestation};
use nestedsgx_monitor::{Arguments, Platform};
use nestedsgx_svsm_core::guest::Call;

/// The protocols besides the core protocol, each with its latest version.
const PROTOCOLS: &[(u32, u32)] = &[
    (svsm_attestation::PROTOCOL, svsm_attestation::VERSION),
    (protocol::PROTOCOL, protocol::VERSION),
];

#[inline(always)]
fn answer(cpu: &Cpu, firmware: &Firmware, call: &mut Call) -> u32 {
    if call.protocol != protocol::PROTOCOL {
        // On a copy, so that an entry's call can stay in registers.
        let mut copy = *call;
        let status = answer_other(cpu, firmware, &mut copy);
        *call = copy;
        return status;
    }
    let number = call.number;
    with_arguments(
        call,
        #[inline(always)]
        |arguments| firmware.monitor.call(cpu, number, arguments),
    )
}

#[inline(never)]
fn answer_other(cpu: &Cpu, firmware: &Firmware, call: &mut Call) -> u32 {
    let number = call.number;
    match call.protocol {
        // It works on pages that the guest names, which may have held an enclave's secrets.
        CORE_PROTOCOL => {
            cpu.with_secrets(|| firmware.guest.core_call(cpu, cpu.index, PROTOCOLS, call))
        }
        svsm_attestation::PROTOCOL => with_arguments(call, |arguments| {
            firmware.monitor.attest(cpu, number, arguments)
        }),
        _ => status::UNSUPPORTED_PROTOCOL,
    }
}

#[inline(always)]
fn with_arguments(call: &mut Call, answer: impl FnOnce(&mut Arguments) -> u32) -> u32 {
    let Call {
        rcx, rdx, r8, r9, ..
    } = *call;
    let mut arguments = Arguments { rcx, rdx, r8, r9 };
    let status = answer(&mut arguments);
    Arguments {
        rcx: call.rcx,
        rdx: call.rdx,
        r8: call.r8,
        r9: call.r9,
    } = arguments;
    status
}

/// Returns once a new VMSA of the guest's has run on this vCPU.
///
/// The guest itself tells the host of the VMSA. KVM then ends our `HLT`, and leaves it to us to ask
/// for that level. It refuses if we are too early.
#[inline(never)]
pub fn await_guest(cpu: &Cpu, firmware: &Firmware) {
    let guest = &firmware.guest;
    let is_bound = || guest.vcpu(cpu.index).binding().is_some();
    while !guest.has_run(cpu, cpu.index) {
        let was_bound = is_bound();
        cpu.timer.idle();
        // A wake that comes before the `HLT` is lost. But a tick may fall within the guest's request,
        // when KVM has the level and not yet its VMSA, so the guest gets a whole period first.
        let is_due = !cpu.timer.acknowledge() || was_bound;
        // A host that has switched by itself has come back for a call, which is served first.
        if is_due && is_bound() && !guest.has_run(cpu, cpu.index) {
            let _ = (cpu.ghcb).request(exit::RUN_VMPL, [guest.vmpl().into(), 0], &[]);
        }
    }
}

pub fn run(cpu: &mut Cpu, firmware: &'static Firmware) -> ! {
    cpu.private = PrivateMemory::of(&firmware.layout);
    let (cpu, guest) = (&*cpu, &firmware.guest);
    let vcpu = guest.vcpu(cpu.index);
    loop {
        guest.serve(
            cpu,
            cpu.index,
            #[inline(always)]
            |call| {
                cpu.generation.set(vcpu.generation());
                answer(cpu, firmware, call)
            },
        );
        // A host may keep VMPL0 running for as long as it has an event to take.
        cpu.timer.acknowledge();
        if vcpu.binding().is_none() {
            await_guest(cpu, firmware);
        } else if let Err(refusal) = cpu
            .ghcb
            .request(exit::RUN_VMPL, [guest.vmpl().into(), 0], &[])
        {
            fatal!("cannot run the guest at VMPL{}: {refusal}", guest.vmpl());
        }
    }
}
