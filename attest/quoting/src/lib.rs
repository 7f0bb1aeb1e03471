//! Quotes, the owner's policy and the fleet, from inside a guest: the ioctls of `nestedsgx_keys.h`.

use std::fs::File;
use std::io::{self, ErrorKind};

use nestedsgx_driver_client::keys::{self, Policy, Quote};
use nestedsgx_driver_client::refusal;
use zerocopy::FromZeros;

/// No quote is larger.
pub const MAX_QUOTE_SIZE: usize = keys::MAX_QUOTE_BYTES;

/// The version of the platform and the firmware to which data is sealed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct CpuSvn {
    /// That of the current sealing root.
    pub current: [u8; 16],
    /// The most that a root could have on this machine.
    pub latest: [u8; 16],
}

/// The monitor's device.
pub struct Device(File);

impl Device {
    pub fn open() -> io::Result<Self> {
        nestedsgx_driver_client::open().map(Self)
    }

    /// The TARGETINFO for which an enclave makes the report that it wants quoted.
    pub fn target_info(&self) -> io::Result<[u8; 512]> {
        keys::QUOTING_TARGET.get(&self.0).map_err(explain)
    }

    /// Fails with [`ErrorKind::InvalidInput`] unless an enclave in this VM made `report` for
    /// [`target_info`](Self::target_info).
    pub fn quote(&self, report: &[u8; 432]) -> io::Result<Vec<u8>> {
        let request = Quote {
            report: *report,
            ..Quote::new_zeroed()
        };
        let answer = keys::QUOTE.call(&self.0, request).map_err(explain)?;
        Ok(answer.quote[..answer.size as usize].into())
    }

    /// Puts a signed policy in force. It needs `CAP_SYS_ADMIN`.
    pub fn load_policy(&self, policy: &[u8]) -> io::Result<()> {
        let mut request = Policy::new_zeroed();
        let room = request.policy.get_mut(..policy.len());
        room.ok_or_else(|| explain(io::Error::from_raw_os_error(libc::ENOEXEC)))?
            .copy_from_slice(policy);
        request.size = policy.len() as u32;
        match keys::LOAD_POLICY.call(&self.0, request) {
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => Err(io::Error::other(
                "a migration or a backup is under way: see `nestedsgx migrate --status`",
            )),
            result => result.map(drop).map_err(explain),
        }
    }

    /// The signed policy in force.
    pub fn policy(&self) -> io::Result<Option<Vec<u8>>> {
        let Policy { size, policy, .. } = keys::READ_POLICY.get(&self.0).map_err(explain)?;
        Ok((size != 0).then(|| policy[..size as usize].into()))
    }

    pub fn cpusvn(&self) -> io::Result<CpuSvn> {
        match keys::CPUSVN.get(&self.0) {
            Ok(keys::CpuSvn { in_force, latest }) => Ok(CpuSvn {
                current: in_force,
                latest,
            }),
            Err(error) if error.raw_os_error() == Some(libc::ENOKEY) => Err(io::Error::other(
                "no fleet record is in force: run `nestedsgx fleet load`",
            )),
            Err(error) => Err(explain(error)),
        }
    }

    /// Makes one of the monitor's calls on the fleet. The inner error is the monitor's status.
    pub fn fleet_call(&self, call: u32, input: &[u8]) -> io::Result<Result<Vec<u8>, u32>> {
        match keys::FLEET.call(&self.0, call, input) {
            Ok(output) => Ok(Ok(output)),
            Err(error) => refusal(&error).map(Err).ok_or_else(|| explain(error)),
        }
    }
}

fn explain(error: io::Error) -> io::Error {
    use ErrorKind::{InvalidInput, Other, PermissionDenied, TimedOut};
    let (kind, cause) = match error.raw_os_error().unwrap_or(0) {
        libc::EBADMSG => (
            InvalidInput,
            "no enclave in this VM made that report for the quoting target",
        ),
        libc::ENOKEY => (Other, "the host has disabled the chip's own key (the VCEK)"),
        libc::ETIMEDOUT => (TimedOut, "the host does not relay requests to the AMD-SP"),
        libc::EPERM => (
            PermissionDenied,
            "only root may load a policy or change the fleet",
        ),
        libc::ENOEXEC => (InvalidInput, "the firmware cannot read that policy"),
        libc::EKEYREJECTED => (InvalidInput, "the policy's signature is not its owner's"),
        libc::EACCES => (
            InvalidInput,
            "the VM was not launched for the policy's owner: HOST_DATA must name that key",
        ),
        libc::ESTALE => (
            InvalidInput,
            "the policy in force has the same or a higher number: sign this one with a higher",
        ),
        _ => return error,
    };
    io::Error::new(kind, cause)
}
