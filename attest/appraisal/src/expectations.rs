//! What a relying party expects, and the checks of the firmware and the enclave against it.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use nestedsgx_abi::sgx::{AttributeFlags, ReportBody};
use nestedsgx_abi::snp_report::{AttestationReport, PlatformFeatures};
use nestedsgx_attest_core::product::Tcb;
use nestedsgx_attest_core::verify::{Cause, Check, Link};

/// A list accepts any of its values. What is empty or `None` is not checked, except that a
/// quote's firmware must be named.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Expectations {
    pub mrenclave: Vec<[u8; 32]>,
    pub mrsigner: Vec<[u8; 32]>,
    pub product_id: Option<u16>,
    pub min_svn: Option<u16>,
    /// The least level that the enclave seals to: a TCB version, then the firmware's SVN.
    pub min_cpusvn: Option<[u8; 16]>,
    /// The enclave's in a quote, and the guest's in a bare report.
    pub report_data: Option<[u8; 64]>,
    pub measurement: Vec<[u8; 48]>,
    /// The digest of the key that signed the firmware's ID block.
    pub id_key: Vec<[u8; 48]>,
    /// The digest of the key that certified the ID key.
    pub author_key: Vec<[u8; 48]>,
    pub family_id: Option<[u8; 16]>,
    pub image_id: Option<[u8; 16]>,
    pub min_guest_svn: Option<u32>,
    /// `HOST_DATA`: the digest of the policy owner's key.
    pub owner: Vec<[u8; 32]>,
    /// The least number of the policy in force, and of both floors.
    pub min_policy: Option<u64>,
    /// It adds to the built-in levels, and never lowers them.
    pub min_tcb: Option<Tcb>,
    pub require_platform: PlatformFeatures,
    /// A short ID is padded with zeros, as in a report.
    pub chip_id: Vec<[u8; 64]>,
    /// Accept a chip that lacks the built-in levels or mitigations.
    pub allow_outdated: bool,
    /// Accept a policy that allows backups.
    pub allow_backup: bool,
    /// Accept a policy that allows escrow.
    pub allow_escrow: bool,
    /// Accept an enclave that was restored from a backup.
    pub allow_restored: bool,
    pub allow_debug: bool,
    pub allow_simulated: bool,
}

/// Says how `found` differs from `expected`, if it does.
pub(crate) fn mismatch<const N: usize>(
    what: &str,
    found: &[u8; N],
    expected: &[[u8; N]],
) -> Option<String> {
    (!expected.is_empty() && !expected.contains(found)).then(|| {
        let expected: Vec<String> = expected.iter().map(hex::encode).collect();
        let (found, expected) = (hex::encode(found), expected.join(" or "));
        format!("{what} is {found}, not {expected}")
    })
}

/// Says how `found` falls short of `least`, if it does.
pub(crate) fn shortfall<T: Ord + core::fmt::Display>(
    what: &str,
    found: T,
    least: Option<T>,
) -> Option<String> {
    let least = least.filter(|least| found < *least)?;
    Some(format!("{what} is {found}, below {least}"))
}

impl Expectations {
    pub fn names_firmware(&self) -> bool {
        !self.measurement.is_empty() || self.names_signer()
    }

    fn names_signer(&self) -> bool {
        !self.id_key.is_empty() || !self.author_key.is_empty()
    }

    /// The option that would name the signer of the launch, if that signer is not yet trusted.
    ///
    /// Sealing keys follow the author key, or else the ID key, in place of the measurement. So
    /// whoever holds that key can open sealed data later, with firmware of their own.
    fn unnamed_signer(&self, report: &AttestationReport) -> Option<String> {
        let (option, digest, named) = if report.author_key_digest != [0; 48] {
            (
                "--author-key",
                report.author_key_digest,
                !self.author_key.is_empty(),
            )
        } else {
            ("--id-key", report.id_key_digest, !self.id_key.is_empty())
        };
        (digest != [0; 48] && !named).then(|| format!("{option} {}", hex::encode(digest)))
    }

    pub fn names_enclave(&self) -> bool {
        !self.mrenclave.is_empty() || !self.mrsigner.is_empty()
    }

    pub(crate) fn check_guest_policy(&self, report: &AttestationReport) -> Check {
        let (link, policy) = (Link::GuestPolicy, report.policy);
        let debug = "a debug guest, whose memory the host can read and write";
        if policy.allows_migration_agent() {
            let detail = "the guest allows a migration agent, which could export all its memory";
            link.fail(Cause::MigrationAgent, detail)
        } else if !policy.allows_debug() {
            link.pass(format!("{:#x}: no debug, no migration agent", policy.0))
        } else if self.allow_debug {
            link.warn(debug)
        } else {
            let detail = format!("{debug}; for a test, pass --allow-debug");
            link.fail(Cause::DebugGuest, detail)
        }
    }

    pub(crate) fn check_firmware(&self, report: &AttestationReport, is_quote: bool) -> Check {
        let link = Link::Firmware;
        let differs = mismatch("the measurement", &report.measurement, &self.measurement)
            .or_else(|| mismatch("the ID key", &report.id_key_digest, &self.id_key))
            .or_else(|| {
                mismatch(
                    "the author key",
                    &report.author_key_digest,
                    &self.author_key,
                )
            })
            .or_else(|| {
                mismatch(
                    "the family ID",
                    &report.family_id,
                    self.family_id.as_slice(),
                )
            })
            .or_else(|| mismatch("the image ID", &report.image_id, self.image_id.as_slice()));
        let too_old = shortfall("the guest SVN", report.guest_svn, self.min_guest_svn);
        let uses_id_block =
            self.family_id.is_some() || self.image_id.is_some() || self.min_guest_svn.is_some();
        let measurement = hex::encode(report.measurement);
        // A digest of zeros matches every launch that has no such key, and so names no firmware.
        let is_named =
            |digest: [u8; 48], named: &[[u8; 48]]| digest != [0; 48] && !named.is_empty();
        let has_signer = is_named(report.id_key_digest, &self.id_key)
            || is_named(report.author_key_digest, &self.author_key);

        if let Some(detail) = differs {
            link.fail(Cause::FirmwareMismatch, detail)
        } else if let Some(detail) = too_old {
            link.fail(Cause::SvnTooOld, detail)
        } else if uses_id_block && !self.names_signer() {
            let detail = "a host can sign any ID block, so name its signer too, with --id-key";
            link.fail(Cause::FirmwareNotNamed, detail)
        } else if let Some(option) = self
            .unnamed_signer(report)
            .filter(|_| is_quote && self.names_firmware())
        {
            let detail = format!(
                "the signer of this launch's ID block can open its enclaves' sealed data; if you \
                 trust that signer, pass {option}"
            );
            link.fail(Cause::UntrustedSigner, detail)
        } else if self.names_firmware() && (has_signer || !self.measurement.is_empty()) {
            link.pass(format!("as expected; the measurement is {measurement}"))
        } else if is_quote {
            let detail = format!(
                "any SNP guest can write a quote, so name the firmware that you trust, with \
                 --measurement or --id-key; this one's measurement is {measurement}"
            );
            link.fail(Cause::FirmwareNotNamed, detail)
        } else {
            link.warn(format!("not checked; the measurement is {measurement}"))
        }
    }

    pub(crate) fn check_enclave(&self, body: &ReportBody) -> Check {
        let link = Link::Enclave;
        let debug = "a debug enclave, whose memory the guest can read and write";
        if let Some(least) = self
            .min_cpusvn
            .filter(|least| !reaches(&body.cpusvn, least))
        {
            let (found, least) = (hex::encode(body.cpusvn), hex::encode(least));
            link.fail(
                Cause::SvnTooOld,
                format!("CPUSVN is {found}, below {least}"),
            )
        } else if !body.attributes.has(AttributeFlags::DEBUG) {
            link.pass("not a debug enclave")
        } else if self.allow_debug {
            link.warn(debug)
        } else {
            let detail = format!("{debug}; for a test, pass --allow-debug");
            link.fail(Cause::DebugEnclave, detail)
        }
    }

    /// The check of an enclave that was restored.
    pub(crate) fn check_restored(&self) -> Check {
        let restored = "restored from a backup: it may have forgotten what it did since, and \
                        another copy may run";
        if self.allow_restored {
            return Link::Enclave.warn(restored);
        }
        let detail = format!("{restored}; if you accept that, pass --allow-restored");
        Link::Enclave.fail(Cause::Restored, detail)
    }

    pub(crate) fn check_identity(&self, body: &ReportBody) -> Check {
        let (link, product) = (Link::Identity, body.isvprodid);
        let differs = mismatch("MRENCLAVE", &body.mrenclave, &self.mrenclave)
            .or_else(|| mismatch("MRSIGNER", &body.mrsigner, &self.mrsigner))
            .or_else(|| {
                let expected = self.product_id.filter(|&id| id != product)?;
                Some(format!("the product ID is {product}, not {expected}"))
            });
        let found = format!(
            "MRENCLAVE {}, MRSIGNER {}, product {product}, SVN {}",
            hex::encode(body.mrenclave),
            hex::encode(body.mrsigner),
            body.isvsvn
        );
        if let Some(detail) = differs {
            link.fail(Cause::IdentityMismatch, detail)
        } else if let Some(detail) = shortfall("the enclave's SVN", body.isvsvn, self.min_svn) {
            link.fail(Cause::SvnTooOld, detail)
        } else if self.names_enclave() {
            link.pass(format!("as expected: {found}"))
        } else {
            link.warn(format!("not checked: {found}"))
        }
    }

    /// A bare report cannot meet what is expected of an enclave.
    pub(crate) fn check_no_enclave(&self) -> Option<Check> {
        let expects_one = self.names_enclave()
            || self.product_id.is_some()
            || self.min_svn.is_some()
            || self.min_cpusvn.is_some();
        let detail = "an enclave is expected, but this is a bare SNP report, not a quote";
        expects_one.then(|| Link::Identity.fail(Cause::NotAnEnclave, detail))
    }

    pub(crate) fn check_report_data(&self, found: &[u8; 64]) -> Check {
        let link = Link::ReportData;
        match mismatch("the report data", found, self.report_data.as_slice()) {
            Some(detail) => link.fail(Cause::ReportDataMismatch, detail),
            None if self.report_data.is_some() => link.pass("as expected"),
            None => link.warn(format!(
                "not checked, so this may be a replay: {}",
                hex::encode(found)
            )),
        }
    }
}

/// Compares CPUSVNs: each byte of the TCB version, then the firmware's SVN as a number. The last
/// four bytes are a label that the host chooses, and count for nothing.
fn reaches(found: &[u8; 16], least: &[u8; 16]) -> bool {
    let svn = |cpusvn: &[u8; 16]| (u128::from_le_bytes(*cpusvn) >> 64) as u32;
    found[..8]
        .iter()
        .zip(least)
        .all(|(have, need)| have >= need)
        && svn(found) >= svn(least)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_cpusvns_label_does_not_stand_in_for_its_firmware_version() {
        let (mut labelled, mut second) = ([0; 16], [0; 16]);
        (labelled[12], second[8]) = (1, 2);
        assert!(!super::reaches(&labelled, &second));
        assert!(super::reaches(&second, &labelled));
    }
}
