//! Lays out, measures, signs and loads enclaves.

use super::*;
use rsa::traits::PublicKeyParts;
use rsa::{BigUint, Pkcs1v15Sign, RsaPrivateKey};
use sha2::{Digest, Sha256};
use std::sync::{LazyLock, Mutex};

pub const BASE: u64 = 0x10_0000_0000;
pub const SIZE: u64 = 0x40_0000;
pub const TCS: u64 = 0;
/// Three frames.
pub const SSA: u64 = 0x1000;
pub const SECOND_TCS: u64 = 0x4000;
pub const CODE: u64 = 0x6000;
/// Two pages. The second starts with `SECRET`.
pub const DATA: u64 = 0x7000;
pub const VAULT: u64 = 0x8000;
pub const READ_ONLY: u64 = 0x9000;
pub const FREE: u64 = 0x10000;
pub const SECRET: u64 = 0x5ec2_e75e_c2e7_5ec2;

pub const R: u64 = 1;
pub const W: u64 = 2;
pub const X: u64 = 4;
pub const PENDING: u64 = 8;
pub const MODIFIED: u64 = 0x10;
pub const PR: u64 = 0x20;
pub const PT_TCS: u64 = 0x100;
pub const PT_REG: u64 = 0x200;
pub const PT_TRIM: u64 = 0x400;

/// Where the GPRSGX of the first thread's frame lies.
pub const fn gpr(frame: u64) -> u64 {
    BASE + SSA + (frame + 1) * PAGE_SIZE - 184
}

pub struct Image {
    pub secs: Secs,
    pub tcs: Tcs,
    /// Offset, SECINFO flags and the first bytes, of the pages beside the first TCS.
    pub pages: Vec<(u64, u64, Vec<u8>)>,
}

impl Default for Image {
    fn default() -> Self {
        Self::new()
    }
}

impl Image {
    pub fn new() -> Self {
        let mut secs = Secs::new_zeroed();
        (secs.base, secs.size, secs.ssa_frame_size) = (BASE, SIZE, 1);
        secs.attributes = Attributes {
            flags: AttributeFlags::MODE64BIT.bits(),
            xfrm: 7,
        };
        let tcs = Tcs {
            ossa: SSA,
            nssa: 3,
            oentry: CODE,
            ofsbase: DATA,
            ogsbase: VAULT,
            ..Tcs::new_zeroed()
        };
        let second = Tcs {
            ossa: SECOND_TCS + PAGE_SIZE,
            nssa: 1,
            ..tcs
        };
        let blank = [SSA, SSA + 0x1000, SSA + 0x2000, second.ossa, DATA];
        let mut pages: Vec<_> = blank.map(|offset| (offset, PT_REG | R | W, vec![])).into();
        pages.extend([
            (SECOND_TCS, PT_TCS, second.as_bytes().to_vec()),
            (CODE, PT_REG | R | X, vec![]),
            (VAULT, PT_REG | R | W, SECRET.as_bytes().to_vec()),
            (READ_ONLY, PT_REG | R, vec![]),
        ]);
        Self { secs, tcs, pages }
    }

    pub fn with(change: impl FnOnce(&mut Self)) -> Self {
        let mut image = Self::new();
        change(&mut image);
        image
    }

    pub fn having(flags: AttributeFlags) -> Self {
        Self::with(|image| image.secs.attributes.flags |= flags.bits())
    }

    pub fn all_pages(&self) -> impl Iterator<Item = (u64, u64, Vec<u8>)> {
        let tcs = (TCS, PT_TCS, self.tcs.as_bytes().to_vec());
        [tcs]
            .into_iter()
            .chain(self.pages.clone())
            .map(|(offset, flags, mut bytes)| {
                bytes.resize(4096, 0);
                (offset, flags, bytes)
            })
    }

    /// The SHA-256 of the enclave as an SGXS stream.
    pub fn mrenclave(&self) -> [u8; 32] {
        let record = |parts: &[&[u8]]| [&parts.concat()[..], &[0; 64]].concat()[..64].to_vec();
        let secs = &self.secs;
        let mut stream = record(&[
            b"ECREATE\0",
            secs.ssa_frame_size.as_bytes(),
            secs.size.as_bytes(),
        ]);
        for (offset, flags, bytes) in self.all_pages() {
            stream.extend(record(&[
                b"EADD\0\0\0\0",
                offset.as_bytes(),
                flags.as_bytes(),
            ]));
            for (at, chunk) in (offset..).step_by(256).zip(bytes.chunks(256)) {
                stream.extend(record(&[b"EEXTEND\0", at.as_bytes()]));
                stream.extend(chunk);
            }
        }
        Sha256::digest(stream).into()
    }

    pub fn sigstruct(&self, change: impl FnOnce(&mut SigStruct)) -> SigStruct {
        let mut sig = SigStruct {
            header: SigStruct::HEADER,
            header2: SigStruct::HEADER2,
            exponent: 3,
            miscselect: self.secs.miscselect,
            miscmask: !0,
            attributes: self.secs.attributes,
            attributemask: Attributes {
                flags: !0,
                xfrm: !0,
            },
            enclavehash: self.mrenclave(),
            isvprodid: 11,
            isvsvn: 2,
            ..SigStruct::new_zeroed()
        };
        change(&mut sig);
        sign(sig)
    }
}

fn sign(mut sig: SigStruct) -> SigStruct {
    static KEY: LazyLock<RsaPrivateKey> = LazyLock::new(|| {
        // A search for primes would take seconds in each process.
        let prime = |byte: u8, more: u32| BigUint::from_bytes_be(&[byte; 192]) + more;
        RsaPrivateKey::from_p_q(prime(0xc5, 1250), prime(0xe9, 326), 3u8.into()).unwrap()
    });
    static SIGNED: Mutex<Vec<(Vec<u8>, SigStruct)>> = Mutex::new(Vec::new());
    let signed = [&sig.as_bytes()[..128], &sig.as_bytes()[900..1028]].concat();
    if let Some((_, sig)) = SIGNED
        .lock()
        .unwrap()
        .iter()
        .find(|(bytes, _)| *bytes == signed)
    {
        return sig.clone();
    }
    let signature = KEY.sign(Pkcs1v15Sign::new::<Sha256>(), &Sha256::digest(&signed));
    let (s, n) = (&BigUint::from_bytes_be(&signature.unwrap()), KEY.n());
    let q1 = s * s / n;
    let q2 = (s * s * s - &q1 * s * n) / n;
    let numbers = [
        (&mut sig.modulus, n),
        (&mut sig.signature, s),
        (&mut sig.q1, &q1),
        (&mut sig.q2, &q2),
    ];
    for (field, number) in numbers {
        let bytes = number.to_bytes_le();
        field[..bytes.len()].copy_from_slice(&bytes);
    }
    SIGNED.lock().unwrap().push((signed, sig.clone()));
    sig
}

impl Rig {
    pub fn ecreate(&self, secs: &Secs) -> (u32, u64) {
        self.call(call::ECREATE, [self.argument(secs), 0, 0, 0])
    }

    pub fn eadd(&self, id: u64, offset: u64, flags: u64, bytes: &[u8]) -> u32 {
        let address = self.put(self.scratch + PAGE_SIZE, &[0u8; 4096]);
        self.put(address, bytes);
        let op = PageOp {
            offset,
            address,
            flags,
            chunks: 0xffff,
            ..PageOp::default()
        };
        self.batch(call::EADD, id, &mut [op]).0
    }

    pub fn einit(&self, id: u64, sig: &SigStruct) -> u32 {
        self.call(call::EINIT, [id, self.argument(sig), 0, 0]).0
    }

    /// Everything before `EINIT`. The process maps the whole enclave.
    pub fn build(&self, image: &Image) -> u64 {
        let (status, id) = self.ecreate(&image.secs);
        assert_eq!(status, OK);
        for (offset, flags, bytes) in image.all_pages() {
            assert_eq!(self.eadd(id, offset, flags, &bytes), OK);
        }
        assert_eq!(self.grant(id, 0, 1 << 47, R | W | X), OK);
        id
    }

    pub fn load(&self, image: &Image) -> u64 {
        let id = self.build(image);
        assert_eq!(self.einit(id, &image.sigstruct(|_| ())), OK);
        id
    }
}

/// A new machine with the image loaded.
pub fn loaded(image: &Image) -> (Rig, u64) {
    let rig = Rig::new();
    let id = rig.load(image);
    (rig, id)
}

/// A new machine with a thread inside the usual image.
pub fn running() -> (Rig, u64, Cpu) {
    let (rig, id) = loaded(&Image::new());
    let cpu = rig.eenter(id).unwrap();
    (rig, id, cpu)
}
