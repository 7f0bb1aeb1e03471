//! From bytes to a verdict.

use nestedsgx_abi::snp_report::AttestationReport;
use nestedsgx_attest_appraisal::{self as appraisal, Evidence, Expectations};
use nestedsgx_attest_core::cert_table::{self, CertTable};
use nestedsgx_attest_core::quote::{self, Quote};
use nestedsgx_attest_core::verify::{self, Anchors, Cause, Certificate, Findings, Link, roots};
use zerocopy::FromBytes;

use crate::wrappers::{self, Opened};
use crate::{Claims, Collateral, Verdict, validity};

/// How the answer to Linux's `SNP_GET_REPORT` begins: no error, and the size of a report.
const RESPONSE_START: [u8; 8] = [0, 0, 0, 0, 0xa0, 4, 0, 0];
const RESPONSE_HEADER_SIZE: usize = 32;

/// A relying party's settings. One verifier serves any number of threads.
pub struct Verifier {
    pub expectations: Expectations,
    /// Certificates and revocation lists from the operator.
    pub collateral: Collateral,
    /// The time to verify at, in Unix seconds, in place of the system's.
    pub at: Option<u64>,
    /// Refuse evidence for which there is no current revocation list.
    pub require_crl: bool,
    /// Without one, the verifier never uses the network.
    #[cfg(feature = "kds")]
    pub key_server: Option<crate::kds::KeyServer>,
    anchors: Anchors,
}

impl Default for Verifier {
    fn default() -> Self {
        Self::new()
    }
}

impl Verifier {
    /// An offline verifier with AMD's roots, which expects no identity. It refuses every quote until
    /// its expectations name the firmware.
    pub fn new() -> Self {
        let anchors = Anchors::new(roots::BUILT_IN).expect("the built-in roots parse");
        Self::with_anchors(anchors.with_pins(roots::PINNED))
    }

    /// A verifier that trusts other roots than AMD's.
    pub fn with_anchors(anchors: Anchors) -> Self {
        Self {
            expectations: Expectations::default(),
            collateral: Collateral::default(),
            at: None,
            require_crl: false,
            #[cfg(feature = "kds")]
            key_server: None,
            anchors,
        }
    }

    /// Verifies a quote, or an SNP report that a certificate table may follow. It may be in hex or
    /// base64, and in one of the [`wrappers`].
    pub fn verify(&self, evidence: &[u8]) -> Verdict {
        wrappers::open(evidence)
            .map_or_else(Verdict::unreadable, |opened| self.verify_opened(opened))
    }

    /// Verifies the RA-TLS certificate of a server that has just used its key.
    #[cfg(feature = "tls")]
    pub fn verify_server(&self, certificate: &crate::tls::ServerCertificate) -> Verdict {
        let opened = wrappers::open_certificate(certificate.der());
        let mut verdict =
            opened.map_or_else(Verdict::unreadable, |opened| self.verify_opened(opened));
        if verdict.verified() {
            // The handshake is fresh, so the quote needs no nonce.
            let asked = self.expectations.report_data.is_some();
            verdict
                .checks
                .retain(|check| asked || check.link != Link::ReportData);
            verdict
                .checks
                .push(Link::Handshake.pass("the server holds the certificate's key"));
        }
        verdict
    }

    fn verify_opened(&self, opened: Opened) -> Verdict {
        let (bytes, more) = (&opened.evidence[..], &opened.certificates[..]);
        let mut verdict = match bytes {
            _ if Quote::is_ours(bytes) => self.verify_quote(bytes),
            [3..=5, 0, 2 | 3, 0, ..] => {
                Verdict::unreadable("this is an Intel quote; verify it with Intel's library")
            }
            _ if opened.needs_quote => Verdict::unreadable("the wrapper holds no NestedSGX quote"),
            _ => self.verify_report(bytes, more),
        };
        if let (Some(claims), Some(binding)) = (&mut verdict.claims, opened.binding) {
            verdict.checks.push(binding.check(claims.report_data()));
            claims.bound = Some(binding.bound);
        }
        if let Some(wrapper) = opened.wrapper {
            let check = match opened.unchecked {
                Some(part) => Link::Wrapper.warn(format!("{wrapper}; not checked: {part}")),
                None => Link::Wrapper.pass(wrapper),
            };
            verdict.checks.insert(0, check);
        }
        verdict
    }

    fn verify_quote(&self, bytes: &[u8]) -> Verdict {
        match Quote::parse(bytes) {
            Ok(quote) => self.judge(&Evidence::Quote(quote), &quote.certificates(), &[]),
            Err(error @ (quote::Error::Version(_) | quote::Error::UnknownRecord(_))) => Verdict {
                checks: vec![Link::Format.fail(Cause::UnsupportedVersion, error.to_string())],
                claims: None,
            },
            Err(error) => Verdict::unreadable(error.to_string()),
        }
    }

    /// `more` are the certificates of the report's wrapper.
    fn verify_report(&self, bytes: &[u8], more: &[Vec<u8>]) -> Verdict {
        let bytes = match bytes.get(RESPONSE_HEADER_SIZE..) {
            Some(report) if bytes.starts_with(&RESPONSE_START) => report,
            _ => bytes,
        };
        let (have, need) = (bytes.len(), AttestationReport::SIZE);
        let Ok((report, rest)) = AttestationReport::read_from_prefix(bytes) else {
            return Verdict::unreadable(format!(
                "the evidence is truncated, or is not evidence: it has {have} bytes, and an SNP \
                 report has {need}"
            ));
        };
        let only_padding = rest.iter().all(|&byte| byte == 0);
        match CertTable::parse(if only_padding { &[] } else { rest }) {
            Ok(table) => self.judge(&Evidence::Report(&report), &table, more),
            Err(_) => Verdict::unreadable(format!(
                "these {have} bytes are not a quote, nor an SNP report of {need} bytes, alone or \
                 followed by a whole certificate table"
            )),
        }
    }

    fn judge(&self, evidence: &Evidence<'_>, table: &CertTable<'_>, more: &[Vec<u8>]) -> Verdict {
        let (report, now) = (evidence.snp_report(), self.at.unwrap_or_else(crate::now));
        let mut collateral = self.collateral.clone();
        let has_entries = cert_table::KNOWN.iter().any(|id| table.get(id).is_some());
        // The operator's certificates are the cure for a host that supplies bad ones.
        if (has_entries || !more.is_empty()) && !has_signer(&collateral, &report) {
            let wrapped = more.iter().map(|bytes| Collateral::parse(bytes));
            match wrapped
                .chain([Collateral::from_table(table)])
                .collect::<Result<Vec<_>, _>>()
            {
                Ok(all) => all.into_iter().for_each(|one| collateral.extend(one)),
                Err(error) => {
                    return Verdict::unreadable(format!("in the evidence's certificates: {error}"));
                }
            }
        }
        let Findings { mut checks, chain } = self.find(evidence, &mut collateral, now);
        if let Some(chain) = &chain {
            checks.push(validity::check_validity(chain, now));
            checks.push(self.check_revocation(chain, collateral, now));
        }
        checks.sort_by_key(|check| check.link);

        let claims = Claims::new(evidence, chain.map(|chain| chain.product));
        Verdict {
            checks,
            claims: Some(claims),
        }
    }

    fn find_offline(&self, evidence: &Evidence<'_>, have: &mut Collateral, now: u64) -> Findings {
        // AMD issues a new certificate for the same key at each download.
        let certificates = &mut have.certificates;
        certificates.sort_by_key(|one: &Certificate| {
            let (first, last) = one.validity();
            !(first..=last).contains(&now)
        });
        appraisal::verify(evidence, certificates, &self.anchors, &self.expectations)
    }

    fn revocation_offline(
        &self,
        chain: &verify::Chain,
        have: &Collateral,
        now: u64,
    ) -> verify::Check {
        let lists = &have.revocation_lists;
        let anchors = self.anchors.completed_by(&have.certificates);
        validity::check_revocation(chain, lists, &anchors, now, self.require_crl)
    }
}

#[cfg(not(feature = "kds"))]
impl Verifier {
    fn find(&self, evidence: &Evidence<'_>, have: &mut Collateral, now: u64) -> Findings {
        self.find_offline(evidence, have, now)
    }

    fn check_revocation(&self, chain: &verify::Chain, have: Collateral, now: u64) -> verify::Check {
        self.revocation_offline(chain, &have, now)
    }
}

#[cfg(feature = "kds")]
impl Verifier {
    /// Verifies with what we have and, if that lacks something that AMD publishes, again with it.
    fn find(&self, evidence: &Evidence<'_>, have: &mut Collateral, now: u64) -> Findings {
        use nestedsgx_abi::snp_report::SigningKey;

        let mut findings = self.find_offline(evidence, have, now);
        let report = evidence.snp_report();
        let (Some(server), Some(failure), Ok(key)) = (
            &self.key_server,
            findings.failure(),
            verify::check_format(&report),
        ) else {
            return findings;
        };
        let signing = verify::signing_certificate(&report, &have.certificates);
        let fetched = match (key, failure.cause(), signing) {
            (_, Some(Cause::MissingCertificate), Some(signing)) => {
                server.issuers(signing, &self.anchors)
            }
            (
                SigningKey::Vcek,
                Some(Cause::MissingCertificate | Cause::TcbMismatch | Cause::ChipIdMismatch),
                _,
            ) => server.vcek(&report, &self.anchors),
            _ => return findings,
        };
        match fetched {
            Ok(mut fetched) => {
                fetched.extend(std::mem::take(have));
                *have = fetched;
                self.find_offline(evidence, have, now)
            }
            Err(reason) => {
                let detail = format!("cannot download the missing certificate: {reason}");
                findings
                    .checks
                    .retain(|check| check.cause() != Some(Cause::MissingCertificate));
                findings
                    .checks
                    .push(Link::SigningCertificate.fail(Cause::MissingCertificate, detail));
                findings
            }
        }
    }

    fn check_revocation(
        &self,
        chain: &verify::Chain,
        mut have: Collateral,
        now: u64,
    ) -> verify::Check {
        let check = self.revocation_offline(chain, &have, now);
        let simulated = chain.product == crate::Product::Simulated;
        if let (Some(server), Some(Cause::NoRevocationList), false) =
            (&self.key_server, check.cause(), simulated)
        {
            match server.revocation_list(chain) {
                Ok(fetched) => {
                    have.extend(fetched);
                    return self.revocation_offline(chain, &have, now);
                }
                Err(reason) => {
                    let detail = format!("{}; cannot download one: {reason}", check.detail);
                    return check.link.fail(Cause::NoRevocationList, detail);
                }
            }
        }
        check
    }
}

/// Whether `evidence` is a quote, in any form that [`Verifier::verify`] takes.
pub fn is_quote(evidence: &[u8]) -> bool {
    wrappers::open(evidence).is_ok_and(|opened| Quote::is_ours(&opened.evidence))
}

fn has_signer(collateral: &Collateral, report: &AttestationReport) -> bool {
    let signing = verify::signing_certificate(report, &collateral.certificates);
    signing.is_some_and(|certificate| certificate.signed_report(report))
}
