//! Both forms of the guest-hypervisor protocol (GHCB specification, sections 2 and 4).

use crate::Page;
use crate::fields::Fields;
use crate::rmp::Size;
use core::ops::Range;

pub const FEATURE_AP_CREATION: u64 = 1 << 1;
pub const FEATURE_RESTRICTED_INJECTION: u64 = 1 << 2;
pub const FEATURE_TIMER: u64 = 1 << 3;
pub const FEATURE_APIC_ID_LIST: u64 = 1 << 4;
pub const FEATURE_MULTI_VMPL: u64 = 1 << 5;
/// SEV-SNP itself and all of the above.
pub const FEATURES: u64 = 0x3f;

pub const EXIT_DR7_READ: u64 = 0x27;
pub const EXIT_DR7_WRITE: u64 = 0x37;
pub const EXIT_CPUID: u64 = 0x72;
pub const EXIT_IO: u64 = 0x7b;
pub const EXIT_MSR: u64 = 0x7c;
pub const EXIT_VMMCALL: u64 = 0x81;
pub const EXIT_WBINVD: u64 = 0x89;
pub const EXIT_MMIO_READ: u64 = 0x8000_0001;
pub const EXIT_MMIO_WRITE: u64 = 0x8000_0002;
pub const EXIT_NMI_COMPLETE: u64 = 0x8000_0003;
pub const EXIT_AP_RESET_HOLD: u64 = 0x8000_0004;
pub const EXIT_AP_JUMP_TABLE: u64 = 0x8000_0005;
pub const EXIT_PAGE_STATE: u64 = 0x8000_0010;
pub const EXIT_GUEST_REQUEST: u64 = 0x8000_0011;
pub const EXIT_EXTENDED_GUEST_REQUEST: u64 = 0x8000_0012;
pub const EXIT_AP_CREATION: u64 = 0x8000_0013;
pub const EXIT_DOORBELL: u64 = 0x8000_0014;
pub const EXIT_IPI: u64 = 0x8000_0015;
pub const EXIT_TIMER: u64 = 0x8000_0016;
pub const EXIT_APIC_ID_LIST: u64 = 0x8000_0017;
pub const EXIT_RUN_VMPL: u64 = 0x8000_0018;
pub const EXIT_FEATURES: u64 = 0x8000_fffd;
pub const EXIT_TERMINATE: u64 = 0x8000_fffe;

/// The feature bit without which the host does not know this exit.
pub fn feature_for(exit: u64) -> u64 {
    match exit {
        EXIT_AP_CREATION => FEATURE_AP_CREATION,
        EXIT_DOORBELL | EXIT_IPI => FEATURE_RESTRICTED_INJECTION,
        EXIT_TIMER => FEATURE_TIMER,
        EXIT_APIC_ID_LIST => FEATURE_APIC_ID_LIST,
        EXIT_RUN_VMPL => FEATURE_MULTI_VMPL,
        _ => 0,
    }
}

/// What the GHCB MSR holds at a `VMGEXIT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MsrRequest {
    Page { gpa: u64 },
    Information,
    Cpuid { leaf: u32, register: usize },
    ResetHold,
    PreferredPage,
    Register { gpa: u64 },
    PageState { gpa: u64, operation: u8 },
    RunVmpl { vmpl: usize },
    Features,
    Terminate { set: u8, code: u8 },
    Unknown,
}

impl MsrRequest {
    pub fn decode(msr: u64) -> Self {
        match msr & 0xfff {
            0 => Self::Page { gpa: msr },
            0x002 => Self::Information,
            0x004 => Self::Cpuid {
                leaf: (msr >> 32) as u32,
                register: (msr >> 30) as usize & 3,
            },
            0x006 => Self::ResetHold,
            0x010 => Self::PreferredPage,
            0x012 => Self::Register { gpa: msr & !0xfff },
            0x014 => Self::PageState {
                gpa: msr & 0xf_ffff_ffff_f000,
                operation: (msr >> 52) as u8 & 0xf,
            },
            0x016 => Self::RunVmpl {
                vmpl: usize::from((msr >> 32) as u8),
            },
            0x080 => Self::Features,
            0x100 => Self::Terminate {
                set: (msr >> 12) as u8 & 0xf,
                code: (msr >> 16) as u8,
            },
            _ => Self::Unknown,
        }
    }
}

/// A quadword of the GHCB, by its offset.
#[derive(Clone, Copy, Debug)]
pub enum Field {
    Rax = 0x1f8,
    Rcx = 0x308,
    Rdx = 0x310,
    Rbx = 0x318,
    ExitCode = 0x390,
    Info1 = 0x398,
    Info2 = 0x3a0,
    Scratch = 0x3a8,
    Xcr0 = 0x3e8,
}

const VALID_BITMAP: Range<usize> = 0x3f0..0x400;
pub const SHARED_BUFFER: Range<u64> = 0x800..0xff0;

/// Why the host did not do what was asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    NotRegistered = 1,
    InvalidUsage = 2,
    InvalidScratch = 3,
    MissingInput = 4,
    InvalidInput = 5,
    InvalidEvent = 6,
    /// The guest is to raise #GP(0) in itself.
    GeneralProtection,
}

/// A request in a GHCB page, and the reply to it.
pub struct Ghcb<'a> {
    page: &'a mut Page,
    valid: u128,
}

impl<'a> Ghcb<'a> {
    /// Takes the guest's valid bits out of the page, which then marks only the reply's fields.
    pub fn open(page: &'a mut Page) -> Self {
        let bitmap = &mut page[VALID_BITMAP];
        let valid = u128::from(bitmap.u64_at(0)) | u128::from(bitmap.u64_at(8)) << 64;
        bitmap.fill(0);
        Self { page, valid }
    }

    /// The exit code and its two parameters.
    pub fn request(&self) -> Result<(u64, u64, u64), Refusal> {
        if self.page.u32_at(0xffc) != 0 {
            return Err(Refusal::InvalidUsage);
        }
        let code = self.get(Field::ExitCode)?;
        Ok((code, self.get(Field::Info1)?, self.get(Field::Info2)?))
    }

    pub fn get(&self, field: Field) -> Result<u64, Refusal> {
        if self.valid & (1 << (field as usize / 8)) == 0 {
            return Err(Refusal::MissingInput);
        }
        Ok(self.page.u64_at(field as usize))
    }

    pub fn set(&mut self, field: Field, value: u64) {
        let bit = field as usize / 8;
        self.page[VALID_BITMAP.start + bit / 8] |= 1 << (bit % 8);
        self.page.put_u64(field as usize, value);
    }

    /// The shared buffer from `offset` in the page to its end.
    pub fn buffer(&mut self, offset: u64) -> Result<&mut [u8], Refusal> {
        if !SHARED_BUFFER.contains(&offset) {
            return Err(Refusal::InvalidScratch);
        }
        Ok(&mut self.page[offset as usize..SHARED_BUFFER.end as usize])
    }

    /// Ends the exchange, with the value for SW_EXITINFO2 or a refusal.
    pub fn reply(mut self, outcome: Result<u64, Refusal>) {
        let (info1, info2) = match outcome {
            Ok(info2) => (0, info2),
            Err(Refusal::GeneralProtection) => (1, 0x8000_0b0d),
            Err(refusal) => (2, refusal as u64),
        };
        self.set(Field::Info1, info1);
        self.set(Field::Info2, info2);
    }
}

/// SW_EXITINFO1 of a port access, which is also SVM's EXITINFO1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortAccess {
    pub port: u16,
    pub bytes: usize,
    pub input: bool,
    pub string: bool,
}

impl PortAccess {
    pub fn decode(info: u64) -> Option<Self> {
        let bytes = (info >> 4) as usize & 7;
        bytes.is_power_of_two().then_some(Self {
            port: (info >> 16) as u16,
            bytes,
            input: info & 1 != 0,
            string: info & 4 != 0,
        })
    }
}

pub const PSC_PRIVATE: u8 = 1;
pub const PSC_SHARED: u8 = 2;
pub const PSC_SMASH: u8 = 3;
pub const PSC_UNSMASH: u8 = 4;
pub const PSC_BAD_HEADER: u64 = 1 << 32 | 1;
pub const PSC_BAD_ENTRY: u64 = 1 << 32 | 2;

/// Works through a page-state-change list, recording progress in it. Returns SW_EXITINFO2.
pub fn change_page_states(list: &mut [u8], mut change: impl FnMut(u64, Size, u8) -> bool) -> u64 {
    if list.len() < 8 || 16 + 8 * usize::from(list.u16_at(2)) > list.len() {
        return PSC_BAD_HEADER;
    }
    for index in list.u16_at(0)..=list.u16_at(2) {
        let offset = 8 + 8 * usize::from(index);
        let entry = list.u64_at(offset);
        let (gpa, size) = (entry & 0xf_ffff_ffff_f000, Size::from_bit(entry >> 56));
        let well_formed = entry >> 57 == 0 && gpa & (size.bytes() - 1) == 0;
        if !well_formed || !change(gpa, size, (entry >> 52) as u8 & 0xf) {
            return PSC_BAD_ENTRY;
        }
        list.put_u64(offset, entry & !0xfff | (size.bytes() / crate::PAGE));
        list.put_u16(0, index + 1);
    }
    0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_without_its_valid_bit_is_missing() {
        let mut page = [0; 4096];
        page.put_u64(0x390, EXIT_CPUID);
        page[0x3fe] = 0b1100;
        let ghcb = Ghcb::open(&mut page);
        assert_eq!(ghcb.get(Field::ExitCode), Ok(EXIT_CPUID));
        let refusal = ghcb.request().unwrap_err();
        ghcb.reply(Err(refusal));
        assert_eq!((page.u64_at(0x398), page.u64_at(0x3a0)), (2, 4));
        assert_eq!(page[0x3fe], 0b1_1000);
    }

    #[test]
    fn a_page_state_list_stops_at_a_misaligned_entry() {
        let mut list = [0u8; 32];
        list.put_u16(2, 2);
        list.put_u64(8, 0x20_0000 | 1 << 52 | 1 << 56);
        list.put_u64(16, 0x1000 | 1 << 52 | 1 << 56);
        let mut seen = alloc::vec::Vec::new();
        let result = change_page_states(&mut list, |gpa, size, operation| {
            seen.push((gpa, size, operation));
            true
        });
        assert_eq!((result, list.u16_at(0)), (PSC_BAD_ENTRY, 1));
        assert_eq!(seen, [(0x20_0000, Size::Large, PSC_PRIVATE)]);
        list.put_u16(2, 3);
        assert_eq!(
            change_page_states(&mut list, |_, _, _| true),
            PSC_BAD_HEADER
        );
    }
}
