//! Writing what was signed.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// Writes `path`, unless it is one of `inputs`: a slip must not cost the owner their key.
pub fn write(path: &Path, bytes: &[u8], inputs: &[&Path]) -> Result<()> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let (name, target) = (path.display(), identity(path));
    ensure!(
        target.is_none() || inputs.iter().all(|input| identity(input) != target),
        "{name} is an input; write to another file"
    );
    fs::write(path, bytes).with_context(|| format!("cannot write {name}"))
}
