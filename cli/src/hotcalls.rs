//! `nestedsgx hotcalls`

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {
    /// The ECALLs and OCALLs to speed up, a name on each line
    #[arg(long, value_name = "FILE")]
    calls: PathBuf,
    /// NAME_t.c from sgx_edger8r; NAME_t_hot.c is written beside it
    trusted: PathBuf,
    /// NAME_u.c from sgx_edger8r; NAME_u_hot.c is written beside it
    untrusted: PathBuf,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let [trusted, untrusted] =
        nestedsgx_hotcalls::generate(&args.calls, &args.trusted, &args.untrusted)?;
    writeln!(
        stdout(),
        "Link {} into the enclave in place of {}.",
        trusted.display(),
        args.trusted.display()
    )?;
    writeln!(
        stdout(),
        "Link {} into the application in place of {}, with -pthread \
         -Wl,--wrap=sgx_destroy_enclave.",
        untrusted.display(),
        args.untrusted.display()
    )?;
    Ok(ExitCode::SUCCESS)
}
