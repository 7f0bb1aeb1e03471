//! The certificate table of an extended report (GHCB 56421, "SNP Extended Guest Request").

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// An entry's name, in the byte order of RFC 4122.
pub type Guid = [u8; 16];

/// The certificate of a chip's own key.
pub const VCEK: Guid = 0x63da758d_e664_4564_adc5_f4b93be8accd_u128.to_be_bytes();
/// The certificate of a cloud provider's key.
pub const VLEK: Guid = 0xa8074bc2_a25a_483e_aae6_39c045a0b8a1_u128.to_be_bytes();
/// The intermediate certificate: the ASK, or the ASVK above a VLEK.
pub const ASK: Guid = 0x4ab7b379_bbac_4fe4_a02f_05aef327c782_u128.to_be_bytes();
/// The root certificate.
pub const ARK: Guid = 0xc0b406a4_a803_4952_9743_3fb6014cd0ae_u128.to_be_bytes();
/// The root's revocation list.
pub const CRL: Guid = 0x92f81bc3_5811_4d3d_97ff_d19f88dc67ea_u128.to_be_bytes();

/// The entries that we use, from the hardest for a verifier to do without to the easiest.
pub const KNOWN: [Guid; 5] = [VCEK, VLEK, ASK, ARK, CRL];

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Entry {
    guid: Guid,
    offset: U32,
    length: U32,
}

const ENTRY_SIZE: usize = size_of::<Entry>();

/// The error for a table that cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the certificate table is cut short, or an entry points outside it")]
pub struct Malformed;

/// A table whose entries all lie inside it.
#[derive(Clone, Copy, Default)]
pub struct CertTable<'a> {
    entries: &'a [Entry],
    bytes: &'a [u8],
}

impl<'a> CertTable<'a> {
    /// Reads a table. No bytes, like a page of zeros, make an empty table: that is what most hosts
    /// supply.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        if bytes.is_empty() {
            return Ok(Self::default());
        }
        let (slots, _) = <[Entry]>::ref_from_prefix(bytes).map_err(|_| Malformed)?;
        let end = slots.iter().position(|entry| entry.guid == [0; 16]);
        let entries = &slots[..end.ok_or(Malformed)?];
        let table = Self { entries, bytes };
        let in_bounds = entries.iter().all(|entry| table.value(entry).is_some());
        in_bounds.then_some(table).ok_or(Malformed)
    }

    /// The entry with this GUID, unless it is absent or empty.
    pub fn get(&self, guid: &Guid) -> Option<&'a [u8]> {
        let entry = self.entries.iter().find(|entry| entry.guid == *guid)?;
        self.value(entry).filter(|value| !value.is_empty())
    }

    fn value(&self, entry: &Entry) -> Option<&'a [u8]> {
        let from_offset = self.bytes.get(entry.offset.get() as usize..)?;
        from_offset.get(..entry.length.get() as usize)
    }

    /// Writes a table of the [`KNOWN`] entries that fit in `out`, and gives its size, which is 0
    /// if there are none.
    pub(crate) fn repack(&self, out: &mut [u8]) -> usize {
        let mut size = ENTRY_SIZE;
        let kept = KNOWN.map(|guid| {
            let value = self.get(&guid)?;
            let grown = size + ENTRY_SIZE + value.len();
            (grown <= out.len()).then(|| {
                size = grown;
                (guid, value)
            })
        });
        let count = kept.iter().flatten().count();
        if count == 0 {
            return 0;
        }
        let mut offset = (count + 1) * ENTRY_SIZE;
        out[..offset].fill(0);
        for (index, (guid, value)) in kept.into_iter().flatten().enumerate() {
            let entry = Entry {
                guid,
                offset: U32::new(offset as u32),
                length: U32::new(value.len() as u32),
            };
            out[index * ENTRY_SIZE..][..ENTRY_SIZE].copy_from_slice(entry.as_bytes());
            out[offset..][..value.len()].copy_from_slice(value);
            offset += value.len();
        }
        size
    }
}
