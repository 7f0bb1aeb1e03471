//! Gives the SGX devices to their groups, as `guest-driver/60-nestedsgx.rules` does under udev.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

const GROUPS: [(&str, &str); 3] = [
    ("/dev/sgx_enclave", "sgx"),
    ("/dev/NestedSGX", "sgx"),
    ("/dev/sgx_provision", "sgx_prv"),
];

/// A device whose group the host does not have stays root's.
pub fn assign_groups() -> std::io::Result<()> {
    // A static program cannot use the C library's name service.
    let groups = fs::read_to_string("/etc/group").unwrap_or_default();
    for (device, group) in GROUPS {
        let entry = groups
            .lines()
            .find(|line| line.split(':').next() == Some(group));
        let id = entry.and_then(|line| line.split(':').nth(2)?.parse().ok());
        if id.is_some() && Path::new(device).exists() {
            chown(device, None, id)?;
            fs::set_permissions(device, Permissions::from_mode(0o660))?;
        }
    }
    Ok(())
}
