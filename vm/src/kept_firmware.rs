//! The folder beside an installation in which each firmware outlives upgrades and removal.
//!
//! Without an ID block, only the firmware that sealed data can open it.

use std::path::{Path, PathBuf};

use anyhow::Result;
use nestedsgx_attest_tools::firmware;

/// The copy of the last firmware that was installed by a release whose machines recorded none.
const REPLACED: &str = "replaced.igvm";
/// The measurement of that release, as Rust 1.95.0 builds it.
const RELEASED: &str = "39ea76e61826cb4131650cfbb7b112455b46339155925111e3b3c079945238ca\
                        4d600f3f3d9fc871a71679fea8f81239";

/// The folder for the installation in `library`, which is `PREFIX/lib/nestedsgx`.
pub fn folder(library: &Path) -> PathBuf {
    library.with_file_name("nestedsgx-firmware")
}

/// The firmware that machines without a record ran, if this installation replaced one.
pub fn replaced(library: &Path) -> Result<Option<PathBuf>> {
    let path = folder(library).join(REPLACED);
    Ok(path.try_exists()?.then_some(path))
}

/// The IGVM files in a folder, which may be absent.
pub fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    if folder.try_exists()? {
        for entry in folder.read_dir()? {
            files.push(entry?.path());
        }
    }
    files.retain(|file| file.extension().is_some_and(|ending| ending == "igvm"));
    files.sort();
    Ok(files)
}

/// The best guess at the measurement of a machine that has no record.
pub fn unrecorded_measurement(library: &Path) -> Result<[u8; 48]> {
    Ok(match replaced(library)? {
        Some(path) => firmware::read(&path)?.1.measurement,
        None => hex::FromHex::from_hex(RELEASED)?,
    })
}
