//! How one vCPU reaches another: it leaves a message and sends an NMI.

use crate::machine::{COUNTERS, Machine};
use crate::{cpu, lapic};
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use nestedsgx_snp_model::VMPLS;
use nestedsgx_snp_model::apic::Vectors;
use nestedsgx_snp_model::counters::Total;
use spin::Mutex;

pub const MAX_CPUS: usize = 64;
const NONE: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub enum VmsaChange {
    Create { gpa: u64, features: u64 },
    Destroy,
}

#[derive(Default)]
pub struct Mail {
    pub vmsas: [Option<VmsaChange>; VMPLS],
    pub run: Option<usize>,
    /// Interrupts for VMPL0.
    pub vectors: Vectors,
}

pub struct Mailbox {
    apic_id: AtomicU32,
    mail: Mutex<Option<Mail>>,
    /// Whether an NMI of ours is on its way. The lock is held while one is sent or accounted
    /// for, so that it is never mistaken for the guest's.
    kicked: Mutex<bool>,
    /// Odd while the vCPU is in the guest. TCG flushes the TLB whenever it changes.
    epoch: AtomicU64,
    /// The vCPUs that sleep until the epoch changes.
    waiters: AtomicU64,
    running_vmsa: AtomicU64,
}

static MAILBOXES: [Mailbox; MAX_CPUS] = [const {
    Mailbox {
        apic_id: AtomicU32::new(u32::MAX),
        mail: Mutex::new(None),
        kicked: Mutex::new(false),
        epoch: AtomicU64::new(0),
        waiters: AtomicU64::new(0),
        running_vmsa: AtomicU64::new(NONE),
    }
}; MAX_CPUS];

impl Mailbox {
    pub fn of(index: usize) -> &'static Self {
        &MAILBOXES[index]
    }

    pub fn announce(&self, apic_id: u32) {
        self.apic_id.store(apic_id, SeqCst);
    }

    pub fn is_announced(&self) -> bool {
        self.apic_id() != u32::MAX
    }

    pub fn apic_id(&self) -> u32 {
        self.apic_id.load(SeqCst)
    }

    pub fn post(&self, write: impl FnOnce(&mut Mail)) {
        write(self.mail.lock().get_or_insert_default());
        self.kick();
    }

    pub fn collect(&self) -> Option<Mail> {
        self.mail.lock().take()
    }

    pub fn kick(&self) {
        let mut kicked = self.kicked.lock();
        if !core::mem::replace(&mut *kicked, true) {
            lapic::send_nmi(self.apic_id());
        }
    }

    pub fn kick_if_mail(&self) {
        if self.mail.lock().is_some() {
            self.kick();
        }
    }

    /// Consumes any pending NMI. Returns whether there was one and no kick explains it.
    pub fn take_foreign_nmi(&self) -> bool {
        let mut kicked = self.kicked.lock();
        cpu::take_nmi() & !core::mem::take(&mut *kicked)
    }

    /// Sleeps until an NMI.
    pub fn sleep(&self) {
        cpu::wait_for_nmi();
        self.take_foreign_nmi();
    }

    pub fn set_running_vmsa(&self, gpa: Option<u64>) {
        self.running_vmsa.store(gpa.unwrap_or(NONE), SeqCst);
    }

    pub fn is_running(&self, vmsa: u64) -> bool {
        self.running_vmsa.load(SeqCst) == vmsa
    }

    pub fn in_guest(&self, run: impl FnOnce()) {
        self.epoch.fetch_add(1, SeqCst);
        run();
        self.epoch.fetch_add(1, SeqCst);
        let mut waiters = self.waiters.swap(0, SeqCst);
        while waiters != 0 {
            Self::of(waiters.trailing_zeros() as usize).kick();
            waiters &= waiters - 1;
        }
    }
}

/// Returns when no vCPU has a translation from before the call. `caller` is outside the guest.
pub fn flush_all_tlbs(machine: &Machine, caller: usize) {
    COUNTERS.add(Total::TlbShootdowns);
    let mut epochs = [0; MAX_CPUS];
    for (epoch, other) in epochs.iter_mut().zip(machine.mailboxes()) {
        *epoch = other.epoch.load(SeqCst);
        if *epoch & 1 != 0 {
            other.waiters.fetch_or(1 << caller, SeqCst);
            other.kick();
        }
    }
    for (&epoch, other) in epochs.iter().zip(machine.mailboxes()) {
        while epoch & 1 != 0 && other.epoch.load(SeqCst) == epoch {
            Mailbox::of(caller).sleep();
        }
    }
}
