//! The guest's own address translation, for the instructions and events done in software.

use crate::fields::Fields;
use crate::{C_BIT, vmsa};

const ADDRESS: u64 = 0xf_ffff_ffff_f000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Translation {
    pub gpa: u64,
    pub private: bool,
    pub writable: bool,
    pub user: bool,
}

/// Translates `linear` under the save area `state`. `read` gives the table entry at an address.
/// Legacy paging without PAE has no room for a C-bit and is not supported.
pub fn translate(
    state: &[u8],
    linear: u64,
    read: impl Fn(u64) -> Option<u64>,
) -> Option<Translation> {
    let cr0 = state.u64_at(vmsa::CR0);
    if cr0 & (1 << 31) == 0 {
        return Some(Translation {
            gpa: linear & 0xffff_ffff,
            private: true,
            writable: true,
            user: true,
        });
    }
    let long = state.u64_at(vmsa::EFER) & vmsa::EFER_LMA != 0;
    let cr3 = state.u64_at(vmsa::CR3);
    let (mut table, mut shift, linear) = if long {
        (cr3 & ADDRESS, 39, linear)
    } else {
        (cr3 & 0xffff_ffe0, 30, linear & 0xffff_ffff)
    };
    let (mut writable, mut user) = (true, true);
    loop {
        let entry = read((table & !C_BIT) + 8 * ((linear >> shift) & 511))?;
        if entry & 1 == 0 {
            return None;
        }
        writable &= entry & 2 != 0 || (!long && shift == 30);
        user &= entry & 4 != 0 || (!long && shift == 30);
        table = entry & ADDRESS;
        if shift == 12 || (shift < 39 && entry & 0x80 != 0) {
            let offset = (1 << shift) - 1;
            return Some(Translation {
                gpa: table & !C_BIT & !offset | linear & offset,
                private: table & C_BIT != 0,
                writable: writable || cr0 & (1 << 16) == 0,
                user,
            });
        }
        shift -= 9;
    }
}
