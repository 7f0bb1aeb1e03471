//! What the host chooses at launch. None of it is measured, and none of it is trusted.

use crate::host;
use nestedsgx_ghcb::fw_cfg::{self, DeviceError, FwCfg};
use nestedsgx_monitor::keys::CpuSvn;
use nestedsgx_svsm_core::launch::{parse_cpusvn, parse_number};
use nestedsgx_svsm_core::layout::DEFAULT_EPC_BYTES;

const CPUSVN: &str = "opt/org.nestedsgx/cpusvn";
const EPC_SIZE: &str = "opt/org.nestedsgx/epc-size";
const GUEST_VMPL: &str = "opt/org.nestedsgx/guest-vmpl";

pub struct Parameters {
    /// How many vCPUs the guest may start, now or later.
    pub vcpus: usize,
    pub epc_bytes: u64,
    pub guest_vmpl: u8,
    /// What the machine sealed to under format version 1, for a guest that has no fleet record yet.
    pub cpusvn: Option<CpuSvn>,
}

impl Parameters {
    pub fn read() -> Self {
        Self::read_from_device().unwrap_or_else(|error| fatal!("{error}"))
    }

    fn read_from_device() -> Result<Self, DeviceError> {
        let device = FwCfg::new(host::ghcb(), host::FW_CFG_BUFFER)?;
        let count = |selector: u16| {
            let mut bytes = [0; 2];
            device
                .read(selector, &mut bytes)
                .map(|()| usize::from(u16::from_le_bytes(bytes)))
        };
        let guest_vmpl = match number(&device, GUEST_VMPL)?.unwrap_or(1) {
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
        let cpusvn = file(&device, CPUSVN, &mut [0; 64])?.map(|text| {
            parse_cpusvn(text).unwrap_or_else(|| fatal!("{CPUSVN} must be 32 hex digits"))
        });
        Ok(Self {
            vcpus: present
                .max(count(fw_cfg::MAX_CPUS)?)
                .clamp(1, host::MAX_VCPUS),
            epc_bytes: number(&device, EPC_SIZE)?.unwrap_or(DEFAULT_EPC_BYTES),
            guest_vmpl,
            cpusvn: cpusvn.map(CpuSvn),
        })
    }
}

/// The contents of a short file, if the host gave it.
fn file<'a>(
    device: &FwCfg,
    name: &str,
    buffer: &'a mut [u8],
) -> Result<Option<&'a [u8]>, DeviceError> {
    let Some(file) = device.find(name.as_bytes())? else {
        return Ok(None);
    };
    if file.size > buffer.len() {
        fatal!(
            "{name} has {} bytes, and may have {}",
            file.size,
            buffer.len()
        );
    }
    device.read(file.selector, &mut buffer[..file.size])?;
    Ok(Some(&buffer[..file.size]))
}

fn number(device: &FwCfg, name: &str) -> Result<Option<u64>, DeviceError> {
    let parse = |text: &[u8]| {
        parse_number(text).unwrap_or_else(|| fatal!("{name} must be a decimal number"))
    };
    Ok(file(device, name, &mut [0; 64])?.map(parse))
}
