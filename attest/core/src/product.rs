//! Processor generations, and the layout of each one's TCB version.

use core::fmt;

use nestedsgx_abi::snp_report::TcbVersion;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

/// The processors under one root. The values are stored in policies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(u8)]
pub enum Product {
    /// EPYC 7003.
    Milan = 1,
    /// EPYC 8004 and 9004.
    Genoa = 2,
    /// EPYC 9005.
    Turin = 3,
    /// The generation after Turin.
    Venice = 4,
    /// snp-sim, which has Milan's layouts. Its keys are public, so anyone can sign as it.
    Simulated = 0xff,
}

impl Product {
    /// Every product.
    pub const ALL: [Self; 5] = [
        Self::Milan,
        Self::Genoa,
        Self::Turin,
        Self::Venice,
        Self::Simulated,
    ];

    /// The name that AMD's certificates and key server use.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Milan => "Milan",
            Self::Genoa => "Genoa",
            Self::Turin => "Turin",
            Self::Venice => "Venice",
            Self::Simulated => "Simulated",
        }
    }

    /// Reads `Milan` or `Milan-B0`. Steppings are dropped: AMD has issued wrong ones.
    pub fn from_name(name: &str) -> Option<Self> {
        let line = name.split('-').next()?;
        Self::ALL
            .into_iter()
            .find(|product| product.name().eq_ignore_ascii_case(line))
    }

    /// How many bytes of `CHIP_ID` identify a chip. The rest are zero.
    pub const fn chip_id_size(self) -> usize {
        match self {
            Self::Milan | Self::Genoa | Self::Simulated => 64,
            Self::Turin | Self::Venice => 8,
        }
    }

    /// Whether the TCB version has an FMC component.
    pub const fn has_fmc(self) -> bool {
        matches!(self, Self::Turin | Self::Venice)
    }

    /// Whether reports have an extended TCB version. The TCB version then has no boot loader and no
    /// microcode.
    pub const fn has_extended_tcb(self) -> bool {
        matches!(self, Self::Venice)
    }

    /// The levels in a TCB version of this product's.
    pub const fn tcb(self, version: TcbVersion) -> Tcb {
        let [fmc, bootloader, tee, snp, microcode] = match (self, version.0) {
            (
                Self::Milan | Self::Genoa | Self::Simulated,
                [bootloader, tee, _, _, _, _, snp, microcode],
            ) => [0, bootloader, tee, snp, microcode],
            (Self::Turin, [fmc, bootloader, tee, snp, _, _, _, microcode]) => {
                [fmc, bootloader, tee, snp, microcode]
            }
            (Self::Venice, [fmc, tee, snp, ..]) => [fmc, 0, tee, snp, 0],
        };
        Tcb {
            fmc,
            bootloader,
            tee,
            snp,
            microcode,
        }
    }
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The security patch levels in a TCB version, whatever its layout.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Tcb {
    /// The level of the first mutable code, which is zero before Turin.
    pub fmc: u8,
    /// The level of the AMD-SP's boot loader.
    pub bootloader: u8,
    /// The level of the AMD-SP's operating system.
    pub tee: u8,
    /// The level of the SNP firmware.
    pub snp: u8,
    /// The level of the microcode.
    pub microcode: u8,
}

impl Tcb {
    /// Whether every component reaches `least`'s. A newer one never makes up for an older one.
    pub fn is_at_least(&self, least: &Self) -> bool {
        let mut pairs = self.as_bytes().iter().zip(least.as_bytes());
        pairs.all(|(have, need)| have >= need)
    }
}

impl fmt::Display for Tcb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.fmc != 0 {
            write!(f, "fmc={},", self.fmc)?;
        }
        write!(
            f,
            "bootloader={},tee={},snp={},microcode={}",
            self.bootloader, self.tee, self.snp, self.microcode
        )
    }
}
