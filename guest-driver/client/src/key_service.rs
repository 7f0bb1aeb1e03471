//! `nestedsgx_key_service.h`: a key service's share of a session's key, and backups.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Ioctl;
use crate::ioctl::READ;
use crate::migration::{OpeningStep, StepIoctl};

pub const ENROLMENT: Ioctl<Enrolment> = Ioctl::new(READ, 0xc7);
pub const OPEN_SESSION: OpeningStep = OpeningStep::new(0xc8);
pub const REQUEST_SHARE: StepIoctl = StepIoctl::new(0xc9);
pub const UNLOCK: StepIoctl = StepIoctl::new(0xca);
pub const ARCHIVE_KEY: StepIoctl = StepIoctl::new(0xcb);

/// The keys under which a machine enrols, and the SNP report that vouches for them.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Enrolment {
    pub keys: [u8; 208],
    pub report: [u8; 1184],
}
