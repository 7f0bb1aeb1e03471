//! A list of inherited keys, in the one format in which it is sent, kept and stored.

use alloc::boxed::Box;

use aes_gcm::{AeadInPlace, Aes256Gcm, KeyInit};
use nestedsgx_abi::protocol::keys::KEYRING_BYTES;
use nestedsgx_abi::protocol::migration::refusal::{NOT_AUTHENTIC, OTHER_VERSION};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::seal::Node;
use crate::error::require;
use crate::platform::GuestAddress;
use crate::{Platform, Refusal};

const MAGIC: [u8; 8] = *b"NSGXKEYS";
const VERSION: u32 = 1;
const CAPACITY: usize = (KEYRING_BYTES - size_of::<Header>()) / size_of::<Record>();

/// Either part of a scope's keys, or the word that an identity seals to `cpusvn`.
#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Record {
    /// The digest of a scope, or of an identity.
    pub subject: [u8; 32],
    pub cpusvn: [u8; 16],
    /// This machine's CPUSVN when the record came. Zero in a message.
    pub arrived_at: [u8; 16],
    /// The session that must commit before the record counts, or 0.
    pub pending: u64,
    /// Both are zero for an identity.
    pub isv: Node,
    pub config: Node,
}

impl Record {
    /// Whether the two answer the same requests. It looks at no secret.
    pub fn coincides(&self, other: &Self) -> bool {
        let shape = |r: &Self| {
            let ranges = (r.isv.range(), r.config.range());
            (r.subject, r.cpusvn, r.arrived_at, r.pending, ranges)
        };
        shape(self) == shape(other)
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    tag: [u8; 16],
    magic: [u8; 8],
    version: u32,
    count: u32,
    /// Of the root that wraps a stored keyring. Zero in a message.
    cpusvn: [u8; 16],
    nonce: [u8; 12],
    reserved: u32,
}

/// Where records overlap, the last one counts.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Sheet {
    header: Header,
    records: [Record; CAPACITY],
}

/// A sheet as the guest gave it, still encrypted.
pub(super) struct Wrapped(Box<Sheet>);

impl Sheet {
    pub fn new() -> Result<Box<Self>, Refusal> {
        Self::new_box_zeroed().or(Err(Refusal::NoMemory))
    }

    pub fn records(&self) -> &[Record] {
        &self.records[..self.header.count as usize]
    }

    fn records_mut(&mut self) -> &mut [Record] {
        &mut self.records[..self.header.count as usize]
    }

    pub fn room(&self) -> usize {
        CAPACITY - self.records().len()
    }

    /// Adds `record` last, in place of any that it would hide.
    pub fn push(&mut self, record: Record) -> Result<(), Refusal> {
        self.retain(|earlier| !earlier.coincides(&record));
        let free = self.records.get_mut(self.header.count as usize);
        *free.ok_or(Refusal::NoMemory)? = record;
        self.header.count += 1;
        Ok(())
    }

    pub fn remove(&mut self, index: usize) -> Record {
        self.records_mut()[index..].rotate_left(1);
        self.header.count -= 1;
        let last = &mut self.records[self.header.count as usize];
        core::mem::replace(last, Record::new_zeroed())
    }

    pub fn retain(&mut self, keep: impl Fn(&Record) -> bool) {
        let mut kept = 0;
        for index in 0..self.records().len() {
            if keep(&self.records[index]) {
                self.records.swap(kept, index);
                kept += 1;
            }
        }
        self.records_mut()[kept..].zero();
        self.header.count = kept as u32;
    }

    /// Encrypts the sheet into the guest's buffer of [`KEYRING_BYTES`], and gives its size.
    pub fn wrap(
        mut self: Box<Self>,
        platform: &impl Platform,
        key: &[u8; 32],
        cpusvn: [u8; 16],
        to: GuestAddress,
    ) -> Result<u64, Refusal> {
        let header = &mut self.header;
        (header.magic, header.version, header.cpusvn) = (MAGIC, VERSION, cpusvn);
        platform.random(&mut header.nonce)?;
        let (header, body) = self.parts();
        let tag = Aes256Gcm::new(key.into())
            .encrypt_in_place_detached(&header.nonce.into(), header.authenticated(), body)
            .or(Err(Refusal::NoMemory))?;
        self.header.tag = tag.into();
        platform.write_guest(to, &self.as_bytes()[..self.size()])?;
        Ok(self.size() as u64)
    }

    fn size(&self) -> usize {
        size_of::<Header>() + self.header.count as usize * size_of::<Record>()
    }

    fn parts(&mut self) -> (&Header, &mut [u8]) {
        let records = &mut self.records[..self.header.count as usize];
        (&self.header, records.as_mut_bytes())
    }
}

impl Header {
    fn authenticated(&self) -> &[u8] {
        &self.as_bytes()[self.tag.len()..]
    }
}

impl Wrapped {
    pub fn read(platform: &impl Platform, from: GuestAddress, size: u64) -> Result<Self, Refusal> {
        let mut sheet = Sheet::new()?;
        let room = sheet.as_mut_bytes().get_mut(..size as usize);
        platform.read_guest(from, room.ok_or(Refusal::InvalidParameter)?)?;
        let Header { magic, version, .. } = sheet.header;
        require(magic == MAGIC, Refusal::Migration(NOT_AUTHENTIC))?;
        require(version == VERSION, Refusal::Migration(OTHER_VERSION))?;
        // This also keeps the count within the capacity.
        let whole = sheet.size() as u64 == size;
        require(whole, Refusal::Migration(NOT_AUTHENTIC))?;
        Ok(Self(sheet))
    }

    pub fn cpusvn(&self) -> [u8; 16] {
        self.0.header.cpusvn
    }

    pub fn open(mut self, key: &[u8; 32]) -> Result<Box<Sheet>, Refusal> {
        let (header, body) = self.0.parts();
        let (nonce, tag) = (header.nonce.into(), header.tag.into());
        Aes256Gcm::new(key.into())
            .decrypt_in_place_detached(&nonce, header.authenticated(), body, &tag)
            .or(Err(Refusal::Migration(NOT_AUTHENTIC)))?;
        Ok(self.0)
    }
}

const _: () = assert!(size_of::<Header>() == 64 && size_of::<Record>() == 144);
