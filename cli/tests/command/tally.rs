//! The last line of `make test` is true.

use std::process::Command;

use crate::{checkout, text};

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
        std::fs::write(top.path().join("Makefile"), format!("case:\n\t@{recipe}\n")).unwrap();
        let mut tally = Command::new(checkout().join(".ci/tally"));
        let output = tally
            .args(["logs", "case"])
            .env_remove("MAKEFLAGS")
            .current_dir(&top)
            .output()
            .unwrap();
        assert_eq!(text(&output.stdout).lines().last(), Some(total), "{recipe}");
        assert_eq!(
            output.status.success(),
            total.contains(" 0 failed"),
            "{recipe}"
        );
    }
}
