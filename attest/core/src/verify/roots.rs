//! The trust anchors.

use crate::product::Product;

/// A root certificate, and the intermediate certificates under it that need not be supplied.
#[derive(Clone, Copy)]
pub struct Root<'a> {
    pub product: Product,
    pub certificate: &'a [u8],
    pub intermediates: &'a [&'a [u8]],
}

const MILAN: Root<'static> = Root {
    product: Product::Milan,
    certificate: include_bytes!("../../roots/milan-ark.der"),
    intermediates: &[
        include_bytes!("../../roots/milan-ask.der"),
        include_bytes!("../../roots/milan-asvk.der"),
    ],
};
const GENOA: Root<'static> = Root {
    product: Product::Genoa,
    certificate: include_bytes!("../../roots/genoa-ark.der"),
    intermediates: &[include_bytes!("../../roots/genoa-ask.der")],
};
const TURIN: Root<'static> = Root {
    product: Product::Turin,
    certificate: include_bytes!("../../roots/turin-ark.der"),
    intermediates: &[include_bytes!("../../roots/turin-ask.der")],
};
const SIMULATED: Root<'static> = Root {
    product: Product::Simulated,
    certificate: include_bytes!("../../roots/simulated-ark.der"),
    intermediates: &[include_bytes!("../../roots/simulated-ask.der")],
};

/// AMD's certificates as its key server publishes them. The firmware has only these.
pub const AMD: &[Root<'static>] = &[MILAN, GENOA, TURIN];

/// Those, and the simulator's, which the verifier refuses unless it is told to allow it.
pub const BUILT_IN: &[Root<'static>] = &[MILAN, GENOA, TURIN, SIMULATED];
