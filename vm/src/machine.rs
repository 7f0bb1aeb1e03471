//! The machine that the user asks for.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use nestedsgx_amd_sp::Settings;

use crate::{Network, Reach};

pub(crate) const MIB: u64 = 1 << 20;
/// What the firmware, Linux and its bounce buffers need beside the EPC.
const LEAST_GUEST_MEMORY: u64 = 384 * MIB;

// The options of the simulator that need QEMU's help.
const COUNT_INSTRUCTIONS: &str = "count-instructions";
pub(crate) const PARALLEL: &str = "parallel";

pub struct Machine {
    pub cpus: u8,
    /// In bytes, the EPC included.
    pub memory: u64,
    pub epc: u64,
    /// The host's folder that the guest has as its state folder, where it keeps the fleet record.
    /// Without one, that folder is in the guest's memory.
    pub guest_state: Option<PathBuf>,
    /// Folders that are the host's, beside the working directory, home and the temporary ones.
    pub shared: Vec<PathBuf>,
    pub published: Vec<Publish>,
    pub reached: Vec<Reach>,
    pub network: Option<Network>,
    /// Where names repeat, the last one counts.
    pub sim_options: Vec<SimOption>,
    /// Files for the firmware, by their name under `opt/org.nestedsgx/`.
    pub firmware_files: Vec<(&'static str, Vec<u8>)>,
    pub keys: nestedsgx_init::Keys,
    /// An IGVM file in place of the installed one.
    pub igvm: Option<PathBuf>,
    /// If false, Linux boots straight on QEMU, with no simulator, firmware or driver.
    pub has_firmware: bool,
    pub kernel_arguments: Vec<String>,
    pub qemu_arguments: Vec<std::ffi::OsString>,
}

impl Machine {
    /// Reads a switch as the simulator does.
    fn is_on(&self, name: &str) -> bool {
        let mut options = self.sim_options.iter();
        options.rfind(|it| it.name == name).is_some_and(|option| {
            let text = String::from_utf8_lossy(&option.value);
            let text = text.trim_start_matches('\u{feff}').trim();
            text.eq_ignore_ascii_case("on")
        })
    }

    pub(crate) fn is_parallel(&self) -> bool {
        self.is_on(PARALLEL)
    }

    pub(crate) fn counts_instructions(&self) -> bool {
        self.is_on(COUNT_INSTRUCTIONS)
    }

    /// Whether the firmware, Linux, QEMU and the simulated host are as they are installed. The
    /// AMD-SP's settings may differ.
    pub fn is_standard(&self) -> bool {
        let is_usual = |option: &SimOption| {
            Settings::NAMES.contains(&&option.name[..])
                || (option.name == PARALLEL && option.value == b"on")
        };
        self.has_firmware
            && self.igvm.is_none()
            && self.kernel_arguments.is_empty()
            && self.qemu_arguments.is_empty()
            && self.sim_options.iter().all(is_usual)
    }

    pub(crate) fn check(&self) -> Result<()> {
        let (memory, epc, least) = (self.memory / MIB, self.epc / MIB, LEAST_GUEST_MEMORY / MIB);
        ensure!(
            self.memory.saturating_sub(self.epc) >= LEAST_GUEST_MEMORY,
            "an EPC of {epc} MiB does not fit in {memory} MiB of memory, of which Linux and the \
             firmware need {least} MiB: lower --epc, or give --memory {}M or more",
            epc + least
        );
        // Once the guest used it all, the host's kernel would kill something.
        let host = rustix::system::sysinfo();
        let host = (host.totalram + host.totalswap) * u64::from(host.mem_unit) / MIB;
        ensure!(
            memory <= host,
            "--memory is {memory} MiB, but this host has only {host} MiB"
        );
        crate::reach::check(self)
    }
}

/// Reads a size such as `512M` or `2GiB`. Every unit is a power of 1024.
pub fn parse_size(text: &str) -> Result<u64> {
    let size = parse_size::Config::new().with_binary().parse_size(text);
    match size {
        Ok(size) if size > 0 && size % MIB == 0 => Ok(size),
        _ => bail!("give a whole number of MiB with its unit, such as 512M or 2G"),
    }
}

pub(crate) fn parse_port(text: &str) -> Result<u16> {
    text.parse()
        .map(NonZeroU16::get)
        .with_context(|| format!("{text:?} is not a port from 1 to 65535"))
}

/// A TCP port of the guest, and where the host listens for it.
#[derive(Clone, Debug, PartialEq)]
pub struct Publish {
    pub host: SocketAddrV4,
    pub guest_port: u16,
}

impl FromStr for Publish {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (address, host, guest) = match text.split(':').collect::<Vec<_>>()[..] {
            [both] => (Ipv4Addr::LOCALHOST, both, both),
            [host, guest] => (Ipv4Addr::LOCALHOST, host, guest),
            [address, host, guest] => (address.parse()?, host, guest),
            _ => bail!("give PORT, HOST_PORT:PORT or IPV4_ADDRESS:HOST_PORT:PORT"),
        };
        Ok(Self {
            host: SocketAddrV4::new(address, parse_port(host)?),
            guest_port: parse_port(guest)?,
        })
    }
}

/// The simulator's fw_cfg file `opt/snp-sim/NAME`.
#[derive(Clone, Debug, PartialEq)]
pub struct SimOption {
    pub name: String,
    pub value: Vec<u8>,
}

impl FromStr for SimOption {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        // fw_cfg has 55 bytes for a path.
        const LONGEST_NAME: usize = 55 - "opt/snp-sim/".len();
        let (name, value) = text
            .split_once('=')
            .context("give NAME=VALUE or NAME=@FILE")?;
        ensure!(
            (1..=LONGEST_NAME).contains(&name.len())
                && name
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)),
            "a name has 1 to {LONGEST_NAME} letters, digits, '-' and '_'"
        );
        let value = match value.strip_prefix('@') {
            Some(path) => read_option_file(path)
                .map_err(|error| anyhow::anyhow!("cannot read {path}: {error}"))?,
            None => value.into(),
        };
        Ok(Self {
            name: name.into(),
            value,
        })
    }
}

fn read_option_file(path: &str) -> Result<Vec<u8>> {
    use std::io::Read;
    let mut value = Vec::new();
    std::fs::File::open(path)?
        .take(MIB + 1)
        .read_to_end(&mut value)?;
    ensure!(value.len() as u64 <= MIB, "it is larger than 1 MiB");
    Ok(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_however_they_are_spelt() {
        for text in ["1536M", "1536m", "1536MB", "1536 MiB", "1.5G", "1610612736"] {
            assert_eq!(parse_size(text).unwrap(), 1536 << 20, "{text}");
        }
    }

    #[test]
    fn a_size_that_is_no_whole_mib_is_refused() {
        for text in ["", "0", "512", "4K", "-1G", "lots", "99999999999T"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn ports_are_published_on_loopback_unless_an_address_is_given() {
        for (text, host, guest_port) in [
            ("80", "127.0.0.1:80", 80),
            ("8080:80", "127.0.0.1:8080", 80),
            ("127.0.0.2:1:2", "127.0.0.2:1", 2),
        ] {
            let host = host.parse().unwrap();
            assert_eq!(
                text.parse::<Publish>().unwrap(),
                Publish { host, guest_port }
            );
        }
        for text in ["", "0", "65536", "80,restrict=off", "a:1:2", "1:2:3:4"] {
            assert!(text.parse::<Publish>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_sim_name_cannot_become_a_qemu_option() {
        assert_eq!("tcb=1,2=3".parse::<SimOption>().unwrap().value, b"1,2=3");
        for text in ["tcb", "=1", "a,file=x", "../kernel=x", "tcb=@/dev/zero"] {
            assert!(text.parse::<SimOption>().is_err(), "{text}");
        }
    }
}
