//! Puts the machine's credentials, policy and fleet record in place.

use std::ffi::CStr;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use nestedsgx_fleet::{Monitor, Store};
use nestedsgx_init::{Keys, STATE_DIR};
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
    let store = Store::open(STATE_DIR.as_ref())?;
    store.load()?;
    if keys.advance_cpusvn && store.monitor().status()?.is_behind_platform() {
        store.rotate(None).context("cannot advance the CPUSVN")?;
    }
    Ok(())
}

/// Notes whether this boot gave out a key. The device is opened anew, so the program could unload the driver.
pub fn close() -> Result<()> {
    Store::open(STATE_DIR.as_ref())?.close()
}
