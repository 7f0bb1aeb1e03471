//! Open Enclave.

use super::{Guest, run};
use nestedsgx_rig::{Cases, Run, built, cases, folder, needs, nestedsgx, quote};
use serde_json::Value;
use std::fs;

pub fn suite() -> Box<dyn Cases> {
    let suite = super::runtime_suite("open_enclave");
    suite
        .cases(cases![evidence_with_endorsements_verifies])
        .boxed()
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
