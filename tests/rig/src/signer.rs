//! Signing an enclave in a shape that is chosen as the program runs.

use crate::{Run, built};
use std::path::Path;
use std::process::Command;

/// Signs an ELF file under `build/` with the kit's key, and with options such as `--heap 4M`.
#[track_caller]
pub fn sign(elf: &str, options: &str, output: &Path) {
    let mut signer = Command::new(built("examples/sign"));
    signer.arg("--key").arg(built("examples/signing-key.pem"));
    signer.args(options.split_whitespace());
    signer.arg("-o").arg(output).arg(built(elf)).run().ok();
}
