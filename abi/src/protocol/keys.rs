//! The calls for quotes and the owner's policy. Each may return
//! [`UNAVAILABLE`](super::status::UNAVAILABLE) while the host withholds the AMD-SP.

/// The call numbers. Where a call takes a buffer and its size, it returns in RCX the size of what
/// it has to write, also when that does not fit and the status is `INVALID_PARAMETER`.
pub mod call {
    /// Gives the target of reports that are to be quoted. RCX: where to write the TARGETINFO for
    /// which an enclave makes a report to be quoted.
    pub const QUOTING_TARGET: u32 = 0x100;
    /// Makes a quote of a report. RCX: a buffer, RDX: its size, R8: a REPORT. Gives
    /// `MacCompareFail` unless an enclave made the report for the quoting target since this VM
    /// started.
    pub const QUOTE: u32 = 0x101;
    /// Puts a policy in force. RCX: a signed policy, RDX: its size. With `INVALID_REQUEST`, RCX is
    /// a [`policy_refusal`](super::policy_refusal).
    pub const LOAD_POLICY: u32 = 0x102;
    /// Gives the policy in force. RCX: a buffer, RDX: its size. Writes the policy in force, which
    /// has size 0 if there is none.
    pub const READ_POLICY: u32 = 0x103;
    /// Gives the machine's security versions. RCX: where to write the current root's CPUSVN, and
    /// then the latest that the platform allows.
    pub const CPUSVN: u32 = 0x104;
    /// Gives the keys by which a key service knows this machine. RCX: where to write an
    /// [`AttestedEnrolment`](crate::protocol::key_service::AttestedEnrolment). The two numbers
    /// before it mean other calls to firmware that machines may be kept on.
    pub const ENROLMENT: u32 = 0x107;
}

/// Why `LOAD_POLICY` left the policy as it was.
pub mod policy_refusal {
    /// The policy is malformed, too large, or from a later release.
    pub const UNREADABLE: u64 = 1;
    /// The policy's signature is wrong.
    pub const BAD_SIGNATURE: u64 = 2;
    /// `HOST_DATA` does not name its signer.
    pub const OTHER_OWNER: u64 = 3;
    /// Another policy, whose number is no lower, is in force.
    pub const SUPERSEDED: u64 = 4;
}
