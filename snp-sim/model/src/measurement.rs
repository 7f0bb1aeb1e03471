//! The launch digest (firmware ABI, `SNP_LAUNCH_UPDATE` and its PAGE_INFO structure).

use crate::Page;
use crate::fields::Fields;
use sha2::{Digest, Sha384};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageType {
    Normal = 1,
    Vmsa = 2,
    Unmeasured = 4,
    Secrets = 5,
    Cpuid = 6,
}

pub struct Measurement(pub [u8; 48]);

impl Default for Measurement {
    fn default() -> Self {
        Self([0; 48])
    }
}

impl Measurement {
    pub fn extend(&mut self, gpa: u64, page_type: PageType, contents: &Page) {
        let mut info = [0u8; 0x70];
        info.put(0, &self.0);
        if matches!(page_type, PageType::Normal | PageType::Vmsa) {
            info.put(0x30, &Sha384::digest(contents));
        }
        info.put_u16(0x60, 0x70);
        info[0x62] = page_type as u8;
        info.put_u64(0x68, gpa);
        self.0 = Sha384::digest(info).into();
    }
}
