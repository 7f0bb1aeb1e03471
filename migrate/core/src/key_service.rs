//! Carrying a monitor's request for a share to a key service, and the grant back. Neither is of use to us.

use std::path::Path;

use anyhow::{Context, Result};
use nestedsgx_abi::snp_report::AttestationReport;
use nestedsgx_keyd_protocol::{Evidence, Hex};
use zerocopy::IntoBytes;

use crate::certificates;
use crate::driver::{Device, Session, Step};

/// Both kinds of message end with their report.
fn with_certificates(attested: &[u8], certificates: Option<&Path>) -> Result<Evidence> {
    let report = attested.last_chunk::<{ AttestationReport::SIZE }>();
    let table = certificates::table(report.context("a report is cut short")?, certificates)?;
    Ok(Evidence::new(attested, &table))
}

/// The keys by which a service can know this machine. `certificates` is as for
/// [`certificates::table`].
pub fn enrolment(certificates: Option<&Path>) -> Result<Evidence> {
    with_certificates(Device::open()?.enrolment()?.as_bytes(), certificates)
}

pub fn share_request(session: &dyn Session, certificates: Option<&Path>) -> Result<Evidence> {
    with_certificates(&session.step(Step::RequestShare, &[])?, certificates)
}

pub fn unlock(session: &dyn Session, grant: &Hex) -> Result<()> {
    let unlocked = session.step(Step::Unlock, &grant.0).map(drop);
    unlocked.context("the grant is not from the key service that the policy names")
}
