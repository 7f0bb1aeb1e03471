//! What `nestedsgx run` needs.

use super::{Check, Finding, Status, problem};
use crate::{Installation, installation, qemu};

fn qemu_feature(option: &str, name: &str, purpose: &str) -> Finding {
    let list = qemu::ask(&[option, "help"]).map_err(|error| problem(error, qemu::CURE))?;
    if list
        .lines()
        .any(|line| line == name || line.contains(&format!("\"{name}\"")))
    {
        Ok(format!("QEMU can {purpose}"))
    } else {
        Err(problem(
            format!("this QEMU cannot {purpose}: it has no `{option} {name}`"),
            qemu::CURE,
        ))
    }
}

pub fn part(installation: &Installation, part: installation::Part) -> Check {
    let path = installation.directory.join(part.name);
    let finding = match std::fs::File::open(&path) {
        Ok(_) => Ok(path.display().to_string()),
        Err(error) => Err(problem(
            format!("{}: {error}", path.display()),
            installation::CURE,
        )),
    };
    Check::new(part.role, Status::Failed, finding)
}

pub fn check() -> anyhow::Result<Vec<Check>> {
    let version =
        qemu::ask(&["--version"]).map(|text| text.lines().next().unwrap_or_default().into());
    let has_qemu = version.is_ok();
    let mut checks = vec![Check::new(
        "qemu",
        Status::Failed,
        version.map_err(|error| problem(error, qemu::CURE)),
    )];
    if has_qemu {
        let files = qemu_feature("-device", "vhost-user-fs-pci", "share files");
        let network = qemu_feature("-netdev", "user", "publish ports");
        checks.push(Check::new("qemu-9p", Status::Failed, files));
        checks.push(Check::new("qemu-network", Status::Warning, network));
    }
    let installation = Installation::locate()?;
    checks.extend(installation::PARTS.map(|file| part(&installation, file)));
    Ok(checks)
}
