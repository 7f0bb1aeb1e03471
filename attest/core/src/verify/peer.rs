//! How one monitor judges another by its owner's policy. A monitor has no clock, so the policy's
//! least TCB and revoked keys stand in for expiry.

use alloc::vec::Vec;

use nestedsgx_abi::protocol::migration::refusal::{
    PEER_DEBUG, PEER_EVIDENCE, PEER_FIRMWARE, PEER_OWNER, PEER_PLATFORM, PEER_REVOKED, PEER_ROOT,
    PEER_SESSION, PEER_TCB,
};
use nestedsgx_abi::snp_report::AttestationReport;

use super::roots::{AMD, PINNED, Root};
use super::{Anchors, Cause, Certificate, Chain};
use crate::cert_table::{self, CertTable};
use crate::least_tcb::check_safe;
use crate::policy::{Policy, Rule};
use crate::product::Product;

/// Twice the size of AMD's. It bounds the memory that parsing takes.
const MAX_CERTIFICATE: usize = 3584;

/// Accepts a report from VMPL 0 that has `report_data`, and gives the peer's product. The error is a
/// migration's refusal.
pub fn admit_peer(
    policy: &Policy<'_>,
    report: &AttestationReport,
    table: &[u8],
    report_data: &[u8; 64],
) -> Result<Product, u32> {
    let chain = authenticate(report, table)?;
    let least_tcbs = policy.rules().filter_map(|rule| match rule {
        Rule::Platform(platform) if platform.product == chain.product => Some(platform.least_tcb),
        _ => None,
    });
    let tcb_holds = least_tcbs.map(|least| check_safe(chain.product, report, least).is_ok());
    let keys = [&chain.root, &chain.intermediate, &chain.signing].map(Certificate::key_digest);
    let is_revoked = |rule| matches!(rule, Rule::Revoked(key) if keys.contains(&Some(key)));
    let tcb_holds = tcb_holds
        .reduce(|any, holds| any | holds)
        .ok_or(PEER_ROOT)?;

    let checks = [
        (!keys.contains(&None), PEER_EVIDENCE),
        (!policy.rules().any(is_revoked), PEER_REVOKED),
        (tcb_holds, PEER_TCB),
        (suits_platform(policy, report, &chain), PEER_PLATFORM),
        (
            policy.rules().any(|rule| names_firmware(rule, report)),
            PEER_FIRMWARE,
        ),
        (report.host_data == policy.owner(), PEER_OWNER),
        (
            report.vmpl == 0 && report.report_data == *report_data,
            PEER_SESSION,
        ),
    ];
    (checks.into_iter()).try_for_each(|(holds, refusal)| holds.then_some(()).ok_or(refusal))?;
    Ok(chain.product)
}

/// Whether the peer's host has what the policy requires, and its chip is listed if any is.
fn suits_platform(policy: &Policy<'_>, report: &AttestationReport, chain: &Chain) -> bool {
    let features = report.platform_features().bits();
    let lacks = |rule| matches!(rule, Rule::Features(required) if required & !features != 0);
    let chips = policy.rules().filter_map(|rule| match rule {
        Rule::Chip(id) => Some(Some(id) == chain.chip_id(report)),
        _ => None,
    });
    !policy.rules().any(lacks) && chips.max().unwrap_or(true)
}

/// Checks the chain, the report's signature and the guest policy.
fn authenticate(report: &AttestationReport, table: &[u8]) -> Result<Chain, u32> {
    let table = CertTable::parse(table).or(Err(PEER_EVIDENCE))?;
    let guids = [
        cert_table::VCEK,
        cert_table::VLEK,
        cert_table::ASK,
        cert_table::ARK,
    ];
    let certificates: Vec<Certificate> = (guids.iter().filter_map(|guid| table.get(guid)))
        .map(|der| (der.len() <= MAX_CERTIFICATE).then(|| Certificate::from_der(der).ok())?)
        .collect::<Option<_>>()
        .ok_or(PEER_EVIDENCE)?;

    // The firmware has no test root. A chain that calls itself simulated brings its own, and gets
    // no further unless the policy names that product, as which anyone can sign in any case.
    let own_root;
    let roots = match certificates.first().and_then(Certificate::product) {
        Some(product @ Product::Simulated) => {
            own_root = [Root {
                product,
                certificate: table.get(&cert_table::ARK).ok_or(PEER_ROOT)?,
                intermediates: &[],
            }];
            &own_root[..]
        }
        _ => AMD,
    };
    let anchors = Anchors::new(roots).or(Err(PEER_EVIDENCE))?;
    let findings = super::authenticate(report, &certificates, &anchors.with_pins(PINNED), true);
    let is_open = report.policy.allows_debug() || report.policy.allows_migration_agent();
    match findings.failure().and_then(|check| check.cause()) {
        None if is_open => Err(PEER_DEBUG),
        None => findings.chain.ok_or(PEER_EVIDENCE),
        Some(Cause::UnknownRoot) => Err(PEER_ROOT),
        Some(_) => Err(PEER_EVIDENCE),
    }
}

/// Whoever signs an ID block can derive that launch's sealing keys under other firmware, so a
/// measurement alone names only a launch that has none.
fn names_firmware(rule: Rule, report: &AttestationReport) -> bool {
    report.author_key_digest == [0; 48]
        && match rule {
            Rule::Measurement(measurement) => {
                report.measurement == measurement && report.id_key_digest == [0; 48]
            }
            Rule::SignedFirmware(signed) => {
                report.id_key_digest == signed.id_key_digest
                    && report.id_key_digest != [0; 48]
                    && report.family_id == signed.family_id
                    && report.image_id == signed.image_id
                    && report.guest_svn >= signed.least_svn.get()
            }
            _ => false,
        }
}
