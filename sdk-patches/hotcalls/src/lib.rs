//! HotCalls for programs built with Intel's SGX SDK.
//!
//! From edger8r's two bridges and a list of calls, [`generate`] writes two C files that are linked
//! in their place. Each includes its bridge unchanged, and holds the text of `runtime/`.

mod bridge;
mod emit;
mod list;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use bridge::Bridge;
use list::Selection;

/// Writes `NAME_t_hot.c` beside `trusted` (`NAME_t.c`) and `NAME_u_hot.c` beside `untrusted`, and
/// returns their paths. `calls` names one ECALL or OCALL on each line.
pub fn generate(calls: &Path, trusted: &Path, untrusted: &Path) -> Result<[PathBuf; 2]> {
    let (trusted_stem, untrusted_stem) = (stem(trusted, "_t")?, stem(untrusted, "_u")?);
    let bridge = Bridge::parse(&read(trusted)?)
        .with_context(|| format!("{} is not a bridge from sgx_edger8r", trusted.display()))?;
    bridge.check_untrusted(&read(untrusted)?).with_context(|| {
        format!(
            "{} and {} come from different EDL files; run sgx_edger8r again for both",
            trusted.display(),
            untrusted.display()
        )
    })?;
    let selection =
        Selection::parse(&read(calls)?, &bridge).with_context(|| calls.display().to_string())?;

    let outputs = [
        trusted.with_file_name(format!("{trusted_stem}_hot.c")),
        untrusted.with_file_name(format!("{untrusted_stem}_hot.c")),
    ];
    let texts = [
        emit::trusted(trusted_stem, &bridge, &selection),
        emit::untrusted(untrusted_stem, &selection),
    ];
    for (path, text) in outputs.iter().zip(texts) {
        fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(outputs)
}

fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path)
        .with_context(|| format!("cannot read {} as UTF-8 text", path.display()))
}

/// The name of a bridge without `.c`. It goes into an `#include`, which has no escapes.
fn stem<'a>(path: &'a Path, suffix: &str) -> Result<&'a str> {
    let name = path.file_name().and_then(|name| name.to_str());
    match name.and_then(|name| name.strip_suffix(".c")) {
        Some(stem) if stem.contains(|c: char| c == '"' || c == '\\' || c.is_control()) => {
            bail!("C cannot include a file named {stem:?}; rename the EDL file")
        }
        Some(stem) if stem.ends_with(suffix) => Ok(stem),
        _ => bail!(
            "expected sgx_edger8r's NAME{suffix}.c, not {}",
            path.display()
        ),
    }
}
