//! The file among the images that tells our plugin which enclave goes where.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::driver::Enclave;
use crate::tree::Survey;

/// Writes it into the folder of the images.
pub fn write(folder: &Path, survey: &Survey, members: &[Enclave]) -> Result<()> {
    let ids = members.iter().map(|member| Ok(member.info()?.id));
    let ids: Vec<u64> = ids.collect::<Result<_>>()?;
    let enclaves = survey.enclaves.keys().map(|&id| (0, 0, id));
    let mappings = survey
        .mappings
        .iter()
        .map(|at| (at.pid, at.address, at.enclave));
    let mut text = String::new();
    for (pid, address, id) in enclaves.chain(mappings) {
        let number = ids.iter().position(|&member| member == id);
        let number = number.context("the program made an enclave meanwhile: try again")?;
        writeln!(text, "{pid} {address} {id} {number}")?;
    }
    Ok(fs::write(folder.join("nestedsgx-layout"), text)?)
}
