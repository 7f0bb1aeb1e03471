//! The few commands of QEMU's machine protocol (QMP) that save and load a machine.

use std::io::{BufRead, BufReader, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::{Value, json};

/// QEMU answers at once, unless the host is very busy.
const TIMEOUT: Option<Duration> = Some(Duration::from_secs(120));

/// An error that QEMU answered with, and after which it goes on running.
#[derive(Debug)]
pub struct Refusal(String);

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

pub struct Monitor {
    socket: BufReader<UnixStream>,
    /// The status in the last event of a migration.
    migration: Value,
}

impl Monitor {
    pub fn connect(socket: UnixStream) -> Result<Self> {
        socket.set_read_timeout(TIMEOUT)?;
        let mut monitor = Self {
            socket: BufReader::new(socket),
            migration: Value::Null,
        };
        // The greeting.
        monitor.receive()?;
        monitor.command("qmp_capabilities")?;
        Ok(monitor)
    }

    fn receive(&mut self) -> Result<Value> {
        let mut line = String::new();
        ensure!(self.socket.read_line(&mut line)? > 0, "QEMU has ended");
        let message: Value = serde_json::from_str(&line)?;
        if message["event"] == "MIGRATION" {
            self.migration = message["data"]["status"].clone();
        }
        Ok(message)
    }

    fn call(&mut self, command: &str, arguments: Value, fds: &[BorrowedFd]) -> Result<()> {
        let line = format!("{}\n", json!({"execute": command, "arguments": arguments}));
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() {
            rights.push(SendAncillaryMessage::ScmRights(fds));
        }
        let text = [IoSlice::new(line.as_bytes())];
        sendmsg(
            self.socket.get_ref(),
            &text,
            &mut rights,
            SendFlags::NOSIGNAL,
        )?;
        loop {
            let message = self.receive()?;
            if let Some(error) = message.get("error") {
                bail!(Refusal(format!(
                    "QEMU refused {command}: {}",
                    error["desc"]
                )));
            } else if message.get("return").is_some() {
                return Ok(());
            }
        }
    }

    /// Starts a migration of all but the RAM, by `command`, and gives our end of its stream.
    pub fn migrate(&mut self, command: &str) -> Result<UnixStream> {
        let capabilities =
            ["x-ignore-shared", "events"].map(|name| json!({"capability": name, "state": true}));
        let arguments = json!({"capabilities": capabilities});
        self.call("migrate-set-capabilities", arguments, &[])?;
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(TIMEOUT)?;
        self.call("getfd", json!({"fdname": "state"}), &[theirs.as_fd()])?;
        self.call(command, json!({"uri": "fd:state"}), &[])?;
        Ok(ours)
    }

    pub fn wait_until_migrated(&mut self) -> Result<()> {
        loop {
            match self.migration.as_str() {
                Some("completed") => return Ok(()),
                Some("failed") => bail!("QEMU failed to migrate the machine"),
                _ => self.receive()?,
            };
        }
    }

    pub fn add_device(&mut self, device: Value) -> Result<()> {
        self.call("device_add", device, &[])
    }

    /// Gives a command that has no arguments.
    pub fn command(&mut self, name: &str) -> Result<()> {
        self.call(name, json!({}), &[])
    }
}
