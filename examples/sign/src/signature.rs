//! MRENCLAVE and SIGSTRUCT, by the `sgxs` crate.

use crate::layout::{Layout, PAGE};
use anyhow::{Result, ensure};
use openssl::hash::{Hasher, MessageDigest};
use openssl::{rsa::Rsa, sha::sha256};
use sgx_isa::{AttributesFlags, Miscselect, SecinfoFlags, Sigstruct};
use sgxs::crypto::{SgxHashOps, SgxRsaOps};
use sgxs::sgxs::{CanonicalSgxsWriter, MeasECreate, SecinfoTruncated};
use sgxs::sigstruct::{EnclaveHash, Signer};
use std::io::{self, Read};

#[derive(clap::Args)]
pub struct Identity {
    /// Let a debugger read the enclave
    #[arg(long)]
    debug: bool,
    /// Let the loader choose the attributes, DEBUG among them. For tests only
    #[arg(long)]
    any_attributes: bool,
    #[arg(long, default_value_t = 0)]
    product: u16,
    #[arg(long, default_value_t = 0)]
    svn: u16,
    /// ISVFAMILYID. Sets KSS
    #[arg(long)]
    family: Option<u128>,
    /// ISVEXTPRODID. Sets KSS
    #[arg(long)]
    extended_product: Option<u128>,
}

fn measure(layout: &Layout) -> Result<EnclaveHash> {
    let mut hasher = Hasher::new(MessageDigest::sha256())?;
    let ecreate = MeasECreate {
        ssaframesize: 1,
        size: layout.size,
    };
    let mut stream = CanonicalSgxsWriter::new(&mut hasher, ecreate, true)?;
    for segment in &layout.segments {
        let mut bytes = segment.bytes.as_deref().unwrap_or(&[]).chain(io::repeat(0));
        let flags = SecinfoFlags::from_bits_truncate(segment.flags);
        stream.write_pages(
            segment.measured.then_some(&mut bytes),
            (segment.size / PAGE) as usize,
            Some(segment.offset),
            SecinfoTruncated { flags },
        )?;
    }
    Ok(EnclaveHash::new(SgxHashOps::finish(hasher)))
}

pub fn sign(layout: &Layout, identity: &Identity, pem: &[u8]) -> Result<Sigstruct> {
    let key = Rsa::private_key_from_pem(pem)?;
    ensure!(
        key.n().num_bits() == 3072 && key.e().to_vec() == [3],
        "SGX needs 3072 bits and the exponent 3: make a key with `openssl genrsa -3 3072`"
    );

    let kss = identity.family.or(identity.extended_product).is_some();
    let mut flags = AttributesFlags::MODE64BIT;
    flags.set(AttributesFlags::DEBUG, identity.debug);
    flags.set(AttributesFlags::KSS, kss);
    // SAFETY: the bit is Intel's AEXNOTIFY, which sgx-isa has no name for. It is only stored.
    let aex_notify = unsafe { AttributesFlags::from_bits_unchecked(1 << 10) };
    flags.set(aex_notify, layout.aex_notify);
    let mask = if identity.any_attributes { 0 } else { !0 };
    let mut sig = Signer::new(measure(layout)?)
        .attributes_flags(flags, mask)
        .attributes_xfrm(3, 3)
        .miscselect(Miscselect::EXINFO, mask as u32)
        .isvprodid(identity.product)
        .isvsvn(identity.svn)
        .isvextprodid(identity.extended_product.unwrap_or(0).to_le_bytes())
        .unsigned_sig();
    // `Signer` has no setter for this field, so it cannot make the signature either.
    sig.isvfamilyid = identity.family.unwrap_or(0).to_le_bytes();

    let (head, body) = sig.signature_data();
    let (signature, q1, q2) =
        key.sign_sha256_pkcs1v1_5_with_q1_q2(sha256(&[head, body].concat()))?;
    for (field, number) in [
        (&mut sig.modulus, SgxRsaOps::n(&*key)),
        (&mut sig.signature, signature),
        (&mut sig.q1, q1),
        (&mut sig.q2, q2),
    ] {
        field[..number.len()].copy_from_slice(&number);
    }
    Ok(sig)
}
