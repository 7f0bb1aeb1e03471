//! The compacted format of `XRSTOR` and `XSAVEC` (APM volume 2, 11.5), which TCG lacks.
//!
//! Every processor with SGX or SEV-SNP has that format, and Gramine uses it without asking CPUID.

use crate::Page;
use crate::fields::Fields;
use crate::vmsa::XSAVE_PKRU;

pub const HEADER: u64 = 512;
const COMPACTED: u64 = 1 << 63;
const MXCSR: usize = 24;
const AVX: usize = 576;

/// An opcode after 0x0F, and the register field that goes with it.
pub type Opcode = (u8, u8);
pub const XRSTOR: Opcode = (0xae, 5);
pub const XSAVEC: Opcode = (0xc7, 4);

/// Decodes that instruction in 64-bit code at `rip`. Returns its operand's address, less the base of
/// the segment whose prefix is returned beside it, and its length.
pub fn decode(
    wanted: Opcode,
    fetch: impl Fn(u64) -> Option<u8>,
    register: impl Fn(usize) -> u64,
    rip: u64,
) -> Option<(u64, Option<u8>, u64)> {
    let (mut at, mut rex, mut segment, mut mask) = (0, 0, None, u64::MAX);
    let mut next = || {
        at += 1;
        fetch(at - 1).filter(|_| at <= 15)
    };
    loop {
        let byte = next()?;
        match byte {
            0x0f => break,
            0x64 | 0x65 => segment = Some(byte),
            0x67 => mask = u32::MAX.into(),
            0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f => {}
            _ => return None,
        }
        rex = if byte & 0xf0 == 0x40 { byte } else { 0 };
    }
    let (opcode, modrm) = (next()?, next()?);
    let mode = modrm >> 6;
    if (opcode, (modrm >> 3) & 7) != wanted || mode == 3 {
        return None;
    }
    let (mut base, mut address) = (modrm & 7, 0);
    let relative = mode == 0 && base == 5;
    if base == 4 {
        let sib = next()?;
        let index = (sib >> 3) & 7 | (rex & 2) << 2;
        if index != 4 {
            address = register(index.into()) << (sib >> 6);
        }
        base = sib & 7;
    }
    let has_base = mode != 0 || base != 5;
    if has_base {
        address = address.wrapping_add(register((base | (rex & 1) << 3).into()));
    }
    let displacement = match mode {
        0 if has_base => 0,
        1 => (next()? as i8).into(),
        _ => i32::from_le_bytes([next()?, next()?, next()?, next()?]),
    };
    if relative {
        address = rip.wrapping_add(at);
    }
    Some((
        address.wrapping_add_signed(displacement.into()) & mask,
        segment,
        at,
    ))
}

#[derive(Debug, PartialEq, Eq)]
pub enum Fault<E> {
    /// The #GP stands.
    Invalid,
    Memory(E),
}

/// Component, offset in the operand, offset in the standard image, size.
fn parts(layout: u64) -> [(u32, usize, usize, usize); 6] {
    let pkru = AVX + if layout & 4 != 0 { 256 } else { 0 };
    [
        (0, 0, 0, 24),
        (0, 32, 32, 128),
        (1, MXCSR, MXCSR, 4),
        (1, 160, 160, 256),
        (2, AVX, AVX, 256),
        (9, pkru, XSAVE_PKRU, 4),
    ]
}

/// `XSAVEC` of these components, all taken to be in use. `write` takes an offset in the operand.
pub fn save<E>(
    current: &Page,
    components: u64,
    write: impl Fn(u64, &[u8]) -> Result<(), E>,
) -> Result<(), E> {
    for (component, to, from, size) in parts(components) {
        if components & 1 << component != 0 {
            write(to as u64, &current[from..from + size])?;
        }
    }
    write(HEADER, &components.to_le_bytes())?;
    write(HEADER + 8, &(components | COMPACTED).to_le_bytes())
}

/// The standard-format image `current`, with the components in `wanted` restored. `read` fills a
/// buffer from an offset in the operand.
pub fn restore<E>(
    current: &Page,
    xcr0: u64,
    wanted: u64,
    read: impl Fn(u64, &mut [u8]) -> Result<(), E>,
) -> Result<Page, Fault<E>> {
    let mut header = [0; 64];
    read(HEADER, &mut header).map_err(Fault::Memory)?;
    let (saved, layout) = (header.u64_at(0), header.u64_at(8));
    if layout & !xcr0 != COMPACTED || saved & !(layout & xcr0) != 0 || header[16..] != [0; 48] {
        return Err(Fault::Invalid);
    }
    let wanted = wanted & xcr0;
    let mut image = *current;
    for (component, from, to, size) in parts(layout) {
        let part = &mut image[to..to + size];
        if wanted & saved & 1 << component != 0 {
            read(from as u64, part).map_err(Fault::Memory)?;
        } else if wanted & 1 << component != 0 {
            part.fill(0);
            match to {
                0 => part.put_u16(0, 0x37f),
                MXCSR => part.put_u32(0, 0x1f80),
                _ => {}
            }
        }
    }
    if image.u32_at(MXCSR) >> 16 != 0 {
        return Err(Fault::Invalid);
    }
    image.put_u64(HEADER as usize, current.u64_at(HEADER as usize) | wanted);
    Ok(image)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_address_is_decoded() {
        let of = |bytes: &[u8]| {
            decode(
                XRSTOR,
                |at| bytes.get(at as usize).copied(),
                |n| 0x1000 * n as u64,
                0x50_0000,
            )
        };
        assert_eq!(of(b"\x48\x0f\xae\x2f"), Some((0x7000, None, 4)));
        assert_eq!(
            of(b"\x48\x0f\xae\x2d\x00\x01\0\0"),
            Some((0x50_0108, None, 8))
        );
        assert_eq!(of(b"\x0f\xae\x6c\x24\xc0"), Some((0x3fc0, None, 5)));
        assert_eq!(
            of(b"\x43\x0f\xae\xac\xa5\x40\0\0\0"),
            Some((0x3_d040, None, 9))
        );
        assert_eq!(
            of(b"\x65\x0f\xae\x2c\x25\x80\0\0\0"),
            Some((0x80, Some(0x65), 9))
        );
        // LFENCE and XSAVE.
        assert_eq!((of(b"\x0f\xae\xe8"), of(b"\x0f\xae\x27")), (None, None));
    }

    fn run(saved: u64, layout: u64, wanted: u64) -> Result<Page, Fault<()>> {
        let mut operand: [u8; 840] = core::array::from_fn(|at| (at / 64) as u8);
        operand[512..576].fill(0);
        operand.put_u64(512, saved);
        operand.put_u64(520, layout);
        let mut current = [0xee; 4096];
        current.put_u32(MXCSR, 0x1fc0);
        restore(&current, 0x207, wanted, |at, part| {
            part.copy_from_slice(&operand[at as usize..][..part.len()]);
            Ok(())
        })
    }

    #[test]
    fn a_component_is_loaded_from_its_packed_place_or_initialised_or_left() {
        let image = run(0x200, COMPACTED | 0x201, !4).unwrap();
        assert_eq!(
            (image.u16_at(0), image.u32_at(MXCSR), image[160]),
            (0x37f, 0x1f80, 0)
        );
        assert_eq!((image[AVX], image[XSAVE_PKRU]), (0xee, 9));
        let image = run(0x204, COMPACTED | 0x204, !0).unwrap();
        assert_eq!((image[AVX], image[XSAVE_PKRU]), (9, 13));
    }

    #[test]
    fn a_bad_header_still_faults() {
        for (saved, layout) in [
            (0, 4),
            (0, COMPACTED | 8),
            (4, COMPACTED | 3),
            (COMPACTED, COMPACTED),
        ] {
            assert_eq!(run(saved, layout, !0), Err(Fault::Invalid));
        }
    }
}
