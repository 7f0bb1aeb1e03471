//! What an SGX program needs, from the processor up to the device files.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{StatVfsMountFlags, statvfs};

use super::{Check, Finding, Status, cpuid, problem};

const FIRMWARE_CURE: &str = "start the VM with `nestedsgx launch`, or use `nestedsgx run`";
const ENCLAVE_DEVICE: &str = "/dev/sgx_enclave";

/// Linux has this file only in an SEV-SNP guest.
pub fn vmpl() -> Option<u8> {
    fs::read_to_string("/sys/devices/system/cpu/sev/vmpl")
        .ok()?
        .trim()
        .parse()
        .ok()
}

fn snp() -> Finding {
    let absent = || {
        problem(
            "Linux does not report SEV-SNP (it takes version 6.11 or later)",
            FIRMWARE_CURE,
        )
    };
    vmpl()
        .map(|_| "SEV-SNP is active".into())
        .ok_or_else(absent)
}

fn svsm() -> Finding {
    match vmpl() {
        Some(level @ 1..) => Ok(format!("Linux runs at VMPL{level}, above an SVSM")),
        _ => Err(problem("there is no SVSM under Linux", FIRMWARE_CURE)),
    }
}

fn sgx() -> Finding {
    const SGX_LEAF: u32 = 0x12;
    let has_sgx = cpuid(0, 0).eax >= SGX_LEAF && cpuid(7, 0).ebx & (1 << 2) != 0;
    let section = cpuid(SGX_LEAF, 2);
    if !has_sgx || section.eax & 0xf != 1 {
        return Err(problem("CPUID shows no SGX with an EPC", FIRMWARE_CURE));
    }
    let bytes = u64::from(section.edx & 0xf_ffff) << 32 | u64::from(section.ecx & !0xfff);
    let version = if cpuid(SGX_LEAF, 0).eax & 2 != 0 {
        2
    } else {
        1
    };
    Ok(format!(
        "CPUID shows SGX{version}, with an EPC of {} MiB",
        bytes >> 20
    ))
}

fn nosgx() -> Finding {
    let line = fs::read_to_string("/proc/cmdline").unwrap_or_default();
    // What follows `--` is for init.
    if line
        .split_whitespace()
        .take_while(|&word| word != "--")
        .any(|word| word == "nosgx")
    {
        Ok("Linux's own SGX driver is off".into())
    } else {
        Err(problem(
            "Linux was booted without `nosgx`, so its own SGX driver claims the device names",
            "add nosgx to the kernel's command line, and reboot",
        ))
    }
}

fn driver() -> Finding {
    if Path::new("/sys/module/nestedsgx").exists() {
        Ok("the nestedsgx module is loaded".into())
    } else {
        Err(problem(
            "the nestedsgx module is not loaded",
            "install nestedsgx-guest and this kernel's headers, and as root `modprobe nestedsgx`; if it refuses, dmesg says why",
        ))
    }
}

/// `group` is the one that may use the device by convention.
fn device(path: &str, group: &str) -> Finding {
    let Err(error) = File::options().read(true).write(true).open(path) else {
        return Ok(format!("{path} opens"));
    };
    let status = fs::metadata(path);
    Err(match (error.kind(), status) {
        (ErrorKind::NotFound, _) => problem(
            format!("{path} is missing"),
            format!("load the nestedsgx module; give a container `--device {path}`"),
        ),
        // A device cgroup gives EPERM, where a file's mode gives EACCES.
        (ErrorKind::PermissionDenied, Ok(status))
            if error.raw_os_error() == Some(rustix::io::Errno::ACCESS.raw_os_error()) =>
        {
            let (mode, user, id) = (status.mode() & 0o777, status.uid(), status.gid());
            let cure = if id == 0 || mode & 0o060 != 0o060 {
                format!("as root, `chgrp {group} {path}; chmod g+rw {path}`, and join that group")
            } else {
                format!(
                    "join group {id} (`usermod -aG {id} USER`, then log in again); give a container `--group-add {id}`"
                )
            };
            problem(
                format!(
                    "{path} exists but is forbidden to you: mode {mode:o}, user {user}, group {id}"
                ),
                cure,
            )
        }
        (ErrorKind::PermissionDenied, _) => problem(
            format!("{path} is forbidden by a device cgroup or a security module"),
            format!("give the container `--device {path}`, or the service `DeviceAllow={path} rw`"),
        ),
        _ => problem(
            format!("{path} does not open: {error}"),
            "see dmesg; a device file that was made by hand may have a stale number",
        ),
    })
}

fn dev_exec() -> Finding {
    // In a container the device can be a mount of its own.
    let place = if Path::new(ENCLAVE_DEVICE).exists() {
        ENCLAVE_DEVICE
    } else {
        "/dev"
    };
    match statvfs(place) {
        Ok(mount) if !mount.f_flag.contains(StatVfsMountFlags::NOEXEC) => {
            Ok("/dev allows execution".into())
        }
        Ok(_) => Err(problem(
            format!("{place} is mounted noexec, so mapping enclave code fails with EPERM"),
            "as root, `mount -o remount,exec /dev`",
        )),
        Err(error) => Err(problem(
            format!("{place}: {error}"),
            "as root, `mount -t devtmpfs devtmpfs /dev`",
        )),
    }
}

pub fn check() -> Vec<Check> {
    let needed = |name, finding| Check::new(name, Status::Failed, finding);
    vec![
        needed("sev-snp", snp()),
        needed("svsm", svsm()),
        needed("sgx", sgx()),
        needed("nosgx", nosgx()),
        needed("driver", driver()),
        needed("enclave-device", device(ENCLAVE_DEVICE, "sgx")),
        needed("nestedsgx-device", device("/dev/NestedSGX", "sgx")),
        Check::new(
            "provision-device",
            Status::Warning,
            device("/dev/sgx_provision", "sgx_prv"),
        ),
        needed("dev-exec", dev_exec()),
    ]
}
