//! The fixture of most cases: two machines, and a server that moves between them.

use super::firmware::Releases;
use super::subnet::Subnet;
use nestedsgx_rig::{
    Credentials, Launch, Load, Machine, Output, Pair, Report, Side, Status, built,
};

/// The options of the move that costs least.
pub const QUICK: &str = "--mode post-copy --streams 1";

/// The size of each machine's EPC, in MiB.
pub const EPC_MIB: u64 = 32;

/// How the key-value server is started: its enclave in `build/examples/migrate`, and its options.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Server(pub &'static str, pub &'static str);

/// A heap of 64 KiB.
pub const SMALL: Server = Server("small.enclave", "");
/// The same, with a thread that never leaves the enclave, and keeps a vCPU busy.
pub const WATCHED: Server = Server("small.enclave", "--watch");

/// What key 1 holds in a server that [`Service::serve`] has started.
pub const KNOWN_VALUE: &str = "4711";

/// The options that the machines of every [`Service`] have.
pub fn launch() -> Launch {
    Machine::launch().option("--epc", format!("{EPC_MIB}M"))
}

/// A pair, and the one program that runs on either of its sides.
///
/// A case begins with [`Self::serve`] or [`Self::start`], on whichever side the case before it
/// ended. It must undo its other changes to the machines, and leave no migration unfinished.
pub struct Service {
    pub pair: Pair,
    /// The program's PID.
    pub pid: u32,
    /// The index of the side that has the program.
    pub side: usize,
    /// The key-value server, if that is the program.
    server: Option<Server>,
    pub(super) subnet: Option<Subnet>,
}

impl Service {
    /// Takes a pair on which nothing runs yet.
    pub fn new(pair: Pair) -> Self {
        pair.sides.iter().for_each(|side| allow_high_pids(side));
        Self {
            pair,
            pid: 100_000,
            side: 0,
            server: None,
            subnet: None,
        }
    }

    /// Boots two signed releases of the firmware, so each move is an upgrade or its way back. The
    /// first machine keeps its chip in the credentials' folder `state`.
    pub fn on_two_releases() -> Self {
        let credentials = Credentials::default();
        let releases = Releases::sign(&credentials);
        let first = releases.first(launch().option("--state", credentials.path("state")));
        let second = releases.second(launch());
        Self::new(Pair::boot_with(credentials, [first, second]))
    }

    /// Boots another second machine. The program must be on the first.
    pub fn replace_second(&mut self, launch: Launch) {
        assert_eq!(self.side, 0, "the program is on the second machine");
        self.pair.replace_second(launch);
        allow_high_pids(self.there());
    }

    /// Boots another second machine after [`Machine::cut_power`], for the next program.
    pub fn restore_power(&mut self, launch: Launch) {
        self.pair.boot_second(launch);
        (self.side, self.server) = (1, None);
        allow_high_pids(self.here());
    }

    /// The side that has the program.
    pub fn here(&self) -> &Side {
        &self.pair.sides[self.side]
    }

    /// The side to which it moves next.
    pub fn there(&self) -> &Side {
        &self.pair.sides[1 - self.side]
    }

    pub fn here_mut(&mut self) -> &mut Side {
        &mut self.pair.sides[self.side]
    }

    pub fn there_mut(&mut self) -> &mut Side {
        &mut self.pair.sides[1 - self.side]
    }

    /// Kills the program, and chooses a PID for the next that neither machine has reached.
    pub fn stop(&mut self) {
        self.here().kill_daemon(self.pid);
        self.server = None;
        self.pid += 10_000;
    }

    /// Starts a program that serves port 7000 in its place, and gives its first answer to `line`.
    #[track_caller]
    pub fn start(&mut self, command: &str, line: &str) -> String {
        self.stop();
        self.here().start_server(self.pid, command, line)
    }

    /// Makes this key-value server the program, unless it is already.
    #[track_caller]
    pub fn serve(&mut self, server: Server) {
        if self.server != Some(server) {
            self.restart(server);
        }
    }

    /// Makes a new key-value server the program.
    #[track_caller]
    pub fn restart(&mut self, server: Server) {
        self.stop();
        let enclave = built(&format!("examples/migrate/{}", server.0));
        self.here().start_key_value(self.pid, &enclave, server.1);
        assert_eq!(self.ask(&format!("SET 1 {KNOWN_VALUE}")), "0");
        self.server = Some(server);
    }

    /// The program's answer to a line.
    #[track_caller]
    pub fn ask(&self, line: &str) -> String {
        self.here().ask(line).expect("the program does not answer")
    }

    /// Runs `work` while a client writes to the server, and requires that no write is lost. Each
    /// client takes a quarter of a small server's table.
    #[track_caller]
    pub fn under_load<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let load = Load::start(&self.pair);
        let result = work(self);
        load.finish();
        result
    }

    /// The arguments of `nestedsgx migrate` that move the program to the other side.
    pub fn to_there(&self, options: &str) -> String {
        let (pid, to) = (self.pid, self.there().agent_address());
        format!("{pid} --to {to} {options}")
    }

    /// Runs `nestedsgx migrate --json` on the program's side.
    #[track_caller]
    pub fn migrate(&self, arguments: &str) -> Output {
        let command = format!("exec nestedsgx migrate --json {arguments}");
        self.here().sh(&command)
    }

    /// Moves the program with these options, and closes its connections.
    #[track_caller]
    pub fn moves(&mut self, options: &str) -> Report {
        let output = self.migrate(&self.to_there(&format!("--close-tcp {options}")));
        self.has_moved(&output)
    }

    /// Requires that the command succeeded, and that the program now runs on the other side alone.
    #[track_caller]
    pub fn has_moved(&mut self, output: &Output) -> Report {
        let report: Report = output.json();
        self.side = 1 - self.side;
        self.pid = report.pid;
        self.is_settled();
        report
    }

    /// Requires that a move with these options is refused, and that the program runs on. Gives
    /// what the command logged.
    #[track_caller]
    pub fn refuses(&self, options: &str, causes: &[&str]) -> String {
        let output = self.migrate(&self.to_there(options));
        assert_refused(&output, causes);
        self.is_settled();
        output.stderr
    }

    /// As [`Self::refuses`], and the program must not have been paused.
    #[track_caller]
    pub fn refuses_before_the_pause(&self, options: &str, causes: &[&str]) {
        let log = self.refuses(options, causes);
        assert!(!log.contains("pausing"), "the program was paused");
    }

    /// Requires that the program is on its side alone, and that neither has a migration left.
    #[track_caller]
    pub fn is_settled(&self) {
        if self.server.is_some() {
            assert_eq!(self.ask("GET 1"), KNOWN_VALUE);
            assert!(!self.there().has_process(self.pid), "both sides have it");
        }
        for side in &self.pair.sides {
            let left = side.unfinished();
            assert!(left.is_empty(), "{} has {left:?}", side.address);
        }
    }
}

fn allow_high_pids(machine: &Machine) {
    machine.sh("echo 4194304 >/proc/sys/kernel/pid_max").ok();
}

/// The ID of a machine's one unfinished migration, which must be at this step.
#[track_caller]
pub fn unfinished_at(machine: &Machine, step: &str) -> String {
    match &machine.unfinished()[..] {
        [only] if only.step == step => only.id.clone(),
        all => panic!("wanted one migration that is {step}, got {all:?}"),
    }
}

/// Requires status 1, and these texts in this order in the last line of stderr.
#[track_caller]
pub fn assert_refused(output: &Output, causes: &[&str]) {
    let last = output.stderr.lines().last().unwrap_or_default();
    let rest = (causes.iter()).try_fold(last, |rest, cause| Some(rest.split_once(cause)?.1));
    assert!(
        output.status == Status::Exited(1) && rest.is_some(),
        "wanted status 1 and {causes:?}, got {output}"
    );
}

/// What a side's agent has logged so far.
#[track_caller]
pub fn agent_log(side: &Side) -> String {
    let output = side.agent.as_ref().expect("no agent runs").peek();
    output.stdout + &output.stderr
}

/// Whether `text` is somewhere in `bytes`.
pub fn contains(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|it| it == text.as_bytes())
}
