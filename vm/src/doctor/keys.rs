//! What the operator of a real guest must supply before enclaves seal or move.

use std::path::Path;

use nestedsgx_attest_core::policy::Policy;
use nestedsgx_fleet::Monitor;
use nestedsgx_quoting::Device;

use super::{Check, Finding, POLICY_FILE, Status, problem};

fn fleet(status: &nestedsgx_fleet::Status) -> Finding {
    let root = status.current().map_err(|_| {
        problem(
            "no fleet record is in force, so no enclave can start",
            "as root, `nestedsgx fleet load`, which says why if it fails",
        )
    })?;
    Ok(format!("a member of fleet {}", hex::encode(root.fleet)))
}

fn cpusvn(status: &nestedsgx_fleet::Status) -> Option<Finding> {
    const CURE: &str = "read docs/guides/fleet.md, and then run `nestedsgx fleet rotate`";
    let root = status.roots.first()?;
    let (text, floor) = (hex::encode(root.cpusvn), root.floor);
    Some(if status.is_behind_platform() {
        Err(problem(
            format!("the CPUSVN, {text}, is behind the platform's versions or mitigations"),
            CURE,
        ))
    } else if status.is_behind_policy() {
        let detail =
            format!("the sealing root is of policy {floor}, so quotes fail a higher --min-policy");
        Err(problem(detail, CURE))
    } else {
        Ok(format!("enclaves seal to {text}"))
    })
}

fn policy(device: &Device) -> Finding {
    let loaded = device.policy();
    match loaded.map_err(|error| problem(error, "see dmesg"))? {
        Some(bytes) => {
            let policy = Policy::of_any_owner(&bytes)
                .map_err(|error| problem(error, "use the command of the firmware's release"))?;
            let (number, owner) = (policy.number(), hex::encode(policy.owner()));
            Ok(format!("policy {number} of owner {owner} is in force"))
        }
        None if Path::new(POLICY_FILE).exists() => Err(problem(
            format!("{POLICY_FILE} is not in force"),
            "as root, `nestedsgx policy load`, which says why if it refuses",
        )),
        None => Ok("no policy is in force, so no enclave can leave or enter".into()),
    }
}

/// Nothing, if the device does not open: another check says why.
pub fn check() -> Vec<Check> {
    let Ok(device) = Device::open() else {
        return Vec::new();
    };
    let status = device.status();
    let member = (status.as_ref())
        .map_err(|error| problem(error, "look for errors of the AMD-SP in the host's dmesg"))
        .and_then(fleet);
    let version = status.ok().as_ref().and_then(cpusvn);
    let mut checks = vec![Check::new("fleet", Status::Failed, member)];
    checks.extend(version.map(|finding| Check::new("cpusvn", Status::Warning, finding)));
    checks.push(Check::new("policy", Status::Warning, policy(&device)));
    checks
}
