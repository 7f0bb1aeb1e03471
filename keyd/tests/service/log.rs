//! The log: what an audit finds, and what a crash leaves.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use nestedsgx_abi::protocol::migration::role;

use crate::assert_refused;
use crate::rig::{Rig, TOKEN};

const SPENT: &str = "given to another session";

fn audit(rig: &Rig, lines: &[&str]) -> Result<String, String> {
    rig.write("copy", lines.join("\n") + "\n");
    rig.run(&format!("audit copy {TOKEN}"))
}

pub fn head(report: &str) -> &str {
    report
        .split_once("The head is ")
        .unwrap()
        .1
        .lines()
        .next()
        .unwrap()
}

#[test]
fn an_edited_reordered_or_cut_log_is_detected_and_stops_the_service() {
    let (mut rig, [a, b]) = Rig::with_machines();
    rig.share(&a.sends_to(&b)).unwrap();
    rig.kill();
    let log = rig.read("log");
    let lines: Vec<&str> = log.lines().collect();
    let report = audit(&rig, &lines).unwrap();
    assert!(report.contains("granted migration from a to b"), "{report}");
    let [founded, started, policy, first, second, grant] = lines[..] else {
        panic!("{log}");
    };

    let (last, middle) = (
        grant.replace("\"time\":1", "\"time\":2"),
        started.replace("bytes\":0", "bytes\":1"),
    );
    let forgeries: [(&[&str], &str); 8] = [
        (
            &[founded, started, policy, first, second, &last],
            "line 6 of the log: its signature",
        ),
        (
            &[founded, &middle, policy, first, second, grant],
            "line 2 of the log: its signature",
        ),
        (
            &[founded, started, policy, second, first, grant],
            "record 5 where 4 belongs",
        ),
        (
            &[founded, started, policy, second, grant],
            "record 5 where 4 belongs",
        ),
        (
            &[started, policy, first, second, grant],
            "record 2 where 1 belongs",
        ),
        (
            &[founded, started, policy, first, second],
            "cut: it has 5 records, and the head is record 6",
        ),
        (
            &[founded, started, policy, first, second, grant, "note"],
            "line 7 of the log: it is not",
        ),
        (&[], "cut: it has 0 records"),
    ];
    for (lines, cause) in forgeries {
        assert_refused(audit(&rig, lines), cause);
        assert_refused(rig.launch("copy"), "is not the log that this token kept");
    }
    rig.write("copy", &log[..log.len() - 9]);
    assert_refused(rig.run(&format!("audit copy {TOKEN}")), "the log is cut");

    // Without the token, only a head that was noted shows a cut.
    let offline = "audit copy --key keyd.pub";
    assert_refused(rig.run(offline), "NOT checked");
    assert_refused(
        rig.run(&format!("{offline} --head {}", head(&report))),
        "the log is cut",
    );
    assert_refused(rig.run("audit log --key owner.pem"), "another key service");

    rig.write(
        "log",
        format!("\u{feff}{}", log.trim_end().replace('\n', "\r\n\r\n")),
    );
    assert_eq!(rig.run(&format!("audit log {TOKEN}")), Ok(report));
    rig.start().unwrap();
    assert_eq!(rig.count("started"), 2);
}

#[test]
fn a_crash_between_the_disk_and_the_token_releases_nothing_and_forgets_nothing() {
    let (mut rig, [a, b]) = Rig::with_machines();
    let log = rig.log();
    for fault in [
        "kill-C_CreateObject",
        "kill-C_DestroyObject",
        "fail-C_CreateObject",
    ] {
        let pair = a.sends_to(&b);
        rig.write(fault, "");
        assert_refused(rig.share(&pair), "cannot reach");
        let status = rig.await_end();
        assert_eq!(
            status.signal().or(status.code()),
            Some(if fault.starts_with("kill") { 9 } else { 1 })
        );
        rig.remove(fault);
        assert_eq!(rig.events().pop().unwrap()["key"], pair[0].key(&log));

        rig.start().unwrap();
        assert_refused(rig.share(&a.pairs(pair[0].hello(), &b)), SPENT);
        rig.share(&pair).unwrap();
    }
}

#[test]
fn half_a_record_is_dropped_and_one_that_was_never_answered_cannot_come_back() {
    let (mut rig, [a, b]) = Rig::with_machines();
    rig.write("kill-C_CreateObject", "");
    assert_refused(rig.share(&a.sends_to(&b)), "cannot reach");
    rig.await_end();
    rig.remove("kill-C_CreateObject");
    let ahead = rig.read("log");
    let last = ahead.lines().last().unwrap();
    rig.write("log", &ahead[..ahead.len() - 21]);

    rig.start().unwrap();
    assert_eq!(
        rig.events().pop().unwrap()["discarded_bytes"],
        last.len() - 20
    );
    let lines: Vec<&str> = ahead.lines().collect();
    assert_refused(audit(&rig, &lines), "does not match the head");
}

#[test]
fn no_key_is_granted_twice_whenever_the_service_is_killed() {
    let (mut rig, [a, b]) = Rig::with_machines();
    for delay in (0..8).map(|step| Duration::from_millis(6 * step)) {
        let source = a.hello(role::SOURCE);
        let pairs = [a.pairs(source, &b), a.pairs(source, &b)];
        let client = rig.client();
        let request = nestedsgx_keyd::protocol::Request::Share(
            pairs[0].clone().map(|it| it.evidence).into(),
            None,
        );
        let asking = std::thread::spawn(move || client.ask::<serde_json::Value>(&request).is_ok());
        std::thread::sleep(delay);
        rig.kill();
        let was_answered = asking.join().unwrap();
        rig.start().unwrap();
        let second_wins = rig.share(&pairs[1]).is_ok();
        assert!(!(was_answered && second_wins));
        assert_eq!(rig.share(&pairs[0]).is_ok(), !second_wins);
    }
    assert_eq!(rig.count("started"), 9);
}

#[test]
fn two_services_cannot_both_go_on_with_one_token() {
    let (mut rig, [a, b]) = Rig::with_machines();
    assert_refused(rig.launch("./log"), "another service is using");
    rig.kill_and_start();
    rig.write("copy", rig.read("log"));
    let (mut other, _) = rig.launch("copy").unwrap();
    let outcome = rig.share(&a.sends_to(&b));
    other.kill().unwrap();
    other.wait().unwrap();
    assert_refused(outcome, "cannot reach");
    assert_eq!(rig.await_end().code(), Some(1));
    assert!(
        rig.read("log.stderr")
            .contains("another service is using this token")
    );
    rig.run(&format!("audit copy {TOKEN}")).unwrap();
}

#[test]
fn a_log_whose_end_was_not_checked_is_not_called_verified() {
    let (mut rig, []) = Rig::with_machines();
    let earlier = rig.run(&format!("audit log {TOKEN}")).unwrap();
    rig.write("cut", rig.read("log"));
    rig.kill_and_start();
    let latest = rig.run(&format!("audit log {TOKEN}")).unwrap();
    let (earlier, latest) = (head(&earlier), head(&latest));

    for options in [String::new(), format!(" --head {earlier}")] {
        let audit = format!("audit cut --key keyd.pub{options}");
        let text = rig.run(&audit).unwrap_err();
        assert!(!text.to_lowercase().contains("verified"), "{text}");
        assert_eq!(head(&text), earlier);
        let json = rig.run(&format!("{audit} --json")).unwrap_err();
        let json: serde_json::Value = serde_json::from_str(&json).unwrap();
        assert_eq!(
            ["verified", "end_checked", "intact"].map(|key| &json[key]),
            [false, false, true]
        );
        assert!(json["error"].as_str().unwrap().contains("NOT checked"));
    }
    let ending = |log, end| rig.run(&format!("audit {log} --key keyd.pub --end {end}"));
    assert!(ending("log", latest).unwrap().contains("\nVERIFIED"));
    assert_refused(ending("cut", latest), "the log is cut");
    assert_refused(ending("log", earlier), "not the latest head");
}

/// `make demo-hsm` wrote it, in the first release that had a key service. It must always verify.
#[test]
fn a_log_of_the_first_version_verifies() {
    let rig = Rig::blank();
    rig.write("log", include_str!("../fixtures/audit-v1.log"));
    rig.write("keyd.pub", include_str!("../fixtures/audit-v1.pub"));
    let expected = include_str!("../fixtures/audit-v1.txt");
    let report = rig.run(&format!(
        "audit log --key keyd.pub --end {}",
        head(expected)
    ));
    assert_eq!(report.unwrap(), expected);
}
