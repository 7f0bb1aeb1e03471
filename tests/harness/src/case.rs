//! One case: finding it, and running it under its time-out.

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

const DEFAULT_SECONDS: u64 = 120;
const SKIP_STATUS: i32 = 77;

#[derive(Clone, Serialize, Deserialize)]
pub struct Case {
    pub program: PathBuf,
    pub name: String,
    pub seconds: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    Passed,
    Skipped,
    Failed(String),
}

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub verdict: Verdict,
    pub elapsed: Duration,
    pub output: String,
}

impl Case {
    pub fn list(program: &Path) -> Result<Vec<Self>> {
        let context = || format!("`{} --list` failed", program.display());
        let list = Command::new(program).arg("--list").output();
        let list = list.with_context(context)?;
        ensure!(list.status.success() && !list.stdout.is_empty(), context());
        let lines = String::from_utf8(list.stdout).with_context(context)?;
        let cases = lines.lines().map(|line| {
            let (name, seconds) = match line.split_once(' ') {
                Some((name, seconds)) => (name, seconds.parse().with_context(context)?),
                None => (line, DEFAULT_SECONDS),
            };
            Ok(Self {
                program: program.into(),
                name: name.into(),
                seconds,
            })
        });
        cases.collect()
    }

    pub fn title(&self) -> String {
        let program = self.program.file_stem().unwrap_or_default();
        format!("{}::{}", program.to_string_lossy(), self.name)
    }

    pub fn run(&self) -> Result<Outcome> {
        // A file, unlike a pipe, does not make us wait for a process that the case left behind.
        let mut log = File::from(memfd_create("output", MemfdFlags::CLOEXEC)?);

        let start = Instant::now();
        let mut child = Command::new(&self.program)
            .arg(&self.name)
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log.try_clone()?)
            .process_group(0)
            .spawn()
            .with_context(|| format!("cannot start {}", self.program.display()))?;
        let group = Pid::from_child(&child);
        let (sender, ended) = mpsc::channel();
        std::thread::spawn(move || sender.send(child.wait()));
        let verdict = match ended.recv_timeout(Duration::from_secs(self.seconds)) {
            Err(_) => Verdict::Failed(format!("no end after {} s", self.seconds)),
            Ok(status) => match status? {
                status if status.success() => Verdict::Passed,
                status if status.code() == Some(SKIP_STATUS) => Verdict::Skipped,
                status => Verdict::Failed(status.to_string()),
            },
        };
        // It fails if the case left nothing behind.
        let _ = kill_process_group(group, Signal::KILL);

        let mut output = Vec::new();
        log.rewind()?;
        log.read_to_end(&mut output)?;
        Ok(Outcome {
            verdict,
            elapsed: start.elapsed(),
            output: String::from_utf8_lossy(&output).into(),
        })
    }
}
