//! Quotes, the owner's policy and the fleet, from inside a guest: the ioctls of `nestedsgx_keys.h`.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;

use zerocopy::{FromBytes, FromZeros, IntoBytes};

const PATH: &str = "/dev/NestedSGX";

/// No quote is larger.
pub const MAX_QUOTE_SIZE: usize = 8192;

/// The room that a call on the fleet needs.
const RECORD_BYTES: usize = 160 << 10;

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

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Fleet {
    address: u64,
    size: u32,
    call: u32,
    status: u32,
    reserved: u32,
}

/// The version of the platform and the firmware to which data is sealed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes)]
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

    /// Makes one of the monitor's calls on the fleet. The inner error is the monitor's status.
    pub fn fleet_call(&self, call: u32, input: &[u8]) -> io::Result<Result<Vec<u8>, u32>> {
        let mut bytes = input.to_vec();
        bytes.resize(RECORD_BYTES, 0);
        let mut request = Fleet {
            address: bytes.as_mut_ptr() as u64,
            size: input.len().try_into().unwrap_or(u32::MAX),
            call,
            ..Fleet::new_zeroed()
        };
        match self.ioctl_on(READ | WRITE, 0xcc, &mut request) {
            Err(error) if error.raw_os_error() == Some(libc::EREMOTEIO) => Ok(Err(request.status)),
            outcome => outcome.map(|()| Ok(bytes[..request.size as usize].into())),
        }
    }

    fn ioctl<T: FromBytes + IntoBytes>(&self, way: u32, number: u32, mut data: T) -> io::Result<T> {
        self.ioctl_on(way, number, &mut data).map(|()| data)
    }

    fn ioctl_on<T: FromBytes + IntoBytes>(
        &self,
        way: u32,
        number: u32,
        data: &mut T,
    ) -> io::Result<()> {
        let request = way << 30 | (size_of::<T>() as u32) << 16 | 0xa4 << 8 | number;
        loop {
            // SAFETY: the request carries the size of `T`, and the driver touches only that and a
            // buffer that the caller has borrowed for it. Any bytes are a valid `T`.
            if unsafe { libc::ioctl(self.0.as_raw_fd(), request as _, &raw mut *data) } == 0 {
                return Ok(());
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
    let (kind, cause) = match error.raw_os_error().unwrap_or(0) {
        libc::EBADMSG => (
            InvalidInput,
            "no enclave in this VM made that report for the quoting target",
        ),
        libc::ENOKEY if number == 0xc4 => (
            Other,
            "no fleet record is in force: run `nestedsgx fleet load`",
        ),
        libc::ENOKEY => (Other, "the host has disabled the chip's own key (the VCEK)"),
        libc::ETIMEDOUT => (TimedOut, "the host does not relay requests to the AMD-SP"),
        libc::EPERM => (
            PermissionDenied,
            "only root may load a policy or change the fleet",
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
