//! The identity of an enclave, from the files that SGX tool chains write.

use std::io::{BufRead, Read, Seek};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nestedsgx_abi::sgx::SigStruct;
use object::read::ReadCache;
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection};
use rsa::{BigUint, Pkcs1v15Sign, RsaPublicKey};
use sha2::{Digest, Sha256};
use zerocopy::FromBytes;

/// The section in which Intel's `sgx_sign` leaves its metadata, after the head of an ELF note.
const SDK_SECTION: &str = ".note.sgxmeta";
const SDK_MAGIC: [u8; 8] = 0x86a8_0294_635d_0e4c_u64.to_le_bytes();
const SDK_SIGSTRUCT_AT: usize = 64;
/// The section that Open Enclave's `oesign`, and so EGo, fills in.
const OE_SECTION: &str = ".oeinfo";
const OE_SIGSTRUCT_AT: usize = 144;

/// Reads the SIGSTRUCT at the start of `bytes`, and checks its signature.
pub fn sigstruct(bytes: &[u8]) -> Result<SigStruct> {
    let (sigstruct, _) = SigStruct::read_from_prefix(bytes)
        .map_err(|_| anyhow!("the SIGSTRUCT is cut short: it has 1808 bytes when whole"))?;
    ensure!(
        sigstruct.header == SigStruct::HEADER,
        "this is not a SIGSTRUCT"
    );
    let [head, body] = sigstruct.signed_parts();
    let digest = Sha256::new_with_prefix(head).chain_update(body).finalize();
    let mut signature = sigstruct.signature;
    signature.reverse();
    let modulus = BigUint::from_bytes_le(&sigstruct.modulus);
    RsaPublicKey::new(modulus, SigStruct::EXPONENT.into())
        .and_then(|key| key.verify(Pkcs1v15Sign::new::<Sha256>(), &digest, &signature))
        .map_err(|_| {
            anyhow!("the SIGSTRUCT's signature is wrong: it was altered or never signed")
        })?;
    Ok(sigstruct)
}

pub fn mrsigner(sigstruct: &SigStruct) -> [u8; 32] {
    Sha256::digest(sigstruct.modulus).into()
}

/// The SIGSTRUCT of an enclave that Intel's SDK or Open Enclave signed.
pub fn from_elf(file: impl Read + Seek) -> Result<SigStruct> {
    let cache = ReadCache::new(file);
    let elf = ElfFile64::<LittleEndian, _>::parse(&cache).context("the ELF file is damaged")?;
    if let Some(section) = elf.section_by_name(OE_SECTION) {
        let properties = section.data().context("the ELF file is damaged")?;
        let signed = properties.get(OE_SIGSTRUCT_AT..).unwrap_or_default();
        ensure!(
            !signed.starts_with(&[0; 16]),
            "the enclave is not signed; run oesign or ego sign on it"
        );
        return sigstruct(signed);
    }
    let note = elf
        .section_by_name(SDK_SECTION)
        .context("this ELF file is not an enclave of Intel's SDK or Open Enclave; give its SIGSTRUCT file")?
        .data()
        .context("the ELF file is damaged")?;
    // The SDK does not pad the note's name as ELF asks, so no note reader finds what follows it.
    let start = note
        .windows(SDK_MAGIC.len())
        .take(64)
        .position(|at| at == SDK_MAGIC);
    let start = start.context("the enclave is not signed; run sgx_sign on it")?;
    sigstruct(note.get(start + SDK_SIGSTRUCT_AT..).unwrap_or_default())
}

/// The MRENCLAVE of an SGXS stream, which is the hash of its records but for unmeasured ones.
pub fn from_sgxs(mut stream: impl BufRead) -> Result<[u8; 32]> {
    const CUT_SHORT: &str = "the SGXS stream is cut short";
    let (mut hash, mut first) = (Sha256::new(), true);
    let (mut record, mut chunk) = ([0; 64], [0; 256]);
    while !stream.fill_buf()?.is_empty() {
        stream.read_exact(&mut record).context(CUT_SHORT)?;
        match (&record[..8], first) {
            (b"ECREATE\0", true) | (b"EADD\0\0\0\0", false) => hash.update(record),
            (tag @ (b"EEXTEND\0" | b"UNMEASRD"), false) => {
                stream.read_exact(&mut chunk).context(CUT_SHORT)?;
                if tag != b"UNMEASRD" {
                    hash.update(record);
                    hash.update(chunk);
                }
            }
            (tag, _) => bail!(
                "the SGXS stream has a stray record \"{}\"",
                tag.escape_ascii()
            ),
        }
        first = false;
    }
    Ok(hash.finalize().into())
}
