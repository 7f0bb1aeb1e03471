//! The quote: an enclave's report, vouched for by the monitor and, through it, by the AMD-SP.
//! docs/reference/formats.md gives the layout.

use core::mem::offset_of;

use nestedsgx_abi::snp_report::AttestationReport;
use p384::ecdsa::signature::{DigestSigner, DigestVerifier};
use p384::ecdsa::{Signature, SigningKey, VerifyingKey};
use sha2::{Digest, Sha384};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::cert_table::{self, CertTable};
use crate::report_data::Purpose;
use crate::{policy, records};

/// The most bytes in a quote. SGX runtimes keep a buffer of this size.
pub const MAX_SIZE: usize = 8192;
/// The version of the format.
pub const VERSION: u16 = 1;
/// The type of our attestation key. It stands where Intel's quotes have 2, for ECDSA P-256.
pub const KEY_TYPE: u16 = u16::from_le_bytes(*b"NS");
/// The mark of our quotes. It stands where Intel's name the vendor of the quoting enclave.
pub const VENDOR_ID: [u8; 16] = *b"NestedSGX quote\0";
/// The version of Intel's quotes whose first 436 bytes have our layout.
const INTEL_LAYOUT: u16 = 3;

const POLICY: u16 = 1;
/// Empty. A verifier that does not know it refuses the quote.
const RESTORED: u16 = 2;
const FLOORS: u16 = 3;
/// Left out if there are none.
const ROOT_MITIGATIONS: u16 = 4;
/// Records from this kind up come last and are not signed, so anyone can add them.
const FIRST_UNSIGNED: u16 = 0x8000;
const CERTIFICATES: u16 = FIRST_UNSIGNED;

/// The part that every quote has. Records follow it.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Head {
    intel_layout: U16,
    key_type: U16,
    reserved_4: [u8; 8],
    vendor_id: [u8; 16],
    version: U16,
    reserved_30: [u8; 18],
    report_body: [u8; 384],
    signature_data_len: U32,
    signature: [u8; 96],
    aik: [u8; 97],
    snp_report: [u8; AttestationReport::SIZE],
}

const HEAD_SIZE: usize = size_of::<Head>();
const LENGTH_AT: usize = offset_of!(Head, signature_data_len);
const SIGNATURE_AT: usize = offset_of!(Head, signature);
const AIK_AT: usize = offset_of!(Head, aik);

const _: () = {
    assert!(offset_of!(Head, report_body) == 48);
    assert!(LENGTH_AT == 432);
    let values = policy::MAX_SIZE + size_of::<Floors>() + size_of::<U64>();
    assert!(HEAD_SIZE + 5 * records::OVERHEAD + values < MAX_SIZE);
};

/// The reasons for which a quote is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// It lacks [`VENDOR_ID`].
    #[error("this is not a NestedSGX quote")]
    NotAQuote,
    /// It has this other version.
    #[error("the quote has format version {0}, and this release reads version {VERSION}")]
    Version(u16),
    /// It is cut short.
    #[error("the quote is cut short: it has {have} bytes and needs {need}")]
    Truncated {
        /// The bytes that it has.
        have: usize,
        /// The bytes that it needs.
        need: usize,
    },
    /// Bytes other than zeros follow it.
    #[error("the quote has bytes other than zeros after its end")]
    TrailingBytes,
    /// It, or its policy, is too large.
    #[error(
        "a quote can have at most {MAX_SIZE} bytes, and its policy {}",
        policy::MAX_SIZE
    )]
    TooLarge,
    /// Its records are cut short, repeated or out of order.
    #[error("the quote's records are cut short, repeated or out of order")]
    Records,
    /// It has a signed record of this kind, from a later release.
    #[error("the quote has a signed record of kind {0} that this release cannot read")]
    UnknownRecord(u16),
    /// Its certificate table is malformed.
    #[error(transparent)]
    Certificates(#[from] cert_table::Malformed),
    /// Its SNP report is for another attestation key.
    #[error("the SNP report does not vouch for the quote's attestation key")]
    AikBinding,
    /// Its signature is wrong.
    #[error("the attestation key's signature does not match the quote")]
    Signature,
}

/// The `REPORT_DATA` with which a VMPL0 report vouches for `aik`.
pub fn aik_report_data(aik: &VerifyingKey) -> [u8; 64] {
    Purpose::Aik.report_data(aik.to_encoded_point(false).as_bytes())
}

/// The lowest policy numbers under which an enclave's secrets may have left a machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Floors {
    /// The policy under which the sealing root that the report's CPUSVN names was made.
    pub root: U64,
    /// The lowest policy under which the enclave was moved or backed up, or made the report.
    pub enclave: U64,
}

/// The parts from which a quote is made.
pub struct Contents<'a> {
    /// The body of an SGX `REPORT` whose MAC the monitor has checked.
    pub report_body: &'a [u8; 384],
    /// A VMPL0 report on [`aik_report_data`].
    pub snp_report: &'a AttestationReport,
    /// The signed policy in force.
    pub policy: Option<&'a [u8]>,
    /// Whether the enclave was restored from a backup.
    pub restored: bool,
    /// The lowest policies under which the enclave's secrets may have left.
    pub floors: Floors,
    /// The mitigation vector under which the enclave's sealing root was made.
    pub root_mitigations: u64,
    /// The host's certificates. Those that do not fit are left out, the root first.
    pub certificates: CertTable<'a>,
}

/// Writes a quote signed by `aik` to `out`, and gives its size.
pub fn encode(
    contents: &Contents<'_>,
    aik: &SigningKey,
    out: &mut [u8; MAX_SIZE],
) -> Result<usize, Error> {
    let (head, rest) = Head::mut_from_prefix(out).map_err(|_| Error::TooLarge)?;
    head.as_mut_bytes().fill(0);
    head.intel_layout.set(INTEL_LAYOUT);
    head.key_type.set(KEY_TYPE);
    head.vendor_id = VENDOR_ID;
    head.version.set(VERSION);
    head.report_body = *contents.report_body;
    head.aik
        .copy_from_slice(aik.verifying_key().to_encoded_point(false).as_bytes());
    head.snp_report
        .copy_from_slice(contents.snp_report.as_bytes());

    let mut signed_size = HEAD_SIZE;
    if let Some(policy) = contents.policy {
        let room = &mut rest[..records::OVERHEAD + policy::MAX_SIZE];
        signed_size += records::put(room, POLICY, policy).ok_or(Error::TooLarge)?;
    }
    if contents.restored {
        signed_size +=
            records::put(&mut out[signed_size..], RESTORED, &[]).ok_or(Error::TooLarge)?;
    }
    let floors = contents.floors.as_bytes();
    signed_size += records::put(&mut out[signed_size..], FLOORS, floors).ok_or(Error::TooLarge)?;
    if contents.root_mitigations != 0 {
        let vector = contents.root_mitigations.to_le_bytes();
        signed_size += records::put(&mut out[signed_size..], ROOT_MITIGATIONS, &vector)
            .ok_or(Error::TooLarge)?;
    }
    let signature: Signature = aik
        .try_sign_digest(digest(&out[..signed_size]))
        .map_err(|_| Error::Signature)?;
    out[SIGNATURE_AT..AIK_AT].copy_from_slice(&signature.to_bytes());
    Ok(finish(out, signed_size, &contents.certificates))
}

/// Adds the unsigned part after the first `signed_size` bytes, and gives the quote's size.
fn finish(out: &mut [u8; MAX_SIZE], signed_size: usize, certificates: &CertTable<'_>) -> usize {
    let mut size = signed_size;
    let room = out.get_mut(size + records::OVERHEAD..).unwrap_or_default();
    let table_size = certificates.repack(room);
    if table_size != 0 {
        size += records::put_head(&mut out[size..], CERTIFICATES, table_size).unwrap_or(0);
    }
    let length = U32::new((size - SIGNATURE_AT) as u32);
    out[LENGTH_AT..SIGNATURE_AT].copy_from_slice(length.as_bytes());
    size
}

/// Hashes a quote up to the end of its signed records, but for its length and its signature.
fn digest(signed: &[u8]) -> Sha384 {
    Sha384::new_with_prefix(&signed[..LENGTH_AT]).chain_update(&signed[AIK_AT..])
}

/// A well-formed quote. Nothing in it has been verified.
#[derive(Clone, Copy)]
pub struct Quote<'a> {
    head: &'a Head,
    signed: &'a [u8],
    policy: Option<&'a [u8]>,
    restored: bool,
    floors: Floors,
    root_mitigations: U64,
    certificates: CertTable<'a>,
}

impl<'a> Quote<'a> {
    /// Whether `bytes` begin as one of our quotes, of any version.
    pub fn is_ours(bytes: &[u8]) -> bool {
        let vendor_id = bytes.get(offset_of!(Head, vendor_id)..);
        vendor_id.is_some_and(|rest| rest.starts_with(&VENDOR_ID))
    }

    /// Reads a quote. Zeros may follow the quote, since runtimes often hand over their whole
    /// buffer.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        if !Self::is_ours(bytes) {
            return Err(Error::NotAQuote);
        }
        let truncated = |need| Error::Truncated {
            have: bytes.len(),
            need,
        };
        let (head, _) = Head::ref_from_prefix(bytes).map_err(|_| truncated(HEAD_SIZE))?;
        if head.version != VERSION {
            return Err(Error::Version(head.version.get()));
        }
        let size = SIGNATURE_AT.saturating_add(head.signature_data_len.get() as usize);
        if size > MAX_SIZE {
            return Err(Error::TooLarge);
        }
        let (bytes, padding) = bytes.split_at_checked(size).ok_or(truncated(size))?;
        if padding.iter().any(|&byte| byte != 0) {
            return Err(Error::TrailingBytes);
        }

        let mut rest = bytes.get(HEAD_SIZE..).ok_or(Error::Records)?;
        let mut quote = Self {
            head,
            signed: &bytes[..HEAD_SIZE],
            policy: None,
            restored: false,
            floors: Floors::default(),
            root_mitigations: U64::ZERO,
            certificates: CertTable::default(),
        };
        let mut previous = 0;
        while !rest.is_empty() {
            let (kind, value) = records::take(&mut rest)
                .filter(|&(kind, _)| kind > previous)
                .ok_or(Error::Records)?;
            match kind {
                POLICY => quote.policy = Some(value),
                RESTORED if value.is_empty() => quote.restored = true,
                FLOORS => quote.floors = Floors::read_from_bytes(value).or(Err(Error::Records))?,
                ROOT_MITIGATIONS => {
                    quote.root_mitigations = U64::read_from_bytes(value).or(Err(Error::Records))?;
                }
                CERTIFICATES => quote.certificates = CertTable::parse(value)?,
                ..FIRST_UNSIGNED => return Err(Error::UnknownRecord(kind)),
                _ => {}
            }
            if kind < FIRST_UNSIGNED {
                quote.signed = &bytes[..size - rest.len()];
            }
            previous = kind;
        }
        Ok(quote)
    }

    /// The body of the enclave's report.
    pub fn report_body(&self) -> &'a [u8; 384] {
        &self.head.report_body
    }

    /// The report that binds the attestation key.
    pub fn snp_report(&self) -> AttestationReport {
        zerocopy::transmute!(self.head.snp_report)
    }

    /// The signed policy that was in force, if any.
    pub fn policy(&self) -> Option<&'a [u8]> {
        self.policy
    }

    /// Whether the enclave was restored from a backup, here or before a migration. It may then have
    /// forgotten what it did after the backup, and another instance may run.
    pub fn is_restored(&self) -> bool {
        self.restored
    }

    /// The quote's floors. One that has no record of them vouches for none, and gives zeros.
    pub fn floors(&self) -> Floors {
        self.floors
    }

    /// The mitigation vector under which the sealing root that the report's CPUSVN names was made.
    pub fn root_mitigations(&self) -> u64 {
        self.root_mitigations.get()
    }

    /// The certificates that came with the quote.
    pub fn certificates(&self) -> CertTable<'a> {
        self.certificates
    }

    /// Writes the same quote with other certificates, and gives its size. This takes no key, so
    /// an operator can supply what the host did not.
    pub fn with_certificates(&self, table: &CertTable<'_>, out: &mut [u8; MAX_SIZE]) -> usize {
        out[..self.signed.len()].copy_from_slice(self.signed);
        finish(out, self.signed.len(), table)
    }

    /// Checks that the SNP report names the quote's attestation key.
    pub fn check_aik_binding(&self) -> Result<(), Error> {
        let bound = self.snp_report().report_data == Purpose::Aik.report_data(&self.head.aik);
        bound.then_some(()).ok_or(Error::AikBinding)
    }

    /// Checks that the attestation key signed the enclave's report and the policy.
    pub fn check_signature(&self) -> Result<(), Error> {
        let aik = VerifyingKey::from_sec1_bytes(&self.head.aik).map_err(|_| Error::Signature)?;
        Signature::from_slice(&self.head.signature)
            .and_then(|signature| aik.verify_digest(digest(self.signed), &signature))
            .map_err(|_| Error::Signature)
    }
}
