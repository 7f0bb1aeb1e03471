//! An enclave that is four times its share of the EPC is called, and moved back and forth in each
//! mode. After every move, the machine that it left must have all its pages back.
//!
//! It lasts for `SOAK_MINUTES`, and idles for `SOAK_REST` seconds between moves.

use nestedsgx_rig::{Cases, Machine, Pair, Run, Side, Suite, cases};
use nestedsgx_rig::{built, note, quote, sign, wait_until};
use serde::Deserialize;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

const WORKLOAD: &str = "bench/migrate/workloads/workload.elf";
const MODES: [&str; 4] = ["stop-copy", "pre-copy", "post-copy", "hybrid"];
const WORKLOADS: [&str; 4] = ["key-value", "btree", "hash-join", "graph-search"];
const STEPS_BETWEEN_MOVES: u64 = 200;
/// It is odd, so that each mode meets each workload in time.
const MOVES_OF_A_SERVER: usize = 7;

pub fn suites() -> Vec<Box<dyn Cases>> {
    let suite = Suite::new("soak", || ()).machines(2).slow();
    let native = Suite::new("workloads", || ()).machines(0);
    vec![
        suite.cases(cases![no_page_leaks]).boxed(),
        native
            .cases(cases![each_notices_what_a_bad_move_does])
            .boxed(),
    ]
}

/// The soak and the benchmark of migration rely on it.
fn each_notices_what_a_bad_move_does(_: &mut ()) {
    let mut checks = Command::new(built("bench/migrate/workloads/checks"));
    checks.run().ok();
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| {
        let number = text.parse();
        number.unwrap_or_else(|_| panic!("{name} must be a whole number"))
    })
}

#[derive(Debug, PartialEq, Deserialize)]
struct Epc {
    enclaves: u64,
    free_pages: u64,
    free_table_pages: u64,
}

#[derive(Deserialize)]
struct Enclave {
    evictions: u64,
}

#[derive(Deserialize)]
struct List {
    epc: Epc,
    enclaves: Vec<Enclave>,
}

fn list(machine: &Machine) -> List {
    machine.sh("exec nestedsgx list --json").json()
}

/// The KiB of the guest's shared memory that no mounted file system holds. Evicted pages rest there.
fn backing_kib(machine: &Machine) -> i64 {
    let shared = "cat /proc/sys/vm/stat_refresh; grep ^Shmem: /proc/meminfo";
    let used = "df -k --output=used / && df -k --output=used --type=tmpfs";
    let text = machine.sh(&format!("{shared}; {used}"));
    let text = text.ok();
    let mut figures = text.split_whitespace().flat_map(str::parse::<i64>);
    figures.next().unwrap() - figures.sum::<i64>()
}

/// A machine, and its accounts from before the first enclave.
struct Watched<'a> {
    side: &'a Side,
    idle: (Epc, i64),
}

impl<'a> Watched<'a> {
    fn new(side: &'a Side) -> Self {
        let limit = "echo 1M >/sys/module/nestedsgx/parameters/process_limit";
        side.sh(limit).ok();
        let idle = (list(side).epc, backing_kib(side));
        Self { side, idle }
    }

    /// The driver frees an enclave a moment after its process has ended.
    fn await_idle(&self) {
        let what = format!("{} has {:?} again", self.side.address, self.idle);
        wait_until(&what, || {
            (list(self.side).epc, backing_kib(self.side)) == self.idle
        });
    }
}

struct Server {
    pid: u32,
    steps: u64,
}

impl Server {
    fn start(side: &Side, enclave: &Path, moves: usize) -> Self {
        let pid = 20000 + moves as u32 % 8 * 1000;
        let workload = WORKLOADS[moves / MOVES_OF_A_SERVER % WORKLOADS.len()];
        let program = quote(built("bench/migrate/workloads/server.app"));
        let command = format!("{program} {} {workload} 7000", quote(enclave));
        side.start_server(pid, &command, "COUNT");
        Self { pid, steps: 0 }
    }

    /// Takes some steps, checks all the data, and gives the evictions on this machine.
    fn work(&mut self, side: &Side) -> u64 {
        let mut stream = TcpStream::connect(("127.0.0.1", side.port)).unwrap();
        let timeout = Some(Duration::from_secs(300));
        stream.set_read_timeout(timeout).unwrap();
        let steps = self.steps + 1..=self.steps + STEPS_BETWEEN_MOVES;
        for step in steps.clone() {
            writeln!(stream, "STEP {step}").unwrap();
        }
        writeln!(stream, "VERIFY").unwrap();
        let mut answers = BufReader::new(stream).lines();
        let mut answer = || answers.next().expect("the server hung up").unwrap();
        for step in steps {
            assert_eq!(answer(), step.to_string(), "the answer to a step");
        }
        assert_eq!(answer(), "0", "the enclave's data is wrong");
        self.steps += STEPS_BETWEEN_MOVES;
        let backing = backing_kib(side);
        assert!(backing > 2048, "{backing} KiB miss the evicted pages");
        list(side).enclaves[0].evictions
    }
}

/// Restarts the agent. The rig would keep its growing log in shared memory, like a leak.
fn log_to_a_file(side: &mut Side) {
    side.agent = None;
    let listen = side.agent_address();
    let agent = format!("exec nestedsgx agent --listen {listen} >/run/agent.log 2>&1");
    side.agent = Some(side.spawn(&agent));
    let listens = || side.sh("grep -q listening /run/agent.log").succeeded();
    wait_until("the agent listens", listens);
}

fn no_page_leaks(_: &mut ()) {
    let length = Duration::from_secs(60 * setting("SOAK_MINUTES", 1));
    let rest = Duration::from_secs(setting("SOAK_REST", 0));
    let launch = Machine::launch().args(["--epc=8M", "--watchdog=0"]);
    let mut pair = Pair::boot(launch.lifetime(length + Duration::from_secs(1200)));
    pair.sides.iter_mut().for_each(log_to_a_file);
    let enclave = pair.credentials.path("workload.enclave");
    sign(WORKLOAD, "--heap 4M", &enclave);
    let [mut here, mut there] = pair.sides.each_ref().map(Watched::new);

    let (began, mut moves, mut evictions) = (Instant::now(), 0, 0);
    let mut steps = 0;
    loop {
        let mut server = Server::start(here.side, &enclave, moves);
        for _ in 0..MOVES_OF_A_SERVER {
            evictions += server.work(here.side);
            // Each mode goes both ways.
            let options = format!("--close-tcp --mode {}", MODES[moves / 2 % MODES.len()]);
            here.side.migrate(server.pid, there.side, &options).ok();
            moves += 1;
            here.await_idle();
            std::mem::swap(&mut here, &mut there);
            std::thread::sleep(rest);
            if began.elapsed() >= length {
                break;
            }
        }
        evictions += server.work(here.side);
        steps += server.steps;
        here.side.kill_daemon(server.pid);
        here.await_idle();
        if began.elapsed() >= length {
            break;
        }
    }
    let seconds = began.elapsed().as_secs();
    note(format!(
        "No page leaked in {seconds} s: {moves} moves, {steps} steps and {evictions} evictions."
    ));
}
