//! `TCB_VERSION`, in Milan's layout.

use core::{fmt, str::FromStr};

/// The patch levels of the platform's parts. As text: `BOOTLOADER.TEE.SNP.MICROCODE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tcb {
    pub bootloader: u8,
    pub tee: u8,
    pub snp: u8,
    pub microcode: u8,
}

impl Tcb {
    /// The level of a chip that was given none. It never changes, since keys depend on it.
    pub const DEFAULT: Self = Self {
        bootloader: 4,
        tee: 0,
        snp: 24,
        microcode: 219,
    };

    pub fn to_bytes(self) -> [u8; 8] {
        let Self {
            bootloader,
            tee,
            snp,
            microcode,
        } = self;
        [bootloader, tee, 0, 0, 0, 0, snp, microcode]
    }

    /// `None` if a reserved byte is set.
    pub(crate) fn from_bytes(bytes: [u8; 8]) -> Option<Self> {
        let [bootloader, tee, 0, 0, 0, 0, snp, microcode] = bytes else {
            return None;
        };
        Some(Self {
            bootloader,
            tee,
            snp,
            microcode,
        })
    }

    /// Whether any part is later than in `limit`.
    pub(crate) fn exceeds(self, limit: Self) -> bool {
        core::iter::zip(self.to_bytes(), limit.to_bytes()).any(|(own, limit)| own > limit)
    }
}

pub(crate) const SYNTAX: &str = "BOOTLOADER.TEE.SNP.MICROCODE, each from 0 to 255";

impl FromStr for Tcb {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut parts = text.split('.').map(str::parse::<u8>);
        match core::array::from_fn(|_| parts.next()) {
            [
                Some(Ok(bootloader)),
                Some(Ok(tee)),
                Some(Ok(snp)),
                Some(Ok(microcode)),
                None,
            ] => Ok(Self {
                bootloader,
                tee,
                snp,
                microcode,
            }),
            _ => Err(SYNTAX),
        }
    }
}

impl fmt::Display for Tcb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [bootloader, tee, .., snp, microcode] = self.to_bytes();
        write!(f, "{bootloader}.{tee}.{snp}.{microcode}")
    }
}
