//! The monitor's memory: the EPC, the EPCM, and each process's view of an enclave.

pub(crate) mod access;
pub(crate) mod epcm;
pub(crate) mod mapping;
pub(crate) mod pool;
pub(crate) mod process;
pub(crate) mod shootdown;
pub(crate) mod tree;
pub(crate) mod view;

/// The bits of an x86 page-table entry.
pub(crate) mod pte {
    pub const PRESENT: u64 = 1 << 0;
    pub const WRITABLE: u64 = 1 << 1;
    pub const USER: u64 = 1 << 2;
    pub const ACCESSED: u64 = 1 << 5;
    pub const DIRTY: u64 = 1 << 6;
    pub const HUGE: u64 = 1 << 7;
    pub const KEY_SHIFT: u32 = 59;
    pub const KEY: u64 = 0xf << KEY_SHIFT;
    pub const NO_EXECUTE: u64 = 1 << 63;
    /// The C-bit is among these.
    pub const ADDRESS: u64 = 0x000f_ffff_ffff_f000;
}

/// The end of the addresses that ring 3 can use with four levels of tables.
pub(crate) const USER_END: u64 = 1 << 47;

pub(crate) const fn is_canonical(address: u64) -> bool {
    address < USER_END || address >= USER_END.wrapping_neg()
}
