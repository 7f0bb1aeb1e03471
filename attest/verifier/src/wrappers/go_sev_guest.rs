//! go-sev-guest's `sevsnp.Attestation`, a protocol buffer with a field for each of the report's.

use nestedsgx_abi::snp_report::{AttestationReport, GuestPolicy, Signature, TcbVersion};
use prost::Message;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::Opened;

#[derive(Message)]
struct Attestation {
    #[prost(message, required, tag = "1")]
    report: Report,
    #[prost(message, optional, tag = "2")]
    certificate_chain: Option<CertificateChain>,
}

#[derive(Message)]
struct CertificateChain {
    #[prost(bytes, tag = "1")]
    vcek: Vec<u8>,
    #[prost(bytes, tag = "2")]
    ask: Vec<u8>,
    #[prost(bytes, tag = "3")]
    ark: Vec<u8>,
    #[prost(bytes, tag = "6")]
    vlek: Vec<u8>,
}

#[derive(Message)]
struct Report {
    #[prost(uint32, tag = "1")]
    version: u32,
    #[prost(uint32, tag = "2")]
    guest_svn: u32,
    #[prost(uint64, tag = "3")]
    policy: u64,
    #[prost(bytes, tag = "4")]
    family_id: Vec<u8>,
    #[prost(bytes, tag = "5")]
    image_id: Vec<u8>,
    #[prost(uint32, tag = "6")]
    vmpl: u32,
    #[prost(uint32, tag = "7")]
    signature_algo: u32,
    #[prost(uint64, tag = "8")]
    current_tcb: u64,
    #[prost(uint64, tag = "9")]
    platform_info: u64,
    #[prost(uint32, tag = "10")]
    signer_info: u32,
    #[prost(bytes, tag = "11")]
    report_data: Vec<u8>,
    #[prost(bytes, tag = "12")]
    measurement: Vec<u8>,
    #[prost(bytes, tag = "13")]
    host_data: Vec<u8>,
    #[prost(bytes, tag = "14")]
    id_key_digest: Vec<u8>,
    #[prost(bytes, tag = "15")]
    author_key_digest: Vec<u8>,
    #[prost(bytes, tag = "16")]
    report_id: Vec<u8>,
    #[prost(bytes, tag = "17")]
    report_id_ma: Vec<u8>,
    #[prost(uint64, tag = "18")]
    reported_tcb: u64,
    #[prost(bytes, tag = "19")]
    chip_id: Vec<u8>,
    #[prost(uint64, tag = "20")]
    committed_tcb: u64,
    #[prost(uint32, tag = "21")]
    current_build: u32,
    #[prost(uint32, tag = "22")]
    current_minor: u32,
    #[prost(uint32, tag = "23")]
    current_major: u32,
    #[prost(uint32, tag = "24")]
    committed_build: u32,
    #[prost(uint32, tag = "25")]
    committed_minor: u32,
    #[prost(uint32, tag = "26")]
    committed_major: u32,
    #[prost(uint64, tag = "27")]
    launch_tcb: u64,
    #[prost(bytes, tag = "28")]
    signature: Vec<u8>,
    #[prost(uint32, tag = "29")]
    cpuid1eax_fms: u32,
    #[prost(uint64, tag = "30")]
    launch_mit_vector: u64,
    #[prost(uint64, tag = "31")]
    current_mit_vector: u64,
}

/// Whether `bytes` begin with field 1 and a length of two bytes, as no report's version does.
pub fn is_attestation(bytes: &[u8]) -> bool {
    matches!(bytes, [0x0a, 0x80..=0xff, 0..=0x7f, 0x08, ..])
}

pub fn open(bytes: &[u8]) -> Result<Opened, String> {
    let damaged = |reason| format!("go-sev-guest's attestation is damaged or cut short: {reason}");
    let attestation = Attestation::decode(bytes).map_err(|error| damaged(error.to_string()))?;
    let report = rebuild(&attestation.report);
    let chain = attestation.certificate_chain.unwrap_or_default();
    let mut certificates = vec![chain.vcek, chain.vlek, chain.ask, chain.ark];
    certificates.retain(|der| !der.is_empty());
    Ok(Opened {
        evidence: report.ok_or_else(|| damaged("a field has the wrong size".into()))?,
        wrapper: Some("go-sev-guest's attestation"),
        certificates,
        ..Opened::default()
    })
}

/// The report's bytes. Their signature shows whether they are the ones that the chip wrote.
fn rebuild(from: &Report) -> Option<Vec<u8>> {
    let version = |parts: [u32; 4]| parts.map(|part| part as u8);
    let fms = |shift: u32, mask: u32| (from.cpuid1eax_fms >> shift & mask) as u8;
    let report = AttestationReport {
        version: from.version,
        guest_svn: from.guest_svn,
        policy: GuestPolicy(from.policy),
        family_id: from.family_id[..].try_into().ok()?,
        image_id: from.image_id[..].try_into().ok()?,
        vmpl: from.vmpl,
        signature_algo: from.signature_algo,
        current_tcb: TcbVersion(from.current_tcb.to_le_bytes()),
        platform_info: from.platform_info,
        key_info: from.signer_info,
        report_data: from.report_data[..].try_into().ok()?,
        measurement: from.measurement[..].try_into().ok()?,
        host_data: from.host_data[..].try_into().ok()?,
        id_key_digest: from.id_key_digest[..].try_into().ok()?,
        author_key_digest: from.author_key_digest[..].try_into().ok()?,
        report_id: from.report_id[..].try_into().ok()?,
        report_id_ma: from.report_id_ma[..].try_into().ok()?,
        reported_tcb: TcbVersion(from.reported_tcb.to_le_bytes()),
        cpuid: [
            fms(20, 0xff).wrapping_add(fms(8, 0xf)),
            fms(12, 0xf0) | fms(4, 0xf),
            fms(0, 0xf),
        ],
        chip_id: from.chip_id[..].try_into().ok()?,
        committed_tcb: TcbVersion(from.committed_tcb.to_le_bytes()),
        current_version: version([
            from.current_build,
            from.current_minor,
            from.current_major,
            0,
        ]),
        committed_version: version([
            from.committed_build,
            from.committed_minor,
            from.committed_major,
            0,
        ]),
        launch_tcb: TcbVersion(from.launch_tcb.to_le_bytes()),
        launch_mit_vector: from.launch_mit_vector,
        current_mit_vector: from.current_mit_vector,
        signature: Signature::read_from_bytes(&from.signature).ok()?,
        ..AttestationReport::new_zeroed()
    };
    Some(report.as_bytes().into())
}
