//! A process that only keeps a session open, so that the session outlives whoever works on it.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use rustix::process::setsid;
use serde::{Deserialize, Serialize};

use crate::driver::Session;
use crate::tree::Process;

/// A program that may be in /usr/sbin, which not every PATH has.
pub fn system_command(program: &str) -> Command {
    let mut command = Command::new(program);
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin".into()]);
    command.env("PATH", std::env::join_paths(folders).unwrap_or(path));
    command
}

/// Starts a program that no terminal's signal reaches, and that we need not outlive.
pub fn spawn_detached(command: &mut Command) -> Result<i32> {
    command.current_dir("/").stdout(Stdio::null());
    // SAFETY: the closure makes one system call, which is safe after `fork`.
    unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) };
    let mut child = command
        .spawn()
        .with_context(|| format!("cannot run {}", command.get_program().to_string_lossy()))?;
    let pid = child.id() as i32;
    std::thread::spawn(move || child.wait());
    Ok(pid)
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Holder(Process);

impl Holder {
    pub fn start(session: Session) -> Result<Self> {
        let mut command = Command::new("sleep");
        command.arg0("nestedsgx-session").arg("infinity");
        command.stdin(session.0).stderr(Stdio::null());
        Process::find(spawn_detached(&mut command)?).map(Self)
    }

    pub fn session(&self) -> Result<Session> {
        let session = self.0.descriptor(0).map(Session);
        session.with_context(|| format!("process {}, which held the session, is gone", self.0.pid))
    }

    /// The session ends when its other descriptors are closed too.
    pub fn stop(&self) {
        self.0.kill();
    }
}
