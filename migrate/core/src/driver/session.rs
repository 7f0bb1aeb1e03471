//! A session of the monitor's. Its messages are opaque here.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use nestedsgx_driver_client::key_service;
use nestedsgx_driver_client::migration::{self as ioctl, OpeningStep, StepIoctl};
use nestedsgx_fleet::{Join, Store};

use super::pager::found;
use super::{Device, Enclave, KernelEnclave, explained};
use crate::certificates;
use crate::process::Process;

/// The steps that only read and write a message.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    Attest,
    Verify,
    Freeze,
    Prepare,
    Ready,
    Commit,
    Start,
    RequestShare,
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
            Self::RequestShare => key_service::REQUEST_SHARE,
            Self::Unlock => key_service::UNLOCK,
            Self::ArchiveKey => key_service::ARCHIVE_KEY,
        }
    }
}

/// Opens and keeps sessions.
pub trait Driver: Send + Sync {
    /// Returns a new session and its hello. `role` is one of `nestedsgx_abi::protocol::migration::role`.
    fn open(&self, role: u32) -> Result<(Box<dyn Session>, Vec<u8>)>;
    /// Returns the session that [`Session::keep`] gave this name.
    fn kept(&self, name: u64) -> Result<Option<Box<dyn Session>>>;
    /// Stops keeping a session, if it is kept. It ends when its descriptors are closed too.
    fn release(&self, name: u64) -> Result<()>;
    /// Returns the session of a journal of version 2, which a process holds.
    fn held_by(&self, holder: Process) -> Result<Box<dyn Session>>;
    /// Returns the certificates that vouch for a report, as [`certificates::table`] does.
    fn certificates(&self, report: &[u8], path: Option<&Path>) -> Result<Vec<u8>>;
}

/// A session of the monitor's. It ends when it is dropped, unless the driver keeps it.
pub trait Session: Send + Sync {
    /// Has the driver keep it under a name, so that no signal or kill can end it.
    fn keep(&self, name: u64) -> Result<()>;
    fn step(&self, step: Step, input: &[u8]) -> Result<Vec<u8>>;
    /// Returns one of `nestedsgx_abi::protocol::migration::state`.
    fn state(&self) -> Result<u64>;
    /// Returns the fleet's roots, which only the session's other end can open.
    fn give_roots(&self) -> Result<Vec<u8>>;
    /// Takes in those roots, as [`Store::take`] does.
    fn take_roots(&self, store: &Store, roots: &[u8], join: Join, only_check: bool)
    -> Result<bool>;
    /// Adds an enclave, and returns its manifest.
    fn offer(&self, enclave: &dyn Enclave) -> Result<Vec<u8>>;
    fn adopt(&self, manifest: &[u8]) -> Result<Box<dyn Enclave>>;
    /// Returns the enclaves, in the order in which they were offered.
    fn members(&self) -> Result<Vec<Box<dyn Enclave>>>;
}

pub struct KernelDriver;

impl Driver for KernelDriver {
    fn open(&self, role: u32) -> Result<(Box<dyn Session>, Vec<u8>)> {
        let opened = key_service::OPEN_SESSION.open(Device::open()?.0, &[], role.into());
        let (file, hello) = explained(opened)?;
        Ok((Box::new(KernelSession(file)), hello))
    }

    fn kept(&self, name: u64) -> Result<Option<Box<dyn Session>>> {
        let file = found(explained(ioctl::OPEN_KEPT.open(Device::open()?.0, name)))?;
        Ok(file.map(|file| Box::new(KernelSession(file)) as _))
    }

    fn release(&self, name: u64) -> Result<()> {
        found(explained(ioctl::RELEASE_KEPT.call(Device::open()?.0, name))).map(drop)
    }

    fn held_by(&self, holder: Process) -> Result<Box<dyn Session>> {
        let gone = || format!("process {}, which held the session, is gone", holder.pid);
        Ok(Box::new(KernelSession(
            holder.descriptor(0).with_context(gone)?,
        )))
    }

    fn certificates(&self, report: &[u8], path: Option<&Path>) -> Result<Vec<u8>> {
        certificates::table(report, path)
    }
}

struct KernelSession(OwnedFd);

impl KernelSession {
    fn call(&self, step: StepIoctl, input: &[u8], value: u64) -> Result<(i32, Vec<u8>)> {
        explained(step.call(&self.0, input, value))
    }

    fn open_enclave(
        &self,
        step: OpeningStep,
        input: &[u8],
        value: u64,
    ) -> Result<Box<dyn Enclave>> {
        let (file, _) = explained(step.open(&self.0, input, value))?;
        Ok(Box::new(KernelEnclave(file)))
    }
}

impl Session for KernelSession {
    fn keep(&self, name: u64) -> Result<()> {
        let kept = explained(ioctl::KEEP.call(&self.0, name)).map(drop);
        kept.context("the driver does not keep the session: load this release's driver")
    }

    fn step(&self, step: Step, input: &[u8]) -> Result<Vec<u8>> {
        Ok(self.call(step.ioctl(), input, 0)?.1)
    }

    fn state(&self) -> Result<u64> {
        Ok(self.call(ioctl::STATE, &[], 0)?.0 as u64)
    }

    fn give_roots(&self) -> Result<Vec<u8>> {
        Ok(self.call(ioctl::GIVE_ROOTS, &[], 0)?.1)
    }

    fn take_roots(
        &self,
        store: &Store,
        roots: &[u8],
        join: Join,
        only_check: bool,
    ) -> Result<bool> {
        let take = |mode| Ok(self.call(ioctl::TAKE_ROOTS, roots, mode)?.1);
        store.take(take, join, only_check)
    }

    fn offer(&self, enclave: &dyn Enclave) -> Result<Vec<u8>> {
        let file = enclave.as_fd().as_raw_fd();
        Ok(self.call(ioctl::OFFER, &[], file as u64)?.1)
    }

    fn adopt(&self, manifest: &[u8]) -> Result<Box<dyn Enclave>> {
        self.open_enclave(ioctl::ADOPT, manifest, 0)
    }

    fn members(&self) -> Result<Vec<Box<dyn Enclave>>> {
        let member = |number| found(self.open_enclave(ioctl::MEMBER, &[], number)).transpose();
        (0..).map_while(member).collect()
    }
}
