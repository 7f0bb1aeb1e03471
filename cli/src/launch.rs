//! `nestedsgx launch`: start a VM on an SEV-SNP host, or print the command that would.

use std::io::{Write, stdout};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail, ensure};
use nestedsgx_attest::input;
use nestedsgx_attest_core::policy::Policy;
use nestedsgx_attest_tools::output;
use nestedsgx_deploy::firmware::Firmware;
use nestedsgx_deploy::launch::Launch;
use nestedsgx_vm::{Installation, Publish, doctor, parse_size};
use serde_json::json;

use crate::input::read_binary;

const KEYS: &str = "Keys (see docs/sealing.md)";
const HOST: &str = "Host (see docs/hardware.md)";

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("additions").multiple(true))]
pub struct Args {
    /// The guest's kernel: a bzImage of Linux 6.11 or later
    #[arg(long, value_name = "FILE", required_unless_present_any = ["ovmf", "igvm"])]
    kernel: Option<PathBuf>,
    /// That kernel's initial RAM disk
    #[arg(long, value_name = "FILE", requires = "kernel")]
    initrd: Option<PathBuf>,
    /// Add to the command line of the guest's kernel, such as root=/dev/vda1
    #[arg(
        long,
        value_name = "ARG",
        allow_hyphen_values = true,
        requires = "kernel"
    )]
    kernel_arg: Vec<String>,
    /// Boot the first disk through this OVMF.fd, of edk2-stable202605 or later. It is not measured
    #[arg(long, value_name = "FILE", group = "additions", conflicts_with_all = ["kernel", "initrd", "kernel_arg"])]
    ovmf: Option<PathBuf>,
    /// A disk: qcow2 if its name ends in .qcow2, and otherwise raw. The first is /dev/vda
    #[arg(long, value_name = "FILE")]
    disk: Vec<PathBuf>,
    /// Virtual CPUs
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=248))]
    cpus: u8,
    /// Memory of the machine, the EPC included
    #[arg(long, value_name = "SIZE", default_value = "2G", value_parser = parse_size)]
    memory: u64,
    /// Memory set aside for enclaves
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = parse_size)]
    epc: u64,
    /// Make a TCP port of the guest reachable, on 127.0.0.1 unless ADDRESS is given
    #[arg(long, value_name = "[[ADDRESS:]HOST_PORT:]PORT")]
    publish: Vec<Publish>,
    /// Leave out the network card, as when --qemu-arg gives another
    #[arg(long, conflicts_with = "publish")]
    no_network: bool,
    /// Print the command for a shell, and start nothing
    #[arg(long, group = "printing")]
    print: bool,
    /// Print the command and the launch measurement as JSON, and start nothing
    #[arg(long, group = "printing")]
    json: bool,
    /// Launch for the owner of this signed policy. The guest must still load it
    #[arg(long, value_name = "FILE", help_heading = KEYS)]
    policy: Option<PathBuf>,
    /// Launch for this owner, as `nestedsgx policy owner` prints it
    #[arg(long, value_name = "HEX", value_parser = input::hex_array::<32>, conflicts_with = "policy", help_heading = KEYS)]
    owner: Option<[u8; 32]>,
    /// Launch with this signed ID block, so that sealed data outlives a firmware upgrade
    #[arg(long, value_name = "FILE", group = "additions", help_heading = KEYS)]
    id_block: Option<PathBuf>,
    /// Write the firmware with the ID block and OVMF in it here, for a printed command to name
    #[arg(long, value_name = "FILE", requires = "additions", help_heading = KEYS)]
    write_igvm: Option<PathBuf>,
    /// The version that enclaves seal to. `nestedsgx doctor` in the guest proposes one
    #[arg(long, value_name = "HEX", value_parser = input::hex_array::<16>, help_heading = KEYS)]
    cpusvn: Option<[u8; 16]>,
    /// COCONUT's QEMU
    #[arg(long, value_name = "PROGRAM", default_value = doctor::QEMU, help_heading = HOST)]
    qemu: String,
    /// Add to QEMU's command line, as it is
    #[arg(long, value_name = "ARG", allow_hyphen_values = true, help_heading = HOST)]
    qemu_arg: Vec<String>,
    /// QEMU's model of the processor
    #[arg(long, value_name = "MODEL", default_value = "EPYC-v4", help_heading = HOST)]
    cpu_model: String,
    /// The level at which Linux runs, and to which devices send their interrupts
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=3), help_heading = HOST)]
    guest_vmpl: u8,
    /// Launch this firmware in place of the installed svsm.igvm
    #[arg(long, value_name = "FILE", help_heading = HOST)]
    igvm: Option<PathBuf>,
}

impl Args {
    fn prints(&self) -> bool {
        self.print || self.json
    }

    fn host_data(&self) -> Result<Option<[u8; 32]>> {
        let Some(path) = &self.policy else {
            return Ok(self.owner);
        };
        let bytes = read_binary(path, "policy sign")?;
        let policy = Policy::of_any_owner(&bytes)
            .context("--policy needs a file from `nestedsgx policy sign`")?;
        Ok(Some(policy.owner()))
    }

    /// The firmware, and where QEMU will find it.
    fn firmware(&self) -> Result<(Firmware, PathBuf)> {
        let path = match &self.igvm {
            Some(path) => path.clone(),
            None => Installation::locate()?.directory.join("svsm.igvm"),
        };
        let mut firmware = Firmware::read(&path)?;
        match &self.ovmf {
            Some(ovmf) => firmware.set_ovmf(ovmf)?,
            None => ensure!(
                self.kernel.is_some() || firmware.has_ovmf()?,
                "{} has no OVMF in it: give --kernel or --ovmf",
                path.display()
            ),
        }
        let addition = match &self.id_block {
            Some(id_block) => {
                firmware.set_id_block(&read_binary(id_block, "measure --id-block")?)?;
                "an ID block"
            }
            None if self.ovmf.is_some() => "OVMF",
            None => return Ok((firmware, path)),
        };
        let changed = match &self.write_igvm {
            Some(changed) => {
                let inputs = [
                    &self.id_block,
                    &self.ovmf,
                    &self.kernel,
                    &self.initrd,
                    &self.policy,
                ];
                let inputs = inputs.into_iter().flatten().chain([&path]);
                let inputs: Vec<&Path> = inputs.chain(&self.disk).map(AsRef::as_ref).collect();
                output::write(changed, firmware.bytes(), &inputs)?;
                changed.clone()
            }
            None if self.prints() => bail!(
                "QEMU takes {addition} only inside the firmware's file: add --write-igvm FILE"
            ),
            None => firmware.keep_in_memory()?,
        };
        Ok((firmware, changed))
    }
}

/// One option to a line.
fn for_shell(command: &[String]) -> Result<String> {
    let mut text = String::new();
    for word in command {
        text += match (text.is_empty(), word.starts_with('-')) {
            (true, _) => "",
            (false, true) => " \\\n    ",
            (false, false) => " ",
        };
        text += &shlex::try_quote(word)?;
    }
    Ok(text)
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut launch = Launch::default();
    launch.host_data = args.host_data()?;
    let (firmware, igvm) = args.firmware()?;
    launch.igvm = igvm;
    launch.guest_policy = firmware.launch().guest_policy;
    launch.cpusvn = args.cpusvn;
    launch.guest_vmpl = args.guest_vmpl;
    launch.cpu_model = args.cpu_model;
    launch.cpus = args.cpus;
    launch.memory = args.memory;
    launch.epc = args.epc;
    launch.boots_from_disk = args.kernel.is_none();
    launch.kernel = args.kernel.unwrap_or_default();
    launch.initrd = args.initrd;
    launch.kernel_arguments = args.kernel_arg;
    launch.disks = args.disk;
    launch.has_network = !args.no_network;
    launch.published = args.publish;
    let command = [vec![args.qemu], launch.arguments()?, args.qemu_arg].concat();

    if args.cpusvn.is_none() {
        crate::log::note(
            "without --cpusvn, sealed data is not bound to the host's TCB; \
             `nestedsgx doctor` in the guest proposes a value",
        );
    }
    if args.json {
        let measurement = hex::encode(firmware.launch().measurement);
        let report = json!({ "version": 1, "command": command, "measurement": measurement });
        writeln!(stdout(), "{report:#}")?;
    } else if args.print {
        writeln!(stdout(), "{}", for_shell(&command)?)?;
    } else {
        for check in doctor::snp_qemu(&command[0]) {
            if let Some(cure) = check.cure {
                bail!("{}; {cure}", check.detail);
            }
        }
        let error = Command::new(&command[0]).args(&command[1..]).exec();
        bail!("cannot start {}: {error}", command[0]);
    }
    Ok(ExitCode::SUCCESS)
}
