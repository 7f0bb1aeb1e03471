//! A local process with a time-out. The rig's program in a guest uses it too.

use crate::{Output, Status, TIMEOUT, note, wait_until};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open, pidfd_send_signal};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::{Mutex, Once};
use std::time::Duration;

/// How long a process gets to clean up after `SIGTERM`.
const GRACE: Duration = Duration::from_secs(20);

/// A process in a group of its own. Dropping it ends the group.
pub struct Process {
    pid: Pid,
    pidfd: OwnedFd,
    child: Mutex<Child>,
    stdin: Mutex<Option<ChildStdin>>,
    stdout: File,
    stderr: File,
    /// Its group is killed only once, since another process may then get its number.
    stopped: Once,
}

/// A file for a process's output. Unlike a pipe, it never waits for a reader or a last writer.
fn capture() -> io::Result<File> {
    let file = memfd_create("output", MemfdFlags::CLOEXEC)?;
    fcntl_setfl(&file, OFlags::APPEND)?;
    Ok(file.into())
}

fn text(file: &File) -> String {
    let length = file.metadata().expect("a memfd has a length").len();
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, 0).expect("it only grows");
    String::from_utf8_lossy(&bytes).into()
}

impl Process {
    /// Starts `command`. Its stdout is captured, unless `stdout` is given.
    pub(crate) fn new(command: &mut Command, stdout: Option<Stdio>) -> io::Result<Self> {
        let (captured, stderr) = (capture()?, capture()?);
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(stdout.unwrap_or(captured.try_clone()?.into()))
            .stderr(stderr.try_clone()?)
            .process_group(0)
            .spawn()?;
        let pid = Pid::from_child(&child);
        Ok(Self {
            pid,
            pidfd: pidfd_open(pid, PidfdFlags::empty())?,
            stdin: Mutex::new(child.stdin.take()),
            child: Mutex::new(child),
            stdout: captured,
            stderr,
            stopped: Once::new(),
        })
    }

    pub(crate) fn take_stdout(&self) -> Option<std::process::ChildStdout> {
        self.child.lock().unwrap().stdout.take()
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw_nonzero().get() as u32
    }

    /// Writes to its stdin.
    pub fn write(&self, text: &str) -> io::Result<()> {
        let mut stdin = self.stdin.lock().unwrap();
        let stdin = stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        stdin.write_all(text.as_bytes())
    }

    /// Signals the process alone, if it still runs.
    pub fn signal(&self, signal: Signal) {
        let _ = pidfd_send_signal(&self.pidfd, signal);
    }

    /// Kills its whole group at once, as a power cut would.
    pub fn kill_group(&self) {
        let _ = kill_process_group(self.pid, Signal::KILL);
    }

    /// Its status and output so far.
    pub fn peek(&self) -> Output {
        let status = self.child.lock().unwrap().try_wait();
        let status = match status.expect("it is our child") {
            None => Status::Running,
            Some(status) => match status.signal() {
                Some(signal) => Status::Signalled(signal),
                None => Status::Exited(status.code().expect("it had no signal")),
            },
        };
        Output {
            status,
            stdout: text(&self.stdout),
            stderr: text(&self.stderr),
        }
    }

    /// Waits until it has printed `text`, and panics if it ends first.
    #[track_caller]
    pub fn await_output(&self, text: &str) {
        await_output(text, || self.peek());
    }

    /// Closes its stdin and waits for its end, for at most [`TIMEOUT`].
    pub fn wait(&self) -> Output {
        self.wait_for(TIMEOUT)
    }

    /// Closes its stdin and waits for its end. After `timeout` it is stopped.
    pub fn wait_for(&self, timeout: Duration) -> Output {
        self.stdin.lock().unwrap().take();
        let in_time = self.ends_within(timeout);
        self.stop();
        let mut output = self.peek();
        if !in_time {
            output.status = Status::TimedOut;
        }
        note(format!("  {output}"));
        output
    }

    fn ends_within(&self, timeout: Duration) -> bool {
        let timeout = Timespec::try_from(timeout).expect("a time-out fits");
        let mut ended = [PollFd::new(&self.pidfd, PollFlags::IN)];
        retry_on_intr(|| poll(&mut ended, Some(&timeout))).expect("poll") != 0
    }

    fn stop(&self) {
        self.stopped.call_once(|| {
            self.signal(Signal::TERM);
            self.signal(Signal::CONT);
            self.ends_within(GRACE);
            self.kill_group();
            let _ = self.child.lock().unwrap().wait();
        });
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.stop();
    }
}

#[track_caller]
pub(crate) fn await_output(text: &str, peek: impl Fn() -> Output) {
    wait_until(&format!("a process prints {text:?}"), || {
        let output = peek();
        output.says(text) || output.status != Status::Running
    });
    let output = peek();
    assert!(output.says(text), "wanted {text:?}, got {output}");
}

/// Running a [`Command`] on the host, with its output captured.
pub trait Run {
    /// Starts it in the background.
    fn start(&mut self) -> Process;

    /// Runs it to its end, for at most [`TIMEOUT`].
    #[track_caller]
    fn run(&mut self) -> Output {
        self.start().wait()
    }
}

impl Run for Command {
    #[track_caller]
    fn start(&mut self) -> Process {
        note(format!("host$ {self:?}"));
        match Process::new(self, None) {
            Ok(process) => process,
            Err(error) => panic!("cannot start {self:?}: {error}"),
        }
    }
}
