//! Restricted Injection for VMPL0 (GHCB specification, section 5), and NMIs for the guest.

use crate::host_timer;
use crate::hostile::{self, Attack};
use crate::machine::COUNTERS;
use crate::svm::{self, Exception};
use crate::vcpu::{Activity, Vcpu};
use core::sync::atomic::{AtomicU16, Ordering::SeqCst};
use nestedsgx_snp_model::counters::Total;
use nestedsgx_snp_model::{apic, vmsa};

const PENDING_VECTOR: u16 = 0xff;
pub const NO_FURTHER_SIGNAL: u16 = 1 << 15;
const STI: u8 = 0xfb;
const HLT: u8 = 0xf4;
pub const RFLAGS_IF: u64 = 1 << 9;

impl Vcpu {
    /// Runs before each entry to the guest and each sleep.
    pub fn prepare_interrupts(&mut self) {
        if self.activity == Activity::Parked {
            return;
        }
        if self.advance_timer(host_timer::now()) {
            COUNTERS.add(Total::TimerEvents);
        }
        if self.vmpl != 0 && self.machine.options.wake_vmpl0 && self.ring_doorbell() {
            self.switch_to(0, svm::EXIT_INTERRUPT);
        }
        if self.vmpl == 0 && self.is_in_storm_handler() {
            // The doorbell does not show the storm's #HV, so it would not hold back a real one.
            // The step that follows the handler comes here again.
        } else if self.vmpl == 0 {
            self.ring_doorbell();
            if self.hv_pending && self.inject_soon(Exception::Hv) {
                COUNTERS.add(Total::HvInjections);
                self.hv_pending = false;
                self.activity = Activity::Running;
            }
        } else if self.nmi_pending && !self.nmi_masked && self.inject_soon(Exception::Nmi) {
            (self.nmi_pending, self.nmi_masked) = (false, true);
        }
        let Some(deadline) = self.apic.deadline() else {
            self.vmcb.intercept(svm::EXIT_INTERRUPT, false);
            self.vmcb.intercept(svm::EXIT_IRET, false);
            return;
        };
        if self.vmpl == 0 {
            let may_wait = self.activity == Activity::Running
                && self.vmcb.exit().0 != svm::EXIT_INTERRUPT
                && !self.machine.options.needs_every_exit();
            let waits = may_wait && self.alarm.can_wait_for_guest();
            self.vmcb.intercept(svm::EXIT_INTERRUPT, waits);
            if !waits {
                let at = self.alarm_time(deadline);
                self.alarm.set(at);
            }
        } else if self.machine.options.wake_vmpl0 {
            // The guest has the only timer, so the host looks at the clock on each of its interrupts.
            // It lets one through by waiting for the handler's IRET instead.
            let arrived = self.vmcb.exit().0 == svm::EXIT_INTERRUPT;
            self.vmcb.intercept(svm::EXIT_INTERRUPT, !arrived);
            self.vmcb.intercept(svm::EXIT_IRET, arrived);
        }
    }

    /// Injects now, or else arranges an exit just after the event that is in the way.
    fn inject_soon(&mut self, exception: Exception) -> bool {
        let free = self.vmcb.event().is_none();
        if free {
            self.vmcb.inject(exception);
        } else {
            self.mailbox.kick();
        }
        free
    }

    pub fn pending_events(&self) -> Option<&'static AtomicU16> {
        let gpa = self.doorbell.filter(|&gpa| self.is_shared(gpa, 2))?;
        // SAFETY: the page is shared RAM, and registration refuses address 0.
        Some(unsafe { AtomicU16::from_ptr(gpa as *mut u16) })
    }

    /// Injects #HV with no interrupt behind it. The doorbell is left alone, because a mark there
    /// would hold back real signals until the firmware next looked.
    pub fn signal_without_cause(&mut self) {
        COUNTERS.add(Total::HvInjections);
        self.vmcb.inject(Exception::Hv);
    }

    /// Whether the doorbell holds a signal that the firmware has not taken.
    pub fn doorbell_is_rung(&mut self) -> bool {
        self.pending_events()
            .is_some_and(|events| events.load(SeqCst) & NO_FURTHER_SIGNAL != 0)
    }

    pub fn is_tick_due(&self) -> bool {
        self.apic.has_interrupt()
            || self
                .apic
                .deadline()
                .is_some_and(|at| at <= host_timer::now())
    }

    /// Moves an interrupt to the doorbell page. Returns whether that calls for a #HV.
    fn ring_doorbell(&mut self) -> bool {
        let restricted = self.levels[0].features & vmsa::RESTRICTED_INJECTION != 0;

        if !restricted || self.tick_is_held || !self.apic.has_interrupt() {
            return false;
        }
        let Some(events) = self.pending_events() else {
            return false;
        };
        if events.load(SeqCst) & PENDING_VECTOR != 0 {
            return false;
        }
        let vector = self.apic.acknowledge().map_or(0, u16::from);
        let signal = events.fetch_or(vector | NO_FURTHER_SIGNAL, SeqCst) & NO_FURTHER_SIGNAL == 0;
        self.hv_pending |= signal;
        signal
    }

    pub fn return_timer(&mut self) {
        self.alarm.forget_guests_tick();
        if self.alarm.is_borrowed() {
            self.alarm.give_back();
            // The alarm may just have rung. A kick that is consumed with it must be sent again.
            self.mailbox.take_foreign_nmi();
            self.mailbox.kick_if_mail();
        }
    }

    pub fn nmi_exit(&mut self) {
        self.nmi_pending |= self.mailbox.take_foreign_nmi() && !self.alarm.is_borrowed();
        self.alarm.may_have_rung();
        // TCG's VMRUN does not restore the interrupt shadow, so the guest could take its last
        // interrupt before HLT and then sleep. Let it run STI again.
        if self.vmpl != 0
            && self.vmcb.in_interrupt_shadow()
            && (self.code(u64::MAX), self.code(0)) == (Some(STI), Some(HLT))
        {
            self.vmcb.skip(u64::MAX);
            self.vmcb
                .set(vmsa::RFLAGS, self.vmcb.get(vmsa::RFLAGS) & !RFLAGS_IF);
        }
    }

    /// Sends an x2APIC interrupt command to VMPL0 of its destinations. Only fixed delivery works.
    pub fn send_ipi(&mut self, command: u64) -> Option<()> {
        let sender = self.mailbox.apic_id();
        ((command >> 8) & 7 == 0).then(|| {
            for other in self.machine.mailboxes() {
                if apic::is_destination(command, sender, other.apic_id())
                    && !hostile::commits(Attack::DropIpis)
                {
                    other.post(|mail| mail.vectors.insert(command as u8));
                }
            }
        })
    }
}
