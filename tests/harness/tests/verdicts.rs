//! The harness against a stand-in for the guest.

use std::process::Command;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cases.sh");

fn run(variables: &[(&str, &str)]) -> (Option<i32>, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_run-cases"))
        .args([SCRIPT, "--nestedsgx", SCRIPT])
        .env_remove("CASES")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    (output.status.code(), text)
}

#[test]
fn each_case_gets_its_own_verdict() {
    let (status, text) = run(&[]);
    for expected in [
        "ok      cases::passes ",
        "exit status: 1\n        | the reason\n",
        "SKIP: cases::skips: nothing to test\n",
        "no end after 1 s\n",
        "the guest ended\n",
        "ok      cases::passes_again ",
        "\n2 passed, 3 failed, 1 skipped\n",
    ] {
        assert!(text.contains(expected), "no {expected:?} in {text}");
    }
    assert_eq!(status, Some(1));
}

#[test]
fn a_skip_is_no_failure() {
    let (status, text) = run(&[("CASES", "passes,skips")]);
    assert!(
        text.ends_with("\n2 passed, 0 failed, 1 skipped\n"),
        "{text}"
    );
    assert_eq!(status, Some(0));
}

#[test]
fn a_guest_that_does_not_boot_fails_every_case() {
    let (status, text) = run(&[("BOOT", "fails")]);
    assert!(
        text.ends_with("\n0 passed, 6 failed, 0 skipped\n"),
        "{text}"
    );
    assert_eq!(status, Some(1));
}
