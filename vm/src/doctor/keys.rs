//! What the operator of a real guest must supply before enclaves seal or move.

use std::path::Path;

use nestedsgx_attest_core::policy::Policy;
use nestedsgx_quoting::{CpuSvn, Device};

use super::{Check, Finding, POLICY_FILE, Status, problem};
use crate::cpusvn::{LABEL, is_beyond};
use crate::state;

/// `fresh` labels a machine that has no label yet.
fn cpusvn(CpuSvn { current, latest }: CpuSvn, fresh: &[u8]) -> Finding {
    let is_unset = current == [0; 16];
    let mut proposal = latest;
    proposal[LABEL].copy_from_slice(if is_unset { fresh } else { &current[LABEL] });
    let [text, proposal] = [current, proposal].map(hex::encode);
    if is_unset {
        Err(problem(
            "the CPUSVN is zero, so any TCB that the host can roll back to has the sealing keys",
            format!("before sealing anything, launch with `--cpusvn {proposal}` from now on"),
        ))
    } else if is_beyond(&current, &latest) {
        Err(problem(
            format!("the CPUSVN, {text}, is beyond the platform's: no keys and no quotes"),
            format!("go back to the later TCB or firmware, or launch with `--cpusvn {proposal}`"),
        ))
    } else if text != proposal {
        Err(problem(
            format!("the CPUSVN, {text}, is behind the platform's"),
            format!("read docs/sealing.md, and then launch with `--cpusvn {proposal}`"),
        ))
    } else {
        Ok(format!("enclaves seal to {text}"))
    }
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
pub fn check() -> anyhow::Result<Vec<Check>> {
    let Ok(device) = Device::open() else {
        return Ok(Vec::new());
    };
    let fresh = state::new_chip()?;
    let version = device
        .cpusvn()
        .map_err(|error| problem(error, "look for errors of the AMD-SP in the host's dmesg"))
        .and_then(|version| cpusvn(version, &fresh[LABEL]));
    Ok(vec![
        Check::new("cpusvn", Status::Warning, version),
        Check::new("policy", Status::Warning, policy(&device)),
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The detail and the cure.
    fn judge(current: &str) -> String {
        let parse = |text| <[u8; 16] as hex::FromHex>::from_hex(text).unwrap();
        let version = CpuSvn {
            current: parse(current),
            latest: parse("04000000000018db0000000000000000"),
        };
        cpusvn(version, &[0xaa; 4]).unwrap_or_else(|found| found.detail + &found.cure)
    }

    #[test]
    fn a_proposed_cpusvn_is_the_latest_and_keeps_the_machines_label() {
        let zero = judge("00000000000000000000000000000000");
        assert!(zero.contains("--cpusvn 04000000000018db00000000aaaaaaaa"));
        for (current, verdict) in [
            ("04000000000017db0000000001020304", "behind"),
            ("04000000000018db0100000001020304", "beyond"),
            ("04000000000018db0000000001020304", "seal to"),
        ] {
            let text = judge(current);
            assert!(text.contains(verdict), "{text}");
            assert!(text.contains("04000000000018db0000000001020304"), "{text}");
        }
    }
}
