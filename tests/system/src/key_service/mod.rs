//! A key service with real monitors. `keyd/tests` has the cases that need no machine.

mod faults;
mod grants;

use nestedsgx_rig::{Cases, Counter, Credentials, KeyService, Machine, Output, Pair, Side};
use serde_json::Value;
use std::fs;

pub fn suites() -> Vec<Box<dyn Cases>> {
    vec![grants::suite(), faults::suite()]
}

/// The two machines, as indices of the pair's sides.
const A: usize = 0;
const B: usize = 1;
/// The names under which they are enrolled.
const NAMES: [&str; 2] = ["a", "b"];
/// Where a machine keeps a folder for each migration, backup or restore that has not ended.
const JOURNALS: &str = "/run/nestedsgx/migrations";

/// A key service and two enrolled machines.
///
/// A case has its own processes and files. They go from A to B, since a machine that has sealed
/// data refuses another fleet's keys. For the other direction it first calls [`Site::unite`].
struct Site {
    service: KeyService,
    pair: Pair,
    last_pid: u32,
}

impl Site {
    fn boot() -> Self {
        let credentials = Credentials::default();
        let service = KeyService::set_up(&credentials);
        let launch = Machine::launch().args(["--memory", "512M", "--epc", "32M"]);
        let launch = service.connect(launch);
        let pair = Pair::boot_with(credentials, [launch.clone(), launch]);
        for (name, side) in NAMES.iter().zip(&pair.sides) {
            service.enrol(name, side);
        }
        Self {
            service,
            pair,
            last_pid: 10000,
        }
    }

    fn side(&self, side: usize) -> &Side {
        &self.pair.sides[side]
    }

    /// Has `start` start a daemon with a PID that is free on both machines, and stays so.
    fn start<T>(&mut self, side: usize, start: impl FnOnce(&Side, u32) -> T) -> T {
        self.last_pid += 100;
        let started = start(self.side(side), self.last_pid);
        let later = "echo 20000 >/proc/sys/kernel/ns_last_pid";
        self.side(side).sh(later).ok();
        started
    }

    fn start_counter(&mut self, side: usize) -> Counter {
        self.start(side, |side, pid| Counter::start(side, pid, "counter"))
    }

    #[track_caller]
    fn count(&self, side: usize, counter: Counter) -> i64 {
        counter.tell(self.side(side), "next")
    }

    /// Runs `nestedsgx` in a machine, and does not name the service.
    #[track_caller]
    fn unaided(&self, side: usize, arguments: &str) -> Output {
        self.service
            .in_guest(NAMES[side], self.side(side), arguments)
    }

    /// Runs `nestedsgx` in a machine, with the service.
    #[track_caller]
    fn run(&self, side: usize, arguments: &str) -> Output {
        self.unaided(side, &self.with_service(arguments))
    }

    fn with_service(&self, arguments: &str) -> String {
        format!("{arguments} --key-service {}", self.service.address())
    }

    /// The arguments that move a counter from A to B.
    fn migration(&self, counter: Counter) -> String {
        let to = self.side(B).agent_address();
        format!("migrate {} --to {to} --close-tcp", counter.pid)
    }

    /// Backs up a process of A, and gives the name of the file.
    #[track_caller]
    fn back_up(&self, pid: u32) -> String {
        let file = format!("{pid}.backup");
        self.run(A, &format!("backup {pid} -o {file}")).ok();
        file
    }

    /// Has the officer release a file to a machine, and restores it there.
    #[track_caller]
    fn restore(&self, side: usize, file: &str) {
        self.service.release(file, NAMES[side]);
        self.run(side, &format!("restore {file}")).ok();
    }

    /// Gives B the sealing roots of A.
    #[track_caller]
    fn unite(&self) {
        let a = self.side(A).agent_address();
        self.run(B, &format!("fleet join {a}")).ok();
    }

    /// Verifies a new quote of a counter, with these further options.
    #[track_caller]
    fn verify(&self, side: usize, counter: Counter, options: &str) -> Output {
        let ask = format!("quote {}", self.service.path("quote").display());
        assert_eq!(counter.tell(self.side(side), &ask), 0);
        self.service.verify("quote", options)
    }

    /// Whether a counter's verified quote says that it was restored.
    #[track_caller]
    fn is_marked(&self, side: usize, counter: Counter) -> bool {
        let verdict: Value = self.verify(side, counter, "--json --allow-restored").json();
        verdict["enclave"]["restored"].as_bool().unwrap()
    }

    /// How many records of the verified log have this text.
    #[track_caller]
    fn audited(&self, text: &str) -> usize {
        self.service.audit("audit.log").ok().matches(text).count()
    }

    #[track_caller]
    fn has_journal(&self, side: usize) -> bool {
        let list =
            format!("mkdir -p {JOURNALS} && find {JOURNALS} -mindepth 1 -maxdepth 1 -type d");
        !self.side(side).sh(&list).ok().is_empty()
    }

    /// Whether a backup is being written, or was left half-written.
    fn has_partial_file(&self) -> bool {
        let mut files = fs::read_dir(self.service.path("")).unwrap().flatten();
        files.any(|file| file.file_name().to_string_lossy().contains("partial"))
    }

    /// Requires that no session, CRIU or half-written file is left on a machine.
    #[track_caller]
    fn assert_tidy(&self, side: usize) {
        self.side(side).sh("pgrep -x criu").fails(1, "");
        assert!(!self.has_journal(side) && !self.has_partial_file());
    }
}
