//! What the host chooses at launch. None of it is measured, and none of it is trusted.

use crate::fw_cfg::{self, Device, DeviceError};
use crate::launch::{MAX_VCPUS, parse_hex, parse_number};
use crate::layout::DEFAULT_EPC_BYTES;
use core::fmt;

const CPUSVN: &str = "opt/org.nestedsgx/cpusvn";
const EPC_SIZE: &str = "opt/org.nestedsgx/epc-size";
const GUEST_VMPL: &str = "opt/org.nestedsgx/guest-vmpl";
const MEASUREMENT: &str = "opt/org.nestedsgx/measurement";

/// The parameters of a launch.
#[derive(Debug, PartialEq, Eq)]
pub struct Parameters {
    /// How many vCPUs the guest may start, now or later.
    pub vcpus: usize,
    /// The size of the EPC.
    pub epc_bytes: u64,
    /// The level at which the guest runs, from 1 to 3.
    pub guest_vmpl: u8,
    /// What the machine sealed to under format version 1, for a guest that has no fleet record yet.
    pub cpusvn: Option<[u8; 16]>,
    /// The launch measurement that the operator computed from the IGVM file.
    pub measurement: Option<[u8; 48]>,
}

/// The reasons for which a launch's parameters are refused.
#[derive(Debug, PartialEq, Eq)]
pub enum Error {
    /// The device failed.
    Device,
    /// The file with this name breaks this rule.
    Malformed(&'static str, &'static str),
    /// The guest cannot run at this level.
    Vmpl(u64),
    /// The VM has this many vCPUs, which is too many.
    Vcpus(usize),
}

impl From<DeviceError> for Error {
    fn from(_: DeviceError) -> Self {
        Self::Device
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Device => DeviceError.fmt(f),
            Self::Malformed(name, rule) => write!(f, "{name} {rule}"),
            Self::Vmpl(level) => write!(f, "{GUEST_VMPL} is {level}, and must be 1, 2 or 3"),
            Self::Vcpus(n) => write!(
                f,
                "the VM has {n} vCPUs, and at most {MAX_VCPUS} are supported"
            ),
        }
    }
}

impl Parameters {
    /// Reads them from the device, with the defaults for those that are absent.
    pub fn read(device: &impl Device) -> Result<Self, Error> {
        let count = |selector: u16| {
            let mut bytes = [0; 2];
            let read = device.read(selector, &mut bytes);
            read.map(|()| usize::from(u16::from_le_bytes(bytes)))
        };
        let number = |name| value(device, name, "must be a decimal number", parse_number);
        let guest_vmpl = number(GUEST_VMPL)?.unwrap_or(1);
        if !(1..=3).contains(&guest_vmpl) {
            return Err(Error::Vmpl(guest_vmpl));
        }
        let present = count(fw_cfg::CPUS)?;
        if present > MAX_VCPUS {
            return Err(Error::Vcpus(present));
        }
        Ok(Self {
            vcpus: present.max(count(fw_cfg::MAX_CPUS)?).clamp(1, MAX_VCPUS),
            epc_bytes: number(EPC_SIZE)?.unwrap_or(DEFAULT_EPC_BYTES),
            guest_vmpl: guest_vmpl as u8,
            cpusvn: value(device, CPUSVN, "must be 32 hex digits", parse_hex)?,
            measurement: value(device, MEASUREMENT, "must be 96 hex digits", parse_hex)?,
        })
    }
}

/// The value in a short file, if the host gave it. `rule` says what `parse` takes.
fn value<T>(
    device: &impl Device,
    name: &'static str,
    rule: &'static str,
    parse: fn(&[u8]) -> Option<T>,
) -> Result<Option<T>, Error> {
    let Some(file) = device.find(name.as_bytes())? else {
        return Ok(None);
    };
    let mut buffer = [0; 128];
    let text = (buffer.get_mut(..file.size)).ok_or(Error::Malformed(name, rule))?;
    device.read(file.selector, text)?;
    parse(text).map(Some).ok_or(Error::Malformed(name, rule))
}
