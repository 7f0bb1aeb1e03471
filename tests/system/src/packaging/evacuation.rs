//! `nestedsgx evacuate`, which empties a machine.

use nestedsgx_rig::{Cases, Machine, Pair, Side, Status, Suite, built, cases, quote, wait_until};
use serde::Deserialize;

pub fn suite() -> Box<dyn Cases> {
    let launch = || Machine::launch().args(["--memory=512M", "--epc=16M"]);
    let suite = Suite::new("packaging::evacuation", move || Pair::boot(launch()));
    let suite = suite.machines(2).slow().cases(cases![
        programs_move_but_for_one_with_mounts_of_its_own,
        an_orphan_stays_when_the_leader_of_its_session_moves,
    ]);
    suite.boxed()
}

fn server(port: u16) -> String {
    let files = ["server.app", "small.enclave"];
    let [program, enclave] = files.map(|it| quote(built(&format!("examples/migrate/{it}"))));
    format!("{program} {enclave} {port}")
}

/// Starts a daemon, and waits until these ports of the machine take connections.
fn start(machine: &Machine, pid: u32, command: &str, ports: &[u16]) {
    machine.start_daemon(pid, command, "/dev/null");
    for port in ports {
        let sockets = format!("ss -Hltn sport = {port}");
        wait_until("a server listens", || !machine.sh(&sockets).ok().is_empty());
    }
}

/// Gives the exit status, and the outcome for each program.
fn evacuate(from: &Side, to: &Side, options: &str) -> (Status, String) {
    #[derive(Deserialize)]
    struct Program {
        outcome: String,
    }
    #[derive(Deserialize)]
    struct Report {
        programs: Vec<Program>,
    }
    let to = to.agent_address();
    let output = from.sh(&format!("nestedsgx evacuate --json --to {to} {options}"));
    let report: Report = serde_json::from_str(&output.stdout).unwrap();
    let outcomes: Vec<_> = report.programs.into_iter().map(|it| it.outcome).collect();
    (output.status, outcomes.join(" "))
}

fn ended(status: i32, outcomes: &str) -> (Status, String) {
    (Status::Exited(status), outcomes.into())
}

fn stop_servers(pair: &Pair) {
    for side in &pair.sides {
        side.sh("pkill -KILL -x server.app").ok();
        wait_until("no enclave is left", || {
            let list: serde_json::Value = side.sh("nestedsgx list --json").json();
            list["epc"]["enclaves"] == 0
        });
    }
}

fn programs_move_but_for_one_with_mounts_of_its_own(pair: &mut Pair) {
    let [a, b] = &pair.sides;
    start(a, 20000, &server(7000), &[7000]);
    start(a, 21000, &server(7001), &[7001]);
    let contained = format!("unshare --mount {}", server(7002));
    start(a, 22000, &contained, &[7002]);
    a.ask("SET 1 4711").unwrap();

    let no_authority = format!("-- --ca {}", quote(pair.credentials.path("1.key")));
    let refused = evacuate(a, b, &no_authority);
    assert_eq!(refused, ended(1, "failed failed container"));
    assert_eq!(a.ask("GET 1").unwrap(), "4711");

    let moved = evacuate(a, b, "-- --close-tcp");
    assert_eq!(moved, ended(1, "moved moved container"));
    assert_eq!(evacuate(a, b, "--leave-containers"), ended(0, "container"));
    assert_eq!(b.ask("GET 1").unwrap(), "4711");
    assert!(b.has_process(20000) && b.has_process(21000) && a.has_process(22000));
    stop_servers(pair);
}

fn an_orphan_stays_when_the_leader_of_its_session_moves(pair: &mut Pair) {
    let [a, b] = &pair.sides;
    let family = quote(format!("({} &); exec {}", server(7003), server(7004)));
    start(a, 23000, &format!("sh -c {family}"), &[7003, 7004]);
    let moved = evacuate(a, b, "--leave-containers -- --close-tcp");
    assert_eq!(moved, ended(1, "unowned"));
    assert!(b.has_process(23000));
    stop_servers(pair);
}
