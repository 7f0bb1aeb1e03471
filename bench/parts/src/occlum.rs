//! Redis, a TLS server and file reads, in `OCCLUM_HOT_INSTANCE` and then outside any enclave, with
//! the same binary and C library.
//!
//! `WORKLOADS` selects some, and `SCALE` multiplies the requests. Each is timed `ROUNDS` times, and
//! then once at ten times the size.

use crate::{TIMEOUT, settings};
use anyhow::{Context, Result};
use nestedsgx_bench::{Goal, Report, Row, median};
use nestedsgx_rig::{Machine, Status, quote};
use serde::Deserialize;
use std::path::PathBuf;
use std::time::Duration;

/// A server, and the commands that use it. They run in the instance's folder.
struct Workload {
    /// Its word in `WORKLOADS`.
    word: &'static str,
    name: &'static str,
    what: &'static str,
    /// The paper's overhead on hardware, in percent.
    paper: f64,
    requests: u64,
    prepare: &'static str,
    /// The program, with its path in the instance. `$HOST` leads to the instance's folder.
    server: &'static str,
    is_ready: &'static str,
    /// Makes `$1` requests, and fails if one does.
    serve: &'static str,
    /// Asks the server to end. One that cannot be asked is killed.
    stop: Option<&'static str>,
}

const WORKLOADS: [Workload; 3] = [
    Workload {
        word: "redis",
        name: "redis",
        what: "Redis, as many SETs as GETs of 1 KiB from 20 clients",
        paper: 15.7,
        requests: 1000,
        prepare: "true",
        server: "/bin/redis-server --bind 127.0.0.1 --port 6400 --save '' </dev/null >/dev/null",
        is_ready: "redis-cli -p 6400 ping",
        serve: "[[ $(redis-benchmark -p 6400 -t set,get -n $(($1 / 2)) -c 20 -d 1024 -r 5000 --csv \
                | grep -c '^\"[SG]ET\",\"[1-9]') == 2 ]]",
        stop: Some("redis-cli -p 6400 shutdown nosave"),
    },
    Workload {
        word: "reads",
        name: "file_reads",
        what: "256 KiB reads of an unencrypted file in the guest's memory",
        paper: 34.7,
        requests: 200,
        prepare: "head -c 16M /dev/urandom >reads.bin && rm -f /run/reads.* && \
                  mkfifo /run/reads.in /run/reads.out",
        server: "/bin/probe reads $HOST/reads.bin <>/run/reads.in 1<>/run/reads.out",
        is_ready: "echo 0 >/run/reads.in && read -r answer </run/reads.out",
        serve: "echo $1 >/run/reads.in && read -r answer </run/reads.out && [[ $answer == read ]]",
        stop: Some("echo end >/run/reads.in"),
    },
    // The example's certificate is for tests, and names no address.
    Workload {
        word: "tls",
        name: "tls_server",
        what: "Mbed TLS's example server, with a handshake for each request",
        paper: 9.75,
        requests: 2,
        prepare: "true",
        server: "/bin/ssl_server </dev/null >/dev/null",
        is_ready: "curl --silent --insecure --fail --noproxy '*' https://127.0.0.1:4433/",
        serve: "[[ $(curl --silent --insecure --fail --noproxy '*' https://127.0.0.1:4433/[1-$1] \
                | grep -c 'Successful connection') == $1 ]]",
        stop: None,
    },
];

/// What one request took, on average over a round.
struct Round {
    microseconds: f64,
    switches: f64,
    exits: f64,
}

struct Bench {
    machine: Machine,
    instance: PathBuf,
    rounds: u64,
}

impl Bench {
    /// The monitor's count of exits from enclaves, but for those at the end of a time slice.
    fn exits(&self) -> u64 {
        #[derive(Deserialize)]
        struct Enclave {
            eexits: u64,
            page_faults: u64,
            exceptions: u64,
        }
        #[derive(Deserialize)]
        struct List {
            enclaves: Vec<Enclave>,
        }
        let list: List = self.machine.sh("exec nestedsgx list --json").json();
        let exits = |it: &Enclave| it.eexits + it.page_faults + it.exceptions;
        list.enclaves.iter().map(exits).sum()
    }

    /// It is timed in the guest, so that the rig's own delays are left out.
    fn round(&self, workload: &Workload, requests: u64) -> Round {
        let (now, serve) = ("${EPOCHREALTIME/[.,]/}", workload.serve);
        let timed = format!("began={now}; {serve} && echo $(({now} - began))");
        let exits = self.exits();
        let switches = self.machine.vmpl_switches();
        let command = ["bash", "-c", &timed, "bash", &requests.to_string()];
        let microseconds = self.machine.start(command).wait_for(TIMEOUT).json();
        let each = |total: u64| total as f64 / requests as f64;
        Round {
            microseconds: each(microseconds),
            switches: each(self.machine.vmpl_switches() - switches),
            exits: each(self.exits() - exits),
        }
    }

    /// Starts the server after the words `loader`, and gives the rounds at each of the two sizes.
    fn run(&self, workload: &Workload, loader: &str, requests: u64) -> [Vec<Round>; 2] {
        let enter = format!("cd {} &&", quote(&self.instance));
        let start = |line: &str| self.machine.spawn(&format!("{enter} {line}"));
        start(workload.prepare).wait().ok();
        let server = start(&format!("{loader}{}", workload.server));
        while !start(workload.is_ready).wait().succeeded() {
            let output = server.peek();
            assert!(output.status == Status::Running, "the server is {output}");
            std::thread::sleep(Duration::from_secs(2));
        }
        self.round(workload, requests);
        let usual = (0..self.rounds).map(|_| self.round(workload, requests));
        let rounds = [usual.collect(), vec![self.round(workload, 10 * requests)]];
        if let Some(stop) = workload.stop {
            start(stop).wait().ok();
            server.wait().ok();
        }
        rounds
    }
}

fn rows(workload: &Workload, suffix: &str, requests: u64, places: [&[Round]; 2]) -> [Row; 3] {
    let Workload { what, paper, .. } = workload;
    let [inside, outside] = places;
    let of =
        |rounds: &[Round], figure: fn(&Round) -> f64| median(rounds.iter().map(figure).collect());
    let rounds = inside.len();
    let how = format!("{what}, on Occlum with HotCalls; median of {rounds} rounds of {requests}");
    let name = |quantity| format!("{}.{quantity}{suffix}", workload.name);
    let count = |quantity, value, rest| {
        let how = format!("count: {how}{rest}");
        Row::new(name(quantity), value, "switches a request", how)
    };
    let by_exits = "; two for each call and fault, by the monitor's counts";
    let slowdown = of(inside, |it| it.microseconds) / of(outside, |it| it.microseconds);
    let ratio =
        format!("ratio in one VM: {how}; its time against the same binary's outside an enclave");
    [
        count("switches", 2.0 * of(inside, |it| it.exits), by_exits).goal(Some(Goal::AtMost(0.1))),
        count("switches_with_preemption", of(inside, |it| it.switches), ""),
        Row::new(name("overhead"), 100.0 * (slowdown - 1.0), "%", ratio)
            .goal(Some(Goal::AtMost(*paper)))
            .paper(Some(&format!("{paper}%"))),
    ]
}

pub fn measure() -> Result<Report> {
    let mut report = Report::default();
    let Some(instance) = settings::path("OCCLUM_HOT_INSTANCE") else {
        report.omit("the workloads on Occlum", "OCCLUM_HOT_INSTANCE is not set");
        return Ok(report);
    };
    let occlum = settings::path("OCCLUM").context("OCCLUM must name the `occlum` script")?;
    let known = WORKLOADS.map(|it| it.word);
    let chosen = settings::choices("WORKLOADS", &known.join(" "), &known)?;
    let (rounds, scale) = (
        settings::number("ROUNDS", 3)?,
        settings::number("SCALE", 1)?,
    );
    // A vCPU each for the server, its responder and the client.
    let launch = Machine::launch().args(["--cpus=3", "--memory=1500M", "--epc=320M"]);
    let bench = Bench {
        machine: launch.lifetime(TIMEOUT).boot(),
        instance,
        rounds,
    };
    let inside = format!("HOST=/host && exec {} run ", quote(occlum));
    let outside = "HOST=. && exec image/lib/ld-musl-x86_64.so.1 image";
    for workload in WORKLOADS
        .iter()
        .filter(|it| chosen.contains(&it.word.into()))
    {
        let requests = workload.requests * scale;
        let [inside, outside] = [&inside, outside].map(|it| bench.run(workload, it, requests));
        for (index, (suffix, size)) in [("", 1), (".x10", 10)].into_iter().enumerate() {
            let places = [&inside[index][..], &outside[index]];
            let rows = rows(workload, suffix, size * requests, places);
            report.results.extend(rows);
        }
    }
    Ok(report)
}
