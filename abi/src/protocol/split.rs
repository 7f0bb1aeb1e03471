//! Paging for an enclave whose pages rest far away, where each write and each byte costs.
//! docs/split.md gives the design.
//!
//! `SPILL` and `RECALL` are `EWB` and `ELDU` for a guest that keeps each page's
//! [`form`](super::migration::form) beside its tag. Both pairs may be used on one enclave, but a page
//! that `SPILL` gave a form other than 0 needs `RECALL`.

pub mod call {
    /// Batch, as `EWB`. It takes [`ONLY_IDLE`](crate::protocol::page_flag::ONLY_IDLE) and
    /// [`HAS_COPY`](super::HAS_COPY), and sets `flags` to the copy's form: `ZERO` where the policy
    /// allows that, `CLEAR` where the enclave does, or `KEPT`.
    pub const SPILL: u32 = 18;
    /// Batch, as `ELDU`, with the copy's form in `flags`. The monitor then watches the page for
    /// writes, as far as it has room to.
    pub const RECALL: u32 = 19;
    /// RCX: the enclave, RDX: the offset of the first of [`SAMPLE_PAGES`](super::SAMPLE_PAGES) pages,
    /// R8: where to write a bit for each, lowest first. A bit is set if its page is resident, and was
    /// used since it was last sampled or spared by `ONLY_IDLE`.
    pub const SAMPLE_USE: u32 = 20;
}

/// Into `SPILL`: the guest still has the copy that it gave `RECALL`.
pub const HAS_COPY: u64 = 1 << 6;
pub const SAMPLE_PAGES: u64 = 4096;
