//! The least TCB that a chip must have. docs/reference/status.md gives the sources of the built-in
//! levels.

use nestedsgx_abi::snp_report::{AttestationReport, PlatformFeatures};

use crate::product::{Product, Tcb};

/// The microcode that mends AMD-SB-3027, for each CPUID family, model and stepping. Each line of
/// processors counts its microcode by itself.
const MICROCODE: [(Product, [u8; 3], u8); 7] = [
    (Product::Milan, [0x19, 0x01, 1], 0xde),
    (Product::Milan, [0x19, 0x01, 2], 0x47), // Milan-X
    (Product::Genoa, [0x19, 0x11, 1], 0x56),
    (Product::Genoa, [0x19, 0x11, 2], 0x51), // Genoa-X
    (Product::Genoa, [0x19, 0xa0, 2], 0x1b), // Bergamo and Siena
    (Product::Turin, [0x1a, 0x02, 1], 0x51),
    (Product::Turin, [0x1a, 0x11, 0], 0x4e), // Turin Dense
];

/// The ways in which a chip falls short of the least TCB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Shortfall {
    /// One of the report's TCBs is too low: which, its levels, and the least.
    #[error("the {0} TCB is {1}, below {2}")]
    Levels(&'static str, Tcb, Tcb),
    /// The safe microcode of the processor is not known.
    #[error("the report names no processor whose safe microcode this release knows")]
    UnknownProcessor,
    /// This bit of the mitigation vector is clear.
    #[error("bit {0} of the mitigation vector (AMD-SB-3020) was clear at launch, or is now")]
    Mitigation(u8),
    /// The check for aliased memory has not passed.
    #[error("the host has not completed the check for aliased memory (AMD-SB-3015)")]
    AliasCheck,
}

/// Checks that each of the report's TCBs reaches `least`, in the components that `product` has.
///
/// The TCB at launch counts too: a host can update it under a guest that it already broke into.
pub fn check_levels(
    product: Product,
    report: &AttestationReport,
    mut least: Tcb,
) -> Result<Tcb, Shortfall> {
    least.fmc *= u8::from(product.has_fmc());
    least.bootloader *= u8::from(!product.has_extended_tcb());
    for (which, version, extended) in [
        ("reported", report.reported_tcb, report.current_etcb),
        ("committed", report.committed_tcb, report.committed_etcb),
        ("launch", report.launch_tcb, report.launch_etcb),
    ] {
        let mut tcb = product.tcb(version);
        if product.has_extended_tcb() {
            tcb.microcode = extended.microcode();
        }
        if !tcb.is_at_least(&least) {
            return Err(Shortfall::Levels(which, tcb, least));
        }
    }
    Ok(least)
}

/// The SNP firmware that mends AMD-SB-3020, its bit in the mitigation vector, and what else the host
/// must have. AMD-SB-3015 does not list Turin.
fn built_in(product: Product) -> Option<(u8, u8, PlatformFeatures)> {
    match product {
        Product::Milan | Product::Genoa => Some((0x1b, 1, PlatformFeatures::ALIAS_CHECK)),
        Product::Turin => Some((0x04, 0, PlatformFeatures::empty())),
        Product::Venice | Product::Simulated => None,
    }
}

/// The built-in bit that a mitigation vector of `product` lacks, if any.
pub fn missing_mitigation(product: Product, vector: u64) -> Option<u8> {
    let (_, bit, _) = built_in(product)?;
    (vector >> bit & 1 == 0).then_some(bit)
}

/// Checks a chip against the built-in levels, and gives those that it was held to.
///
/// `named` can raise each level. One microcode level stands for all of a product's lines, so it lowers
/// none, unless the SNP level is below the built-in one. That waives the mitigations too, which such
/// firmware may not have.
pub fn check_safe(
    product: Product,
    report: &AttestationReport,
    named: Tcb,
) -> Result<Tcb, Shortfall> {
    let Some((snp, _, needed)) = built_in(product) else {
        return check_levels(product, report, named);
    };
    let mut least = named;
    if least.snp == 0 {
        least.snp = snp;
    }
    let mut lines = MICROCODE.iter();
    match lines.find(|line| (line.0, line.1) == (product, report.cpuid)) {
        Some(_) if least.snp < snp && least.microcode != 0 => {}
        Some(line) => least.microcode = least.microcode.max(line.2),
        None if least.microcode != 0 => {}
        // Old firmware names no processor, and its low level says more about what is wrong.
        None => return check_levels(product, report, least).and(Err(Shortfall::UnknownProcessor)),
    }
    let least = check_levels(product, report, least)?;
    if least.snp < snp {
        return Ok(least);
    }
    let vector = report.launch_mit_vector & report.current_mit_vector;
    if let Some(bit) = missing_mitigation(product, vector) {
        return Err(Shortfall::Mitigation(bit));
    }
    if !report.platform_features().contains(needed) {
        return Err(Shortfall::AliasCheck);
    }
    Ok(least)
}
