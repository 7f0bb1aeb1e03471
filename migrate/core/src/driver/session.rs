//! A session of the monitor's. Its messages are opaque here.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::Result;
use nestedsgx_driver_client::key_service;
use nestedsgx_driver_client::migration::{self as ioctl, OpeningStep, StepIoctl};
use nestedsgx_fleet::{Join, Store};

use super::{Device, Enclave, judged};
use crate::journal::Role;

/// The steps that only read and write a message.
#[derive(Clone, Copy)]
pub enum Step {
    Attest,
    Verify,
    Freeze,
    Prepare,
    Ready,
    Commit,
    Start,
    Petition,
    Unlock,
    ArchiveKey,
}

impl Step {
    fn ioctl(self) -> StepIoctl {
        match self {
            Self::Attest => ioctl::ATTEST,
            Self::Verify => ioctl::VERIFY,
            Self::Freeze => ioctl::FREEZE,
            Self::Prepare => ioctl::PREPARE,
            Self::Ready => ioctl::READY,
            Self::Commit => ioctl::COMMIT,
            Self::Start => ioctl::START,
            Self::Petition => key_service::PETITION,
            Self::Unlock => key_service::UNLOCK,
            Self::ArchiveKey => key_service::ARCHIVE_KEY,
        }
    }
}

pub struct Session(pub OwnedFd);

impl Session {
    /// A new session, and its Hello.
    pub fn open(role: Role) -> Result<(Self, Vec<u8>)> {
        let step = match role {
            Role::Source => ioctl::OPEN_SOURCE,
            Role::Destination => ioctl::OPEN_DESTINATION,
        };
        Self::open_by(step, 0)
    }

    /// The same, for any of `nestedsgx_abi::protocol::migration::role`.
    pub fn open_as(role: u32) -> Result<(Self, Vec<u8>)> {
        Self::open_by(key_service::OPEN_SESSION, role.into())
    }

    fn open_by(step: OpeningStep, value: u64) -> Result<(Self, Vec<u8>)> {
        let (file, hello) = judged(step.open(Device::open()?.0, &[], value))?;
        Ok((Self(file), hello))
    }

    fn call(&self, step: StepIoctl, input: &[u8], value: u64) -> Result<(i32, Vec<u8>)> {
        judged(step.call(&self.0, input, value))
    }

    pub fn step(&self, step: Step, input: &[u8]) -> Result<Vec<u8>> {
        Ok(self.call(step.ioctl(), input, 0)?.1)
    }

    /// The fleet's roots, which only the session's other end can open.
    pub fn give_roots(&self) -> Result<Vec<u8>> {
        Ok(self.call(ioctl::GIVE_ROOTS, &[], 0)?.1)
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
            |mode| Ok(self.call(ioctl::TAKE_ROOTS, roots, mode)?.1),
            join,
            only_check,
        )
    }

    /// Gives the enclave's manifest.
    pub fn offer(&self, enclave: &Enclave) -> Result<Vec<u8>> {
        Ok(self
            .call(ioctl::OFFER, &[], enclave.0.as_raw_fd() as u64)?
            .1)
    }

    pub fn adopt(&self, manifest: &[u8]) -> Result<Enclave> {
        self.open_enclave(ioctl::ADOPT, manifest, 0)
    }

    /// One of `nestedsgx_abi::protocol::migration::state`.
    pub fn state(&self) -> Result<u64> {
        Ok(self.call(ioctl::STATE, &[], 0)?.0 as u64)
    }

    /// The enclaves, in the order in which they were offered.
    pub fn members(&self) -> Result<Vec<Enclave>> {
        let mut members = Vec::new();
        loop {
            match self.open_enclave(ioctl::MEMBER, &[], members.len() as u64) {
                Ok(member) => members.push(member),
                Err(error) => {
                    let kind = error.downcast_ref().map(io::Error::kind);
                    let is_end = kind == Some(io::ErrorKind::NotFound);
                    return if is_end { Ok(members) } else { Err(error) };
                }
            }
        }
    }

    fn open_enclave(&self, step: OpeningStep, input: &[u8], value: u64) -> Result<Enclave> {
        Ok(Enclave(judged(step.open(&self.0, input, value))?.0))
    }
}
