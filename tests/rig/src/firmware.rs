//! What a firmware file measures.

use crate::{Run, nestedsgx};
use serde::Deserialize;
use std::path::Path;

/// The launch measurement that `nestedsgx measure` computes for an IGVM file, in hex.
#[track_caller]
pub fn measurement(igvm: &Path) -> String {
    #[derive(Deserialize)]
    struct Measured {
        measurement: String,
    }
    let measured = nestedsgx().args(["measure", "--json"]).arg(igvm).run();
    measured.json::<Measured>().measurement
}
