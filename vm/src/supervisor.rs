//! One run, from QEMU's start to its end. Threads turn every channel into events for one loop,
//! which never blocks on anything else, so that a signal or a time limit is always acted on.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use nestedsgx_files::{Event as FileEvent, Server};
use nestedsgx_init::{Ending, Port, ToGuest, ToHost, messages, send};
use rustix::fs::Access;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use rustix::stdio::{stderr, stdout};
use signal_hook::consts::{SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use crate::files::Places;
use crate::logs::{self, Logs, Source};
use crate::qemu::{self, Channels, Qemu};
use crate::{Installation, Machine, files, initramfs, job, streams};

const TICK: Duration = Duration::from_millis(250);
/// How long a program has to end after a signal, before it is killed.
const GRACE: Duration = Duration::from_secs(5);
const BOOT_TIME_PER_GIB: Duration = Duration::from_secs(20);

pub struct Run {
    pub machine: Machine,
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// Where to write the simulator's counts.
    pub stats: Option<PathBuf>,
    /// The limit for the whole run, boot included.
    pub timeout: Option<Duration>,
    /// A guest that gives no sign of life for this long is taken for hung.
    pub watchdog: Duration,
    /// Whether to copy the machine's logs to stderr.
    pub verbose: bool,
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    /// The program ended, or a signal to us ended the run.
    Ended(Ending),
    TimedOut,
}

enum Event {
    Guest(ToHost),
    Files(FileEvent),
    Signal(i32),
    WriteFailed(Port, io::Error),
    OutputEnded,
    QemuEnded,
}

/// Why we are ending the run ourselves.
enum Stop {
    Signal(i32),
    Timeout,
    Failure(anyhow::Error),
}

struct Supervisor<'a> {
    run: &'a Run,
    qemu: Qemu,
    control: UnixStream,
    places: Places,
    file_server: Server,
    /// Whether the guest has yet to answer [`ToGuest::Waiting`].
    is_asked: bool,
    /// What to tell the user once the program's output is over.
    notices: Vec<String>,
    has_write_failed: bool,
    has_started: bool,
    /// Whether the guest is saving the files of a program that has ended.
    is_finishing: bool,
    has_killed: bool,
    has_qemu_ended: bool,
    open_outputs: usize,
    ending: Option<Ending>,
    lost_data: Option<anyhow::Error>,
    /// With the time at which the grace is over.
    stop: Option<(Stop, Instant)>,
}

impl Supervisor<'_> {
    fn tell(&self, message: ToGuest) {
        // If QEMU is gone, an event says so.
        let _ = send(&self.control, &message);
    }

    /// Passes `signal` on if the program can get it. Otherwise, or the second time, stops at once.
    fn stop(&mut self, reason: Stop, signal: Option<i32>) {
        let mut deadline = Instant::now();
        // `timeout` and some shells send one signal to us and again to our group.
        let is_echo = self
            .stop
            .as_ref()
            .is_some_and(|(_, end)| *end + TICK > deadline + GRACE);
        if is_echo {
            return;
        }
        if let (Some(signal), true, None) = (signal, self.has_started, &self.stop) {
            self.tell(ToGuest::Signal(signal));
            self.has_killed = signal == SIGKILL;
            deadline += GRACE;
        } else if self.has_killed {
            // The user will not wait for the files.
            self.is_finishing = false;
        }
        self.stop = Some((
            self.stop.take().map_or(reason, |(first, _)| first),
            deadline,
        ));
    }

    /// Whether to go on when the grace is over. Switching off at once would lose the files that
    /// are in the guest's memory, so the program is killed first and they are saved.
    fn waits_for_files(&mut self) -> bool {
        let (Some((Stop::Signal(_) | Stop::Timeout, deadline)), true, None) =
            (&mut self.stop, self.has_started, &self.ending)
        else {
            return false;
        };
        if self.has_killed {
            return self.is_finishing;
        }
        *deadline = Instant::now() + GRACE;
        self.has_killed = true;
        self.tell(ToGuest::Signal(SIGKILL));
        true
    }

    fn handle_files(&mut self, event: FileEvent) {
        match event {
            FileEvent::WriteFailed {
                path,
                error,
                is_unnoticed,
            } => {
                let cause = format!("the host could not write to {path:?}: {error}");
                if is_unnoticed {
                    self.lost_data = Some(anyhow!("{cause}; changes to its mapping are lost"));
                } else if !std::mem::replace(&mut self.has_write_failed, true) {
                    self.notices.push(cause);
                }
            }
            // One question at a time, or a guest that hangs would block us.
            FileEvent::Waiting(requests) => {
                if !std::mem::replace(&mut self.is_asked, true) {
                    self.tell(ToGuest::Waiting(requests));
                }
            }
            FileEvent::Stopped(_) if self.is_complete() => {}
            FileEvent::Stopped(cause) => {
                let cause = anyhow!("the file server stopped: {cause}");
                self.stop(Stop::Failure(cause), None)
            }
        }
    }

    fn handle(&mut self, event: Event) {
        let was_complete = self.is_complete();
        match event {
            Event::Guest(ToHost::Alive) => {}
            Event::Guest(ToHost::Started) => self.has_started = true,
            Event::Guest(ToHost::Interrupted(requests)) => {
                self.is_asked = false;
                (requests.into_iter()).for_each(|it| self.file_server.interrupt(it));
            }
            Event::Guest(ToHost::Finishing) => self.is_finishing = true,
            Event::Guest(ToHost::Saved(count, first)) => {
                let others = match count {
                    ..=1 => String::new(),
                    _ => format!(" and {} more", count - 1),
                };
                self.notices.push(format!(
                    "the program wrote {first:?}{others} outside the shared folders (see --share): \
                     saved in {}",
                    self.places.saved.display()
                ));
            }
            Event::Files(event) => self.handle_files(event),
            Event::Guest(ToHost::Ended(ending)) => self.ending = Some(ending),
            Event::Guest(ToHost::Failed(cause)) => {
                self.stop(Stop::Failure(anyhow!("in the guest: {cause}")), None)
            }
            Event::Signal(signal @ (SIGUSR1 | SIGUSR2)) if self.has_started => {
                self.tell(ToGuest::Signal(signal))
            }
            Event::Signal(signal) => self.stop(Stop::Signal(signal), Some(signal)),
            Event::WriteFailed(port, error) => {
                self.tell(ToGuest::Close(port));
                if error.kind() != ErrorKind::BrokenPipe {
                    self.lost_data = Some(anyhow!("cannot write the program's output: {error}"));
                }
            }
            Event::OutputEnded => self.open_outputs -= 1,
            Event::QemuEnded => self.has_qemu_ended = true,
        }
        if self.is_complete() && !was_complete {
            self.tell(ToGuest::PowerOff);
        }
    }

    /// The firmware clears all memory before Linux starts, so a large machine may boot for longer.
    fn patience(&self) -> Duration {
        let gibibytes = if self.has_started {
            1
        } else {
            self.run.machine.memory >> 30
        };
        let extra = BOOT_TIME_PER_GIB * gibibytes.saturating_sub(1) as u32;
        self.run.watchdog.saturating_add(extra)
    }

    fn is_complete(&self) -> bool {
        self.ending.is_some() && self.open_outputs == 0
    }

    /// Handles events until QEMU has ended and its output is delivered, or until we give up.
    fn watch(&mut self, events: &Receiver<Event>) {
        let start = Instant::now();
        // Counted in ticks, so that time for which we were suspended is not held against the guest.
        let (mut silence, mut last_tick) = (Duration::ZERO, start);
        while !(self.has_qemu_ended && self.open_outputs == 0) {
            if let Ok(event) = events.recv_timeout(TICK) {
                if matches!(event, Event::Guest(_)) && !self.is_complete() {
                    silence = Duration::ZERO;
                }
                self.handle(event);
            }
            if last_tick.elapsed() >= TICK {
                (silence, last_tick) = (silence + TICK, Instant::now());
            }
            match self.stop {
                Some((_, deadline)) if Instant::now() >= deadline => {
                    let goes_on = silence < self.patience() && self.waits_for_files();
                    if !goes_on {
                        return;
                    }
                }
                Some(_) => {}
                None if self
                    .run
                    .timeout
                    .is_some_and(|limit| start.elapsed() >= limit) =>
                {
                    self.stop(Stop::Timeout, Some(SIGKILL))
                }
                None if silence >= self.patience() && !self.has_qemu_ended => {
                    let when = if self.has_started {
                        "stopped responding"
                    } else {
                        "did not boot"
                    };
                    let cause = anyhow!(
                        "the guest {when}: no sign of life for {} s (see --watchdog)",
                        silence.as_secs()
                    );
                    self.stop(Stop::Failure(cause), None);
                }
                None => {}
            }
        }
    }

    fn conclude(mut self, logs: &Logs, notify: impl Fn(&str)) -> Result<Outcome> {
        self.notices.iter().for_each(|notice| notify(notice));
        for folder in self.places.missing() {
            notify(&format!(
                "the shared folder {folder:?} disappeared during the run"
            ));
        }
        let failure = match (
            self.stop.map(|(reason, _)| reason),
            self.ending,
            logs.fault(),
        ) {
            (Some(Stop::Timeout), ..) => return Ok(Outcome::TimedOut),
            (Some(Stop::Signal(signal)), ending, _) => {
                let ending =
                    ending.filter(|it| !self.has_killed || *it != Ending::Signalled(SIGKILL));
                return Ok(Outcome::Ended(ending.unwrap_or(Ending::Signalled(signal))));
            }
            (None, Some(ending), None) => {
                return self.lost_data.map_or(Ok(Outcome::Ended(ending)), Err);
            }
            (Some(Stop::Failure(cause)), _, None) => cause,
            _ => anyhow!(logs.cause_of_end(self.qemu.wait()?)),
        };
        if !self.run.verbose {
            logs.recent().for_each(show);
        }
        Err(failure)
    }
}

fn show(line: &str) {
    let _ = streams::write_all(stderr(), format!("{line}\n").as_bytes());
}

fn read_log(
    stream: UnixStream,
    source: Source,
    logs: &Arc<Mutex<Logs>>,
    verbose: bool,
) -> impl FnOnce() + use<> {
    let logs = Arc::clone(logs);
    move || {
        for line in logs::lines(stream) {
            let line = logs
                .lock()
                .expect("no reader panics")
                .record(source, line)
                .to_owned();
            if verbose {
                show(&line);
            }
        }
    }
}

fn forward_output(stream: UnixStream, port: Port, fd: BorrowedFd<'static>, events: Sender<Event>) {
    thread::spawn(move || {
        streams::forward_output(&stream, fd, |error| {
            _ = events.send(Event::WriteFailed(port, error))
        });
        _ = events.send(Event::OutputEnded);
    });
}

fn catch_signals() -> io::Result<Signals> {
    // SAFETY: ignoring a signal runs no code of ours.
    let is_under_nohup = unsafe { libc::signal(SIGHUP, libc::SIG_IGN) } == libc::SIG_IGN;
    let hangup = (!is_under_nohup).then_some(SIGHUP);
    Signals::new(
        [SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2]
            .into_iter()
            .chain(hangup),
    )
}

/// Fails before the run if its counts could not be written after it.
fn check_writable(path: &Path) -> Result<()> {
    let folder = std::path::absolute(path)?;
    let place = if path.exists() {
        path
    } else {
        folder.parent().unwrap_or(path)
    };
    if path.is_dir() {
        bail!("it is a folder");
    }
    Ok(rustix::fs::access(place, Access::WRITE_OK)?)
}

/// Boots the machine, runs the program in it and stops it. It takes over our standard streams and
/// signals, so a process calls it once, from its main thread.
pub fn run(run: &Run, notify: impl Fn(&str)) -> Result<Outcome> {
    let stats_error = |path: &Path| format!("cannot write --stats to {}", path.display());
    run.machine.check()?;
    if let Some(path) = &run.stats {
        check_writable(path).with_context(|| stats_error(path))?;
    }
    let installation = Installation::locate()?;
    let (mut job, places) = job::describe(&installation, &run.machine, &run.command)?;
    let initramfs = initramfs::build(&installation, &run.machine, &mut job)?;
    let mut signals = catch_signals()?;
    let (sender, events) = mpsc::channel();
    let to_loop = sender.clone();
    let (file_server, devices) =
        files::serve(&places, move |event| _ = to_loop.send(Event::Files(event)))?;
    let (qemu, channels) = qemu::start(
        &installation,
        &run.machine,
        &job,
        &initramfs,
        devices,
        run.verbose,
    )?;
    drop(initramfs);
    notify("this is a simulated SEV-SNP machine, which gives enclaves no protection");

    let Channels {
        console,
        simulator,
        errors,
        control,
        stdin,
        stdout: out,
        stderr: err,
    } = channels;
    let logs = Arc::default();
    let readers: [JoinHandle<()>; 3] = [
        (console, Source::Console),
        (simulator, Source::Simulator),
        (errors, Source::Qemu),
    ]
    .map(|(stream, source)| thread::spawn(read_log(stream, source, &logs, run.verbose)));
    let to_loop = sender.clone();
    thread::spawn(move || {
        signals
            .forever()
            .try_for_each(|signal| to_loop.send(Event::Signal(signal)))
    });
    let (to_loop, from_guest, pid) = (sender.clone(), control.try_clone()?, qemu.pid());
    thread::spawn(move || {
        _ = messages(from_guest).try_for_each(|message| to_loop.send(Event::Guest(message)));
        // After the last message, so that none is overtaken.
        qemu::wait_for_end(pid);
        to_loop.send(Event::QemuEnded)
    });
    // Closing the socket would make QEMU drop the input that the guest has not yet taken.
    let input = stdin.try_clone()?;
    thread::spawn(move || streams::forward_input(&input));
    forward_output(out, Port::Stdout, stdout(), sender.clone());
    if job.stderr.is_some() {
        forward_output(err, Port::Stderr, stderr(), sender);
    }

    let mut supervisor = Supervisor {
        run,
        qemu,
        control,
        places,
        file_server,
        is_asked: false,
        notices: Vec::new(),
        has_write_failed: false,
        has_started: false,
        is_finishing: false,
        has_killed: false,
        has_qemu_ended: false,
        open_outputs: 1 + usize::from(job.stderr.is_some()),
        ending: None,
        lost_data: None,
        stop: None,
    };
    supervisor.watch(&events);
    supervisor.qemu.kill();
    for reader in readers {
        reader.join().expect("no reader panics");
    }
    let logs = logs.lock().expect("no reader panics");
    if let Some(path) = &run.stats {
        match &logs.stats {
            Some(stats) => std::fs::write(path, serde_json::to_string_pretty(stats)? + "\n")
                .with_context(|| stats_error(path))?,
            None => notify("the simulator gave no counts, so --stats was not written"),
        }
    }
    supervisor.conclude(&logs, notify)
}

/// Ends this process as `signal` ended the program, but without a core dump of our own.
/// It returns if that signal does not end a process by default.
pub fn die_by_signal(signal: i32) {
    let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
    let _ = signal_hook::low_level::emulate_default_handler(signal);
}
