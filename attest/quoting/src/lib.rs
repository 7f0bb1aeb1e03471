//! Quotes and the owner's policy, from inside a guest: the ioctls of `nestedsgx_keys.h`.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;

use zerocopy::{FromBytes, FromZeros, IntoBytes};

const PATH: &str = "/dev/NestedSGX";

/// No quote is larger.
pub const MAX_QUOTE_SIZE: usize = 8192;

/// No keyring is larger.
pub const MAX_KEYRING_SIZE: usize = 128 << 10;

const WRITE: u32 = 1;
const READ: u32 = 2;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Quote {
    report: [u8; 432],
    size: u32,
    reserved: u32,
    quote: [u8; MAX_QUOTE_SIZE],
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Policy {
    size: u32,
    reserved: u32,
    policy: [u8; 4088],
}

/// The version of the platform and the firmware to which data is sealed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes)]
#[repr(C)]
pub struct CpuSvn {
    /// What the operator gave at launch.
    pub current: [u8; 16],
    /// The most that the operator could give on this machine.
    pub latest: [u8; 16],
}

/// The monitor's device.
pub struct Device(File);

impl Device {
    pub fn open() -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(PATH);
        file.map(Self).map_err(|error| {
            let message = format!("cannot open {PATH} ({error}); try `nestedsgx doctor`");
            io::Error::new(error.kind(), message)
        })
    }

    /// The TARGETINFO for which an enclave makes the report that it wants quoted.
    pub fn target_info(&self) -> io::Result<[u8; 512]> {
        self.ioctl(READ, 0xc0, [0; 512])
    }

    /// Fails with [`ErrorKind::InvalidInput`] unless an enclave in this VM made `report` for
    /// [`target_info`](Self::target_info).
    pub fn quote(&self, report: &[u8; 432]) -> io::Result<Vec<u8>> {
        let request = Quote {
            report: *report,
            ..Quote::new_zeroed()
        };
        let answer = self.ioctl(READ | WRITE, 0xc1, request)?;
        Ok(answer.quote[..answer.size as usize].into())
    }

    /// Puts a signed policy in force. It needs `CAP_SYS_ADMIN`.
    pub fn load_policy(&self, policy: &[u8]) -> io::Result<()> {
        let mut request = Policy::new_zeroed();
        let room = request.policy.get_mut(..policy.len());
        room.ok_or_else(|| explain(0xc2, io::Error::from_raw_os_error(libc::ENOEXEC)))?
            .copy_from_slice(policy);
        request.size = policy.len() as u32;
        self.ioctl(WRITE, 0xc2, request).map(drop)
    }

    /// The signed policy in force.
    pub fn policy(&self) -> io::Result<Option<Vec<u8>>> {
        let Policy { size, policy, .. } = self.ioctl(READ, 0xc3, Policy::new_zeroed())?;
        Ok((size != 0).then(|| policy[..size as usize].into()))
    }

    pub fn cpusvn(&self) -> io::Result<CpuSvn> {
        self.ioctl(READ, 0xc4, CpuSvn::new_zeroed())
    }

    /// The seal keys that migrations have brought, wrapped so that the guest can store them.
    pub fn keyring(&self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; MAX_KEYRING_SIZE];
        let buffer = [bytes.as_mut_ptr() as u64, bytes.len() as u64];
        let [_, size] = self.ioctl(READ | WRITE, 0xc5, buffer)?;
        bytes.truncate(size as usize);
        Ok(bytes)
    }

    /// Takes back what [`keyring`](Self::keyring) gave, before any enclave starts. If this fails,
    /// do not overwrite the stored keyring: it may hold the only copy of a key.
    pub fn load_keyring(&self, bytes: &[u8]) -> io::Result<()> {
        let loaded = self.ioctl(WRITE, 0xc6, [bytes.as_ptr() as u64, bytes.len() as u64]);
        loaded.map(drop)
    }

    fn ioctl<T: FromBytes + IntoBytes>(&self, way: u32, number: u32, mut data: T) -> io::Result<T> {
        let request = way << 30 | (size_of::<T>() as u32) << 16 | 0xa4 << 8 | number;
        loop {
            // SAFETY: the request carries the size of `T`, and the driver touches only that and a
            // buffer that the caller has borrowed for it. Any bytes are a valid `T`.
            if unsafe { libc::ioctl(self.0.as_raw_fd(), request as _, &raw mut data) } == 0 {
                return Ok(data);
            }
            let error = io::Error::last_os_error();
            if error.kind() != ErrorKind::Interrupted {
                return Err(explain(number, error));
            }
        }
    }
}

fn explain(number: u32, error: io::Error) -> io::Error {
    use ErrorKind::{InvalidInput, Other, PermissionDenied, TimedOut};
    let loads_keyring = number == 0xc6;
    let (kind, cause) = match error.raw_os_error().unwrap_or(0) {
        libc::EKEYREJECTED | libc::EINVAL if loads_keyring => (
            InvalidInput,
            "the keyring is damaged, or was stored under another chip, firmware or owner",
        ),
        libc::ERANGE if loads_keyring => (
            InvalidInput,
            "the keyring was stored under a later CPUSVN: launch with that one",
        ),
        libc::EPROTO => (InvalidInput, "the keyring is from a later release"),
        libc::EBADMSG => (
            InvalidInput,
            "no enclave in this VM made that report for the quoting target",
        ),
        libc::ERANGE => (
            Other,
            "the VM was launched with a CPUSVN beyond the platform's: lower it, or update the platform",
        ),
        libc::ENOKEY => (Other, "the host has disabled the chip's own key (the VCEK)"),
        libc::ETIMEDOUT => (TimedOut, "the host does not relay requests to the AMD-SP"),
        libc::EPERM => (
            PermissionDenied,
            "only root may load a policy or handle the keyring",
        ),
        libc::EBUSY if number == 0xc2 => (
            Other,
            "a migration or a backup is under way: see `nestedsgx migrate --status`",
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
