//! The VMPL switches of servers that were not linked again, with and without lent vCPUs.
//!
//! The client is outside the machine, whose clock counts instructions. So time slices come as often,
//! for each request, as on a processor that runs one instruction in a nanosecond. `ROUNDS` and `SCALE`
//! set the size.

use crate::{TIMEOUT, settings};
use anyhow::Result;
use nestedsgx_bench::{Goal, Report, Row, median};
use nestedsgx_rig::{GuestProcess, Machine, Run, Status, built, free_port, quote};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

const REQUESTS: u64 = 5000;
const REDIS_LOAD: &str = "-t set,get -d 1024 -r 500";

struct Server {
    name: &'static str,
    what: &'static str,
    /// The variables that name its runtime.
    variables: [&'static str; 2],
    /// Gives the line that serves port 7000, from those variables.
    line: fn(&Path, &Path) -> String,
    /// The options of `redis-benchmark`.
    load: &'static str,
}

const SERVERS: [Server; 3] = [
    Server {
        name: "gramine",
        what: "Redis on Gramine, SETs and GETs of 1 KiB",
        variables: ["GRAMINE"; 2],
        line: |gramine, _| {
            let (place, loader) = (built("compat/gramine"), gramine.join("bin/gramine-sgx"));
            format!("cd {} && exec {} redis", quote(place), quote(loader))
        },
        load: REDIS_LOAD,
    },
    Server {
        name: "occlum",
        what: "Redis on Occlum, SETs and GETs of 1 KiB",
        variables: ["OCCLUM", "OCCLUM_INSTANCE"],
        line: |occlum, instance| {
            let redis = "/bin/redis-server --port 7000 --protected-mode no --save ''";
            format!(
                "cd {} && exec {} run {redis}",
                quote(instance),
                quote(occlum)
            )
        },
        load: REDIS_LOAD,
    },
    Server {
        name: "sdk",
        what: "a server on Intel's SDK, with an ECALL and an OCALL for each request",
        variables: ["SGX_SDK", "SGX_PSW"],
        line: |_, libraries| {
            let [program, enclave] =
                ["sdk-server", "plain.signed.so"].map(|it| quote(built(&format!("compat/{it}"))));
            let libraries = quote(libraries);
            format!("LD_LIBRARY_PATH={libraries} HOTCALLS_ENCLAVE={enclave} exec {program}")
        },
        load: "-t ping_inline",
    },
];

impl Server {
    /// Makes at least this many requests from 50 clients, and gives the switches for each.
    fn round(&self, machine: &Machine, server: &GuestProcess, port: u16, requests: u64) -> f64 {
        let before = machine.vmpl_switches();
        let mut client = Command::new("redis-benchmark");
        client.args(format!("--csv -p {port} -n {requests} {}", self.load).split(' '));
        let load = client.start().wait_for(TIMEOUT);
        let what = self.what;
        assert!(
            load.succeeded(),
            "{what}: the client is {load}, and the server {}",
            server.peek()
        );
        let kinds = load.stdout.lines().count() - 1;
        (machine.vmpl_switches() - before) as f64 / (kinds as u64 * requests) as f64
    }

    fn measure(&self, [first, second]: [PathBuf; 2], rounds: u64, requests: u64) -> [Row; 2] {
        let port = free_port();
        // Two of the vCPUs take the network's interrupts, and are therefore not lent.
        let size = ["--cpus=4", "--memory=1500M", "--epc=320M"];
        let launch = Machine::launch().args(size).args(["--count-instructions"]);
        let launch = launch.option("--publish", format!("{port}:7000"));
        let machine = launch.lifetime(TIMEOUT).boot();
        let server = machine.spawn(&format!("{} </dev/null", (self.line)(&first, &second)));
        let listens = "grep -qs ':1B58 0*:0000 0A' /proc/net/tcp /proc/net/tcp6";
        while !machine.sh(listens).succeeded() {
            let output = server.peek();
            assert!(output.status == Status::Running, "the server is {output}");
            std::thread::sleep(Duration::from_secs(2));
        }
        let round = |requests| self.round(&machine, &server, port, requests);
        round(requests / 5);
        let lent: Vec<f64> = (0..rounds).map(|_| round(requests)).collect();
        let never = "echo 0 >/sys/module/nestedsgx/parameters/lend_vcpus";
        machine.sh(never).ok();
        let row = |quantity, value, how: &str| {
            let how = format!("count: {}, with preemption; {how}", self.what);
            let name = format!("{}.{quantity}", self.name);
            Row::new(name, value, "switches a request", how)
        };
        let how = format!("median of the rounds {lent:.3?}");
        [
            row("switches", median(lent), &how).goal(Some(Goal::AtMost(0.1))),
            row("switches_unlent", round(requests / 5), "lending off"),
        ]
    }
}

pub fn measure() -> Result<Report> {
    let rounds = settings::number("ROUNDS", 3)?;
    let requests = REQUESTS * settings::number("SCALE", 1)?;
    let mut report = Report::default();
    for server in SERVERS {
        match server.variables.map(settings::path) {
            [Some(first), Some(second)] => {
                let rows = server.measure([first, second], rounds, requests);
                report.results.extend(rows);
            }
            _ => report.omit(server.what, "its runtime's variables are not set"),
        }
    }
    Ok(report)
}
