//! The last line of `make test` is true.

use std::path::Path;
use std::process::{Command, Output};

use crate::{checkout, text};

fn tally(top: &Path, rules: &str, targets: &[&str]) -> Output {
    std::fs::write(top.join("Makefile"), rules).unwrap();
    let mut tally = Command::new(checkout().join(".ci/tally"));
    tally.arg("logs").args(targets).env_remove("MAKEFLAGS");
    tally.current_dir(top).output().unwrap()
}

#[test]
fn every_kind_of_report_is_counted_once() {
    const CARGO: &str =
        "test result: ok. 3 passed; 0 failed; 1 ignored; 0 measured; 9 filtered out";
    let cases = [
        ("true".into(), "1 passed, 0 failed, 0 skipped"),
        ("false".into(), "0 passed, 1 failed, 0 skipped"),
        (
            "echo 'SKIP: no tool'".into(),
            "0 passed, 0 failed, 1 skipped",
        ),
        (
            format!("echo '{CARGO}'; echo '{CARGO}'"),
            "6 passed, 0 failed, 2 skipped",
        ),
        (
            format!("echo 'test a ... SKIP: why'; echo '{CARGO}'"),
            "2 passed, 0 failed, 2 skipped",
        ),
        (
            format!("echo '..SKIP: why'; echo '{CARGO}'; false"),
            "2 passed, 1 failed, 2 skipped",
        ),
        (
            "echo 'SKIP: why'; echo 'vm: 4 passed, 2 failed, 1 skipped'".into(),
            "4 passed, 2 failed, 1 skipped",
        ),
    ];
    for (recipe, total) in cases {
        let top = tempfile::tempdir().unwrap();
        let output = tally(top.path(), &format!("case:\n\t@{recipe}\n"), &["case"]);
        assert_eq!(text(&output.stdout).lines().last(), Some(total), "{recipe}");
        assert_eq!(
            output.status.success(),
            total.contains(" 0 failed"),
            "{recipe}"
        );
    }
}

#[test]
fn two_lanes_make_each_target_and_a_shared_prerequisite_once() {
    let top = tempfile::tempdir().unwrap();
    // `first` can end only if the other lane takes `last`.
    let rules = "\
        shared:\n\techo $@ >>made; sleep 0.2; touch $@\n\
        first: shared\n\techo $@ >>made; timeout 60 sh -c 'until grep -q last made; do sleep 0.1; done'\n\
        aside last: shared\n\techo $@ >>made\n";
    let output = tally(top.path(), rules, &["first", "last", "--beside", "aside"]);
    let total = text(&output.stdout).lines().last().map(str::to_owned);
    assert_eq!(total.unwrap(), "3 passed, 0 failed, 0 skipped");
    let made = std::fs::read_to_string(top.path().join("made")).unwrap();
    let mut made: Vec<_> = made.lines().collect();
    made.sort_unstable();
    assert_eq!(made, ["aside", "first", "last", "shared"]);
}
