//! `nestedsgx run`

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use nestedsgx_vm::{
    Ending, Host, Label, Machine, Network, Outcome, Publish, Reach, Run, SimOption, parse_size,
};

use crate::log::note;

// The statuses of `timeout` and `env`.
const TIMED_OUT: u8 = 124;
const FAILED: u8 = 125;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

const TESTING: &str = "For testing the platform";

#[derive(clap::Args)]
pub struct Args {
    /// Virtual CPUs, which take turns on one thread [default: the host's cores, up to 4, in parallel]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64))]
    cpus: Option<u8>,
    /// Give each vCPU a thread of the host
    #[arg(long, conflicts_with = "no_firmware")]
    parallel: bool,
    /// Memory of the machine, the EPC included [default: half of the host's, from 1G to 16G]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// Memory set aside for enclaves [default: half of the memory above 1G, and at least 64M]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    epc: Option<u64>,
    /// Let writes under this folder reach the host, as in the working directory, home and /tmp
    #[arg(long, value_name = "DIR")]
    share: Vec<PathBuf>,
    /// Make a TCP port of the guest reachable, on 127.0.0.1 unless ADDRESS is given
    #[arg(long, value_name = "[[ADDRESS:]HOST_PORT:]PORT")]
    publish: Vec<Publish>,
    /// Let the program call this TCP server, by its name or on 127.0.0.1
    #[arg(long, value_name = "[GUEST_PORT:]HOST:PORT")]
    reach: Vec<Reach>,
    /// Join your other runs that name this private network
    #[arg(long, value_name = "NETWORK")]
    network: Option<Label>,
    /// The machine's name on that network [default: node1, node2, ...]
    #[arg(long, value_name = "NAME", requires = "network")]
    name: Option<Label>,
    /// Write the simulator's counts here, as JSON
    #[arg(long, value_name = "FILE")]
    stats: Option<PathBuf>,
    /// Count the instructions of the firmware, enclaves and the guest. With several vCPUs,
    /// the counts are upper bounds
    #[arg(long, conflicts_with = "no_firmware")]
    count_instructions: bool,
    /// Stop after this long, boot included, with status 124 (0: never)
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Give up on a guest that shows no sign of life for this long, or 30 times that with
    /// --count-instructions (0: never)
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = seconds)]
    watchdog: Duration,
    /// Show the logs of the simulator, the firmware and the kernel on stderr
    #[arg(short, long)]
    verbose: bool,
    /// Boot in full, and neither take nor use a snapshot
    #[arg(long)]
    cold_boot: bool,
    #[command(flatten)]
    keys: crate::run_keys::Args,
    /// Launch this firmware in place of the installed svsm.igvm
    #[arg(long, value_name = "FILE", help_heading = TESTING)]
    igvm: Option<PathBuf>,
    /// Set an option of the simulator, to a text or to the bytes of @FILE
    #[arg(long, value_name = "NAME=VALUE", help_heading = TESTING)]
    sim: Vec<SimOption>,
    /// Add to the command line of the guest's kernel
    #[arg(long, value_name = "ARG", help_heading = TESTING)]
    kernel_arg: Vec<String>,
    /// Add to QEMU's command line
    #[arg(long, value_name = "ARG", allow_hyphen_values = true, help_heading = TESTING)]
    qemu_arg: Vec<OsString>,
    /// Boot an ordinary VM, without SEV-SNP, the firmware or enclaves
    #[arg(long, conflicts_with_all = ["epc", "state", "stats", "igvm", "sim", "policy", "id_block", "cpusvn"], help_heading = TESTING)]
    no_firmware: bool,
    /// The program and its arguments [default: $SHELL]
    #[arg(value_name = "PROGRAM", trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Zero means no limit, as it does for `timeout`.
fn seconds(text: &str) -> Result<Duration> {
    let limit = Duration::try_from_secs_f64(text.parse()?)?;
    Ok(if limit.is_zero() {
        Duration::MAX
    } else {
        limit
    })
}

fn request(mut args: Args) -> Result<Run> {
    if args.parallel {
        args.sim.push("parallel=on".parse()?);
    }
    if args.count_instructions {
        args.sim.push("count-instructions=on".parse()?);
    }
    let mut run = Run {
        machine: Machine {
            cpus: 0,
            memory: 0,
            epc: 0,
            guest_state: None,
            shared: args.share,
            published: args.publish,
            reached: args.reach,
            network: args.network.map(|name| Network {
                name,
                machine: args.name,
            }),
            sim_options: args.sim,
            firmware_files: Vec::new(),
            keys: Default::default(),
            igvm: args.igvm,
            has_firmware: !args.no_firmware,
            kernel_arguments: args.kernel_arg,
            qemu_arguments: args.qemu_arg,
        },
        command: args.command,
        stats: args.stats,
        timeout: args.timeout,
        watchdog: args.watchdog,
        verbose: args.verbose,
        cold_boot: args.cold_boot,
    };
    let machine = &mut run.machine;
    // Each boot of a machine for testing is a full one, and some cost time for every page.
    let host = match machine.is_standard() {
        true => Host::this(),
        false => Host::SMALLEST,
    };
    (machine.memory, machine.epc) = host.memory_and_epc(args.memory, args.epc);
    machine.cpus = args.cpus.unwrap_or(host.default_cpus());
    if args.cpus.is_none() && machine.cpus > 1 {
        machine.sim_options.push("parallel=on".parse()?);
    }
    args.keys.apply(&mut run.machine)?;
    Ok(run)
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    if args.command.is_empty() {
        let shell = std::env::var_os("SHELL").filter(|shell| !shell.is_empty());
        args.command.push(shell.unwrap_or("/bin/sh".into()));
    }
    let program = PathBuf::from(&args.command[0]);
    let limit = args.timeout.unwrap_or_default().as_secs_f64();
    let (status, message) = match request(args).and_then(|run| nestedsgx_vm::run(&run, note)) {
        Ok(Outcome::Ended(Ending::Exited(status))) => return Ok(status.into()),
        Ok(Outcome::Ended(Ending::Signalled(signal))) => {
            nestedsgx_vm::die_by_signal(signal);
            return Ok((128 | signal as u8).into());
        }
        Ok(Outcome::Ended(Ending::NotStarted(errno))) => {
            let error = io::Error::from_raw_os_error(errno);
            let status = if error.kind() == ErrorKind::NotFound {
                NOT_FOUND
            } else {
                NOT_EXECUTABLE
            };
            (status, format!("cannot run {}: {error}", program.display()))
        }
        Ok(Outcome::TimedOut) => (TIMED_OUT, format!("timed out after {limit} s (--timeout)")),
        Err(error) => (FAILED, format!("{error:#}")),
    };
    note(&message);
    Ok(status.into())
}
