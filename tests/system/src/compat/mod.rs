//! Third-party SGX software, ready-built. docs/reference/compatibility.md lists the variables that
//! say where it is. A case is skipped if its variable is not set, and fails if the path is wrong.

mod gramine;
mod occlum;
mod open_enclave;
mod rust;
mod sdk;

use nestedsgx_rig::{Cases, GuestProcess, Launch, Machine, Status, Suite};
use nestedsgx_rig::{built, measurement};
use regex_lite::Regex;
use std::cell::LazyCell;
use std::time::{Duration, Instant};

/// How long one program may take.
const TIMEOUT: Duration = Duration::from_secs(3600);

/// A machine that boots at its first use, so that a skipped case boots none.
type Guest = LazyCell<Machine>;

pub fn suites() -> Vec<Box<dyn Cases>> {
    let mut suites = sdk::suites();
    suites.extend([occlum::suite(), gramine::suite(), rust::suite()]);
    suites.extend(open_enclave::suites());
    suites
}

fn launch() -> Launch {
    Machine::launch().lifetime(5 * TIMEOUT)
}

/// A slow suite, whose machine has room for any of the runtimes.
fn runtime_suite(name: &str) -> Suite<Guest> {
    let boot = || {
        let size = ["--cpus=2", "--memory=1500M", "--epc=320M"];
        launch().args(size).boot()
    };
    Suite::new(&format!("compat::{name}"), move || Guest::new(boot)).slow()
}

/// What a program printed, on stdout and stderr.
struct Printed(String);

impl Printed {
    fn count(&self, pattern: &str) -> usize {
        let pattern = Regex::new(pattern).unwrap();
        self.0.lines().filter(|line| pattern.is_match(line)).count()
    }

    /// Requires a line that matches each regular expression.
    #[track_caller]
    fn has(&self, patterns: &[&str]) -> &Self {
        for pattern in patterns {
            assert!(self.count(pattern) > 0, "it did not print {pattern:?}");
        }
        self
    }

    #[track_caller]
    fn lacks(&self, pattern: &str) {
        assert!(self.count(pattern) == 0, "it printed {pattern:?}");
    }
}

/// Runs a line of shell, which must succeed.
#[track_caller]
fn run(machine: &Machine, line: &str) -> Printed {
    let output = machine.spawn(line).wait_for(TIMEOUT);
    Printed(format!("{}\n{}", output.ok(), output.stderr))
}

/// Runs a line of shell, which must end with a status other than 0.
#[track_caller]
fn run_to_failure(machine: &Machine, line: &str) -> Printed {
    let output = machine.spawn(line).wait_for(TIMEOUT);
    let has_failed = matches!(output.status, Status::Exited(1..));
    assert!(has_failed, "wanted a failure, got {output}");
    Printed(format!("{}\n{}", output.stdout, output.stderr))
}

/// Starts a server, and repeats the command `is_ready` until it succeeds.
#[track_caller]
fn serve(machine: &Machine, line: &str, is_ready: &str) -> GuestProcess {
    let server = machine.spawn(&format!("{line} </dev/null"));
    let began = Instant::now();
    while !machine.sh(is_ready).succeeded() {
        let output = server.peek();
        let may_yet = output.status == Status::Running && began.elapsed() < TIMEOUT;
        assert!(may_yet, "the server is not ready, but {output}");
        std::thread::sleep(Duration::from_secs(2));
    }
    server
}

/// Starts Redis with this line, has it serve its own benchmark, and ends it.
#[track_caller]
fn try_redis(machine: &Machine, line: &str, port: u16) {
    let ask = |command| format!("redis-cli -p {port} {command}");
    let server = serve(machine, line, &ask("ping"));
    let load = format!("redis-benchmark -p {port} -t set,get,incr -n 500 -c 20 --csv");
    let rates = [r#"^"SET","[1-9]"#, r#"^"GET","[1-9]"#, r#"^"INCR","[1-9]"#];
    run(machine, &load).has(&rates);
    assert_eq!(machine.sh(&ask("get counter:__rand_int__")).ok(), "500");
    machine.sh(&ask("shutdown nosave")).ok();
    server.wait_for(TIMEOUT).ok();
}

/// How many VMPL switches the machine makes during `work`.
fn switches_in<T>(machine: &Machine, work: impl FnOnce() -> T) -> i64 {
    let before = machine.vmpl_switches();
    work();
    (machine.vmpl_switches() - before) as i64
}

/// The launch measurement of the built firmware.
fn firmware_measurement() -> String {
    measurement(&built("lib/nestedsgx/svsm.igvm"))
}
