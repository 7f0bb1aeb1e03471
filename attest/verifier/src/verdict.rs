//! The result of a verification, as text and as JSON.

use std::fmt;

use nestedsgx_abi::sgx::{AttributeFlags, ReportBody};
use nestedsgx_abi::snp_report::{AttestationReport, ExtendedTcbVersion, TcbVersion};
use nestedsgx_attest_appraisal::{Evidence, flag_names, is_outdated};
use nestedsgx_attest_core::policy::{Permissions, Policy};
use nestedsgx_attest_core::product::{Product, Tcb};
use nestedsgx_attest_core::quote::Floors;
use nestedsgx_attest_core::verify::{Cause, Check, Link, Outcome, key_name};
use serde_json::{Value, json};

use crate::wrappers::Bound;

/// What the evidence says. It is true only if the verdict is [`Verdict::verified`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Claims {
    pub snp_report: AttestationReport,
    /// Known once the certificate chain is.
    pub product: Option<Product>,
    /// Absent from a bare report.
    pub enclave: Option<ReportBody>,
    pub policy_number: Option<u64>,
    /// What the policy in force allows.
    pub permissions: Option<Permissions>,
    /// Absent from a bare report.
    pub floors: Option<Floors>,
    /// The mitigation vector under which the sealing root was made. Absent from a bare report.
    pub root_mit_vector: Option<u64>,
    /// Whether the chip lacks the built-in levels or mitigations. Known once the chain is.
    pub outdated: Option<bool>,
    /// Whether the enclave was restored from a backup, which rolls it back.
    pub restored: bool,
    /// What the report data vouches for in the evidence's wrapper.
    pub bound: Option<Bound>,
}

/// Each link that was checked, with its outcome.
#[derive(Clone, Debug)]
#[must_use]
pub struct Verdict {
    pub(crate) checks: Vec<Check>,
    pub(crate) claims: Option<Claims>,
}

impl Verdict {
    /// The verdict on input that could not be read as evidence or certificates.
    pub fn unreadable(reason: impl Into<String>) -> Self {
        Self {
            checks: vec![Link::Format.fail(Cause::Malformed, reason)],
            claims: None,
        }
    }

    pub fn verified(&self) -> bool {
        self.failure().is_none()
    }

    /// The first link that failed.
    pub fn failure(&self) -> Option<&Check> {
        self.checks.iter().find(|check| check.cause().is_some())
    }

    pub fn checks(&self) -> &[Check] {
        &self.checks
    }

    /// What the evidence proves, or the link that failed.
    pub fn claims(&self) -> Result<&Claims, &Check> {
        match (self.failure(), &self.claims) {
            (None, Some(claims)) => Ok(claims),
            (failure, _) => Err(failure.unwrap_or(&self.checks[0])),
        }
    }

    /// Whether the evidence is verified and was matched against a named enclave or, for a bare
    /// report, a named firmware.
    pub fn identity_checked(&self) -> bool {
        self.claims().is_ok_and(|claims| {
            let link = claims.enclave.map_or(Link::Firmware, |_| Link::Identity);
            let mut checks = self.checks.iter();
            checks.any(|check| check.link == link && check.outcome == Outcome::Pass)
        })
    }

    /// The output of `nestedsgx verify --json`. Later releases only add to it.
    pub fn to_json(&self) -> Value {
        let checks = self.checks.iter().map(|check| {
            let result = match check.outcome {
                Outcome::Pass => "pass",
                Outcome::Warning => "warning",
                Outcome::Fail(_) => "fail",
            };
            json!({"link": check.link, "result": result, "cause": check.cause(), "detail": check.detail})
        });
        let mut json = self.claims.as_ref().map_or_else(
            || json!({"product": null, "vmpl": null, "measurement": null, "report_data": null}),
            Claims::to_json,
        );
        json["verified"] = self.verified().into();
        json["identity_checked"] = self.identity_checked().into();
        json["cause"] = json!(self.failure().and_then(Check::cause));
        json["error"] = json!(self.failure().map(|check| &check.detail));
        json["checks"] = checks.collect();
        json
    }
}

/// A TCB as it is written in JSON: it has the components of that product's TCB version.
pub fn tcb_json(product: Product, tcb: Tcb) -> Value {
    let mut json = json!({"tee": tcb.tee, "snp": tcb.snp});
    if !product.has_extended_tcb() {
        json["bootloader"] = tcb.bootloader.into();
        json["microcode"] = tcb.microcode.into();
    }
    if product.has_fmc() {
        json["fmc"] = tcb.fmc.into();
    }
    json
}

impl Claims {
    pub(crate) fn new(evidence: &Evidence<'_>, product: Option<Product>) -> Self {
        let report = evidence.snp_report();
        let quote = match evidence {
            Evidence::Quote(quote) => Some(quote),
            Evidence::Report(_) => None,
        };
        let policy =
            quote.and_then(|quote| Policy::verify(quote.policy()?, &report.host_data).ok());
        let enclave = evidence.enclave();
        Self {
            snp_report: report,
            product,
            enclave,
            policy_number: policy.map(|policy| policy.number()),
            permissions: policy.map(|policy| policy.permissions()),
            floors: quote.map(|quote| quote.floors()),
            root_mit_vector: quote.map(|quote| quote.root_mitigations()),
            outdated: product.map(|one| is_outdated(one, &report, quote)),
            restored: quote.is_some_and(|quote| quote.is_restored()),
            bound: None,
        }
    }

    /// The enclave's report data in a quote, and the guest's in a bare report.
    pub fn report_data(&self) -> &[u8; 64] {
        let enclave = self.enclave.as_ref();
        enclave.map_or(&self.snp_report.report_data, |body| &body.reportdata)
    }

    fn mitigation_vectors(&self) -> Option<(u64, u64)> {
        let report = &self.snp_report;
        (report.version >= 5).then_some((report.launch_mit_vector, report.current_mit_vector))
    }

    fn to_json(&self) -> Value {
        let report = &self.snp_report;
        let tcb = |version: TcbVersion| self.product.map(|one| tcb_json(one, one.tcb(version)));
        let extended = |version: ExtendedTcbVersion| {
            (self.product.is_some_and(Product::has_extended_tcb)).then(|| hex::encode(version.0))
        };
        let floors = (self.floors)
            .map(|floors| json!({"root": floors.root.get(), "enclave": floors.enclave.get()}));
        let enclave = self.enclave.map(|body| {
            json!({
                "mrenclave": hex::encode(body.mrenclave),
                "mrsigner": hex::encode(body.mrsigner),
                "product_id": body.isvprodid,
                "svn": body.isvsvn,
                "debug": body.attributes.has(AttributeFlags::DEBUG),
                "restored": self.restored,
                "attributes": body.attributes.flags,
                "xfrm": body.attributes.xfrm,
                "miscselect": body.miscselect,
                "cpusvn": hex::encode(body.cpusvn),
                "config_id": hex::encode(body.configid),
                "config_svn": body.configsvn,
                "family_id": hex::encode(body.isvfamilyid),
                "extended_product_id": hex::encode(body.isvextprodid),
            })
        });
        let (public_key, claims) = match &self.bound {
            Some(Bound::Key(key)) => (Some(hex::encode(key)), None),
            Some(Bound::Claims(claims)) => (None, Some(hex::encode(claims))),
            None => (None, None),
        };
        json!({
            "kind": if enclave.is_some() { "quote" } else { "snp_report" },
            "product": self.product.map(Product::name),
            "version": report.version,
            "signing_key": report.signing_key().map(|key| key_name(key).to_lowercase()),
            "vmpl": report.vmpl,
            "policy": report.policy.0,
            "debug": report.policy.allows_debug(),
            "measurement": hex::encode(report.measurement),
            "report_data": hex::encode(self.report_data()),
            "host_data": hex::encode(report.host_data),
            "chip_id": hex::encode(report.chip_id),
            "id_key": hex::encode(report.id_key_digest),
            "author_key": hex::encode(report.author_key_digest),
            "family_id": hex::encode(report.family_id),
            "image_id": hex::encode(report.image_id),
            "guest_svn": report.guest_svn,
            "platform_info": report.platform_info,
            "platform": flag_names(report.platform_features()),
            "outdated": self.outdated,
            "current_etcb": extended(report.current_etcb),
            "committed_etcb": extended(report.committed_etcb),
            "launch_etcb": extended(report.launch_etcb),
            "current_tcb": tcb(report.current_tcb),
            "reported_tcb": tcb(report.reported_tcb),
            "committed_tcb": tcb(report.committed_tcb),
            "launch_tcb": tcb(report.launch_tcb),
            "launch_mit_vector": self.mitigation_vectors().map(|(launch, _)| launch),
            "current_mit_vector": self.mitigation_vectors().map(|(_, current)| current),
            "policy_number": self.policy_number,
            "permissions": self.permissions.map(flag_names),
            "floors": floors,
            "root_mit_vector": self.root_mit_vector,
            "enclave": enclave,
            "public_key": public_key,
            "claims": claims,
        })
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for check in &self.checks {
            let result = match check.outcome {
                Outcome::Pass => "pass",
                Outcome::Warning => "note",
                Outcome::Fail(_) => "FAIL",
            };
            writeln!(
                f,
                "{result}  {:<18} {}",
                link_title(check.link),
                check.detail
            )?;
        }
        let claims = match self.claims() {
            Ok(claims) => claims,
            Err(check) => {
                return write!(
                    f,
                    "\nREFUSED at {}: {}",
                    link_title(check.link),
                    check.detail
                );
            }
        };
        write!(f, "\nPlatform flags {:#x}", claims.snp_report.platform_info)?;
        if let Some((launch, current)) = claims.mitigation_vectors() {
            write!(
                f,
                ", mitigation vector {launch:#x} at launch and {current:#x} now"
            )?;
        }
        if let Some(enclave) = claims.enclave {
            write!(f, ", CPUSVN {}", hex::encode(enclave.cpusvn))?;
        }
        let features = flag_names(claims.snp_report.platform_features());
        if !features.is_empty() {
            write!(f, ".\nThe host has {}", features.join(", "))?;
        }
        if let (Some(_), Some(Floors { root, enclave })) = (claims.policy_number, claims.floors) {
            write!(
                f,
                ".\nThe policy floor is {root} for the sealing root and {enclave} for the enclave"
            )?;
        }
        match claims.product {
            Some(Product::Simulated) | None => write!(f, ".\nVERIFIED, on a SIMULATED machine.")?,
            Some(product) => write!(f, ".\nVERIFIED, on an AMD {product} processor.")?,
        }
        if claims.restored {
            f.write_str("\nThe enclave was RESTORED from a backup.")?;
        }
        if claims.outdated == Some(true) {
            f.write_str("\nThe chip, or the version that it seals to, is OUTDATED: its host may be able to break into the guest.")?;
        }
        match (self.identity_checked(), claims.enclave) {
            (true, _) => Ok(()),
            (false, Some(_)) => f.write_str(
                "\nThe identity was NOT checked: this could be any enclave. Name the one that you \
                 expect with --mrenclave or --mrsigner.",
            ),
            (false, None) => f.write_str(
                "\nThe identity was NOT checked: this could be any guest. Name the one that you \
                 expect with --measurement or --id-key.",
            ),
        }
    }
}

/// The name of a link in a verdict's text.
pub const fn link_title(link: Link) -> &'static str {
    match link {
        Link::Wrapper => "wrapper",
        Link::Format => "format",
        Link::Root => "root (ARK)",
        Link::Intermediate => "ARK -> ASK",
        Link::SigningCertificate => "ASK -> VCEK/VLEK",
        Link::Validity => "validity",
        Link::Revocation => "revocation",
        Link::CertificateTcb => "certificate's TCB",
        Link::ChipId => "chip ID",
        Link::ReportSignature => "report signature",
        Link::Vmpl => "VMPL",
        Link::GuestPolicy => "guest policy",
        Link::Tcb => "least TCB",
        Link::Platform => "platform",
        Link::Firmware => "firmware",
        Link::AttestationKey => "attestation key",
        Link::QuoteSignature => "quote signature",
        Link::Owner => "owner and policy",
        Link::Permissions => "permissions",
        Link::Enclave => "enclave",
        Link::Identity => "enclave identity",
        Link::ReportData => "report data",
        Link::Binding => "binding",
        Link::Handshake => "TLS handshake",
    }
}
