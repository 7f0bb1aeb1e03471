//! A simulated machine, and the commands that run in it.

use crate::guest::{Reply, Request};
use crate::process::await_output;
use crate::{Output, Process, Run, Signal, Status, TIMEOUT, built, nestedsgx, note};
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// How long past a command's own time-out a silent guest is taken to be alive.
const GRACE: Duration = Duration::from_secs(60);

/// What a test gets unless it names the option. `run` itself would go by the host's size.
const DEFAULTS: [(&str, &str); 3] = [("--cpus", "1"), ("--memory", "1G"), ("--epc", "64M")];

/// The options of a machine that has not booted yet.
#[derive(Clone)]
pub struct Launch {
    name: String,
    options: Vec<OsString>,
    variables: Vec<(String, OsString)>,
    lifetime: Duration,
}

impl Launch {
    /// Adds options of `nestedsgx run`. Without `--state` the machine is a throw-away one.
    pub fn args(mut self, options: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        let options = options.into_iter().map(|it| it.as_ref().into());
        self.options.extend(options);
        self
    }

    /// Adds one option with its value, such as a path.
    pub fn option(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.args([OsStr::new(name), value.as_ref()])
    }

    /// Sets a variable for every program in the guest.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name.into(), value.as_ref().into()));
        self
    }

    /// Sets what transcripts call it.
    pub fn name(mut self, name: &str) -> Self {
        self.name = name.into();
        self
    }

    /// Sets the machine's own time-out, which is 30 minutes otherwise.
    pub fn lifetime(mut self, lifetime: Duration) -> Self {
        self.lifetime = lifetime;
        self
    }

    fn has(&self, name: &str) -> bool {
        let mut options = self.options.iter().filter_map(|it| it.to_str());
        options.any(|option| option.split('=').next() == Some(name))
    }

    /// The `nestedsgx run` command for this machine, up to the program. The variable `RUN_FLAGS`
    /// adds options to every machine.
    pub fn command(&self) -> Command {
        let mut command = nestedsgx();
        command.arg("run").args(&self.options);
        let for_all = std::env::var("RUN_FLAGS").unwrap_or_default();
        command.args(shlex::split(&for_all).expect("a quotation in RUN_FLAGS is open"));
        command.envs(self.variables.iter().cloned());
        let lifetime = self.lifetime.as_secs().to_string();
        for (name, value) in DEFAULTS.into_iter().chain([("--timeout", &*lifetime)]) {
            let has_no_epc = name == "--epc" && self.has("--no-firmware");
            if !self.has(name) && !has_no_epc {
                command.args([name, value]);
            }
        }
        if !self.has("--state") && !self.has("--new-chip") {
            command.arg("--new-chip");
        }
        command.arg("--");
        command
    }

    /// Boots the machine for one program, and gives the result of `nestedsgx run`.
    #[track_caller]
    pub fn run(&self, program: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Output {
        let process = self.command().args(program).start();
        process.wait_for(self.lifetime + GRACE)
    }

    /// Boots the machine, and waits until it takes commands.
    #[track_caller]
    pub fn boot(&self) -> Machine {
        let (machine, ready) = self.start();
        machine.receive(&ready, TIMEOUT);
        machine
    }

    /// Starts the machine. The receiver gets one reply when it takes commands.
    #[track_caller]
    pub(crate) fn start(&self) -> (Machine, Receiver<Reply>) {
        let mut command = self.command();
        command.arg(built("tests/rig-guest"));
        connect(&self.name, &mut command)
    }
}

/// Starts a command whose stdin and stdout lead to `rig-guest` in a machine.
#[track_caller]
pub(crate) fn connect(name: &str, command: &mut Command) -> (Machine, Receiver<Reply>) {
    note(format!("host$ {command:?}"));
    let run = Process::new(command, Some(Stdio::piped())).expect("cannot start `run`");
    let stdout = BufReader::new(run.take_stdout().expect("it is piped"));
    let (sender, ready) = channel();
    let waiting = Arc::new(Mutex::new(Some(HashMap::from([(0, sender)]))));
    let link = Link {
        name: name.into(),
        run,
        waiting: Arc::clone(&waiting),
        next_id: AtomicU64::new(1),
    };
    std::thread::spawn(move || deliver(stdout, &waiting));
    (Machine(Arc::new(link)), ready)
}

/// Who waits for which reply, or `None` once the machine has ended.
type Waiting = Mutex<Option<HashMap<u64, Sender<Reply>>>>;

fn deliver(replies: impl BufRead, waiting: &Waiting) {
    for line in replies.lines().map_while(Result::ok) {
        let Ok((id, reply)) = serde_json::from_str::<(u64, Reply)>(&line) else {
            break;
        };
        let mut waiting = waiting.lock().unwrap();
        if let Some(sender) = waiting.as_mut().and_then(|all| all.remove(&id)) {
            let _ = sender.send(reply);
        }
    }
    waiting.lock().unwrap().take();
}

struct Link {
    name: String,
    run: Process,
    waiting: Arc<Waiting>,
    next_id: AtomicU64,
}

/// A running machine. Threads may share it, and it stops when the last clone is dropped.
#[derive(Clone)]
pub struct Machine(Arc<Link>);

impl Machine {
    /// The options for a throw-away machine with 1 vCPU, 1 GiB of memory and 64 MiB of EPC.
    pub fn launch() -> Launch {
        Launch {
            name: "guest".into(),
            options: Vec::new(),
            variables: Vec::new(),
            lifetime: Duration::from_secs(1800),
        }
    }

    /// Runs a line of shell as root, for at most [`TIMEOUT`]. What it leaves in its process group
    /// ends with it.
    #[track_caller]
    pub fn sh(&self, script: &str) -> Output {
        self.spawn(script).wait()
    }

    /// Starts a line of shell in the background. Begin it with `exec` to signal its program.
    #[track_caller]
    pub fn spawn(&self, script: &str) -> GuestProcess {
        note(format!("{}$ {script}", self.0.name));
        self.start_words(["sh", "-c", script].map(String::from).into())
    }

    /// Starts a program in the background, with no shell.
    #[track_caller]
    pub fn start(&self, program: impl IntoIterator<Item = impl AsRef<OsStr>>) -> GuestProcess {
        let words = program.into_iter();
        let words: Vec<String> = words
            .map(|it| it.as_ref().to_string_lossy().into())
            .collect();
        note(format!("{}$ {}", self.0.name, words.join(" ")));
        self.start_words(words)
    }

    /// Starts a daemon with this PID, in a session of its own, with its output appended to `log`.
    /// Later processes get higher PIDs, which keeps those of two machines apart.
    #[track_caller]
    pub fn start_daemon(&self, pid: u32, command: &str, log: &str) {
        let last = pid - 1;
        self.sh(&format!(
            "echo {last} >/proc/sys/kernel/ns_last_pid; setsid {command} </dev/null >>{log} 2>&1 &
             until read -r _ _ _ _ group _ </proc/{pid}/stat && [ $group = {pid} ]; do
                 kill -0 {pid} || exit; done"
        ))
        .ok();
    }

    /// The `nestedsgx run` process on the host.
    pub fn host_process(&self) -> &Process {
        &self.0.run
    }

    /// Kills the simulator, so that the guest does nothing more and sends no word of its end.
    pub fn cut_power(&self) {
        self.0.run.kill_group();
        assert_eq!(self.0.run.wait().status, Status::Signalled(9));
    }

    /// Shuts the machine down in order, and gives the result of `nestedsgx run`.
    pub fn shut_down(self) -> Output {
        self.0.run.wait()
    }

    #[track_caller]
    fn start_words(&self, words: Vec<String>) -> GuestProcess {
        let Reply::Started(handle, pid) = self.call(&Request::Start(words), TIMEOUT) else {
            panic!("{} gave no PID", self.0.name);
        };
        let machine = self.clone();
        GuestProcess {
            machine,
            handle,
            pid,
        }
    }

    /// Sends a request. If the machine has ended, the receiver says so.
    fn send(&self, request: &Request) -> Receiver<Reply> {
        let id = self.0.next_id.fetch_add(1, Ordering::Relaxed);
        let (sender, reply) = channel();
        if let Some(waiting) = self.0.waiting.lock().unwrap().as_mut() {
            waiting.insert(id, sender);
        }
        let line = format!("{}\n", serde_json::json!([id, request]));
        let _ = self.0.run.write(&line);
        reply
    }

    #[track_caller]
    pub(crate) fn receive(&self, reply: &Receiver<Reply>, timeout: Duration) -> Reply {
        let name = &self.0.name;
        match reply.recv_timeout(timeout) {
            Ok(Reply::Failed(cause)) => panic!("{name}: {cause}"),
            Ok(reply) => reply,
            Err(_) => {
                let run = self.0.run.wait_for(Duration::from_secs(5));
                panic!("{name} ended or hung: `run` is {run}")
            }
        }
    }

    #[track_caller]
    fn call(&self, request: &Request, timeout: Duration) -> Reply {
        self.receive(&self.send(request), timeout)
    }
}

/// A process in a guest, with the methods of a [`Process`]. Dropping it ends its group.
pub struct GuestProcess {
    machine: Machine,
    handle: u64,
    pid: u32,
}

impl GuestProcess {
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Writes to its stdin.
    #[track_caller]
    pub fn write(&self, text: &str) {
        let request = Request::Write(self.handle, text.into());
        self.machine.call(&request, TIMEOUT);
    }

    /// Signals the process alone, if it still runs.
    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        let request = Request::Signal(self.handle, signal.as_raw());
        self.machine.call(&request, TIMEOUT);
    }

    /// Its status and output so far.
    #[track_caller]
    pub fn peek(&self) -> Output {
        self.output(&Request::Peek(self.handle), TIMEOUT)
    }

    /// As [`Self::peek`], but it gives nothing where the machine does not answer soon.
    pub fn try_peek(&self) -> Option<Output> {
        let reply = self.machine.send(&Request::Peek(self.handle));
        match reply.recv_timeout(Duration::from_secs(5)) {
            Ok(Reply::Output(output)) => Some(output),
            _ => None,
        }
    }

    /// Waits until it has printed `text`, and panics if it ends first.
    #[track_caller]
    pub fn await_output(&self, text: &str) {
        await_output(text, || self.peek());
    }

    /// Closes its stdin and waits for its end, for at most [`TIMEOUT`].
    #[track_caller]
    pub fn wait(&self) -> Output {
        self.wait_for(TIMEOUT)
    }

    /// Closes its stdin and waits for its end. After `timeout` it is stopped.
    #[track_caller]
    pub fn wait_for(&self, timeout: Duration) -> Output {
        let output = self.output(&Request::Wait(self.handle, timeout), timeout + GRACE);
        note(format!("  {output}"));
        output
    }

    #[track_caller]
    fn output(&self, request: &Request, timeout: Duration) -> Output {
        let Reply::Output(output) = self.machine.call(request, timeout) else {
            panic!("{} gave no output", self.machine.0.name);
        };
        output
    }
}

impl Drop for GuestProcess {
    fn drop(&mut self) {
        // The guest takes requests in order, so the process has ended before the next one starts.
        self.machine.send(&Request::Forget(self.handle));
    }
}
