//! What all vCPUs share.

use crate::mailbox::Mailbox;
use crate::memory::Memory;
use crate::secure_processor::SecureProcessor;
use crate::svm::Intercepts;
use nestedsgx_snp_model::VMPLS;
use nestedsgx_snp_model::counters::Counters;
use nestedsgx_snp_model::layout::Layout;
use nestedsgx_snp_model::options::Options;
use spin::{Mutex, Once};

pub static MACHINE: Once<Machine> = Once::new();
pub static COUNTERS: Counters = Counters::new();

pub struct Machine {
    pub layout: &'static Layout,
    pub options: Options,
    pub cpus: usize,
    /// Each VMPL's nested page table.
    pub roots: [u64; VMPLS],
    pub intercepts: Intercepts,
    pub memory: Mutex<Memory>,
    pub secure_processor: Mutex<SecureProcessor>,
}

impl Machine {
    pub fn mailboxes(&self) -> impl Iterator<Item = &'static Mailbox> {
        (0..self.cpus).map(Mailbox::of)
    }
}
