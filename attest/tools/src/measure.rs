//! Telling firmware and the kinds of enclave file apart, by content.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use nestedsgx_abi::sgx::SigStruct;
use nestedsgx_attest::input;
use serde_json::{Value, json};

use crate::enclave;
use crate::firmware::{self, Launch};

const LARGEST_FIRMWARE: u64 = 256 << 20;
/// Where an image of the enclave kit in examples/ has its SIGSTRUCT.
const KIT_SIGSTRUCT_AT: usize = 56;

pub enum Measured {
    Firmware(Launch),
    Enclave(Box<SigStruct>),
    /// An SGXS stream with no SIGSTRUCT, and its MRENCLAVE.
    UnsignedEnclave([u8; 32]),
}

/// Measures the file at `path`. An SGXS stream's SIGSTRUCT is `sigstruct` or, by Fortanix's
/// convention, the `.sig` file beside it.
pub fn measure(path: &Path, sigstruct: Option<&Path>) -> Result<Measured> {
    identify(path, sigstruct).with_context(|| path.display().to_string())
}

fn identify(path: &Path, sigstruct: Option<&Path>) -> Result<Measured> {
    let mut file = BufReader::new(File::open(path)?);
    let start = file.fill_buf()?;
    if start.starts_with(b"ECREATE\0") {
        let mrenclave = enclave::from_sgxs(file)?;
        let beside = Some(path.with_extension("sig")).filter(|path| path.exists());
        let Some(path) = sigstruct.or(beside.as_deref()) else {
            return Ok(Measured::UnsignedEnclave(mrenclave));
        };
        let name = path.display();
        let sigstruct = enclave::sigstruct(&input::read(path).context(name.to_string())?);
        let sigstruct = sigstruct.context(name.to_string())?;
        ensure!(
            sigstruct.enclavehash == mrenclave,
            "{name} signs another enclave; sign this one again"
        );
        return Ok(Measured::Enclave(sigstruct.into()));
    }
    ensure!(
        sigstruct.is_none(),
        "only an SGXS stream takes a separate SIGSTRUCT"
    );

    let in_kit_image = start.get(KIT_SIGSTRUCT_AT..).unwrap_or_default();
    let sigstruct = if start.starts_with(b"IGVM") {
        let mut bytes = Vec::new();
        let size = file.take(LARGEST_FIRMWARE + 1).read_to_end(&mut bytes)?;
        ensure!(
            size as u64 <= LARGEST_FIRMWARE,
            "the file is too large: the limit is 256 MiB"
        );
        return Ok(Measured::Firmware(firmware::measure(&bytes)?));
    } else if start.starts_with(b"\x7fELF") {
        enclave::from_elf(file)?
    } else if start.starts_with(&SigStruct::HEADER) {
        enclave::sigstruct(start)?
    } else if in_kit_image.starts_with(&SigStruct::HEADER) {
        enclave::sigstruct(in_kit_image)?
    } else {
        bail!("this is not an IGVM file, a signed enclave, a SIGSTRUCT or an SGXS stream");
    };
    Ok(Measured::Enclave(sigstruct.into()))
}

impl Measured {
    /// The values, under the names that `nestedsgx verify --json` gives them.
    pub fn to_json(&self) -> Value {
        match self {
            Self::Firmware(launch) => json!({
                "measurement": hex::encode(launch.measurement),
                "policy": launch.guest_policy,
            }),
            Self::Enclave(sigstruct) => json!({
                "mrenclave": hex::encode(sigstruct.enclavehash),
                "mrsigner": hex::encode(enclave::mrsigner(sigstruct)),
                "product_id": sigstruct.isvprodid,
                "svn": sigstruct.isvsvn,
            }),
            Self::UnsignedEnclave(mrenclave) => json!({"mrenclave": hex::encode(mrenclave)}),
        }
    }
}
