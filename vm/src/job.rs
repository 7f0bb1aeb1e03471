//! Describes our own process, so that the program starts in the same environment.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};
use nestedsgx_init::{COMMAND_DIR, Job, Sink, Start, send};
use rustix::fs::{Mode, fstat};
use rustix::process::{Resource, getrlimit, umask};
use rustix::rand::{GetRandomFlags, getrandom};
use rustix::stdio::{stderr, stdout};

use crate::files::Places;
use crate::switch::Member;
use crate::{Installation, Machine, Reach, terminal};

fn sink(stream: BorrowedFd) -> Sink {
    terminal::size(stream).map_or(Sink::Pipe, Sink::Terminal)
}

fn environment() -> Vec<(OsString, OsString)> {
    let mut variables: Vec<_> = std::env::vars_os().collect();
    if let Some((_, path)) = variables.iter_mut().find(|(name, _)| name == "PATH") {
        let has_command = std::env::split_paths(path).any(|entry| entry == Path::new(COMMAND_DIR));
        if !has_command {
            path.push(format!(":{COMMAND_DIR}"));
        }
    } else {
        variables.push(("PATH".into(), format!("{COMMAND_DIR}:/usr/bin:/bin").into()));
    }
    variables
}

pub fn describe(
    installation: &Installation,
    machine: &Machine,
    member: Option<&Member>,
    command: &[OsString],
) -> Result<(Job, Places)> {
    let (program, arguments) = command.split_first().context("no program to run")?;
    let directory = std::env::current_dir().context("cannot find the working directory")?;
    let identity = |stream| fstat(stream).map(|status| (status.st_dev, status.st_ino));
    let mask = umask(Mode::empty());
    umask(mask);
    let open_files = getrlimit(Resource::Nofile);
    let aesm = installation.directory.join("nestedsgx-aesm");
    let places = Places::choose(machine, &directory)?;
    let job = Job {
        program: program.clone(),
        arguments: arguments.to_vec(),
        environment: environment(),
        shares: places.mounts().into_iter().map(|it| it.1.into()).collect(),
        directory: directory.into(),
        hostname: match member {
            Some(member) => member.name.clone().into(),
            None => OsStr::from_bytes(rustix::system::uname().nodename().to_bytes()).into(),
        },
        umask: mask.as_raw_mode(),
        open_files: (open_files.current, open_files.maximum),
        terminal: terminal::modes(),
        stdout: sink(stdout()),
        stderr: (identity(stdout())? != identity(stderr())?).then(|| sink(stderr())),
        module_directory: installation.directory.join("modules").into(),
        command: installation.command.clone().into(),
        aesm: aesm.exists().then(|| aesm.into()),
        keys: machine.has_firmware.then(|| machine.keys.clone()),
        is_published: !machine.published.is_empty(),
        card: member.map(Member::card),
        reached: machine.reached.iter().map(Reach::in_guest).collect(),
    };
    Ok((job, places))
}

/// Sends the job when init asks for it, so that the time in it is right.
pub fn hand_over(job: Job, mut port: UnixStream) -> Result<()> {
    port.read_exact(&mut [0])?;
    let mut seed = [0; 32];
    getrandom(&mut seed, GetRandomFlags::empty())?;
    let time = SystemTime::UNIX_EPOCH.elapsed()?;
    send(&port, &Start { job, time, seed })?;
    // Closing the socket would make QEMU drop what the guest has not yet taken.
    port.read_to_end(&mut Vec::new())?;
    Ok(())
}
