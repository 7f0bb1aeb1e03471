//! A relay in front of the destination's agent, which sees, holds and changes a source's requests.

use super::service::Service;
use super::stepper::Stepper;
use nestedsgx_rig::{GuestProcess, Output, Side, Status, built, folder, quote, wait_until};
use serde_json::Value;
use std::fs;
use tempfile::TempDir;

/// A running `tests/migrate/relay.c`.
pub struct Relay {
    process: GuestProcess,
    address: String,
    folder: TempDir,
    /// How many held requests have been passed on.
    passed: usize,
}

impl Relay {
    /// Starts it on the other side. It holds each request of `kind`, such as `start`, if one is given.
    #[track_caller]
    pub fn start(service: &Service, kind: Option<&str>) -> Self {
        let (side, folder) = (service.there(), folder());
        let (relay, files) = (quote(built("tests/migrate/relay")), quote(folder.path()));
        let kind = kind.unwrap_or_default();
        let process = side.spawn(&format!("exec {relay} {} {files} {kind}", side.address));
        process.await_output("listening");
        Self {
            process,
            address: format!("{}:7448", side.address),
            folder,
            passed: 0,
        }
    }

    /// The arguments of `nestedsgx migrate` that move the program through it.
    pub fn route(&self, service: &Service, options: &str) -> String {
        format!("{} --to {} {options}", service.pid, self.address)
    }

    /// Starts a relay and a migration through it, and waits until it holds a request of `kind`.
    #[track_caller]
    pub fn holding(service: &Service, kind: &str, options: &str) -> (Self, Stepper) {
        let relay = Self::start(service, Some(kind));
        let command = Stepper::start(service, &relay.route(service, options), &[]);
        relay.await_held(&command);
        (relay, command)
    }

    /// Waits until it holds the next request, and tells if the command has ended instead.
    #[track_caller]
    fn holds_another(&self, command: &Stepper) -> bool {
        let mut holds = false;
        wait_until("the relay holds a request", || {
            holds = self.process.peek().says(&format!("held {}.", self.passed));
            holds || command.0.peek().status != Status::Running
        });
        holds
    }

    #[track_caller]
    pub fn await_held(&self, command: &Stepper) {
        let holds = self.holds_another(command);
        assert!(holds, "the command has ended: {}", command.0.peek());
    }

    /// Passes the held request on, with the changes that `change` makes to its body.
    #[track_caller]
    pub fn pass(&mut self, change: impl FnOnce(&mut Vec<u8>)) {
        let path = |name: &str| self.folder.path().join(format!("{name}.{}", self.passed));
        let mut body = fs::read(path("held")).unwrap();
        change(&mut body);
        fs::write(path("changed"), body).unwrap();
        self.process.write("c");
        self.passed += 1;
    }

    /// Passes the held request on, and all later ones.
    #[track_caller]
    pub fn pass_all(&self) {
        self.process.write("a");
    }

    /// Changes each held request until the command ends, and gives its result.
    #[track_caller]
    pub fn change_all(
        &mut self,
        command: &Stepper,
        mut change: impl FnMut(&mut Vec<u8>),
    ) -> Output {
        while self.holds_another(command) {
            self.pass(&mut change);
        }
        command.finish()
    }

    /// All frames that have passed in one direction: `requests` or `answers`.
    pub fn recorded(&self, direction: &str) -> Vec<u8> {
        let read = |number| fs::read(self.folder.path().join(format!("{direction}.{number}"))).ok();
        (0..).map_while(read).flatten().collect()
    }

    /// Sends the first connection's requests to a side's agent again, and gives the answers.
    #[track_caller]
    pub fn replay(&self, from: &Side, to: &Side) -> Vec<Value> {
        let files = folder();
        let mut requests = fs::read(self.folder.path().join("requests.0")).unwrap();
        // The agent hangs up at this last frame, which is too large.
        requests.extend([0xff; 8]);
        fs::write(files.path().join("requests"), requests).unwrap();
        let (place, agent) = (quote(files.path()), to.agent_address());
        let _ = from.sh(&format!(
            "cd /etc/nestedsgx && exec openssl s_client -quiet -connect {agent} -CAfile ca.crt \
             -cert agent.crt -key agent.key <{place}/requests >{place}/answers"
        ));
        heads(&fs::read(files.path().join("answers")).unwrap())
    }
}

/// The JSON of each frame. A frame is two big-endian lengths, JSON and a body.
fn heads(mut frames: &[u8]) -> Vec<Value> {
    let mut heads = Vec::new();
    while let Some((lengths, rest)) = frames.split_at_checked(8) {
        let length = |at: usize| u32::from_be_bytes(lengths[at..at + 4].try_into().unwrap());
        let (head, rest) = rest.split_at(length(0) as usize);
        heads.push(serde_json::from_slice(head).unwrap());
        frames = &rest[length(4) as usize..];
    }
    heads
}

/// Calls `change` with the offset and the bytes of each page in the body of a `pages` request.
pub fn change_pages(mut batch: &mut [u8], mut change: impl FnMut(&mut u64, &mut [u8])) {
    const HEADER: usize = 40;
    const IS_ZERO: u8 = 4;
    while let Some((header, rest)) = batch.split_at_mut_checked(HEADER) {
        let (page, rest) = rest.split_at_mut(if header[8] & IS_ZERO == 0 { 4096 } else { 0 });
        let mut offset = u64::from_le_bytes(header[..8].try_into().unwrap());
        change(&mut offset, page);
        header[..8].copy_from_slice(&offset.to_le_bytes());
        batch = rest;
    }
}
