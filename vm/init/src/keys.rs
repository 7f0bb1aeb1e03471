//! Puts the machine's policy and credentials in place.

use std::ffi::CStr;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use nestedsgx_init::Keys;
use nestedsgx_quoting::Device;

const CONFIGURATION: &str = "/etc/nestedsgx";
const MOUNT_OPTIONS: &CStr = c"mode=755";

pub fn load(keys: &Keys) -> Result<()> {
    if !keys.files.is_empty() {
        // In memory, so that no private key is among the files that a run leaves behind.
        crate::filesystems::mount("tmpfs", CONFIGURATION, "tmpfs", MOUNT_OPTIONS)?;
    }
    for (name, content) in &keys.files {
        let path = Path::new(CONFIGURATION).join(name);
        let file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&path);
        (file.and_then(|mut file| file.write_all(content)))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    if let Some(policy) = &keys.policy {
        let loaded = Device::open().and_then(|sgx| sgx.load_policy(policy));
        loaded.context("cannot put the policy in force")?;
    }
    Ok(())
}
