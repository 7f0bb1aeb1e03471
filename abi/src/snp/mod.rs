//! What SEV-SNP firmware shares with the processor, the AMD-SP, the host and the guest.

pub mod cpuid;
pub mod ghcb;
pub mod secrets;
pub mod svsm;
pub mod vmsa;

/// The size of a small page.
pub const PAGE: u64 = 0x1000;
/// The size of a large page.
pub const LARGE_PAGE: u64 = 0x20_0000;

/// The size operand of `PVALIDATE`, `RMPADJUST` and a page-state change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageSize {
    /// 4 KiB.
    Small = 0,
    /// 2 MiB.
    Large = 1,
}

impl PageSize {
    /// The size in bytes.
    pub const fn bytes(self) -> u64 {
        match self {
            Self::Small => PAGE,
            Self::Large => LARGE_PAGE,
        }
    }
}

/// Covers a page-aligned range with as few pages as possible.
pub fn pages(mut range: core::ops::Range<u64>) -> impl Iterator<Item = (u64, PageSize)> + Clone {
    core::iter::from_fn(move || {
        let at = range.start;
        let left = range.end.checked_sub(at).filter(|&left| left >= PAGE)?;
        let large = at % LARGE_PAGE == 0 && left >= LARGE_PAGE;
        let size = if large {
            PageSize::Large
        } else {
            PageSize::Small
        };
        range.start += size.bytes();
        Some((at, size))
    })
}

#[cfg(test)]
mod tests {
    use super::{PageSize::*, *};

    #[test]
    fn a_large_page_never_straddles_an_end_of_the_range() {
        let expected = [(0x1f_f000, Small), (0x20_0000, Large), (0x40_0000, Small)];
        assert!(pages(0x1f_f000..0x40_1000).eq(expected));
        assert!(pages(0x20_0000..0x3f_f000).all(|(_, size)| size == Small));
    }
}
