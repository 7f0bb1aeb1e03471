//! The file that takes a machine's public keys to the officer.

use anyhow::{Context, Result, ensure};
use nestedsgx_abi::protocol::key_service::{AttestedEnrolment, Enrolment};
use nestedsgx_abi::protocol::migration::MAX_CERTIFICATES;
use nestedsgx_attest::input;
use nestedsgx_attest_core::key_service::admit_enrolment;
use nestedsgx_attest_core::policy::Policy;
use nestedsgx_keyd_protocol::{Evidence, Hex};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use zerocopy::{FromBytes, IntoBytes};

use crate::share_request::explain;

const VERSION: u32 = 1;

#[derive(Deserialize, Serialize)]
struct File {
    version: u32,
    machine: Hex,
    #[serde(flatten)]
    evidence: Evidence,
}

pub(crate) fn fingerprint(enrolment: &Enrolment) -> Hex {
    Hex::of(Sha256::digest(enrolment.as_bytes()))
}

fn attested(evidence: &Evidence) -> Result<AttestedEnrolment> {
    let attested = AttestedEnrolment::read_from_bytes(&evidence.attested.0).ok();
    (attested.filter(|_| evidence.certificates.0.len() <= MAX_CERTIFICATES))
        .context("the enrolment or its certificates have the wrong size")
}

/// The fingerprint of the machine that `evidence` enrols.
pub fn machine(evidence: &Evidence) -> Result<Hex> {
    Ok(fingerprint(&attested(evidence)?.enrolment))
}

pub fn write(evidence: Evidence) -> Result<String> {
    Ok(serde_json::to_string_pretty(&File {
        version: VERSION,
        machine: machine(&evidence)?,
        evidence,
    })?)
}

pub fn read(bytes: &[u8]) -> Result<Evidence> {
    let file: File = serde_json::from_str(&input::text(bytes))
        .context("this is not what `nestedsgx keyd enrolment` prints")?;
    ensure!(
        file.version == VERSION,
        "the enrolment has version {}, and this release reads version {VERSION}",
        file.version
    );
    // An officer may have compared only that line with what the machine showed.
    ensure!(
        file.machine == machine(&file.evidence)?,
        "the enrolment was altered: its keys do not have the fingerprint in it"
    );
    Ok(file.evidence)
}

/// Accepts evidence that firmware which `policy` names holds the keys with this fingerprint.
pub(crate) fn admit(policy: &Policy, evidence: Option<&Evidence>, machine: &Hex) -> Result<()> {
    let evidence = evidence.context("the order comes without the machine's enrolment")?;
    let attested = attested(evidence)?;
    ensure!(
        fingerprint(&attested.enrolment) == *machine,
        "the enrolment is of another machine than the order"
    );
    admit_enrolment(policy, &attested, &evidence.certificates.0)
        .map_err(|status| explain("the machine", status))
}
