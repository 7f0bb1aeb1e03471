//! The encrypted form of a fleet, in which it is stored and sent. See docs/reference/formats.md.

use alloc::boxed::Box;
use core::mem::offset_of;

use aes_gcm::{AeadInPlace, Aes256Gcm, KeyInit};
use nestedsgx_abi::protocol::fleet::{MAX_ROOTS, RECORD_BYTES, RootInfo};
use nestedsgx_abi::protocol::migration::refusal::{NOT_AUTHENTIC, OTHER_VERSION};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};
use zeroize::Zeroizing;

use super::roots::{Fleet, Member, Root};
use super::v1::{self, Inherited, MAX_INHERITED};
use crate::error::require;
use crate::keys::{CpuSvn, KeyVersion};
use crate::platform::GuestAddress;
use crate::{Platform, Refusal};

pub(super) const MAGIC: [u8; 8] = *b"NSGXFLET";
/// The version in which neither the key nor any root depends on a mitigation.
const PLAIN: u32 = 1;
/// The version in which the key's mitigations follow the header, in the clear, and [`Member`] is
/// whole. It is only read.
const MITIGATED_KEY: u32 = 2;
/// The version in which each root also has its mitigations.
const MITIGATED_ROOTS: u32 = 3;
const TAG: usize = 16;
const HEADER: usize = size_of::<Header>();
const DAMAGED: Refusal = Refusal::Migration(NOT_AUTHENTIC);

/// A [`Member`], the roots and the inherited keys follow it. A keyring has only the last.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    tag: [u8; TAG],
    magic: [u8; 8],
    version: u32,
    inherited: u32,
    /// The version of the chip's key that wraps it. Zero in a message.
    cpusvn: [u8; 16],
    nonce: [u8; 12],
    roots: u32,
}

/// How many bytes a version of the format has of the key's mitigations, of the [`Member`] and of each
/// [`RootInfo`].
fn sizes(version: u32) -> Result<[usize; 3], Refusal> {
    let short_info = offset_of!(RootInfo, mitigations);
    match version {
        PLAIN => Ok([0, offset_of!(Member, enrolled_under), short_info]),
        MITIGATED_KEY => Ok([size_of::<u64>(), size_of::<Member>(), short_info]),
        MITIGATED_ROOTS => Ok([size_of::<u64>(), size_of::<Member>(), size_of::<RootInfo>()]),
        _ => Err(Refusal::Migration(OTHER_VERSION)),
    }
}

/// A value from its first bytes. The rest are zero.
fn padded<T: FromBytes + IntoBytes>(bytes: &[u8]) -> T {
    let mut value = T::new_zeroed();
    (value.as_mut_bytes().iter_mut().zip(bytes)).for_each(|(to, from)| *to = *from);
    value
}

/// Bytes that are wiped, because they are encrypted and decrypted in place.
fn buffer(size: usize) -> Result<Zeroizing<Box<[u8]>>, Refusal> {
    (<[u8]>::new_box_zeroed_with_elems(size).map(Zeroizing::new)).or(Err(Refusal::NoMemory))
}

impl Fleet {
    /// Encrypts the fleet into the guest's buffer, and gives its size.
    pub(super) fn wrap(
        &self,
        platform: &impl Platform,
        key: &[u8; 32],
        version: KeyVersion,
        member: Member,
        to: GuestAddress,
    ) -> Result<u64, Refusal> {
        let mut header = Header {
            magic: MAGIC,
            // The current root has the mitigations of all the others.
            version: match version.mitigations | self.current().mitigations {
                0 => PLAIN,
                _ => MITIGATED_ROOTS,
            },
            inherited: self.inherited.len() as u32,
            cpusvn: version.cpusvn.0,
            roots: self.roots.len() as u32,
            ..Header::new_zeroed()
        };
        platform.random(&mut header.nonce)?;
        let [clear, member_size, info_size] = sizes(header.version)?;
        let start = [
            header.as_bytes(),
            &version.mitigations.as_bytes()[..clear],
            &member.as_bytes()[..member_size],
        ];
        let roots = (self.roots.iter())
            .flat_map(|root| [&root.info.as_bytes()[..info_size], &root.secret[..]]);
        let parts = (start.into_iter().chain(roots)).chain([self.inherited.as_bytes()]);
        let mut bytes = buffer(parts.clone().map(|part| part.len()).sum())?;
        (bytes.iter_mut().zip(parts.flatten())).for_each(|(to, from)| *to = *from);
        let (head, body) = bytes.split_at_mut(HEADER + clear);
        let tag = Aes256Gcm::new(key.into()).encrypt_in_place_detached(
            &header.nonce.into(),
            &head[TAG..],
            body,
        );
        head[..TAG].copy_from_slice(&tag.or(Err(Refusal::NoMemory))?);
        platform.write_guest(to, &bytes)?;
        Ok(bytes.len() as u64)
    }

    /// Reads and decrypts what the guest has. `key` gets the version that the header names. Of the
    /// content, it checks only the sizes.
    pub(super) fn unwrap(
        platform: &impl Platform,
        (from, size): (GuestAddress, u64),
        magic: [u8; 8],
        key: impl FnOnce(KeyVersion) -> Result<Zeroizing<[u8; 32]>, Refusal>,
    ) -> Result<(Self, KeyVersion), Refusal> {
        require(size <= RECORD_BYTES as u64, Refusal::InvalidParameter)?;
        let mut bytes = buffer(size as usize)?;
        platform.read_guest(from, &mut bytes)?;
        let (header, _) = Header::read_from_prefix(&bytes).or(Err(DAMAGED))?;
        require(header.magic == magic, DAMAGED)?;
        let [clear, member_size, info_size] = sizes(header.version)?;
        let (head, body) = bytes.split_at_mut_checked(HEADER + clear).ok_or(DAMAGED)?;
        let version = KeyVersion {
            cpusvn: CpuSvn(header.cpusvn),
            mitigations: padded(&head[HEADER..]),
        };
        Aes256Gcm::new((&*key(version)?).into())
            .decrypt_in_place_detached(&header.nonce.into(), &head[TAG..], body, &header.tag.into())
            .or(Err(DAMAGED))?;

        let (member, rest) = match magic {
            v1::MAGIC => (&[][..], &*body),
            _ => body.split_at_checked(member_size).ok_or(DAMAGED)?,
        };
        let root_size = info_size + size_of::<Root>() - size_of::<RootInfo>();
        let roots = rest.split_at_checked(header.roots as usize * root_size);
        let (roots, inherited) = roots.ok_or(DAMAGED)?;
        let whole = inherited.len() == header.inherited as usize * size_of::<Inherited>();
        let fits = header.roots as usize <= MAX_ROOTS && header.inherited as usize <= MAX_INHERITED;
        require(
            whole && fits && (magic == v1::MAGIC) == roots.is_empty(),
            DAMAGED,
        )?;
        let mut fleet = Self::empty(padded(member))?;
        let roots = roots.chunks_exact(root_size).map(|root| Root {
            info: padded(&root[..info_size]),
            secret: padded(&root[info_size..]),
        });
        fleet.roots.extend(roots);
        let inherited = inherited.chunks_exact(size_of::<Inherited>());
        fleet.inherited.extend(inherited.map(padded));
        Ok((fleet, version))
    }
}

const _: () = {
    let lists = MAX_ROOTS * size_of::<Root>() + MAX_INHERITED * size_of::<Inherited>();
    assert!(HEADER == 64 && size_of::<Root>() == 96 && size_of::<Inherited>() == 144);
    assert!(HEADER + size_of::<u64>() + size_of::<Member>() + lists <= RECORD_BYTES);
};
