//! Just enough decoding to tell why an instruction in an enclave faulted.

use super::Recent;
use crate::enclave::Enclave;
use crate::error::{Fault, require};
use crate::memory::access::{Access, Target};
use crate::platform::{Platform, PrivateAddress};
use nestedsgx_abi::sgx::{ENCLU, PAGE_SIZE};

const MAX_LENGTH: u64 = 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Instruction {
    Enclu {
        length: u64,
    },
    Int3,
    /// In the SDM's table of instructions that raise #UD inside an enclave.
    Illegal,
    Other,
}

/// Whether it is an `ENCLU` with no prefix, well inside a page: the usual case, told quickly.
#[inline(always)]
pub(super) fn is_plain_enclu(
    platform: &impl Platform,
    enclave: &Enclave,
    recent: &mut Recent,
    rip: u64,
) -> bool {
    let offset = rip % PAGE_SIZE;
    let find = move |page| frame_of(platform, enclave, page);
    let Ok(frame) = recent.code.or_find(rip - offset, find) else {
        return false;
    };
    let [a, b, c] = ENCLU;
    offset <= PAGE_SIZE - 4
        && platform.value::<u32>(frame.plus(offset)) << 8 == u32::from_le_bytes([0, a, b, c])
}

fn frame_of(
    platform: &impl Platform,
    enclave: &Enclave,
    address: u64,
) -> Result<PrivateAddress, Fault> {
    require(enclave.contains(address), Fault::GP)?;
    let target = Target::unmapped(platform, enclave, address, Access::Fetch)?;
    target.permitted()?.resident()
}

/// Reads no byte past the instruction's own, which may end at the last executable byte.
pub(super) fn at(
    platform: &impl Platform,
    enclave: &Enclave,
    rip: u64,
) -> Result<Instruction, Fault> {
    let mut length = 0;
    let mut next = || -> Result<u8, Fault> {
        let address = rip.wrapping_add(length);
        require(length < MAX_LENGTH, Fault::GP)?;
        length += 1;
        Ok(platform.value(frame_of(platform, enclave, address)?))
    };
    let extension = |modrm: u8| modrm >> 3 & 7;

    let mut bars_enclu = false;
    let opcode = loop {
        match next()? {
            // Operand size, LOCK and the two REPs.
            0x66 | 0xf0 | 0xf2 | 0xf3 => bars_enclu = true,
            // Segment overrides, REX and address size.
            0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64 | 0x65 | 0x67 => {}
            opcode => break opcode,
        }
    };
    let illegal = match opcode {
        0xcc => return Ok(Instruction::Int3),
        // INS, OUTS, IN and OUT.
        0x6c..=0x6f | 0xe4..=0xe7 | 0xec..=0xef => true,
        // MOV to a segment register, far RET, INT n and IRET.
        0x8e | 0xca | 0xcb | 0xcd | 0xcf => true,
        // Far CALL and far JMP.
        0xff => matches!(extension(next()?), 3 | 5),
        0x0f => match next()? {
            // SLDT and STR.
            0x00 => extension(next()?) <= 1,
            0x01 => match next()? {
                0xd7 if !bars_enclu => return Ok(Instruction::Enclu { length }),
                // VMMCALL, MONITORX, MWAITX and RDPRU, which Intel does not have.
                0xd9 | 0xfa | 0xfb | 0xfd => true,
                // SGDT and SIDT.
                modrm => modrm < 0xc0 && extension(modrm) <= 1,
            },
            // RDPMC, SYSENTER, POP FS, CPUID, POP GS, LSS, LFS and LGS.
            0x33 | 0x34 | 0xa1 | 0xa2 | 0xa9 | 0xb2 | 0xb4 | 0xb5 => true,
            _ => false,
        },
        _ => false,
    };
    Ok(if illegal {
        Instruction::Illegal
    } else {
        Instruction::Other
    })
}
