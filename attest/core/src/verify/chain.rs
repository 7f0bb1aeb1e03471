//! From a heap of certificates to a chain that ends in a trusted root.

use alloc::borrow::Cow;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use nestedsgx_abi::snp_report::{AttestationReport, SigningKey};
use sha2::{Digest, Sha256};

use super::check::{Cause, Check, Link};
use super::roots::{Pin, Root};
use super::x509::{Certificate, Role};
use crate::product::Product;

/// Three certificates, each signed by the one before. Time and revocation are not checked.
#[derive(Clone)]
pub struct Chain {
    /// The product of the root, which is what decides the layout of a TCB version.
    pub product: Product,
    /// The ARK.
    pub root: Certificate,
    /// The ASK or ASVK.
    pub intermediate: Certificate,
    /// The VCEK or VLEK.
    pub signing: Certificate,
}

/// AMD's name for a kind of key.
pub const fn key_name(key: SigningKey) -> &'static str {
    match key {
        SigningKey::Vcek => "VCEK",
        SigningKey::Vlek => "VLEK",
        SigningKey::Csvcek => "CSVCEK",
    }
}

/// The parsed form of a list of [`Root`]s.
#[derive(Clone)]
pub struct Anchors {
    pins: &'static [Pin],
    roots: Vec<(Product, Certificate)>,
    intermediates: Vec<(usize, Certificate)>,
}

impl Anchors {
    /// Parses the roots and their intermediate certificates.
    pub fn new(roots: &[Root<'_>]) -> x509_cert::der::Result<Self> {
        let mut anchors = Self {
            pins: &[],
            roots: Vec::new(),
            intermediates: Vec::new(),
        };
        for (index, root) in roots.iter().enumerate() {
            let certificate = Certificate::from_der(root.certificate)?;
            anchors.roots.push((root.product, certificate));
            for der in root.intermediates {
                let certificate = Certificate::from_der(der)?;
                anchors.intermediates.push((index, certificate));
            }
        }
        Ok(anchors)
    }

    /// Also trusts the roots with these digests, whenever they are supplied.
    #[must_use]
    pub fn with_pins(self, pins: &'static [Pin]) -> Self {
        Self { pins, ..self }
    }

    /// These anchors, and each pinned root that is among `supplied`.
    pub fn completed_by(&self, supplied: &[Certificate]) -> Cow<'_, Self> {
        let mut anchors = Cow::Borrowed(self);
        for (product, digest) in self.pins {
            let is_pinned = |one: &&Certificate| Sha256::digest(one.der())[..] == *digest;
            if let Some(root) = supplied.iter().find(is_pinned) {
                anchors.to_mut().roots.push((*product, root.clone()));
            }
        }
        anchors
    }

    /// The root certificates.
    pub fn roots(&self) -> impl Iterator<Item = &Certificate> {
        self.roots.iter().map(|(_, root)| root)
    }

    /// Builds the chain above `signing`.
    ///
    /// A built-in certificate stands in only where none of its role is supplied, and each root or
    /// intermediate that is supplied must be genuine. So a damaged, forged or mismatched
    /// certificate is reported, not passed over.
    pub fn chain(&self, signing: &Certificate, supplied: &[Certificate]) -> Result<Chain, Check> {
        self.completed_by(supplied).build(signing, supplied)
    }

    fn build(&self, signing: &Certificate, supplied: &[Certificate]) -> Result<Chain, Check> {
        let with_role = |role| supplied.iter().filter(move |one| one.role() == role);
        let is_built_in = |product| self.roots.iter().any(|root| root.0 == product);
        let mut pinned = self.pins.iter().map(|pin| pin.0);
        if let Some(product) =
            pinned.find(|&one| signing.product() == Some(one) && !is_built_in(one))
        {
            let detail = format!(
                "AMD's root for {product} is built in only as a digest, and no certificate has \
                 that digest; supply the ARK and ASK with --certs, or pass --fetch"
            );
            return Err(Link::Root.fail(Cause::MissingCertificate, detail));
        }
        let roots: Vec<usize> = with_role(Role::Root)
            .map(|root| self.identify_root(root))
            .collect::<Result<_, _>>()?;
        let mut intermediates: Vec<(usize, &Certificate)> = with_role(Role::Intermediate)
            .map(|intermediate| Ok((self.root_above(intermediate)?, intermediate)))
            .collect::<Result<_, _>>()?;

        let issuer = signing.issuer_name();
        let mut not_there = match intermediates.first() {
            Some((_, other)) => Link::SigningCertificate.fail(
                Cause::WrongIssuer,
                format!(
                    "{} was issued by {issuer}, but the intermediate certificate supplied is {}; \
                     supply {issuer}",
                    signing.name(),
                    other.name()
                ),
            ),
            None => Link::Intermediate.fail(
                Cause::MissingCertificate,
                format!("the certificate of {issuer} is not built in; supply it with --certs"),
            ),
        };
        if intermediates.is_empty() {
            intermediates.extend(self.intermediates.iter().map(|(root, one)| (*root, one)));
        }
        intermediates.retain(|(_, one)| signing.names_as_issuer(one));
        if !intermediates.is_empty() {
            not_there = Link::SigningCertificate.fail(
                Cause::BadCertificate,
                format!("{issuer} did not sign {}", signing.name()),
            );
        }
        let (index, intermediate) = intermediates
            .into_iter()
            .find(|(_, one)| signing.is_signed_by(one))
            .ok_or(not_there)?;

        let (product, root) = &self.roots[index];
        if let Some(&other) = roots.first().filter(|_| !roots.contains(&index)) {
            let detail = format!(
                "{issuer} was issued by {}, but the root supplied is {}",
                root.name(),
                self.roots[other].1.name()
            );
            return Err(Link::Intermediate.fail(Cause::WrongIssuer, detail));
        }
        if let Some(claimed) = signing.product().filter(|claimed| claimed != product) {
            let detail = format!(
                "{} is for {claimed}, under {product}'s root",
                signing.name()
            );
            return Err(Link::SigningCertificate.fail(Cause::WrongIssuer, detail));
        }
        Ok(Chain {
            product: *product,
            root: root.clone(),
            intermediate: intermediate.clone(),
            signing: signing.clone(),
        })
    }

    fn identify_root(&self, supplied: &Certificate) -> Result<usize, Check> {
        let name = supplied.name();
        let Some(index) = self.roots().position(|root| root.has_key_of(supplied)) else {
            let detail = format!("the root that calls itself {name} does not have AMD's key");
            return Err(Link::Root.fail(Cause::UnknownRoot, detail));
        };
        let root = &self.roots[index].1;
        if supplied.der() == root.der() || supplied.is_signed_by(root) {
            return Ok(index);
        }
        let detail = format!("the supplied copy of {name} was altered: its signature is wrong");
        Err(Link::Root.fail(Cause::BadCertificate, detail))
    }

    fn root_above(&self, supplied: &Certificate) -> Result<usize, Check> {
        let mut built_in = self.intermediates.iter();
        let known = built_in.find(|(_, one)| one.der() == supplied.der());
        let root = known
            .map(|(root, _)| *root)
            .or_else(|| self.roots().position(|root| supplied.is_signed_by(root)));
        root.ok_or_else(|| {
            let (name, issuer) = (supplied.name(), supplied.issuer_name());
            if self.roots().any(|root| supplied.names_as_issuer(root)) {
                let detail = format!("the genuine {issuer} did not sign {name}");
                Link::Intermediate.fail(Cause::BadCertificate, detail)
            } else {
                let detail = format!("{name} was issued by {issuer}, which is not a root of AMD's");
                Link::Root.fail(Cause::UnknownRoot, detail)
            }
        })
    }
}

/// The certificate whose key signed `report` or, if there is none, the one that comes closest, so
/// that the refusal can say what differs. Among equals the earlier wins.
pub fn signing_certificate<'a>(
    report: &AttestationReport,
    supplied: &'a [Certificate],
) -> Option<&'a Certificate> {
    let role = Role::Signing(report.signing_key()?);
    let mut candidates: Vec<_> = supplied.iter().filter(|one| one.role() == role).collect();
    if candidates.len() > 1 {
        candidates.sort_by_cached_key(|one| one.chip_id() != Some(report.chip_id));
        if let Some(signer) = candidates.iter().find(|one| one.signed_report(report)) {
            return Some(signer);
        }
    }
    candidates.first().copied()
}

impl Chain {
    /// The chip that signed `report`. A host can mask it in the report, but not in the VCEK.
    pub fn chip_id(&self, report: &AttestationReport) -> Option<[u8; 64]> {
        let reported = Some(report.chip_id).filter(|id| *id != [0; 64]);
        reported.or_else(|| self.signing.chip_id())
    }

    /// The links that [`Anchors::chain`] has checked.
    pub(super) fn checks(&self, allow_simulated: bool) -> [Check; 3] {
        let (root, intermediate) = (self.root.name(), self.intermediate.name());
        let simulated = "the simulator's test root, under which anyone can sign";
        let root_check = match (self.product, allow_simulated) {
            (Product::Simulated, true) => {
                Link::Root.warn(format!("{simulated}: this evidence proves nothing"))
            }
            (Product::Simulated, false) => Link::Root.fail(
                Cause::Simulated,
                format!("{simulated}; for a test, pass --allow-simulated"),
            ),
            (product, _) => Link::Root.pass(format!("{root} is AMD's root for {product}")),
        };
        [
            root_check,
            Link::Intermediate.pass(format!("{root} signed {intermediate}")),
            Link::SigningCertificate.pass(format!("{intermediate} signed {}", self.signing.name())),
        ]
    }

    /// The links between the chain and a report.
    pub(super) fn check_report(&self, report: &AttestationReport, key: SigningKey) -> [Check; 3] {
        let name = key_name(key);
        let signature = if self.signing.signed_report(report) {
            Link::ReportSignature.pass(format!("the {name} signed the report"))
        } else {
            let detail = format!("the report was altered, or this {name} did not sign it");
            Link::ReportSignature.fail(Cause::BadReportSignature, detail)
        };
        [
            self.check_tcb(report, name),
            self.check_chip(report, key),
            signature,
        ]
    }

    fn check_tcb(&self, report: &AttestationReport, name: &str) -> Check {
        let reported = self.product.tcb(report.reported_tcb);
        match self.signing.tcb(self.product) {
            Ok(tcb) if tcb == reported => Link::CertificateTcb.pass(format!("{tcb}, as reported")),
            Ok(tcb) => Link::CertificateTcb.fail(
                Cause::TcbMismatch,
                format!(
                    "the {name} is for {tcb}, but the report has reported TCB {reported} and \
                     current TCB {}; get the {name} for the reported TCB",
                    self.product.tcb(report.current_tcb)
                ),
            ),
            Err(component) => Link::CertificateTcb.fail(
                Cause::BadCertificate,
                format!("the {name} lacks the TCB extension for {component}"),
            ),
        }
    }

    fn check_chip(&self, report: &AttestationReport, key: SigningKey) -> Check {
        let show = |id: &[u8; 64]| -> String {
            let (used, rest) = id.split_at(self.product.chip_id_size());
            hex::encode(if rest.iter().all(|&b| b == 0) {
                used
            } else {
                id
            })
        };
        if key == SigningKey::Vlek {
            let provider = self.signing.provider().unwrap_or_default();
            return Link::ChipId.pass(format!("a VLEK names no chip, but a provider: {provider}"));
        }
        match self.signing.chip_id() {
            None => Link::ChipId.fail(Cause::BadCertificate, "the VCEK has no readable chip ID"),
            Some(id) if id == report.chip_id => Link::ChipId.pass("the VCEK is this chip's"),
            Some(_) if report.chip_id == [0; 64] => Link::ChipId.pass("masked by the host"),
            Some(id) => Link::ChipId.fail(
                Cause::ChipIdMismatch,
                format!(
                    "the VCEK is for chip {}, but the report is from chip {}",
                    show(&id),
                    show(&report.chip_id)
                ),
            ),
        }
    }
}
