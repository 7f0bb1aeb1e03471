//! Request numbers that carry their argument's type, and the one system call.

use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::{fmt, io};

use zerocopy::{FromBytes, IntoBytes};

const MAGIC: u32 = 0xa4;
pub(crate) const NONE: u32 = 0;
pub(crate) const WRITE: u32 = 1;
pub(crate) const READ: u32 = 2;

/// The request number that C's `_IOC` makes.
pub(crate) const fn request<T>(direction: u32, number: u32) -> u32 {
    direction << 30 | (size_of::<T>() as u32) << 16 | MAGIC << 8 | number
}

#[derive(Debug)]
struct Refusal(u32);

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the monitor refused, with status {:#x}", self.0)
    }
}

impl std::error::Error for Refusal {}

/// The monitor's status, if `error` is its refusal of an ioctl whose argument has room for one.
pub fn refusal(error: &io::Error) -> Option<u32> {
    let Refusal(status) = error.get_ref()?.downcast_ref()?;
    Some(*status)
}

/// Makes the ioctl, again if a signal interrupts it. `status` finds the monitor's in the argument.
///
/// # Safety
/// `request` must be made for `T`, and each address in `argument` must be valid for what the
/// driver does with it.
pub(crate) unsafe fn call<T: FromBytes + IntoBytes>(
    file: impl AsFd,
    request: u32,
    argument: &mut T,
    status: Option<fn(&T) -> u32>,
) -> io::Result<i32> {
    let file = file.as_fd();
    loop {
        // SAFETY: the driver writes at most the size in `request`, and any bytes are a valid `T`.
        let result = unsafe { libc::ioctl(file.as_raw_fd(), request as _, &raw mut *argument) };
        if result >= 0 {
            return Ok(result);
        }
        let error = io::Error::last_os_error();
        match (error.raw_os_error(), status) {
            (Some(libc::EINTR), _) => {}
            (Some(libc::EREMOTEIO), Some(status)) => {
                return Err(io::Error::other(Refusal(status(argument))));
            }
            _ => return Err(error),
        }
    }
}

/// An ioctl that touches no memory of the caller's but its argument, a `T`.
pub struct Ioctl<T> {
    request: u32,
    status: Option<fn(&T) -> u32>,
}

impl<T: FromBytes + IntoBytes> Ioctl<T> {
    pub(crate) const fn new(direction: u32, number: u32) -> Self {
        Self {
            request: request::<T>(direction, number),
            status: None,
        }
    }

    pub(crate) const fn with_status(number: u32, status: fn(&T) -> u32) -> Self {
        Self {
            request: request::<T>(READ | WRITE, number),
            status: Some(status),
        }
    }

    /// The number that ioctl(2) takes.
    pub const fn request(&self) -> u32 {
        self.request
    }

    /// Makes the ioctl, and gives the argument as the driver left it.
    pub fn call(&self, file: impl AsFd, mut argument: T) -> io::Result<T> {
        // SAFETY: only this crate makes an `Ioctl`, and none for a `T` that holds an address.
        unsafe { call(file, self.request, &mut argument, self.status) }?;
        Ok(argument)
    }

    /// Makes the ioctl with an argument of zeros.
    pub fn get(&self, file: impl AsFd) -> io::Result<T> {
        self.call(file, T::new_zeroed())
    }
}

/// An ioctl that only reads a `T`, and returns a new descriptor.
pub struct Opener<T>(u32, PhantomData<T>);

impl<T: FromBytes + IntoBytes> Opener<T> {
    pub(crate) const fn new(number: u32) -> Self {
        Self(request::<T>(WRITE, number), PhantomData)
    }

    /// The number that ioctl(2) takes.
    pub const fn request(&self) -> u32 {
        self.0
    }

    /// Makes the ioctl, and gives the descriptor.
    pub fn open(&self, file: impl AsFd, mut argument: T) -> io::Result<OwnedFd> {
        // SAFETY: these ioctls touch only their argument, and return a descriptor that is new.
        unsafe { call(file, self.0, &mut argument, None).map(|new| OwnedFd::from_raw_fd(new)) }
    }
}
