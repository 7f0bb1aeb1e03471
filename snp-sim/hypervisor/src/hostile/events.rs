//! The host chooses which level runs, and what it signals to VMPL0.

use super::{Attack, acts, breach, commits, intends, random};
use crate::host_timer;
use crate::interrupts::NO_FURTHER_SIGNAL;
use crate::svm::{EXIT_INTERRUPT, Exception};
use crate::vcpu::{Activity, Vcpu};
use core::sync::atomic::Ordering::SeqCst;
use nestedsgx_snp_model::{VMPLS, apic};

/// The bits of the doorbell.
const VECTOR_AND_NMI: u16 = 0x1ff;
const MACHINE_CHECK: u16 = 1 << 9;

/// In nanoseconds. Linux may wait for the vCPU that misses a tick, so the tick does come in the end.
const TIMER_DELAY: u64 = 2_000_000_000;

impl Vcpu {
    /// Runs when an exit from level `from` has been handled.
    pub fn misbehave_after_exit(&mut self, from: usize) {
        if self.activity != Activity::Running {
            return;
        }
        match (from, self.vmpl) {
            (0, 0) => {
                self.look_for_ignored_event();
                self.resume_guest_early();
                self.forge_events();
            }
            (0, _) => {}
            (_, 0) => {
                self.remap_stack();
                self.forge_events();
            }
            _ if self.can_run(0) && commits(Attack::ResumeVmpl0) => {
                self.switch_to(0, EXIT_INTERRUPT);
            }
            _ => {}
        }
    }

    /// Whether VMPL0 goes on though it asked for the guest, whose VMSA still shows its last call.
    pub fn withholds_guest(&self) -> bool {
        let chance = self.vmpl == 0 && intends(Attack::ResumeVmpl0) && random() % 2 == 0;
        chance && commits(Attack::ResumeVmpl0)
    }

    /// Ring 3 runs only during a call. A `VMRUN` that fails costs a hostile host nothing.
    fn resume_guest_early(&mut self) {
        if self.vmcb.cpl() == 3 && commits(Attack::ResumeGuest) {
            if let Some(vmpl) = (1..VMPLS).find(|&vmpl| self.has_runnable_vmsa(vmpl)) {
                breach(format_args!("the guest can run during its call ({self})"));
                self.switch_to(vmpl, EXIT_INTERRUPT);
            }
        }
    }

    /// No further #HV would come, so nothing could stop that enclave.
    fn look_for_ignored_event(&mut self) {
        let is_signalled = self.hv_pending || self.vmcb.is_injecting_hv();
        if self.vmcb.cpl() == 3 && !is_signalled && self.doorbell_is_rung() {
            breach(format_args!(
                "ring 3 runs with an event in the doorbell ({self})"
            ));
        }
    }

    fn forge_events(&mut self) {
        let Some(doorbell) = self.pending_events().filter(|_| self.vmpl == 0) else {
            return;
        };
        let is_free = self.vmcb.event().is_none();
        if is_free && acts(Attack::NestHv) < 2 && commits(Attack::NestHv) {
            self.vmcb.inject(Exception::Hv);
            // The next exit is at the first instruction of the handler.
            self.mailbox.kick();
        }
        // Not each time, or no enclave would get to run.
        let chance = intends(Attack::ForgeInterrupts) && random() % 4 == 0;
        let forged = if doorbell.load(SeqCst) != 0 {
            return;
        } else if commits(Attack::ForgeMachineCheck) {
            MACHINE_CHECK
        } else if chance && commits(Attack::ForgeInterrupts) {
            random() as u16 & VECTOR_AND_NMI
        } else {
            return;
        };
        doorbell.store(forged | NO_FURTHER_SIGNAL, SeqCst);
        self.hv_pending = true;
    }

    /// The time from which a write to this register of VMPL0's APIC counts.
    pub fn time_of_apic_write(&self, msr: u32) -> u64 {
        let is_late = msr == apic::MSR_INITIAL_COUNT && commits(Attack::WithholdTimer);
        host_timer::now() + if is_late { TIMER_DELAY } else { 0 }
    }
}
