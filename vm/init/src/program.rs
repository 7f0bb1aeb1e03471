//! The program's life, and its standard streams.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use nestedsgx_init::{CHUNK, Ending, Job, Modes, Port, Sink, Size, ToHost, chunks, send_chunk};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::fs::Mode;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{
    Pid, Resource, Rlimit, WaitOptions, ioctl_tiocsctty, setrlimit, setsid, umask, wait,
};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{OptionalActions, Winsize, tcgetattr, tcsetattr, tcsetwinsize};

use crate::open_port;

/// How long killed processes have to end. One that is stuck in a driver never does.
const DYING: Duration = Duration::from_secs(20);

static PROGRAM: OnceLock<Pid> = OnceLock::new();
/// Our end of the program's controlling terminal.
static TERMINAL: OnceLock<OwnedFd> = OnceLock::new();
/// By port number: whether the host has lost that stream's reader.
static CLOSED: [AtomicBool; 5] = [const { AtomicBool::new(false) }; 5];

fn kill(target: libc::pid_t, signal: i32) {
    // SAFETY: `kill` touches no memory. It fails only if its target is already gone.
    unsafe { libc::kill(target, signal) };
}

/// Signals the program. Those that end a job go to its process group, as a terminal's do.
pub fn signal(signal: i32) {
    if let Some(pid) = PROGRAM.get().map(|pid| pid.as_raw_nonzero().get()) {
        let is_private = matches!(signal, libc::SIGUSR1 | libc::SIGUSR2);
        kill(if is_private { pid } else { -pid }, signal);
    }
}

/// Makes the program's writes to this stream fail, as they do on a pipe without a reader.
pub fn close(port: Port) {
    CLOSED[port as usize].store(true, Ordering::Relaxed);
}

fn set_size(terminal: &OwnedFd, size: Size) -> rustix::io::Result<()> {
    let size = Winsize {
        ws_row: size.rows,
        ws_col: size.columns,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    tcsetwinsize(terminal, size)
}

pub fn resize(size: Size) {
    // This fails only if the terminal has been hung up.
    let _ = TERMINAL.get().map(|terminal| set_size(terminal, size));
}

/// Our end and the program's.
fn open_sink(sink: Sink, modes: Option<Modes>) -> Result<(OwnedFd, OwnedFd)> {
    let Sink::Terminal(size) = sink else {
        return Ok(pipe_with(PipeFlags::CLOEXEC)?);
    };
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = openpt(flags)?;
    unlockpt(&ours)?;
    let theirs = ioctl_tiocgptpeer(&ours, flags)?;
    let mut settings = tcgetattr(&theirs)?;
    match modes {
        Some(modes) => {
            modes.apply(&mut settings);
            let _ = TERMINAL.set(ours.try_clone()?);
        }
        // The host's terminal does the line discipline.
        None => settings.make_raw(),
    }
    tcsetattr(&theirs, OptionalActions::Now, &settings)?;
    set_size(&theirs, size)?;
    Ok((ours, theirs))
}

/// Sends a stream to the host, up to its end or until it is empty after `over` is set.
fn forward(mut source: File, port: &File, closed: &AtomicBool, over: &OwnedFd) -> Result<()> {
    let mut buffer = vec![0; CHUNK];
    while !closed.load(Ordering::Relaxed) {
        let mut fds = [
            PollFd::new(over, PollFlags::IN),
            PollFd::new(&source, PollFlags::IN),
        ];
        rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
        if fds[1].revents().is_empty() {
            break;
        }
        match source.read(&mut buffer) {
            // A terminal ends with EIO.
            Ok(0) | Err(_) => break,
            Ok(length) => send_chunk(port, &buffer[..length])?,
        }
    }
    Ok(send_chunk(port, &[])?)
}

fn connect_output(port: Port, sink: Sink, modes: Option<Modes>, over: &OwnedFd) -> Result<OwnedFd> {
    let (ours, theirs) = open_sink(sink, modes)?;
    let (file, over) = (open_port(port)?, over.try_clone()?);
    thread::spawn(move || {
        if let Err(error) = forward(ours.into(), &file, &CLOSED[port as usize], &over) {
            // The host would wait for this stream for ever, but it does notice a panic.
            eprintln!("init: cannot forward {port:?}: {error}");
            std::process::exit(1);
        }
        // Closing a port discards what the host has not yet taken from it.
        std::mem::forget(file);
    });
    Ok(theirs)
}

fn connect_input(stdout: &OwnedFd) -> Result<Stdio> {
    let (theirs, ours) = match TERMINAL.get() {
        Some(terminal) => (stdout.try_clone()?, terminal.try_clone()?),
        None => pipe_with(PipeFlags::CLOEXEC)?,
    };
    let (port, mut ours) = (open_port(Port::Stdin)?, File::from(ours));
    thread::spawn(move || chunks(port).try_for_each(|data| ours.write_all(&data)));
    Ok(theirs.into())
}

fn command(job: &Job, over: &OwnedFd) -> Result<Command> {
    let stdout = connect_output(Port::Stdout, job.stdout, job.terminal, over)?;
    let stderr = match job.stderr {
        Some(sink) => connect_output(Port::Stderr, sink, None, over)?,
        None => stdout.try_clone()?,
    };
    let mut command = Command::new(&job.program);
    command
        .args(&job.arguments)
        .env_clear()
        .envs(job.environment.iter().cloned());
    command
        .stdin(connect_input(&stdout)?)
        .stdout(stdout)
        .stderr(stderr);
    let mask = Mode::from_raw_mode(job.umask);
    let (current, maximum) = job.open_files;
    let has_terminal = TERMINAL.get().is_some();
    // SAFETY: the closure makes only system calls, which is safe after `fork`.
    unsafe {
        command.pre_exec(move || {
            setsid()?;
            if has_terminal {
                ioctl_tiocsctty(rustix::stdio::stdin())?;
            }
            umask(mask);
            // A limit above this kernel's ceiling leaves the default in place.
            let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
            Ok(())
        })
    };
    Ok(command)
}

/// Reaps orphans until the program itself ends.
fn wait_for(program: Pid) -> Result<Ending> {
    loop {
        match rustix::io::retry_on_intr(|| wait(WaitOptions::empty()))? {
            Some((pid, status)) if pid == program => {
                return Ok(match status.terminating_signal() {
                    Some(signal) => Ending::Signalled(signal),
                    None => Ending::Exited(status.exit_status().unwrap_or(1) as u8),
                });
            }
            _ => {}
        }
    }
}

/// Kills every process, and waits until they are gone: only then are their mappings written back.
fn kill_all() {
    kill(-1, libc::SIGKILL);
    let start = Instant::now();
    while start.elapsed() < DYING {
        match wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            Ok(None) => thread::sleep(Duration::from_millis(5)),
            Err(_) => break,
        }
    }
}

/// Runs the program to its end. What it leaves running is killed.
pub fn run(job: &Job, report: &dyn Fn(ToHost)) -> Result<Ending> {
    let over = eventfd(0, EventfdFlags::CLOEXEC)?;
    let child = command(job, &over)?.spawn();
    let ending = match child {
        Ok(child) => {
            let pid = *PROGRAM.get_or_init(|| Pid::from_child(&child));
            report(ToHost::Started);
            wait_for(pid)?
        }
        Err(error) => Ending::NotStarted(error.raw_os_error().ok_or(error)?),
    };
    report(ToHost::Finishing);
    kill_all();
    rustix::io::write(&over, &1u64.to_ne_bytes())?;
    rustix::fs::sync();
    Ok(ending)
}
