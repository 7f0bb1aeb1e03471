//! The loop that watches one run. It gets every channel as events, and never blocks on anything
//! else, so that a signal or a time limit is always acted on.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use nestedsgx_files::{Event as FileEvent, Server};
use nestedsgx_init::{Ending, Job, Port, ToGuest, ToHost, send};
use signal_hook::consts::{SIGKILL, SIGUSR1, SIGUSR2, SIGWINCH};

use crate::files::Places;
use crate::logs::Logs;
use crate::qemu::Qemu;
use crate::snapshot::Refusal;
use crate::streams::show;
use crate::terminal::{self, Raw};
use crate::{Outcome, Run, progress};

const TICK: Duration = Duration::from_millis(250);
/// How long a program has to end after a signal, before it is killed.
const GRACE: Duration = Duration::from_secs(5);
const BOOT_TIME_PER_GIB: Duration = Duration::from_secs(20);
/// A clock that counts instructions can take minutes of the host's time to reach the next heartbeat.
const COUNTING_PATIENCE: u32 = 30;

pub enum Event {
    Guest(ToHost),
    Files(FileEvent),
    /// The private network has these members now.
    Members(String),
    Signal(i32),
    WriteFailed(Port, io::Error),
    OutputEnded,
    /// The snapshot could not be loaded.
    NotResumed(anyhow::Error),
    QemuEnded,
}

/// Why we are ending the run ourselves.
enum Stop {
    Signal(i32),
    Timeout,
    Failure(anyhow::Error),
}

pub struct Supervisor<'a> {
    run: &'a Run,
    qemu: Qemu,
    control: UnixStream,
    places: Places,
    file_server: Server,
    /// Starts the reading of a terminal that the program is to have, with what was typed before.
    keyboard: Option<Sender<Vec<u8>>>,
    raw: Option<Raw>,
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

impl<'a> Supervisor<'a> {
    pub fn new(
        run: &'a Run,
        job: &Job,
        qemu: Qemu,
        control: UnixStream,
        places: Places,
        file_server: Server,
        keyboard: Option<Sender<Vec<u8>>>,
    ) -> Self {
        Self {
            run,
            qemu,
            control,
            places,
            file_server,
            keyboard,
            raw: None,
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
        }
    }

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

    /// During boot the terminal was left alone, so that Ctrl-C could stop us.
    fn start(&mut self) {
        self.has_started = true;
        if progress::is_on() {
            self.tell(ToGuest::WatchLoads);
        }
        if let Some(keyboard) = self.keyboard.take() {
            let typed = terminal::typed_lines();
            self.raw = Raw::enter();
            self.resize();
            let _ = keyboard.send(typed);
        }
    }

    fn resize(&self) {
        if let (Some(_), Some(size)) = (&self.raw, terminal::size(rustix::stdio::stdout())) {
            self.tell(ToGuest::Resize(size));
        }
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
            Event::Guest(ToHost::Started) => self.start(),
            Event::Guest(ToHost::Interrupted(requests)) => {
                self.is_asked = false;
                (requests.into_iter()).for_each(|it| self.file_server.interrupt(it));
            }
            Event::Guest(ToHost::Loading(loaded)) => progress::show(loaded),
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
            Event::Members(members) => self.tell(ToGuest::Members(members)),
            Event::Files(event) => self.handle_files(event),
            Event::Guest(ToHost::Ended(ending)) => self.ending = Some(ending),
            Event::Guest(ToHost::Failed(cause)) => {
                self.stop(Stop::Failure(anyhow!("in the guest: {cause}")), None)
            }
            Event::Signal(SIGWINCH) => self.resize(),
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
            // Otherwise QEMU has ended, and its own words say more.
            Event::NotResumed(error) if error.is::<Refusal>() => {
                let cause = anyhow!("cannot resume the snapshot: {error}; try --cold-boot");
                self.stop(Stop::Failure(cause), None)
            }
            Event::NotResumed(_) => {}
            Event::QemuEnded => self.has_qemu_ended = true,
        }
        if self.is_complete() && !was_complete {
            self.tell(ToGuest::PowerOff);
        }
    }

    /// A large machine has more memory to validate and describe, so it may boot for longer.
    fn silence_limit(&self) -> Duration {
        let gibibytes = if self.has_started {
            1
        } else {
            self.run.machine.memory >> 30
        };
        let extra = BOOT_TIME_PER_GIB * gibibytes.saturating_sub(1) as u32;
        let limit = self.run.watchdog.saturating_add(extra);
        if self.run.machine.counts_instructions() {
            limit.saturating_mul(COUNTING_PATIENCE)
        } else {
            limit
        }
    }

    fn is_complete(&self) -> bool {
        self.ending.is_some() && self.open_outputs == 0
    }

    /// Handles events until QEMU has ended and its output is delivered, or until we give up.
    pub fn watch(&mut self, events: &Receiver<Event>, start: Instant) {
        self.handle_all(events, start);
        self.qemu.kill();
        self.raw = None;
    }

    fn handle_all(&mut self, events: &Receiver<Event>, start: Instant) {
        // Counted in ticks, so that time for which we were suspended is not held against the guest.
        let (mut silence, mut last_tick) = (Duration::ZERO, Instant::now());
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
                    let goes_on = silence < self.silence_limit() && self.waits_for_files();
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
                None if silence >= self.silence_limit() && !self.has_qemu_ended => {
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

    pub fn conclude(mut self, logs: &Logs, notify: impl Fn(&str)) -> Result<Outcome> {
        self.notices.iter().for_each(|notice| notify(notice));
        if logs.is_out_of_memory {
            let mebibytes = self.run.machine.memory >> 20;
            notify(&format!(
                "the guest ran out of memory: raise --memory, which is {mebibytes}M"
            ));
        }
        for folder in self.places.missing() {
            notify(&format!(
                "the shared folder {folder:?} disappeared during the run"
            ));
        }
        if let (Some(loss), Some(_)) = (&self.lost_data, &self.stop) {
            notify(&loss.to_string());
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
            (None, None, None) if self.run.can_resume() && !self.has_started => {
                let cause = logs.cause_of_end(self.qemu.wait()?);
                anyhow!("{cause}; if the snapshot is to blame, --cold-boot does without it")
            }
            _ => anyhow!(logs.cause_of_end(self.qemu.wait()?)),
        };
        if !self.run.verbose {
            logs.recent().for_each(show);
        }
        Err(failure)
    }
}
