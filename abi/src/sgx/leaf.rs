//! The `ENCLU` instruction and its leaves.

/// The instruction's encoding.
pub const ENCLU: [u8; 3] = [0x0f, 0x01, 0xd7];

/// Intel's leaves, selected by EAX.
pub mod enclu {
    /// Makes a report for another enclave.
    pub const EREPORT: u32 = 0;
    /// Derives a key.
    pub const EGETKEY: u32 = 1;
    /// Enters an enclave.
    pub const EENTER: u32 = 2;
    /// Resumes a thread after an asynchronous exit.
    pub const ERESUME: u32 = 3;
    /// Leaves the enclave.
    pub const EEXIT: u32 = 4;
    /// Accepts the kernel's change to a page.
    pub const EACCEPT: u32 = 5;
    /// Extends a page's permissions.
    pub const EMODPE: u32 = 6;
    /// Accepts a new page, and fills it.
    pub const EACCEPTCOPY: u32 = 7;
    /// Goes back one SSA frame.
    pub const EDECCSSA: u32 = 9;
}

/// Our leaves for protection keys inside an enclave. On Intel they raise #GP.
///
/// Each returns in RAX a value of zero or more, or a negated error number. No other register
/// changes. Rights are a mask of [`DISABLE_ACCESS`](pkey::DISABLE_ACCESS) and
/// [`DISABLE_WRITE`](pkey::DISABLE_WRITE). They belong to a TCS, last across its exits, and start
/// with every key but 0 closed.
pub mod pkey {
    /// Takes PKRU away from the application, for this enclave. Other threads get their own rights
    /// when they next enter or resume.
    pub const ENABLE: u32 = 0x4e50_0000;
    /// Frees every key and gives PKRU back.
    pub const DISABLE: u32 = 0x4e50_0001;
    /// Allocates a key. RBX: the caller's rights. Returns a key from 1 to 15.
    pub const ALLOC: u32 = 0x4e50_0002;
    /// Frees a key. RBX: a key. Its pages go back to key 0.
    pub const FREE: u32 = 0x4e50_0003;
    /// Sets the caller's rights to a key. RBX: a key, RCX: the caller's rights.
    pub const SET: u32 = 0x4e50_0004;
    /// Tags pages with a key. RBX: a page-aligned address, RCX: a length, RDX: a key, or 0. Tags
    /// all the pages or none.
    pub const MPROTECT: u32 = 0x4e50_0005;

    /// The right that forbids reading and writing.
    pub const DISABLE_ACCESS: u64 = 1;
    /// The right that forbids writing.
    pub const DISABLE_WRITE: u64 = 2;

    /// Keys are not enabled.
    pub const EPERM: i64 = 1;
    /// The range has a page that is not an accepted, regular page of the enclave.
    pub const ENOMEM: i64 = 12;
    /// `ENABLE` found another thread inside the enclave.
    pub const EBUSY: i64 = 16;
    /// An argument is not valid.
    pub const EINVAL: i64 = 22;
    /// All 15 keys are taken.
    pub const ENOSPC: i64 = 28;
}

/// Our leaf by which an enclave says what need not be secret. On Intel it raises #GP.
pub mod protection {
    /// Sets the protection of pages. RBX: a page-aligned address, RCX: a length, RDX: one of the
    /// two below. Marks all the pages or none, and returns as [`MPROTECT`](super::pkey::MPROTECT)
    /// does. Keys need not be enabled.
    pub const SET: u32 = 0x4e51_0000;

    /// The page leaves the EPC encrypted, as every page does by default.
    pub const SECRET: u64 = 0;
    /// The page may leave the EPC authenticated and not encrypted.
    pub const INTEGRITY_ONLY: u64 = 1;
}
