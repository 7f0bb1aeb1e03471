//! The option `hv-storm`: a host that injects #HV before every instruction of the firmware.
//!
//! It steps VMPL0's ring 0 with the trap flag, and injects once at each address. It does not
//! inject into the handler of a #HV.

use crate::svm::Exception;
use crate::vcpu::{Activity, Vcpu};
use alloc::collections::BTreeSet;
use nestedsgx_snp_model::vmsa;

pub const RFLAGS_TF: u64 = 1 << 8;
const DR6_STEP: u64 = 1 << 14;
/// In nanoseconds.
const LEAST_RUN: u64 = 1_000_000;

#[derive(Default)]
pub struct Storm {
    visited: BTreeSet<u64>,
    steps_left: u64,
    stepping: bool,
    /// The trap flag is in the frame of a #HV, and comes back when its handler returns.
    in_handler: bool,
    /// A #HV has interrupted ring 3. Its handler need not return, so it counts as running until
    /// the doorbell has been read.
    preempting: bool,
    /// The last tick came in ring 0.
    starved: bool,
    /// When the vCPU last exited, if that was in VMPL0's ring 0.
    last_step: Option<u64>,
}

impl Storm {
    pub fn begin_visit(&mut self, steps: u64) {
        (self.steps_left, self.in_handler) = (steps, false);
    }
}

impl Vcpu {
    fn set_trap_flag(&mut self, on: bool) -> bool {
        let flags = self.vmcb.get(vmsa::RFLAGS);
        self.vmcb.set(
            vmsa::RFLAGS,
            flags & !RFLAGS_TF | if on { RFLAGS_TF } else { 0 },
        );
        flags & RFLAGS_TF != 0
    }

    pub fn is_in_storm_handler(&self) -> bool {
        self.storm.in_handler && self.vmcb.cpl() == 0
    }

    /// Returns whether VMPL0's timer has run out.
    ///
    /// On a slow machine the steps from arming it to ring 3 outlast its period, so that no enclave
    /// would ever run. After a tick in ring 0, the time spent there does not count toward the next.
    pub fn advance_timer(&mut self, now: u64) -> bool {
        let stepped = self.machine.options.hv_storm != 0
            && self.activity == Activity::Running
            && self.vmpl == 0
            && self.vmcb.cpl() == 0;
        let last_step = core::mem::replace(&mut self.storm.last_step, stepped.then_some(now));
        if let Some(last_step) = last_step.filter(|_| self.storm.starved) {
            self.apic.postpone(now.saturating_sub(last_step));
        }
        let ticked = self.apic.advance(now);
        if ticked {
            self.storm.starved = stepped;
        }
        ticked
    }

    /// A timer that stands still could otherwise ring at every entry, before the vCPU has moved.
    pub fn alarm_time(&self, deadline: u64) -> u64 {
        let still_since = self.storm.last_step.filter(|_| self.storm.starved);
        still_since.map_or(deadline, |now| deadline.max(now + LEAST_RUN))
    }

    pub fn begin_step(&mut self) {
        let steps = self.machine.options.hv_storm;
        let active = steps != 0 && self.vmpl == 0 && self.doorbell.is_some();
        self.vmcb.intercept_debug(active);
        self.storm.stepping = false;
        if !active {
            return;
        }
        if self.vmcb.cpl() != 0 {
            self.storm.begin_visit(steps);
            self.storm.preempting = self.vmcb.is_injecting_hv();
        } else if self.storm.preempting {
            self.storm.preempting = self.doorbell_is_rung();
        }
        if self.storm.steps_left == 0 || self.storm.in_handler {
            return;
        }
        if self.vmcb.cpl() == 0 && self.vmcb.is_injecting_hv() {
            self.storm.in_handler = true;
            self.set_trap_flag(true);
        } else if self.vmcb.event().is_some() {
            // Stepping goes on from the first instruction of the event's handler.
            self.mailbox.kick();
        } else if self.vmcb.cpl() == 0 {
            self.storm.steps_left -= 1;
            self.storm.stepping = true;
            self.observe_step();
            self.set_trap_flag(true);
            if !self.storm.preempting && self.storm.visited.insert(self.vmcb.get(vmsa::RIP)) {
                self.storm.in_handler = true;
                self.signal_without_cause();
            }
        }
    }

    pub fn end_step(&mut self) {
        let stormy = self.machine.options.hv_storm != 0 && self.vmpl == 0 && self.vmcb.cpl() == 0;
        // An event that is delivered again must find the flag as it was.
        if stormy && self.vmcb.interrupted_event().is_none() && self.set_trap_flag(false) {
            self.storm.in_handler = false;
        }
    }

    pub fn debug_exit(&mut self) {
        let dr6 = self.vmcb.get(vmsa::DR6);
        let own_flag = self.vmcb.get(vmsa::RFLAGS) & RFLAGS_TF != 0;
        if self.storm.stepping || (dr6 & DR6_STEP != 0 && !own_flag) {
            self.vmcb.set(vmsa::DR6, dr6 & !DR6_STEP);
            self.storm.in_handler = false;
        } else {
            self.vmcb.inject(Exception::Debug);
        }
    }
}
