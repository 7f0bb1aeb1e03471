//! The Guest-Hypervisor Communication Block (AMD publication 56421).

pub const VERSION: u16 = 2;

/// Offsets in the GHCB page. Each field before `VALID_BITMAP` has a bit there.
pub mod field {
    pub const RAX: usize = 0x1f8;
    pub const RCX: usize = 0x308;
    pub const RDX: usize = 0x310;
    pub const RBX: usize = 0x318;
    pub const EXIT_CODE: usize = 0x390;
    pub const EXIT_INFO_1: usize = 0x398;
    pub const EXIT_INFO_2: usize = 0x3a0;
    pub const SCRATCH: usize = 0x3a8;
    pub const VALID_BITMAP: usize = 0x3f0;
    pub const SHARED_BUFFER: usize = 0x800;
    /// The word with the protocol version in bits 31:16 and the usage above it.
    pub const VERSION_AND_USAGE: usize = 0xff8;
}

/// How many entries of a page-state change fit in the shared buffer.
pub const MAX_PAGE_STATE_ENTRIES: usize = 253;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageState {
    Private = 1,
    Shared = 2,
}

pub mod exit {
    pub const CPUID: u64 = 0x72;
    pub const IOIO: u64 = 0x7b;
    pub const MSR: u64 = 0x7c;
    /// What the processor records in a VMSA, not something to ask for.
    pub const VMGEXIT: u64 = 0x403;
    pub const PAGE_STATE_CHANGE: u64 = 0x8000_0010;
    pub const GUEST_REQUEST: u64 = 0x8000_0011;
    pub const EXTENDED_GUEST_REQUEST: u64 = 0x8000_0012;
    pub const AP_CREATION: u64 = 0x8000_0013;
    pub const HV_DOORBELL: u64 = 0x8000_0014;
    pub const RUN_VMPL: u64 = 0x8000_0018;
}

/// The MSR protocol. A request or response is in bits 11:0.
pub mod msr {
    pub const ADDRESS: u32 = 0xc001_0130;
    pub const INFO_RESPONSE: u64 = 0x001;
    pub const INFO: u64 = 0x002;
    pub const REGISTER: u64 = 0x012;
    pub const REGISTER_RESPONSE: u64 = 0x013;
    pub const PAGE_STATE: u64 = 0x014;
    pub const PAGE_STATE_RESPONSE: u64 = 0x015;
    pub const RUN_VMPL: u64 = 0x016;
    pub const FEATURES: u64 = 0x080;
    pub const FEATURES_RESPONSE: u64 = 0x081;
    pub const TERMINATE: u64 = 0x100;
}

/// What a host says that it supports.
pub mod host_feature {
    pub const SNP: u64 = 1 << 0;
    pub const AP_CREATION: u64 = 1 << 1;
    pub const RESTRICTED_INJECTION: u64 = 1 << 2;
    pub const MULTI_VMPL: u64 = 1 << 5;
}

/// The #HV doorbell page.
pub mod doorbell {
    /// Of the 16 bits at offset 0, which are all zero when nothing is pending.
    pub const VECTOR: u16 = 0xff;
    pub const MACHINE_CHECK: u16 = 1 << 9;
    /// The offset of a byte.
    pub const NO_EOI_REQUIRED: usize = 2;
}
