//! Asks the guest's driver which enclaves exist. `guest-driver/include/nestedsgx.h` is the contract.

use std::fs::{self, File};

use anyhow::{Context, Result, anyhow};
use rustix::io::Errno;
use rustix::ioctl::{Getter, Opcode, Updater, ioctl, opcode};
use serde::Serialize;

pub const PAGE_SIZE: u64 = 4096;
const DEVICE: &str = "/dev/NestedSGX";
const MAGIC: u8 = 0xa4;
const MACHINE_INFO: Opcode = opcode::read::<Epc>(MAGIC, 0x80);
const NEXT_ENCLAVE: Opcode = opcode::read_write::<EnclaveInfo>(MAGIC, 0x82);

/// `struct nestedsgx_machine_info`
#[repr(C)]
#[derive(Serialize)]
pub struct Epc {
    pub pages: u64,
    pub free_pages: u64,
    /// The monitor's memory for the EPCM and for shadow page tables.
    pub table_pages: u64,
    pub free_table_pages: u64,
    /// Those of every user.
    pub enclaves: u64,
    pub max_enclaves: u64,
    #[serde(skip)]
    reserved: [u64; 26],
}

/// `struct nestedsgx_enclave_info`
#[repr(C)]
#[derive(Clone, Default, Serialize)]
pub struct EnclaveInfo {
    pub id: u64,
    pub pid: u32,
    pub uid: u32,
    #[serde(with = "hex")]
    pub mrenclave: [u8; 32],
    #[serde(with = "hex")]
    pub mrsigner: [u8; 32],
    pub attributes: u64,
    pub xfrm: u64,
    pub base: u64,
    pub size: u64,
    pub pages: u64,
    pub resident_pages: u64,
    pub eenters: u64,
    pub eresumes: u64,
    pub eexits: u64,
    pub interrupts: u64,
    pub exceptions: u64,
    pub page_faults: u64,
    pub shadow_fills: u64,
    pub evictions: u64,
    #[serde(skip)]
    einit_error: u64,
    #[serde(skip)]
    reserved: [u64; 7],
}

const _: () = assert!(size_of::<Epc>() == 256 && size_of::<EnclaveInfo>() == 256);

#[derive(Serialize)]
pub struct Enclave {
    #[serde(flatten)]
    pub info: EnclaveInfo,
    /// The name of the process that created it, while that is alive.
    pub command: Option<String>,
    pub initialized: bool,
    pub debug: bool,
}

impl From<EnclaveInfo> for Enclave {
    fn from(info: EnclaveInfo) -> Self {
        const DEBUG: u64 = 1 << 1;
        let name = fs::read(format!("/proc/{}/comm", info.pid)).ok();
        Self {
            command: name.map(|name| String::from_utf8_lossy(name.trim_ascii_end()).into()),
            initialized: info.mrenclave != [0; 32],
            debug: info.attributes & DEBUG != 0,
            info,
        }
    }
}

/// The EPC's use, and the enclaves that this user may see, oldest first.
pub fn list() -> Result<(Epc, Vec<Enclave>)> {
    let device = File::open(DEVICE).map_err(|error| {
        anyhow!("cannot open {DEVICE}: {error}; this command is for a guest, where `nestedsgx doctor` names the cure")
    })?;
    // SAFETY: the driver fills the whole structure, whose size is part of the opcode.
    let epc = unsafe { ioctl(&device, Getter::<MACHINE_INFO, Epc>::new()) }
        .context("cannot ask for the EPC's use")?;
    let mut enclaves = Vec::<Enclave>::new();
    loop {
        let id = enclaves.last().map_or(0, |last| last.info.id);
        let mut info = EnclaveInfo {
            id,
            ..Default::default()
        };
        // SAFETY: the driver writes only integers, within the size that is part of the opcode.
        match unsafe { ioctl(&device, Updater::<NEXT_ENCLAVE, _>::new(&mut info)) } {
            Ok(()) => enclaves.push(info.into()),
            Err(Errno::NOENT) => return Ok((epc, enclaves)),
            Err(error) => return Err(error).context("cannot list the enclaves"),
        }
    }
}
