//! The ioctls of `nestedsgx_migration.h`.

mod enclave;
mod pager;
mod refusal;
mod session;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use nestedsgx_abi::protocol::key_service::AttestedEnrolment;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

pub use enclave::{Batch, Demands, Enclave, GROUP_BYTES, Missing, PAGE, UNLEARNED};
pub use pager::{BACKLOG_PAGES, Fetched, Pager, PagerState, SAMPLE_PAGES, Sample};
pub use session::{Session, Step};

const DEVICE: &str = "/dev/NestedSGX";
const WRITE: u32 = 1;
const READ: u32 = 2;

/// # Safety
/// Each address in `argument` must be valid for what this ioctl does with it.
unsafe fn ioctl<T: FromBytes + IntoBytes>(
    file: impl AsFd,
    way: u32,
    number: u32,
    argument: &mut T,
) -> io::Result<i32> {
    let request = way << 30 | (size_of::<T>() as u32) << 16 | 0xa4 << 8 | number;
    let (file, argument) = (file.as_fd().as_raw_fd(), std::ptr::from_mut(argument));
    loop {
        // SAFETY: the request carries the size of `T`, and any bytes are a valid `T`.
        let result = unsafe { libc::ioctl(file, request as _, argument) };
        if result >= 0 {
            return Ok(result);
        }
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
}

/// An ioctl's result, with the monitor's reason if it refused.
fn judged(result: io::Result<i32>, status: u32) -> Result<i32> {
    result.map_err(|error| match error.raw_os_error() {
        Some(libc::EREMOTEIO) => refusal::explain(status),
        Some(libc::EPERM) => anyhow::anyhow!("only root may move enclaves"),
        Some(libc::ETIMEDOUT | libc::ENOTRECOVERABLE) => anyhow::anyhow!(
            "a split enclave's pages do not come back from its sub-hosts: see `nestedsgx pager list`"
        ),
        _ => error.into(),
    })
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Machine {
    pub epc_pages: u64,
    pub epc_free: u64,
    tables: [u64; 2],
    pub enclaves: u64,
    rest: [u64; 27],
}

pub struct Device(File);

impl Device {
    pub fn open() -> Result<Self> {
        let file = File::options().read(true).write(true).open(DEVICE);
        file.map(Self)
            .with_context(|| format!("cannot open {DEVICE}; try `nestedsgx doctor`"))
    }

    /// The device numbers under which enclaves are opened.
    pub fn numbers() -> Vec<u64> {
        let nodes = [DEVICE, "/dev/sgx_enclave"].map(std::fs::metadata);
        nodes.iter().flatten().map(MetadataExt::rdev).collect()
    }

    pub fn machine(&self) -> Result<Machine> {
        let mut machine = Machine::new_zeroed();
        // SAFETY: it holds no address.
        unsafe { ioctl(&self.0, READ, 0x80, &mut machine) }?;
        Ok(machine)
    }

    pub fn enrolment(&self) -> Result<AttestedEnrolment> {
        let mut enrolment = AttestedEnrolment::new_zeroed();
        // SAFETY: it holds no address.
        judged(unsafe { ioctl(&self.0, READ, 0xc7, &mut enrolment) }, 0)?;
        Ok(enrolment)
    }

    pub fn mapped(&self, pid: i32, address: u64) -> Result<Enclave> {
        // SAFETY: the address is another process's, and is only looked up.
        let file = unsafe { ioctl(&self.0, WRITE, 0xa2, &mut [pid as u64, address]) };
        // SAFETY: this ioctl returns a new descriptor.
        Ok(Enclave(unsafe { OwnedFd::from_raw_fd(judged(file, 0)?) }))
    }
}
