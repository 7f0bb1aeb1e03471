//! The report of Azure's paravisor (the HCL), and the certificates of Azure's metadata service.

use nestedsgx_abi::snp_report::AttestationReport;
use serde_json::Value;
use sha2::{Digest, Sha256, Sha384, Sha512};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, KnownLayout};

use super::{Binding, Bound, Opened};
use crate::input;

pub const MAGIC: &[u8] = b"HCLA";
const HEADER_SIZE: usize = 32;
const SEV_SNP: u32 = 2;
const TDX: u32 = 4;

/// What follows the hardware's report. The runtime claims are the last bytes that `size` counts.
#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RuntimeData {
    size: U32,
    version: U32,
    report_type: U32,
    hash_type: U32,
    claims_size: U32,
}

pub fn open(bytes: &[u8]) -> Result<Opened, String> {
    const CUT_SHORT: &str = "Azure's HCL report is cut short";
    let body = bytes.get(HEADER_SIZE..).ok_or(CUT_SHORT)?;
    let (report, rest) = body
        .split_at_checked(AttestationReport::SIZE)
        .ok_or(CUT_SHORT)?;
    let (data, _) = RuntimeData::ref_from_prefix(rest).map_err(|_| CUT_SHORT)?;
    match data.report_type.get() {
        SEV_SNP => {}
        TDX => return Err("this is Azure's HCL report from Intel TDX, not from SEV-SNP".into()),
        other => {
            return Err(format!(
                "Azure's HCL report has type {other}, not SEV-SNP's"
            ));
        }
    }
    let (end, size) = (data.size.get() as usize, data.claims_size.get() as usize);
    let claims = end
        .checked_sub(size)
        .and_then(|start| rest.get(start..end))
        .ok_or(CUT_SHORT)?;
    let digest = match data.hash_type.get() {
        1 => Sha256::digest(claims).to_vec(),
        2 => Sha384::digest(claims).to_vec(),
        3 => Sha512::digest(claims).to_vec(),
        other => {
            return Err(format!(
                "Azure's HCL report has the unknown hash type {other}"
            ));
        }
    };
    Ok(Opened {
        evidence: report.into(),
        wrapper: Some("Azure's HCL report"),
        binding: Some(Binding {
            bound: Bound::Claims(claims.into()),
            digests: vec![digest],
        }),
        ..Opened::default()
    })
}

/// The PEM in Azure's certificate JSON, which containers are given in base64.
pub fn certificates(file: &[u8]) -> Option<String> {
    let parse = |bytes: &[u8]| serde_json::from_str::<Value>(&input::text(bytes)).ok();
    let json = parse(file).or_else(|| parse(&input::binary(file).ok()?))?;
    let chain = json["certificateChain"].as_str().unwrap_or_default();
    Some(format!("{}\n{chain}", json["vcekCert"].as_str()?))
}
