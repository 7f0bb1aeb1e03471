//! The Reverse Map Table (APM volume 2, 15.36), and the instructions that change it.

use crate::layout::{FLASH, Layout, Place};
use crate::{LARGE_PAGE, PAGE};
use core::fmt;

pub const READ: u8 = 1;
pub const WRITE: u8 = 2;
pub const EXECUTE_USER: u8 = 4;
pub const EXECUTE_SUPERVISOR: u8 = 8;
pub const ALL: u8 = 0xf;

/// One 4 KiB page: a permission nibble for each of VMPL1 to VMPL3, then four flags.
/// All 512 entries of a 2 MiB page are equal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Entry(u16);

const ASSIGNED: u16 = 1 << 12;
const VALIDATED: u16 = 1 << 13;
const VMSA: u16 = 1 << 14;
const LARGE: u16 = 1 << 15;

impl Entry {
    /// A 4 KiB page that the host has just given to the guest.
    pub const UNVALIDATED: Self = Self(ASSIGNED);

    pub fn is_private(self) -> bool {
        self.0 & ASSIGNED != 0
    }

    pub fn is_validated(self) -> bool {
        self.0 & VALIDATED != 0
    }

    pub fn is_vmsa(self) -> bool {
        self.0 & VMSA != 0
    }

    fn is_large(self) -> bool {
        self.0 & LARGE != 0
    }

    /// What `vmpl` may do through a private mapping.
    pub fn rights(self, vmpl: usize) -> u8 {
        match vmpl {
            _ if !self.is_validated() => 0,
            0 => ALL,
            _ => (self.0 >> (4 * (vmpl - 1))) as u8 & ALL,
        }
    }

    fn with(self, mask: u16, bits: u16) -> Self {
        Self(self.0 & !mask | bits)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Small,
    Large,
}

impl Size {
    pub fn from_bit(bit: u64) -> Self {
        if bit & 1 == 0 {
            Self::Small
        } else {
            Self::Large
        }
    }

    pub fn bytes(self) -> u64 {
        match self {
            Self::Small => PAGE,
            Self::Large => LARGE_PAGE,
        }
    }
}

/// The page sizes with which the host backs the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostPages {
    Large,
    Small,
    /// Every second 2 MiB region has small pages.
    Mixed,
}

/// The codes that `PVALIDATE` and `RMPADJUST` leave in EAX.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Input = 1,
    Permission = 2,
    InUse = 3,
    SizeMismatch = 6,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    ExecuteUser,
    ExecuteSupervisor,
}

impl Access {
    pub fn right(self) -> u8 {
        match self {
            Self::Read => READ,
            Self::Write => WRITE,
            Self::ExecuteUser => EXECUTE_USER,
            Self::ExecuteSupervisor => EXECUTE_SUPERVISOR,
        }
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::ExecuteUser | Self::ExecuteSupervisor => "execute",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Allowed,
    /// The guest gets a #VC.
    NotValidated,
    /// The page is in the other state and holds nothing validated. KVM converts it.
    Convert,
    Violation(&'static str),
}

pub struct Rmp<'a> {
    layout: &'a Layout,
    entries: &'a mut [Entry],
    host_pages: HostPages,
}

impl<'a> Rmp<'a> {
    /// `entries` has one default (shared) entry for each page of RAM.
    pub fn new(layout: &'a Layout, entries: &'a mut [Entry], host_pages: HostPages) -> Self {
        assert_eq!(entries.len() as u64, layout.ram_bytes() / PAGE);
        Self {
            layout,
            entries,
            host_pages,
        }
    }

    /// The entries of the page of this size that holds the RAM address `gpa`.
    pub fn entries(&self, gpa: u64, size: Size) -> &[Entry] {
        let first = self.layout.ram_offset(gpa & !(size.bytes() - 1)) / PAGE;
        &self.entries[first as usize..][..(size.bytes() / PAGE) as usize]
    }

    fn entries_mut(&mut self, gpa: u64, size: Size) -> &mut [Entry] {
        let first = self.layout.ram_offset(gpa & !(size.bytes() - 1)) / PAGE;
        &mut self.entries[first as usize..][..(size.bytes() / PAGE) as usize]
    }

    /// The entry for `gpa`, if that is the guest's RAM.
    pub fn entry(&self, gpa: u64) -> Option<Entry> {
        (self.layout.place(gpa) == Place::Ram).then(|| self.entries(gpa, Size::Small)[0])
    }

    /// The check that the processor makes on each access to RAM (APM 15.36.10).
    pub fn check(&self, gpa: u64, private: bool, vmpl: usize, access: Access) -> Verdict {
        let Some(entry) = self.entry(gpa) else {
            return Verdict::Violation("the guest has no memory there");
        };
        match (private, entry.is_private(), entry.is_validated()) {
            (false, false, _) => Verdict::Allowed,
            // Tools such as lscpu search the BIOS area through /dev/mem, which maps it as shared.
            (false, true, true) if vmpl != 0 && (0xc_0000..0x10_0000).contains(&gpa) => {
                Verdict::Convert
            }
            // OVMF looks for its variables there as it would in a flash device.
            (false, true, true) if vmpl != 0 && FLASH.contains(&gpa) => Verdict::Convert,
            (false, true, true) => Verdict::Violation("shared access to a private page"),
            (false, true, false) | (true, false, _) => Verdict::Convert,
            (true, true, false) => Verdict::NotValidated,
            (true, true, true) if entry.rights(vmpl) & access.right() != 0 => Verdict::Allowed,
            (true, true, true) => Verdict::Violation("this VMPL has no such permission"),
        }
    }

    /// `PSMASH`, which the host runs when a 4 KiB operation meets a 2 MiB entry.
    pub fn smash(&mut self, gpa: u64) {
        if self.entries(gpa, Size::Small)[0].is_large() {
            for entry in self.entries_mut(gpa, Size::Large) {
                *entry = entry.with(LARGE, 0);
            }
        }
    }

    /// Whether the whole page of this size is the guest's RAM.
    pub fn covers(&self, gpa: u64, size: Size) -> bool {
        let start = gpa & !(size.bytes() - 1);
        let simulator = &self.layout.simulator;
        self.layout.place(start) == Place::Ram
            && (start + size.bytes() <= simulator.start || start >= simulator.end)
    }

    /// The host's `RMPUPDATE` that gives a page to the guest. Private pages stay as they are.
    pub fn make_private(&mut self, gpa: u64, size: Size) {
        let host_is_large = match self.host_pages {
            HostPages::Large => true,
            HostPages::Small => false,
            HostPages::Mixed => (gpa / LARGE_PAGE) & 1 == 0,
        };
        let entries = self.entries_mut(gpa, size);
        let large = size == Size::Large && host_is_large && entries.iter().all(|e| !e.is_private());
        for entry in entries.iter_mut().filter(|entry| !entry.is_private()) {
            *entry = Entry(if large { ASSIGNED | LARGE } else { ASSIGNED });
        }
    }

    /// The host's `RMPUPDATE` that takes a page back, whatever its state.
    pub fn make_shared(&mut self, gpa: u64, size: Size) {
        if size == Size::Small {
            self.smash(gpa);
        }
        self.entries_mut(gpa, size).fill(Entry::default());
    }

    /// The host maps another of its 4 KiB pages at `gpa`. Gives the entry of the one that was there.
    pub fn replace(&mut self, gpa: u64, entry: Entry) -> Entry {
        self.smash(gpa);
        core::mem::replace(&mut self.entries_mut(gpa, Size::Small)[0], entry)
    }

    /// `SNP_LAUNCH_UPDATE`: a private, validated page that only VMPL0 can use.
    pub fn launch_page(&mut self, gpa: u64) {
        self.entries_mut(gpa, Size::Small)[0] = Entry(ASSIGNED | VALIDATED);
    }

    /// The same for a direct VMSA.
    pub fn launch_vmsa(&mut self, gpa: u64) {
        self.entries_mut(gpa, Size::Small)[0] = Entry(ASSIGNED | VALIDATED | VMSA);
    }

    fn match_size(&mut self, gpa: u64, size: Size) -> Result<Entry, Failure> {
        match size {
            Size::Small => self.smash(gpa),
            Size::Large if gpa & (LARGE_PAGE - 1) >= PAGE => return Err(Failure::Input),
            Size::Large if !self.entries(gpa, size)[0].is_large() => {
                return Err(Failure::SizeMismatch);
            }
            Size::Large => {}
        }
        Ok(self.entries(gpa, size)[0])
    }

    /// `PVALIDATE` on a private page. Returns whether the state changed.
    pub fn pvalidate(&mut self, gpa: u64, size: Size, validate: bool) -> Result<bool, Failure> {
        let old = self.match_size(gpa, size)?;
        let new = old.with(VALIDATED, if validate { VALIDATED } else { 0 });
        self.entries_mut(gpa, size).fill(new);
        Ok(new != old)
    }

    /// `RMPADJUST` at `vmpl` on a validated page, with `attributes` from RDX.
    pub fn rmpadjust(
        &mut self,
        gpa: u64,
        size: Size,
        vmpl: usize,
        attributes: u64,
        running: bool,
    ) -> Result<(), Failure> {
        let target = usize::from(attributes as u8);
        let rights = (attributes >> 8) as u8;
        let vmsa = attributes & (1 << 16) != 0;
        if attributes >> 17 != 0 || rights & !ALL != 0 || target >= crate::VMPLS {
            return Err(Failure::Input);
        }
        let old = self.match_size(gpa, size)?;
        if target <= vmpl || rights & !old.rights(vmpl) != 0 {
            return Err(Failure::Permission);
        }
        let shift = 4 * (target - 1);
        let mut new = old.with(0xf << shift, u16::from(rights) << shift);
        if vmpl == 0 {
            if vmsa && size == Size::Large {
                return Err(Failure::Input);
            }
            if old.is_vmsa() && running {
                return Err(Failure::InUse);
            }
            new = new.with(VMSA, if vmsa { VMSA } else { 0 });
        }
        self.entries_mut(gpa, size).fill(new);
        Ok(())
    }
}
