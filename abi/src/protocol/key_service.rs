//! What a monitor and a key service say to each other, through the guest. docs/migration.md gives the
//! argument, and `nestedsgx_attest_core::key_service` the cryptography of both sides.
//!
//! Where the policy names a key service, a session gets no further than `OPENED` without a share.
//! These are [migration's calls](super::migration::call), by the session's role:
//!
//! ```text
//! SOURCE, DESTINATION  OPEN ATTEST VERIFY REQUEST_SHARE UNLOCK, and on as in any migration
//! BACKUP               OPEN REQUEST_SHARE UNLOCK ARCHIVE_KEY GIVE_ROOTS OFFER [EXPORT] FREEZE
//!                      DESCRIBE EXPORT CLOSE
//! RESTORE              OPEN ATTEST REQUEST_SHARE UNLOCK ARCHIVE_KEY TAKE_ROOTS ADOPT PREPARE LEARN START CLOSE
//! ESCROW               OPEN REQUEST_SHARE UNLOCK ARCHIVE_KEY GIVE_ROOTS CLOSE
//! RECOVER              OPEN ATTEST REQUEST_SHARE UNLOCK ARCHIVE_KEY TAKE_ROOTS CLOSE
//! ```
//!
//! In the last four the service stands in for the peer. `ATTEST` then reads the `Hello` of the session
//! that made the backup or the escrow, and writes zeros. `START` reads no token. There is no `COMMIT`:
//! `CLOSE` lets the enclaves that were backed up run on.

use super::migration::Hello;
use crate::snp_report::AttestationReport;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

// Each names a format and its version.
pub const ENROLMENT_MAGIC: [u8; 8] = *b"NSGXenr1";
pub const REQUEST_MAGIC: [u8; 8] = *b"NSGXreq1";
pub const WRAPPED_SHARE_MAGIC: [u8; 8] = *b"NSGXgrt1";

/// A P-384 key, as an uncompressed SEC1 point.
pub type Point = [u8; 97];
/// ECDSA over the SHA-384 of the bytes before it: r, then s.
pub type Signature = [u8; 96];
/// What `ARCHIVE_KEY` writes.
pub type ArchiveKey = [u8; 32];

/// The public keys by which a service knows a machine. They are its own, and not its fleet's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Enrolment {
    pub magic: [u8; 8],
    /// Signs requests.
    pub signing: Point,
    /// Shares are encrypted to it.
    pub encryption: Point,
    pub reserved: [u8; 6],
}

/// What `ENROLMENT` writes.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct AttestedEnrolment {
    pub enrolment: Enrolment,
    /// From VMPL0, for the key service's purpose, with `enrolment` as the body.
    pub report: [u8; AttestationReport::SIZE],
}

/// One session's request for a share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Request {
    pub magic: [u8; 8],
    /// It has the role, and a fresh key, so it names this session and no other.
    pub own: Hello,
    /// The one that `ATTEST` read. Zero for a backup or an escrow.
    pub peer: Hello,
    pub enrolment: Enrolment,
}

/// What `REQUEST_SHARE` writes.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct AttestedRequest {
    pub request: Request,
    /// By the request's own `enrolment.signing`.
    pub signature: Signature,
    /// From VMPL0, for the key service's purpose, with `request` as the body.
    pub report: [u8; AttestationReport::SIZE],
}

/// What `UNLOCK` reads: a share that only one session of one machine can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct WrappedShare {
    pub magic: [u8; 8],
    /// The SHA-384 of the [`Request`].
    pub request: [u8; 48],
    pub ephemeral: Point,
    pub reserved: [u8; 7],
    /// Under AES-256-GCM, with a key from `ephemeral` and the request's `enrolment.encryption` and `own.key`.
    pub share: [u8; 32],
    pub tag: [u8; 16],
    /// By the key that the policy names.
    pub signature: Signature,
}

const _: () = {
    assert!(size_of::<AttestedEnrolment>() == 1392);
    assert!(size_of::<AttestedRequest>() == 1752);
    assert!(size_of::<WrappedShare>() == 304);
};
