//! Commands whose output goes to a log in `build/logs/`.

use anyhow::{Context, Result, bail, ensure};
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// Commands that run in order until one fails.
pub struct Step {
    pub name: String,
    commands: Vec<Command>,
}

/// How a step ended.
pub struct Finished {
    name: String,
    passed: bool,
    elapsed: Duration,
    log: Option<PathBuf>,
}

impl Step {
    pub fn new(name: &str, commands: impl IntoIterator<Item = impl Into<Command>>) -> Self {
        Self {
            name: name.into(),
            commands: commands.into_iter().map(Into::into).collect(),
        }
    }

    /// The same step at the lowest priority.
    pub fn in_background(self) -> Self {
        let commands = self.commands.iter().map(|command| {
            let mut nice = Command::new("nice");
            nice.arg("-19").arg(command.get_program());
            nice.args(command.get_args());
            nice.envs(
                command
                    .get_envs()
                    .filter_map(|(name, value)| Some((name, value?))),
            );
            nice
        });
        Self::new(&self.name, commands)
    }

    /// Runs it with its output on ours.
    pub fn run(self) -> Result<Finished> {
        self.run_into(None)
    }

    /// Runs it with its output in a log.
    pub fn run_logged(self) -> Result<Finished> {
        fs::create_dir_all("build/logs")?;
        let name = self.name.replace(|it: char| !it.is_alphanumeric(), "-");
        self.run_into(Some(format!("build/logs/{name}.log").into()))
    }

    fn run_into(self, log: Option<PathBuf>) -> Result<Finished> {
        let file = log.as_ref().map(File::create).transpose()?;
        let (start, mut passed) = (Instant::now(), true);
        for mut command in self.commands {
            command.stdin(Stdio::null());
            if let Some(file) = &file {
                command.stdout(file.try_clone()?).stderr(file.try_clone()?);
            }
            let context = format!("cannot start {command:?}");
            passed = passed && command.status().context(context)?.success();
        }
        Ok(Finished {
            name: self.name,
            passed,
            elapsed: start.elapsed(),
            log,
        })
    }

    /// Says what it does, and shows its output only if it fails or `V` is set.
    pub fn announce(self) -> Result<()> {
        eprintln!("{}", self.name);
        let finished = match std::env::var_os("V") {
            Some(_) => self.run()?,
            None => self.run_logged()?,
        };
        if !finished.passed {
            finished.show_log()?;
            bail!("this step failed: {}", finished.name);
        }
        Ok(())
    }
}

impl Finished {
    pub fn show_log(&self) -> Result<()> {
        if let Some(log) = &self.log {
            println!("=== {}", self.name);
            print!("{}", String::from_utf8_lossy(&fs::read(log)?));
        }
        Ok(())
    }

    pub fn passed(&self) -> bool {
        self.passed
    }
}

/// Prints a line for each step, and fails if one has.
pub fn conclude(steps: &[Finished]) -> Result<()> {
    println!();
    for step in steps {
        let verdict = if step.passed { "ok" } else { "FAILED" };
        println!(
            "{verdict:6} {:24} {:4} s",
            step.name,
            step.elapsed.as_secs()
        );
    }
    ensure!(steps.iter().all(Finished::passed), "a step failed");
    Ok(())
}
