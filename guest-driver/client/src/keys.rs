//! `nestedsgx_keys.h`: quotes, the owner's policy and the fleet.

use std::io;
use std::os::fd::AsFd;

use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::Ioctl;
use crate::ioctl::{READ, WRITE, call, request};

pub const QUOTING_TARGET: Ioctl<[u8; 512]> = Ioctl::new(READ, 0xc0);
pub const QUOTE: Ioctl<Quote> = Ioctl::new(READ | WRITE, 0xc1);
pub const LOAD_POLICY: Ioctl<Policy> = Ioctl::new(WRITE, 0xc2);
pub const READ_POLICY: Ioctl<Policy> = Ioctl::new(READ, 0xc3);
pub const CPUSVN: Ioctl<CpuSvn> = Ioctl::new(READ, 0xc4);
pub const FLEET: FleetIoctl = FleetIoctl(request::<Fleet>(READ | WRITE, 0xcc));

/// The room that a fleet record, or the roots in it, may need.
pub const RECORD_BYTES: usize = 160 << 10;
/// No quote is larger.
pub const MAX_QUOTE_BYTES: usize = 8192;

/// An SGX report going in, and its quote coming out.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Quote {
    pub report: [u8; 432],
    pub size: u32,
    pub reserved: u32,
    pub quote: [u8; MAX_QUOTE_BYTES],
}

/// A signed policy.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Policy {
    pub size: u32,
    pub reserved: u32,
    pub policy: [u8; 4088],
}

/// The CPUSVN of the current sealing root, and the most that this machine allows.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct CpuSvn {
    pub in_force: [u8; 16],
    pub latest: [u8; 16],
}

/// The argument that [`FleetIoctl::call`] builds.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Fleet {
    pub address: u64,
    pub size: u32,
    pub call: u32,
    pub status: u32,
    pub reserved: u32,
}

/// The ioctl that carries the monitor's calls on the fleet.
pub struct FleetIoctl(u32);

impl FleetIoctl {
    /// The number that ioctl(2) takes.
    pub const fn request(&self) -> u32 {
        self.0
    }

    /// Makes the monitor's call `number`, and gives its output.
    pub fn call(&self, device: impl AsFd, number: u32, input: &[u8]) -> io::Result<Vec<u8>> {
        let mut bytes = input.to_vec();
        bytes.resize(RECORD_BYTES, 0);
        let mut fleet = Fleet {
            address: bytes.as_mut_ptr() as u64,
            // The driver refuses an input that is too large.
            size: input.len().try_into().unwrap_or(u32::MAX),
            call: number,
            ..Fleet::new_zeroed()
        };
        // SAFETY: the driver touches at most `RECORD_BYTES` at the address.
        unsafe { call(device, self.0, &mut fleet, Some(|fleet| fleet.status)) }?;
        bytes.truncate(fleet.size as usize);
        Ok(bytes)
    }
}
