//! The native tests of the copy.

use crate::Result;
use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

/// Each workspace, with what `cargo test` is to build in it.
const BUILDS: [(&str, &str); 2] = [
    (
        ".",
        "-p nestedsgx-monitor -p nestedsgx-attest -p nestedsgx-attest-appraisal -p nestedsgx-attest-core -p nestedsgx-guest-message",
    ),
    ("svsm", "-p nestedsgx-svsm-core"),
];

pub struct Test {
    program: PathBuf,
    pub name: String,
    pub time: Duration,
    /// The checks whose removal changes what it executes.
    pub reaches: BTreeSet<usize>,
}

fn build(workspace: &Path, packages: &str, target: &Path) -> Result<Vec<PathBuf>> {
    let output = Command::new("cargo")
        .args("test --locked --no-run --tests --no-default-features --target-dir".split(' '))
        .arg(target)
        .args(packages.split(' '))
        .current_dir(workspace)
        .output()?;
    let log = String::from_utf8(output.stderr)?;
    if !output.status.success() {
        return Err(format!("the copy does not build:\n{log}").into());
    }
    let program = |line: &str| {
        let (_, path) = line.trim().strip_prefix("Executable")?.rsplit_once('(')?;
        Some(workspace.join(path.strip_suffix(')')?))
    };
    Ok(log.lines().filter_map(program).collect())
}

/// A test that hangs without its check has failed too.
fn start(program: &Path, seconds: u64) -> Command {
    let mut command = Command::new("timeout");
    (command.arg(seconds.to_string()).arg(program))
        .arg("--test-threads=1")
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    command
}

fn lines(child: &mut Child) -> impl Iterator<Item = String> + use<> {
    let output = child.stdout.take().expect("it is piped");
    BufReader::new(output).lines().map_while(|line| line.ok())
}

/// Builds the tests, and runs each once with every check in place.
pub fn survey(tree: &Path, target: &Path) -> Result<Vec<Test>> {
    let mut tests: Vec<Test> = Vec::new();
    for (workspace, packages) in BUILDS {
        for program in build(&tree.join(workspace), packages, target)? {
            let (mut child, mut since) = (start(&program, 3600).spawn()?, Instant::now());
            let mut reaches = BTreeSet::new();
            let mut name = None;
            for line in lines(&mut child) {
                if let Some((test, _)) = line
                    .strip_prefix("test ")
                    .and_then(|it| it.split_once(" ... "))
                {
                    if let Some(unfinished) = name.replace(test.to_string()) {
                        eprintln!("{unfinished} did not pass");
                        reaches.clear();
                    }
                }
                if let Some(check) = line.strip_prefix("reached ") {
                    reaches.insert(check.parse()?);
                } else if let Some(name) =
                    name.take_if(|_| line == "ok" || line.ends_with("... ok"))
                {
                    tests.push(Test {
                        program: program.clone(),
                        name,
                        time: std::mem::replace(&mut since, Instant::now()).elapsed(),
                        reaches: std::mem::take(&mut reaches),
                    });
                }
            }
            if !child.wait()?.success() {
                eprintln!(
                    "{} has a test that fails as it is, and holds nothing",
                    program.display()
                );
            }
        }
    }
    Ok(tests)
}

impl Test {
    pub fn fails_without(&self, check: usize) -> Result<bool> {
        let status = start(&self.program, 20 + 5 * self.time.as_secs())
            .args(["--exact", &self.name])
            .env("MUTANT", check.to_string())
            .stdout(Stdio::null())
            .status()?;
        Ok(!status.success())
    }
}
