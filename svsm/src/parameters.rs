//! What the host chooses at launch. None of it is measured, and none of it is trusted.

use crate::host;
use nestedsgx_ghcb::fw_cfg::{self, DeviceError, FwCfg};
use nestedsgx_monitor::keys::CpuSvn;
use nestedsgx_svsm_core::launch::{parse_hex, parse_number};
use nestedsgx_svsm_core::layout::DEFAULT_EPC_BYTES;

const CPUSVN: &str = "opt/org.nestedsgx/cpusvn";
const EPC_SIZE: &str = "opt/org.nestedsgx/epc-size";
const GUEST_VMPL: &str = "opt/org.nestedsgx/guest-vmpl";
const MEASUREMENT: &str = "opt/org.nestedsgx/measurement";

pub struct Parameters {
    /// How many vCPUs the guest may start, now or later.
    pub vcpus: usize,
    pub epc_bytes: u64,
    pub guest_vmpl: u8,
    /// What the machine sealed to under format version 1, for a guest that has no fleet record yet.
    pub cpusvn: Option<CpuSvn>,
    /// The launch measurement that the operator computed from the IGVM file.
    pub measurement: Option<[u8; 48]>,
}

impl Parameters {
    pub fn read() -> Result<Self, DeviceError> {
        let device = FwCfg::new(host::ghcb(), host::FW_CFG_BUFFER)?;
        let count = |selector: u16| {
            let mut bytes = [0; 2];
            device
                .read(selector, &mut bytes)
                .map(|()| usize::from(u16::from_le_bytes(bytes)))
        };
        let number = |name| value(&device, name, "must be a decimal number", parse_number);
        let guest_vmpl = match number(GUEST_VMPL)?.unwrap_or(1) {
            level @ 1..=3 => level as u8,
            level => fatal!("{GUEST_VMPL} is {level}, and must be 1, 2 or 3"),
        };
        let present = count(fw_cfg::CPUS)?;
        if present > host::MAX_VCPUS {
            fatal!(
                "the VM has {present} vCPUs, and at most {} are supported",
                host::MAX_VCPUS
            );
        }
        Ok(Self {
            vcpus: present
                .max(count(fw_cfg::MAX_CPUS)?)
                .clamp(1, host::MAX_VCPUS),
            epc_bytes: number(EPC_SIZE)?.unwrap_or(DEFAULT_EPC_BYTES),
            guest_vmpl,
            cpusvn: value(&device, CPUSVN, "must be 32 hex digits", parse_hex)?.map(CpuSvn),
            measurement: value(&device, MEASUREMENT, "must be 96 hex digits", parse_hex)?,
        })
    }
}

/// The value in a short file, if the host gave it. `rule` says what `parse` takes.
fn value<T>(
    device: &FwCfg,
    name: &str,
    rule: &str,
    parse: fn(&[u8]) -> Option<T>,
) -> Result<Option<T>, DeviceError> {
    let Some(file) = device.find(name.as_bytes())? else {
        return Ok(None);
    };
    let refuse = || -> ! { fatal!("{name} {rule}") };
    let mut buffer = [0; 128];
    let text = buffer.get_mut(..file.size).unwrap_or_else(|| refuse());
    device.read(file.selector, text)?;
    Ok(parse(text).or_else(|| refuse()))
}
