//! Open Enclave, and EGo, which is built on it.

use super::{Guest, TIMEOUT, firmware_measurement, launch, run, run_to_failure, serve};
use nestedsgx_rig::{
    Cases, Pair, Report, Run, Suite, built, cases, folder, needs, nestedsgx, quote,
};
use serde_json::Value;
use std::fs;

/// What `verify` takes for EGo's server.
const SERVER: &str = "tls://127.0.0.1:7000 --allow-simulated --allow-debug";
const LISTENS: &str = "grep -qs ':1B58 0*:0000 0A' /proc/net/tcp /proc/net/tcp6";

pub fn suites() -> [Box<dyn Cases>; 2] {
    let one = super::runtime_suite("open_enclave").cases(cases![
        evidence_with_endorsements_verifies,
        egos_attested_server_verifies,
    ]);
    let two = Suite::new("compat::open_enclave", || ()).machines(2).slow();
    [one.boxed(), two.cases(cases![egos_server_moves]).boxed()]
}

fn evidence_with_endorsements_verifies(guest: &mut Guest) {
    let (program, work) = (quote(needs("OPEN_ENCLAVE_PROGRAM")), folder());
    let (libraries, top) = (quote(built("lib/nestedsgx/dcap")), quote(work.path()));
    run(
        guest,
        &format!("LD_LIBRARY_PATH={libraries} {program} {top}/evidence {top}/endorsements"),
    );
    let endorsements = fs::read(work.path().join("endorsements")).unwrap();
    assert!(String::from_utf8_lossy(&endorsements).contains("certificates are in the quote"));

    let path = work.path().join("evidence");
    let verify = || {
        let options = ["--json", "--allow-simulated", "--allow-debug"];
        let output = nestedsgx().arg("verify").arg(&path).args(options).run();
        serde_json::from_str::<Value>(&output.stdout).unwrap()
    };
    assert_eq!(verify()["verified"], true);
    let mut evidence = fs::read(&path).unwrap();
    evidence[112] ^= 1;
    fs::write(&path, evidence).unwrap();
    assert_eq!(verify()["verified"], false);
}

/// The command that starts EGo's server on our quote libraries.
fn ego_server() -> String {
    let [server, libraries] = [needs("EGO_SERVER"), built("lib/nestedsgx/dcap")].map(quote);
    format!("env LD_LIBRARY_PATH={libraries} {server}")
}

fn egos_attested_server_verifies(guest: &mut Guest) {
    let line = format!("exec {}", ego_server());
    let _server = serve(guest, &line, LISTENS);
    let verify = |firmware| format!("nestedsgx verify {SERVER} --measurement {firmware}");
    run(guest, &verify(firmware_measurement()));
    run_to_failure(guest, &verify(format!("{:096}", 1))).has(&["measurement"]);
}

/// The certificate was made before the move, so the handshake shows that its key came along.
fn egos_server_moves(_: &mut ()) {
    const PID: u32 = 20000;
    let command = ego_server();
    let pair = Pair::boot(launch().args(["--memory=1500M", "--epc=320M"]));
    let [source, destination] = &pair.sides;
    source.start_daemon(PID, &command, "/dev/null");
    serve(
        source,
        &format!("exec tail --pid {PID} -f /dev/null"),
        LISTENS,
    );
    let to = destination.agent_address();
    let migrate = format!("nestedsgx migrate {PID} --to {to} --mode stop-copy --json");
    let report: Report = source.spawn(&migrate).wait_for(TIMEOUT).json();
    assert_eq!(report.enclaves, 1);
    let owner = pair.credentials.owner();
    let verify = format!("nestedsgx verify {SERVER} --owner {owner}");
    run(destination, &verify);
    run_to_failure(source, &verify).has(&["refused"]);
}
