//! The Guest-Hypervisor Communication Block (AMD publication 56421).

/// The version of the GHCB protocol that the firmware speaks.
pub const VERSION: u16 = 2;

/// Offsets in the GHCB page. Each field before `VALID_BITMAP` has a bit there.
pub mod field {
    /// The register RAX.
    pub const RAX: usize = 0x1f8;
    /// The register RCX.
    pub const RCX: usize = 0x308;
    /// The register RDX.
    pub const RDX: usize = 0x310;
    /// The register RBX.
    pub const RBX: usize = 0x318;
    /// The request, one of [`exit`](super::exit).
    pub const EXIT_CODE: usize = 0x390;
    /// The first operand, and then whether the request failed.
    pub const EXIT_INFO_1: usize = 0x398;
    /// The second operand, and then an error code.
    pub const EXIT_INFO_2: usize = 0x3a0;
    /// The address of a request's buffer.
    pub const SCRATCH: usize = 0x3a8;
    /// The bitmap of the fields that are valid.
    pub const VALID_BITMAP: usize = 0x3f0;
    /// The buffer within the page.
    pub const SHARED_BUFFER: usize = 0x800;
    /// The word with the protocol version in bits 31:16 and the usage above it.
    pub const VERSION_AND_USAGE: usize = 0xff8;
}

/// How many entries of a page-state change fit in the shared buffer.
pub const MAX_PAGE_STATE_ENTRIES: usize = 253;

/// The states that a guest can ask for a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageState {
    /// Encrypted, and assigned to the guest.
    Private = 1,
    /// Open to the host.
    Shared = 2,
}

/// The exit codes of requests.
pub mod exit {
    /// A `CPUID` instruction.
    pub const CPUID: u64 = 0x72;
    /// An access to a port.
    pub const IOIO: u64 = 0x7b;
    /// An access to an MSR.
    pub const MSR: u64 = 0x7c;
    /// The code that the processor records in a VMSA for `VMGEXIT`. It is not a request.
    pub const VMGEXIT: u64 = 0x403;
    /// Makes pages private or shared.
    pub const PAGE_STATE_CHANGE: u64 = 0x8000_0010;
    /// Passes a message to the AMD-SP.
    pub const GUEST_REQUEST: u64 = 0x8000_0011;
    /// The same, and also gives the host's certificates.
    pub const EXTENDED_GUEST_REQUEST: u64 = 0x8000_0012;
    /// Gives a vCPU a VMSA.
    pub const AP_CREATION: u64 = 0x8000_0013;
    /// Registers the doorbell page.
    pub const HV_DOORBELL: u64 = 0x8000_0014;
    /// Switches the vCPU to another level.
    pub const RUN_VMPL: u64 = 0x8000_0018;
}

/// The MSR protocol. A request or response is in bits 11:0.
pub mod msr {
    /// The number of the GHCB MSR.
    pub const ADDRESS: u32 = 0xc001_0130;
    /// The answer to `INFO`.
    pub const INFO_RESPONSE: u64 = 0x001;
    /// Asks for the host's versions of the protocol.
    pub const INFO: u64 = 0x002;
    /// Registers a GHCB page.
    pub const REGISTER: u64 = 0x012;
    /// The answer to `REGISTER`.
    pub const REGISTER_RESPONSE: u64 = 0x013;
    /// Makes one page private or shared.
    pub const PAGE_STATE: u64 = 0x014;
    /// The answer to `PAGE_STATE`.
    pub const PAGE_STATE_RESPONSE: u64 = 0x015;
    /// Switches the vCPU to another level.
    pub const RUN_VMPL: u64 = 0x016;
    /// Asks for the host's features.
    pub const FEATURES: u64 = 0x080;
    /// The answer to `FEATURES`.
    pub const FEATURES_RESPONSE: u64 = 0x081;
    /// Ends the VM.
    pub const TERMINATE: u64 = 0x100;
}

/// The bits of the features that a host says that it supports.
pub mod host_feature {
    /// SEV-SNP itself.
    pub const SNP: u64 = 1 << 0;
    /// The guest can create VMSAs.
    pub const AP_CREATION: u64 = 1 << 1;
    /// The host signals events through the doorbell page.
    pub const RESTRICTED_INJECTION: u64 = 1 << 2;
    /// A vCPU can have a VMSA for each level.
    pub const MULTI_VMPL: u64 = 1 << 5;
}

/// The #HV doorbell page.
pub mod doorbell {
    /// The pending interrupt's vector, in the 16 bits at offset 0. Those are all zero when nothing
    /// is pending.
    pub const VECTOR: u16 = 0xff;
    /// The bit there for a machine check.
    pub const MACHINE_CHECK: u16 = 1 << 9;
    /// The offset of the byte which says that the interrupt needs no EOI.
    pub const NO_EOI_REQUIRED: usize = 2;
}
