//! The checks of the chip and its host.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use nestedsgx_abi::snp_report::{AttestationReport, TcbVersion};
use nestedsgx_attest_core::least_tcb::{check_levels, check_safe, missing_mitigation};
use nestedsgx_attest_core::product::{Product, Tcb};
use nestedsgx_attest_core::quote::Quote;
use nestedsgx_attest_core::verify::{Cause, Chain, Check, Link};

use crate::expectations::shortfall;
use crate::{Expectations, enclave_of, flag_names};

/// A chip's ID in hex, without the zeros that pad a short one.
pub fn chip_id_hex(id: &[u8; 64]) -> String {
    let (short, rest) = id.split_at(Product::Turin.chip_id_size());
    hex::encode(if rest == [0; 56] { short } else { id })
}

/// Says how the TCB in `cpusvn` falls short of `least`, if it does.
fn sealing_shortfall(product: Product, cpusvn: &[u8; 16], mut least: Tcb) -> Option<String> {
    // A CPUSVN has no room for the extended TCB.
    least.microcode *= u8::from(!product.has_extended_tcb());
    let tcb = product.tcb(TcbVersion(*cpusvn.first_chunk()?));
    (!tcb.is_at_least(&least)).then(|| format!("the enclave seals to the TCB {tcb}, below {least}"))
}

/// Says how a quote's sealing root falls short of the built-in `least` or mitigations, if it does.
fn outdated_root(product: Product, quote: &Quote, least: Tcb) -> Option<String> {
    sealing_shortfall(product, &enclave_of(quote).cpusvn, least).or_else(|| {
        let bit = missing_mitigation(product, quote.root_mitigations())?;
        Some(format!(
            "the enclave's sealing root was made without bit {bit} of the mitigation vector"
        ))
    })
}

/// Whether the chip, or the root that a quote's enclave seals to, is below the least safe TCB.
pub fn is_outdated(product: Product, report: &AttestationReport, quote: Option<&Quote>) -> bool {
    check_safe(product, report, Tcb::default()).map_or(true, |least| {
        quote.is_some_and(|quote| outdated_root(product, quote, least).is_some())
    })
}

impl Expectations {
    /// Holds the sealing root to what the platform is held to. The guest chooses its record, and whoever
    /// has broken an older version may have that version's roots.
    pub(crate) fn check_sealing(
        &self,
        report: &AttestationReport,
        product: Product,
        quote: &Quote,
    ) -> Vec<Check> {
        let cpusvn = &enclave_of(quote).cpusvn;
        let cure =
            |low: String| format!("{low}; run `nestedsgx fleet rotate`, and restart the enclave");
        let below = |least| sealing_shortfall(product, cpusvn, least).map(cure);
        let named = (self.min_tcb).and_then(|least| check_levels(product, report, least).ok());
        let built_in = check_safe(product, report, Tcb::default()).ok();
        let svn = u32::from_le_bytes(core::array::from_fn(|at| cpusvn[8 + at]));
        let firmware = shortfall(
            "the guest SVN that the enclave seals to",
            svn,
            self.min_guest_svn,
        );
        let checks = [
            named
                .and_then(below)
                .map(|low| Link::Tcb.fail(Cause::TcbTooOld, low)),
            built_in
                .and_then(|least| outdated_root(product, quote, least).map(cure))
                .map(|low| match self.allow_outdated {
                    true => Link::Tcb.warn(low),
                    false => Link::Tcb.fail(
                        Cause::TcbTooOld,
                        low + " or, to take that risk, pass --allow-outdated",
                    ),
                }),
            firmware.map(|low| Link::Enclave.fail(Cause::SvnTooOld, cure(low))),
        ];
        checks.into_iter().flatten().collect()
    }

    pub(crate) fn check_platform(&self, report: &AttestationReport, chain: &Chain) -> Vec<Check> {
        let checks = [
            self.check_min_tcb(report, chain.product),
            self.check_safe_tcb(report, chain.product),
            self.check_features(report),
            self.check_chip(chain.chip_id(report)),
        ];
        checks.into_iter().flatten().collect()
    }

    fn check_min_tcb(&self, report: &AttestationReport, product: Product) -> Option<Check> {
        Some(match check_levels(product, report, self.min_tcb?) {
            Ok(least) => Link::Tcb.pass(format!("at least {least}")),
            Err(shortfall) => Link::Tcb.fail(Cause::TcbTooOld, format!("{shortfall}")),
        })
    }

    fn check_safe_tcb(&self, report: &AttestationReport, product: Product) -> Option<Check> {
        let link = Link::Tcb;
        Some(match check_safe(product, report, Tcb::default()) {
            Ok(_) if product == Product::Simulated => return None,
            Ok(least) if least == Tcb::default() => link.warn(format!(
                "this release knows no least safe TCB for {product}"
            )),
            Ok(least) => link.pass(format!(
                "has the built-in levels (snp={},microcode={}) and mitigations",
                least.snp, least.microcode
            )),
            Err(shortfall) if self.allow_outdated => link.warn(format!(
                "outdated, so the host may be able to break in: {shortfall}"
            )),
            Err(shortfall) => link.fail(
                Cause::TcbTooOld,
                format!(
                    "the chip is outdated, so its host may be able to break into the guest: \
                     {shortfall}; update the host's firmware and launch again or, to take that \
                     risk, pass --allow-outdated"
                ),
            ),
        })
    }

    fn check_features(&self, report: &AttestationReport) -> Option<Check> {
        let (link, required) = (Link::Platform, self.require_platform);
        let missing = flag_names(required - report.platform_features()).join(", ");
        (!required.is_empty()).then(|| match missing.is_empty() {
            true => link.pass(format!("has {}", flag_names(required).join(", "))),
            false => link.fail(
                Cause::PlatformMismatch,
                format!("the host lacks what is required: {missing}"),
            ),
        })
    }

    fn check_chip(&self, id: Option<[u8; 64]>) -> Option<Check> {
        let link = Link::Platform;
        (!self.chip_id.is_empty()).then(|| match id {
            Some(id) if self.chip_id.contains(&id) => {
                link.pass(format!("chip {} is listed", chip_id_hex(&id)))
            }
            Some(id) => link.fail(
                Cause::ChipNotListed,
                format!("chip {} is not listed", chip_id_hex(&id)),
            ),
            None => link.fail(
                Cause::ChipNotListed,
                "chips are listed, but the host masks this one's ID and a VLEK names no chip",
            ),
        })
    }
}
