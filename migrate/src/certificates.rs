//! This chip's certificates, which the peer's monitor needs to check our report.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nestedsgx_abi::protocol::migration::MAX_CERTIFICATES;

fn ask_host(request: &Path) -> std::io::Result<Vec<u8>> {
    let level = fs::read(request.join("privlevel_floor"))?;
    fs::write(request.join("privlevel"), level)?;
    fs::write(request.join("inblob"), [0; 64])?;
    fs::read(request.join("auxblob"))
}

/// The table that the host attaches to an extended report.
pub fn table() -> Result<Vec<u8>> {
    const FAILED: &str = "cannot get this chip's certificates: load sev-guest, and mount configfs";
    let name = format!("nestedsgx-{}", crate::journal::Id::random()?);
    let request = Path::new("/sys/kernel/config/tsm/report").join(name);
    fs::create_dir(&request).context(FAILED)?;
    let table = ask_host(&request);
    fs::remove_dir(&request)?;
    let table = table.context(FAILED)?;
    ensure!(
        (1..=MAX_CERTIFICATES).contains(&table.len()),
        "the host must attach this chip's certificates to reports, in at most \
         {MAX_CERTIFICATES} bytes, and it attaches {}",
        table.len()
    );
    Ok(table)
}
