//! A session of the monitor's. Its messages are opaque here.

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use anyhow::Result;
use nestedsgx_abi::protocol::fleet::RECORD_BYTES;
use nestedsgx_fleet::{Join, Store};
use zerocopy::{FromBytes, IntoBytes};

use super::{Device, Enclave, READ, WRITE, ioctl, judged};
use crate::journal::Role;

const GIVE_ROOTS: u32 = 0xae;
const TAKE_ROOTS: u32 = 0xaf;
/// Room for any message but the roots.
const MESSAGE_BYTES: usize = 2048;

#[derive(Default, FromBytes, IntoBytes)]
#[repr(C)]
struct Request {
    input: u64,
    input_bytes: u64,
    output: u64,
    output_bytes: u64,
    value: u64,
    status: u32,
    reserved: u32,
}

/// The steps that only read and write a message.
#[derive(Clone, Copy)]
pub enum Step {
    Attest = 0xa3,
    Verify = 0xa4,
    Freeze = 0xa7,
    Prepare = 0xa8,
    Ready = 0xa9,
    Commit = 0xaa,
    Start = 0xab,
    Petition = 0xc9,
    Unlock = 0xca,
    ArchiveKey = 0xcb,
}

fn call(file: impl AsFd, number: u32, input: &[u8], value: u64) -> Result<(i32, Vec<u8>)> {
    let has_roots = matches!(number, GIVE_ROOTS | TAKE_ROOTS);
    let mut output = vec![
        0;
        if has_roots {
            RECORD_BYTES
        } else {
            MESSAGE_BYTES
        }
    ];
    let mut request = Request {
        input: input.as_ptr() as u64,
        input_bytes: input.len() as u64,
        output: output.as_mut_ptr() as u64,
        output_bytes: output.len() as u64,
        value,
        ..Request::default()
    };
    // SAFETY: both buffers have the sizes given, and outlive the call.
    let result = unsafe { ioctl(file, READ | WRITE, number, &mut request) };
    let result = judged(result, request.status)?;
    output.truncate(request.output_bytes as usize);
    Ok((result, output))
}

pub struct Session(pub OwnedFd);

impl Session {
    /// A new session, and its Hello.
    pub fn open(role: Role) -> Result<(Self, Vec<u8>)> {
        let number = match role {
            Role::Source => 0xa0,
            Role::Destination => 0xa1,
        };
        Self::open_by(number, 0)
    }

    /// The same, for any of `nestedsgx_abi::protocol::migration::role`.
    pub fn open_as(role: u32) -> Result<(Self, Vec<u8>)> {
        Self::open_by(0xc8, role.into())
    }

    fn open_by(number: u32, value: u64) -> Result<(Self, Vec<u8>)> {
        let (file, hello) = call(Device::open()?.0, number, &[], value)?;
        // SAFETY: these ioctls return a new descriptor.
        Ok((Self(unsafe { OwnedFd::from_raw_fd(file) }), hello))
    }

    pub fn step(&self, step: Step, input: &[u8]) -> Result<Vec<u8>> {
        Ok(call(&self.0, step as u32, input, 0)?.1)
    }

    /// The fleet's roots, which only the session's other end can open.
    pub fn give_roots(&self) -> Result<Vec<u8>> {
        Ok(call(&self.0, GIVE_ROOTS, &[], 0)?.1)
    }

    /// Takes in those roots, as [`Store::take`] does.
    pub fn take_roots(
        &self,
        store: &Store,
        roots: &[u8],
        join: Join,
        only_check: bool,
    ) -> Result<bool> {
        store.take(
            |mode| Ok(call(&self.0, TAKE_ROOTS, roots, mode)?.1),
            join,
            only_check,
        )
    }

    /// Gives the enclave's manifest.
    pub fn offer(&self, enclave: &Enclave) -> Result<Vec<u8>> {
        Ok(call(&self.0, 0xa5, &[], enclave.0.as_raw_fd() as u64)?.1)
    }

    pub fn adopt(&self, manifest: &[u8]) -> Result<Enclave> {
        self.open_enclave(0xa6, manifest, 0)
    }

    /// One of `nestedsgx_abi::protocol::migration::state`.
    pub fn state(&self) -> Result<u64> {
        Ok(call(&self.0, 0xac, &[], 0)?.0 as u64)
    }

    /// The enclaves, in the order in which they were offered.
    pub fn members(&self) -> Result<Vec<Enclave>> {
        let mut members = Vec::new();
        loop {
            match self.open_enclave(0xad, &[], members.len() as u64) {
                Ok(member) => members.push(member),
                Err(error) => {
                    let kind = error.downcast_ref().map(io::Error::kind);
                    let is_end = kind == Some(io::ErrorKind::NotFound);
                    return if is_end { Ok(members) } else { Err(error) };
                }
            }
        }
    }

    fn open_enclave(&self, number: u32, input: &[u8], value: u64) -> Result<Enclave> {
        let (file, _) = call(&self.0, number, input, value)?;
        // SAFETY: ADOPT and MEMBER return a new descriptor.
        Ok(Enclave(unsafe { OwnedFd::from_raw_fd(file) }))
    }
}
