//! The checks of the chip and its host.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use nestedsgx_abi::snp_report::AttestationReport;
use nestedsgx_attest_core::least_tcb::{check_levels, check_safe};
use nestedsgx_attest_core::product::{Product, Tcb};
use nestedsgx_attest_core::verify::{Cause, Chain, Check, Link};

use crate::{Expectations, flag_names};

/// A chip's ID in hex, without the zeros that pad a short one.
pub fn chip_id_hex(id: &[u8; 64]) -> String {
    let (short, rest) = id.split_at(Product::Turin.chip_id_size());
    hex::encode(if rest == [0; 56] { short } else { id })
}

impl Expectations {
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
