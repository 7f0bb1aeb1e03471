//! `nestedsgx-mutants FOLDER [PART...]`, from the top of the checkout: removes each check in turn, or
//! those whose names contain a PART, and runs the native tests until one fails.
//!
//! It builds once, from a copy in FOLDER in which every check has a switch. FOLDER/results gets the
//! test that holds each check.

mod checks;
mod suite;
#[allow(dead_code, reason = "it is compiled here only to be linted")]
mod switch;

use checks::Check;
use std::fs;
use std::io::Write;
use std::path::{Path, absolute};
use std::process::{Command, ExitCode};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const CHECKED: [&str; 6] = [
    "attest/core/src/",
    "attest/verifier/src/currency.rs",
    "attest/verifier/src/verifier.rs",
    "monitor/src/",
    "svsm/core/src/",
    "svsm/guest-message/src/",
];
const EXCUSED: &str = "fuzz/mutants/survivors.txt";

/// Leaves a file alone if it is right, so that Cargo builds only what has changed.
fn update(path: &Path, bytes: &[u8]) -> Result<()> {
    if fs::read(path).ok().as_deref() != Some(bytes) {
        fs::create_dir_all(path.parent().ok_or("a file has a folder")?)?;
        fs::write(path, bytes)?;
    }
    Ok(())
}

fn copy_with_switches(tree: &Path) -> Result<Vec<Check>> {
    let listing = Command::new("git")
        .args(["ls-files", "--cached", "--others", "--exclude-standard"])
        .output()?;
    let mut checks = Vec::new();
    for path in String::from_utf8(listing.stdout)?.lines() {
        let mut bytes = fs::read(path).map_err(|error| format!("{path}: {error}"))?;
        let is_checked = CHECKED.iter().any(|start| path.starts_with(start));
        if is_checked && path.ends_with(".rs") && !path.contains("/tests") {
            bytes = checks::switched(path, &String::from_utf8(bytes)?, &mut checks)?.into();
        } else if path == "abi/src/lib.rs" {
            bytes.extend(b"pub mod switch;\n");
        }
        update(&tree.join(path), &bytes)?;
    }
    update(&tree.join("abi/src/switch.rs"), include_bytes!("switch.rs"))?;
    Ok(checks)
}

fn run() -> Result<bool> {
    let mut arguments = std::env::args().skip(1);
    let folder = absolute(arguments.next().ok_or("name a folder for the copy")?)?;
    let parts: Vec<_> = arguments.collect();
    let checks = copy_with_switches(&folder.join("tree"))?;
    let tests = suite::survey(&folder.join("tree"), &folder.join("target"))?;
    let excused = fs::read_to_string(EXCUSED)?;
    let mut results = fs::File::create(folder.join("results"))?;

    let (mut held, mut listed, mut unheld) = (0, 0, 0);
    'checks: for (number, Check { line, name }) in checks.iter().enumerate() {
        if !parts.is_empty() && !parts.iter().any(|part| name.contains(part)) {
            continue;
        }
        let mut reaching: Vec<_> = (tests.iter())
            .filter(|test| test.reaches.contains(&number))
            .collect();
        // After the quickest few, a test that lies near the check is the likeliest to notice.
        let near = |test: &&suite::Test| test.name.split("::").any(|part| name.contains(part));
        if let Some(rest) = reaching.get_mut(3..) {
            rest.sort_by_key(|test| !near(test));
        }
        for test in &reaching {
            if test.fails_without(number)? {
                writeln!(results, "{name}\n    held by {}", test.name)?;
                held += 1;
                continue 'checks;
            }
        }
        writeln!(results, "{name}\n    survives {} tests", reaching.len())?;
        if excused.lines().any(|line| line == name) {
            listed += 1;
        } else {
            println!(
                "{name}\n    line {line}, reached by {} tests",
                reaching.len()
            );
            unheld += 1;
        }
    }
    println!(
        "A test fails without {held} checks. {EXCUSED} has {listed} more, and lacks {unheld}."
    );
    Ok(unheld == 0)
}

fn main() -> ExitCode {
    let all_held = run().inspect_err(|error| eprintln!("{error}"));
    ExitCode::from(u8::from(!all_held.unwrap_or(false)))
}
