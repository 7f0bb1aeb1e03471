//! Building an enclave: `ECREATE`, `EADD`, `EEXTEND` and `EINIT`.

use super::{Batch, PageBytes, guest_page, sigstruct};
use crate::enclave::Enclave;
use crate::error::{is_zero, require};
use crate::lease::Exclusive;
use crate::memory::USER_END;
use crate::memory::epcm::{Page, Place};
use crate::memory::tree::Tree;
use crate::platform::{GuestAddress, Platform};
use crate::processor::MAX_ENCLAVE_SIZE;
use crate::{Machine, Refusal};
use nestedsgx_abi::protocol::PageOp;
use nestedsgx_abi::sgx::{
    AttributeFlags, ErrorCode, MISC_EXINFO, PAGE_SIZE, PageType, SecInfoFlags, Secs, SigStruct,
    Tcs, TcsFlags,
};
use sha2::{Digest, Sha256};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const GP: Refusal = Refusal::GeneralProtection;
const CHUNK: usize = 256;

/// What a leaf adds to MRENCLAVE: its name, its operands, then zeros.
type Record = [u8; 64];

fn record(leaf: &[u8; 8], operands: [&[u8]; 2]) -> Record {
    let mut record = [0; 64];
    let mut at = 0;
    for part in [leaf, operands[0], operands[1]] {
        record[at..at + part.len()].copy_from_slice(part);
        at += part.len();
    }
    record
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Extension {
    leaf: [u8; 8],
    offset: u64,
    zeros: [u8; 48],
    chunk: [u8; CHUNK],
}

/// Room for one page after another, so that none has to be cleared.
#[derive(FromBytes)]
#[repr(C, align(64))]
struct LoadBuffer {
    content: PageBytes,
    /// Gathered, since SHA-NI is faster on one long input than on 32 short ones.
    stream: [Extension; PAGE_SIZE as usize / CHUNK],
}

/// A page can be written only if it can be read.
pub(crate) fn is_readable_if_writable(flags: SecInfoFlags) -> bool {
    flags.contains(SecInfoFlags::R) || !flags.contains(SecInfoFlags::W)
}

impl<'a, P: Platform> Machine<'a, P> {
    /// Makes an enclave with no pages and no identity.
    pub(crate) fn create(
        self,
        base: u64,
        size: u64,
        ssa_frame_bytes: u64,
    ) -> Result<Exclusive<'a>, Refusal> {
        // One page holds the state of any XFRM that the processor accepts.
        require(ssa_frame_bytes != 0 && ssa_frame_bytes % PAGE_SIZE == 0, GP)?;
        require((2 * PAGE_SIZE..=MAX_ENCLAVE_SIZE).contains(&size), GP)?;
        require(size.is_power_of_two() && base % size == 0, GP)?;
        require(base < USER_END - size, GP)?;

        // No record, no key, and so no enclave that would take the lack of one for the loss of its data.
        self.monitor.keys.roots()?;
        let id = self.monitor.enclaves.claim()?;
        let slot = self.monitor.enclaves.slot(id);
        let root = (self.monitor.metadata.take_zeroed(self.platform))
            .inspect_err(|_| slot.vacate(slot.lock()))?;
        let mut enclave = slot.lock();
        enclave.id = id;
        enclave.base = base;
        enclave.size = size;
        enclave.ssa_frame_bytes = ssa_frame_bytes;
        enclave.epcm = Tree::new(root, size / PAGE_SIZE);
        Ok(enclave)
    }

    pub(crate) fn ecreate(self, at: GuestAddress) -> Result<u64, Refusal> {
        let secs: Secs = self.platform.guest_value(at)?;
        let processor = &self.monitor.processor;
        require(processor.accepts_xfrm(secs.attributes.xfrm), GP)?;
        require(secs.miscselect & !MISC_EXINFO == 0, GP)?;
        require(secs.attributes.has(AttributeFlags::MODE64BIT), GP)?;
        require(
            secs.attributes.flags & !processor.attributes().flags == 0,
            GP,
        )?;
        let reserved: [&[u8]; 4] = [
            &secs.reserved1,
            &secs.reserved2,
            &secs.reserved3,
            &secs.reserved4,
        ];
        require(reserved.into_iter().all(is_zero), GP)?;
        let configured = secs.configsvn != 0 || !is_zero(&secs.configid);
        require(!configured || secs.attributes.has(AttributeFlags::KSS), GP)?;

        let ssa_frame_bytes = u64::from(secs.ssa_frame_size) * PAGE_SIZE;
        let mut enclave = self.create(secs.base, secs.size, ssa_frame_bytes)?;
        enclave.identity.miscselect = secs.miscselect;
        enclave.identity.attributes = secs.attributes;
        enclave.identity.configid = secs.configid;
        enclave.identity.configsvn = secs.configsvn;
        let operands = [secs.ssa_frame_size.as_bytes(), secs.size.as_bytes()];
        enclave.measurement.update(record(b"ECREATE\0", operands));
        Ok(enclave.id)
    }

    pub(crate) fn einit(self, id: u64, at: GuestAddress) -> Result<(), Refusal> {
        let sig: SigStruct = self.platform.guest_value(at)?;
        sigstruct::verify(&sig)?;

        let mut enclave = self.monitor.enclaves.slot(id).write(id)?;
        require(!enclave.has(AttributeFlags::INIT), GP)?;
        let allowed = is_zero(&sig.isvfamilyid) || enclave.has(AttributeFlags::KSS);
        require(allowed, ErrorCode::InvalidSigStruct)?;
        let mrenclave: [u8; 32] = enclave.measurement.clone().finalize().into();
        require(mrenclave == sig.enclavehash, ErrorCode::InvalidMeasurement)?;
        let identity = &mut enclave.identity;
        let mask = &sig.attributemask;
        let as_signed = identity.attributes.masked(mask) == sig.attributes.masked(mask)
            && identity.miscselect & sig.miscmask == sig.miscselect & sig.miscmask;
        require(as_signed, ErrorCode::InvalidAttribute)?;

        identity.mrenclave = mrenclave;
        identity.mrsigner = Sha256::digest(sig.modulus).into();
        identity.isvprodid = sig.isvprodid;
        identity.isvsvn = sig.isvsvn;
        identity.isvfamilyid = sig.isvfamilyid;
        identity.isvextprodid = sig.isvextprodid;
        identity.attributes.flags |= AttributeFlags::INIT.bits();
        Ok(())
    }
}

impl<P: Platform> Batch<'_, P> {
    pub(crate) fn add(self, added: &mut u64) -> Result<(), Refusal> {
        let mut room = LoadBuffer::new_zeroed();
        self.each(added, |batch, op| batch.eadd(op, &mut room))
    }

    /// `EADD`, then `EEXTEND`. The guest's page is read once, and that copy is both what the EPC
    /// gets and what is measured.
    fn eadd(&mut self, op: &PageOp, room: &mut LoadBuffer) -> Result<(), Refusal> {
        let LoadBuffer { content, stream } = room;
        let source = guest_page(op)?;
        let mut flags = SecInfoFlags::from_bits_retain(op.flags);
        require((SecInfoFlags::RWX | SecInfoFlags::TYPE).contains(flags), GP)?;
        let chunks = u16::try_from(op.chunks).map_err(|_| Refusal::InvalidParameter)?;
        self.platform.read_guest(source, content)?;
        match flags.page_type() {
            Some(PageType::Reg) => require(is_readable_if_writable(flags), GP)?,
            Some(PageType::Tcs) => {
                reset_tcs(content)?;
                flags -= SecInfoFlags::RWX;
            }
            _ => return Err(GP),
        }
        require(!self.enclave.has(AttributeFlags::INIT), GP)?;
        self.add_page(op.offset, flags, content)?;

        let Enclave { measurement, .. } = &mut *self.enclave;
        let operands = [op.offset, flags.bits()];
        measurement.update(record(b"EADD\0\0\0\0", [operands.as_bytes(), &[]]));
        let chosen = (0..).zip(content.chunks_exact(CHUNK));
        let chosen = chosen.filter(|(index, _)| chunks >> index & 1 == 1);
        for (extension, (index, chunk)) in stream.iter_mut().zip(chosen) {
            extension.leaf = *b"EEXTEND\0";
            extension.offset = op.offset + index * CHUNK as u64;
            extension.chunk.copy_from_slice(chunk);
        }
        measurement.update(stream[..chunks.count_ones() as usize].as_bytes());
        Ok(())
    }

    /// Gives the enclave a page where it has none.
    pub(super) fn add_page(
        &mut self,
        offset: u64,
        flags: SecInfoFlags,
        content: &PageBytes,
    ) -> Result<(), Refusal> {
        let (platform, monitor) = (self.platform, self.monitor);
        self.enclave.check_changeable()?;
        let number = self.enclave.page_number(platform, offset)?;
        let at = (self.enclave.epcm).reach(platform, &monitor.metadata, number)?;
        require(platform.load(at) == 0, Refusal::WrongPage)?;
        let frame = monitor.epc.take_filled(platform, content)?;
        Page::from_word(number, at, 0)
            .with_flags(flags)
            .with_place(Place::Resident(frame))
            .store(platform);
        self.enclave.pages += 1;
        self.enclave.resident += 1;
        Ok(())
    }
}

/// Checks a new TCS, and clears the fields that the loader may not choose.
fn reset_tcs(content: &mut PageBytes) -> Result<(), Refusal> {
    let (mut tcs, reserved) = Tcs::read_from_prefix(content).map_err(|_| GP)?;
    require(is_zero(reserved), GP)?;
    tcs.flags &= !TcsFlags::DBGOPTIN.bits();
    tcs.cssa = 0;
    tcs.aep = 0;
    tcs.state = 0;
    tcs.write_to_prefix(content).map_err(|_| GP)
}
