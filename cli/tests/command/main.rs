//! The built command, used as a user would. `make` must have run.

mod desk;
mod doctor;
mod endings;
mod init;
mod install;
mod launch;
mod list;
mod network;
mod posix;
mod refusals;
mod surroundings;
mod tally;
mod terminal;
mod upgrades;
mod version_1;
mod writes;

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn nestedsgx() -> PathBuf {
    std::env::var_os("NESTEDSGX")
        .map_or_else(|| checkout().join("build/bin/nestedsgx"), PathBuf::from)
}

/// `nestedsgx run OPTIONS -- sh -c SCRIPT`, with a time limit and piped output.
fn shell_with(nestedsgx: &Path, options: &[&str], script: &str) -> Command {
    let mut command = Command::new(nestedsgx);
    command.arg("run").args(options);
    if !options.contains(&"--timeout") {
        command.args(["--timeout", "300"]);
    }
    if !options.contains(&"--state") {
        command.arg("--new-chip");
    }
    command.args(["--", "/bin/sh", "-c", script]);
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

fn shell(options: &[&str], script: &str) -> Command {
    shell_with(&nestedsgx(), options, script)
}

/// Starts a script, and waits for its line "ready".
fn start(command: &mut Command) -> Child {
    let mut child = command.spawn().unwrap();
    let mut line = String::new();
    BufReader::with_capacity(1, child.stdout.as_mut().unwrap())
        .read_line(&mut line)
        .unwrap();
    assert!(
        line == "ready\n",
        "{line}{}",
        text(&child.wait_with_output().unwrap().stderr)
    );
    child
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

/// The output of a run that must succeed.
#[track_caller]
fn stdout_of(output: Output) -> String {
    assert!(
        output.status.success(),
        "{}\n{}{}",
        output.status,
        text(&output.stdout),
        text(&output.stderr)
    );
    text(&output.stdout)
}

/// Holds that our last words name the cause.
#[track_caller]
fn assert_fails(output: &Output, status: i32, cause: &str) {
    let stderr = text(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{stderr}");
    let last = stderr.lines().last().unwrap_or_default();
    assert!(
        last.starts_with("nestedsgx: ") && last.contains(cause),
        "{stderr}"
    );
}

/// A copy of the command in `prefix`, with every installed file but `missing`.
fn installation_without(prefix: &Path, missing: &str) -> PathBuf {
    let (command, library) = (prefix.join("bin/nestedsgx"), prefix.join("lib/nestedsgx"));
    std::fs::create_dir_all(prefix.join("bin")).unwrap();
    std::fs::create_dir_all(&library).unwrap();
    // Not `fs::copy`: another test's fork could inherit the open file, and make it too busy to run.
    assert!(
        Command::new("cp")
            .arg(nestedsgx())
            .arg(&command)
            .status()
            .unwrap()
            .success()
    );
    for entry in std::fs::read_dir(nestedsgx().with_file_name("../lib/nestedsgx")).unwrap() {
        let entry = entry.unwrap();
        if entry.file_name() != missing {
            std::os::unix::fs::symlink(entry.path(), library.join(entry.file_name())).unwrap();
        }
    }
    command
}
