//! `nestedsgx_migration.h`: sessions, and an enclave's sealed pages on their way out or in.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::ioctl::{READ, WRITE, call, request};
use crate::keys::RECORD_BYTES;
use crate::{Ioctl, Opener};

pub const OPEN_SOURCE: OpeningStep = OpeningStep::new(0xa0);
pub const OPEN_DESTINATION: OpeningStep = OpeningStep::new(0xa1);
pub const OPEN_MAPPED: Opener<Mapped> = Opener::new(0xa2);
pub const ATTEST: StepIoctl = StepIoctl::new(0xa3);
pub const VERIFY: StepIoctl = StepIoctl::new(0xa4);
pub const OFFER: StepIoctl = StepIoctl::new(0xa5);
pub const ADOPT: OpeningStep = OpeningStep::new(0xa6);
pub const FREEZE: StepIoctl = StepIoctl::new(0xa7);
pub const PREPARE: StepIoctl = StepIoctl::new(0xa8);
pub const READY: StepIoctl = StepIoctl::new(0xa9);
pub const COMMIT: StepIoctl = StepIoctl::new(0xaa);
pub const START: StepIoctl = StepIoctl::new(0xab);
pub const STATE: StepIoctl = StepIoctl::new(0xac);
pub const MEMBER: OpeningStep = OpeningStep::new(0xad);
pub const GIVE_ROOTS: StepIoctl = StepIoctl::with_room(0xae, RECORD_BYTES);
pub const TAKE_ROOTS: StepIoctl = StepIoctl::with_room(0xaf, RECORD_BYTES);
pub const EXPORT: PagesIoctl = PagesIoctl::new(0xb0);
pub const DESCRIBE: Ioctl<Group> = Ioctl::with_status(0xb1, |group| group.status);
pub const IMPORT: PagesIoctl = PagesIoctl::new(0xb2);
pub const LEARN: Ioctl<Group> = Ioctl::with_status(0xb3, |group| group.status);
pub const DEMANDS: Ioctl<Demands> = Ioctl::new(READ | WRITE, 0xb4);
pub const PREFETCH: Ioctl<PageRange> = Ioctl::new(WRITE, 0xb5);
pub const CHANGES: Ioctl<Changes> = Ioctl::with_status(0xb6, |changes| changes.status);
pub const KEEP: Ioctl<u64> = Ioctl::new(WRITE, 0xb7);
pub const OPEN_KEPT: Opener<u64> = Opener::new(0xb8);
pub const RELEASE_KEPT: Ioctl<u64> = Ioctl::new(WRITE, 0xb9);

pub const DESCRIPTION_BYTES: usize = 4144;
pub const GROUP_PAGES: usize = 512;
pub const MAX_DEMANDS: usize = 64;
pub const PAGES_FROM_CURSOR: u32 = 1;
pub const PAGES_MAY_BE_CLEAR: u32 = 2;
pub const DEMANDS_AGAIN: u32 = 1;
pub const DEMAND_UNLEARNED: u64 = 1;

/// Room for any message but the roots.
const MESSAGE_BYTES: usize = 2048;

/// The argument that [`StepIoctl::call`] builds.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Step {
    pub input: u64,
    pub input_bytes: u64,
    pub output: u64,
    pub output_bytes: u64,
    pub value: u64,
    pub status: u32,
    pub reserved: u32,
}

/// A step of a session, which may read one message and write one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct StepIoctl {
    request: u32,
    room: usize,
}

impl StepIoctl {
    pub(crate) const fn new(number: u32) -> Self {
        Self::with_room(number, MESSAGE_BYTES)
    }

    const fn with_room(number: u32, room: usize) -> Self {
        let request = request::<Step>(READ | WRITE, number);
        Self { request, room }
    }

    /// The number that ioctl(2) takes.
    pub const fn request(&self) -> u32 {
        self.request
    }

    /// Takes the step. Gives the ioctl's result, and the message that it wrote.
    pub fn call(&self, file: impl AsFd, input: &[u8], value: u64) -> io::Result<(i32, Vec<u8>)> {
        let mut output = vec![0; self.room];
        let mut step = Step {
            input: input.as_ptr() as u64,
            input_bytes: input.len() as u64,
            output: output.as_mut_ptr() as u64,
            output_bytes: output.len() as u64,
            value,
            ..Step::new_zeroed()
        };
        // SAFETY: both buffers have the sizes given, and outlive the call.
        let result = unsafe { call(file, self.request, &mut step, Some(|step| step.status)) }?;
        output.truncate(step.output_bytes as usize);
        Ok((result, output))
    }
}

/// A step whose result is a new descriptor.
#[derive(Clone, Copy)]
pub struct OpeningStep(StepIoctl);

impl OpeningStep {
    pub(crate) const fn new(number: u32) -> Self {
        Self(StepIoctl::new(number))
    }

    /// The number that ioctl(2) takes.
    pub const fn request(&self) -> u32 {
        self.0.request
    }

    /// Takes the step. Gives the descriptor, and the message that it wrote.
    pub fn open(
        &self,
        file: impl AsFd,
        input: &[u8],
        value: u64,
    ) -> io::Result<(OwnedFd, Vec<u8>)> {
        let (new, output) = self.0.call(file, input, value)?;
        // SAFETY: these ioctls return a descriptor that is new.
        Ok((unsafe { OwnedFd::from_raw_fd(new) }, output))
    }
}

/// A process, and an address at which it maps an enclave.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Mapped {
    pub pid: u64,
    pub address: u64,
}

/// All that goes with a sealed page but its content.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SealedPage {
    pub offset: u64,
    pub form: u64,
    pub tag: [u8; 16],
    pub status: u32,
    pub reserved: u32,
}

/// A sealed page's content, aligned as the driver needs it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, align(4096))]
pub struct Page(pub [u8; 4096]);

/// The argument that [`PagesIoctl::call`] builds.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Pages {
    pub entries: u64,
    pub data: u64,
    pub count: u32,
    pub flags: u32,
    pub cursor: u64,
    pub end: u64,
    pub status: u32,
    pub reserved: u32,
}

/// An ioctl that moves a batch of sealed pages.
#[derive(Clone, Copy)]
pub struct PagesIoctl(u32);

impl PagesIoctl {
    pub(crate) const fn new(number: u32) -> Self {
        Self(request::<Pages>(READ | WRITE, number))
    }

    /// The number that ioctl(2) takes.
    pub const fn request(&self) -> u32 {
        self.0
    }

    /// Passes as many entries as `data` has pages for, and keeps those that the driver counts.
    /// With a `range`, the driver chooses the offsets, and the result is where it stopped.
    pub fn call(
        &self,
        file: impl AsFd,
        entries: &mut Vec<SealedPage>,
        data: &mut [Page],
        flags: u32,
        range: Option<Range<u64>>,
    ) -> io::Result<u64> {
        let flags = flags | range.as_ref().map_or(0, |_| PAGES_FROM_CURSOR);
        let Range { start, end } = range.unwrap_or_default();
        let mut pages = Pages {
            entries: entries.as_mut_ptr() as u64,
            data: data.as_mut_ptr() as u64,
            count: entries.len().min(data.len()) as u32,
            flags,
            cursor: start,
            end,
            ..Pages::new_zeroed()
        };
        // SAFETY: both arrays have at least `count` items, and any bytes are valid in them.
        unsafe { call(file, self.0, &mut pages, Some(|pages| pages.status)) }?;
        entries.truncate(pages.count as usize);
        Ok(pages.cursor)
    }
}

/// A bit for each page from `first` on that has no good copy.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct ChangedPages {
    pub first: u64,
    pub pages: [u64; 512],
}

/// The argument of [`CHANGES`].
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Changes {
    pub changed: ChangedPages,
    pub status: u32,
    pub reserved: u32,
}

/// What the source says about one group of pages, and which of them the destination lacks.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Group {
    pub description: [u8; DESCRIPTION_BYTES],
    pub max_access: [u8; GROUP_PAGES],
    pub group: u64,
    pub missing: [u64; GROUP_PAGES / 64],
    pub status: u32,
    pub reserved: u32,
}

/// The pages that threads wait for, and how much of the enclave has yet to arrive.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Demands {
    pub flags: u32,
    pub count: u32,
    pub unlearned_groups: u64,
    pub first_unlearned: u64,
    pub missing_pages: u64,
    pub offsets: [u64; MAX_DEMANDS],
}

/// A part of an enclave, in bytes.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct PageRange {
    pub offset: u64,
    pub length: u64,
}
