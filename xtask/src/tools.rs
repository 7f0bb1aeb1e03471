//! Checkers that Debian 12 does not have, installed into the cache.

use crate::{Project, packages};
use anyhow::Result;
use std::path::PathBuf;
use xshell::cmd;

const CARGO_DENY: &str = "0.19.0";
const RUFF: &str = "0.17.8";
const MYPY: &str = "2.5.0";

/// The folder with `bin/cargo-deny`.
pub fn cargo_deny(project: &Project) -> Result<PathBuf> {
    project.cached(&format!("cargo-deny-{CARGO_DENY}"), |sh, _| {
        // conda-forge's build saves the minutes that compiling it takes.
        let install = match cmd!(sh, "micromamba --version").read() {
            Ok(_) => cmd!(
                sh,
                "micromamba create -qy -p ./out -c conda-forge cargo-deny={CARGO_DENY}"
            ),
            Err(_) => cmd!(
                sh,
                "cargo install -q --locked --debug --root out cargo-deny@{CARGO_DENY}"
            ),
        };
        Ok(install.quiet().run()?)
    })
}

/// A Python environment with ruff and mypy, which run as `bin/python -m NAME`.
pub fn python(project: &Project) -> Result<PathBuf> {
    project.cached(&format!("ruff-{RUFF}-mypy-{MYPY}"), |sh, _| {
        cmd!(sh, "/usr/bin/python3 -m venv out").quiet().run()?;
        let pip = cmd!(
            sh,
            "out/bin/python -m pip install -q ruff=={RUFF} mypy=={MYPY}"
        );
        Ok(pip.quiet().run()?)
    })
}

/// The folder with `bin/sgx-detect`, Fortanix's check of an SGX machine.
pub fn sgx_detect(project: &Project) -> Result<PathBuf> {
    project.cached("sgxs-tools", |sh, _| {
        packages::install(&["g++ protobuf-compiler"])?;
        let install = cmd!(sh, "cargo install --debug --root out sgxs-tools@0.10.0");
        Ok(install.args(["--bin", "sgx-detect"]).quiet().run()?)
    })
}
