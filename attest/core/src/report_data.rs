//! The `REPORT_DATA` of the monitor's VMPL0 reports.

use sha2::{Digest, Sha384};

/// The purposes for which the monitor asks for a report. A report made for one is useless for
/// another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Vouches for the attestation identity key. The body is the key's uncompressed SEC1 point.
    Aik,
    /// Vouches for one side of a key exchange between two monitors.
    Migration,
    /// Vouches for a request to a key service.
    KeyService,
}

impl Purpose {
    /// The 16 bytes that begin the `REPORT_DATA`.
    pub const fn tag(self) -> &'static [u8; 16] {
        match self {
            Self::Aik => b"NestedSGX/aik/v1",
            Self::Migration => b"NestedSGX/mig/v1",
            Self::KeyService => b"NestedSGX/key/v1",
        }
    }

    /// The `REPORT_DATA` for `body`: the tag, then the SHA-384 of `body`.
    pub fn report_data(self, body: &[u8]) -> [u8; 64] {
        let mut data = [0; 64];
        data[..16].copy_from_slice(self.tag());
        data[16..].copy_from_slice(&Sha384::digest(body));
        data
    }
}
