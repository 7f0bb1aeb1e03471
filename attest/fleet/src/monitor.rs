//! The monitor's calls on the fleet, and its refusals in words.

use std::fmt;

use anyhow::{Context, Result};
use nestedsgx_abi::protocol::fleet::{FleetInfo, RootInfo, call, refusal};
use nestedsgx_abi::protocol::migration::refusal::{MIGRATING, NOT_AUTHENTIC, OTHER_VERSION};
use nestedsgx_abi::protocol::status::{NO_MEMORY, SGX_ERROR, UNSUPPORTED_CALL};
use nestedsgx_abi::sgx::ErrorCode;
use nestedsgx_quoting::Device;
use zerocopy::FromBytes;

pub(crate) const BEYOND_PLATFORM: u32 = SGX_ERROR + ErrorCode::InvalidCpuSvn as u32;
const NO_CHIP_KEY: u32 = SGX_ERROR + ErrorCode::InvalidKeyName as u32;

/// A status with which the monitor has refused a call on the fleet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refused(pub u32);

impl Refused {
    pub(crate) fn is(error: &anyhow::Error, status: u32) -> bool {
        error.downcast_ref() == Some(&Self(status))
    }
}

impl fmt::Display for Refused {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self.0 {
            refusal::NO_RECORD => "no fleet record is in force: run `nestedsgx fleet load`",
            refusal::BELOW_FLOOR => "a sealing root was made under a later policy than the one in force: load the owner's latest policy first",
            refusal::CHANGES_KEYS => "that would change this machine's keys",
            refusal::LOSES_KEYS => "that would drop a sealing root whose keys are in use",
            refusal::ENCLAVES_RUN => "that would change the keys of the enclaves on this machine, or have them seal under a weaker root: stop them first",
            refusal::NEEDS_ROTATION => "this machine has a sealing root of a later TCB, firmware, policy or set of mitigations than the fleet's current one: bring a member up to date, and run `nestedsgx fleet rotate` there",
            refusal::NAME_TAKEN => "two different sealing roots have one CPUSVN, so no machine can have both: take the data out of one machine, and give it a new state folder",
            refusal::OTHER_ROOTS => "the two machines' sealing roots changed meanwhile: try again",
            MIGRATING => "a migration, a backup or a join is under way from this machine: try again once it has ended",
            BEYOND_PLATFORM => "the CPUSVN is not one that this machine can seal to: it must lie between the current root's and the platform's, which `nestedsgx fleet show` prints",
            UNSUPPORTED_CALL => "the firmware is of format version 1, which has no fleets: use it with the command and the guest packages of its own release, or launch a later one",
            NO_CHIP_KEY => "the host has disabled the chip's own key (the VCEK)",
            NOT_AUTHENTIC => "it is damaged, or belongs to another chip, firmware or owner",
            OTHER_VERSION => "a later release of the firmware wrote it: launch that one",
            NO_MEMORY => "a fleet record has room for 256 roots and 909 inherited keys, and that would need more",
            status => return write!(out, "the monitor refused with status {status:#x}"),
        })
    }
}

impl std::error::Error for Refused {}

/// What the monitor says of the fleet in force.
pub struct Status {
    pub info: FleetInfo,
    /// The current root comes first. There is none before a record is loaded.
    pub roots: Vec<RootInfo>,
}

impl Status {
    pub fn current(&self) -> Result<&RootInfo> {
        Ok(self.roots.first().ok_or(Refused(refusal::NO_RECORD))?)
    }

    /// Whether the platform has later versions or more mitigations than the current root.
    pub fn is_behind_platform(&self) -> bool {
        self.roots.first().is_some_and(|root| {
            root.cpusvn[..12] != self.info.latest[..12] || root.mitigations != self.info.mitigations
        })
    }

    /// Whether the policy in force is later than the current root's floor.
    pub fn is_behind_policy(&self) -> bool {
        self.roots
            .first()
            .is_some_and(|root| root.floor < self.info.policy_number)
    }
}

/// The way to the monitor.
pub trait Monitor {
    /// Makes one of [`call`], and gives its output. A refusal is a [`Refused`].
    fn call(&self, number: u32, input: &[u8]) -> Result<Vec<u8>>;

    fn status(&self) -> Result<Status> {
        let bytes = self.call(call::INFO, &[])?;
        let (info, roots) = FleetInfo::read_from_prefix(&bytes)
            .ok()
            .context("the firmware is of another release")?;
        let roots = roots
            .chunks(size_of::<RootInfo>())
            .flat_map(RootInfo::read_from_bytes)
            .collect();
        Ok(Status { info, roots })
    }
}

impl Monitor for Device {
    fn call(&self, number: u32, input: &[u8]) -> Result<Vec<u8>> {
        Ok(self.fleet_call(number, input)?.map_err(Refused)?)
    }
}
