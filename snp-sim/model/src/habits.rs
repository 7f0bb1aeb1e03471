//! Ways in which one KVM differs from another, chosen as the [options](crate::options) are.

use crate::options::Files;
use alloc::string::String;
use alloc::vec::Vec;

/// The default is a KVM with planes.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Habits {
    /// AP creation for a guest's level takes the vCPU from VMPL0, and does not just end its `HLT`.
    pub ap_creation_switches: bool,
}

impl Habits {
    pub fn parse(file: impl Fn(&str) -> Option<Vec<u8>>) -> Result<Self, String> {
        let files = Files(file);
        Ok(Self {
            ap_creation_switches: files.switch("ap-creation-switches")?.unwrap_or(false),
        })
    }
}
