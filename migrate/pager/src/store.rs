//! One enclave's sealed copies on the sub-hosts.
//!
//! `nestedsgx:1:SPACE:GROUP` is a hash with a field `PAGE:TAG` for each copy in one group of 512
//! pages, and `nestedsgx:1:SPACE:groups` is the set of a sub-host's groups. A copy's name is its
//! own, so no write, however late or often it arrives, can replace a good copy.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use anyhow::{Result, ensure};
use redis::{Cmd, ConnectionLike, FromRedisValue, Value, cmd};

use crate::sub_hosts::{SubHost, SubHosts};
use nestedsgx_migrate_core::driver::{GROUP_BYTES, Name, PAGE};

/// How long a sub-host may be silent before we connect anew.
pub const TIMEOUT: Duration = Duration::from_secs(10);
const PREFIX: &str = "nestedsgx:1";

/// Returns the field that holds a copy. Half a tag tells copies apart, and the main host keeps the whole.
fn field(name: Name) -> String {
    let half = u128::from_be_bytes(name.tag) >> 64;
    format!("{}:{half:016x}", name.offset / PAGE)
}

/// For each group, the places of its names in the list.
fn by_group(names: impl Iterator<Item = Name>) -> BTreeMap<u64, Vec<(usize, String)>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (place, name) in names.enumerate() {
        let group = groups.entry(name.offset / GROUP_BYTES).or_default();
        group.push((place, field(name)));
    }
    groups
}

struct Line {
    host: SubHost,
    timeout: Duration,
    connection: Option<Box<dyn ConnectionLike + Send>>,
    /// The groups that this connection has put in the sub-host's set.
    listed: HashSet<u64>,
}

impl Line {
    /// A failure ends the connection, so that a late answer is not taken for the next command's.
    fn ask<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<T> {
        let connection = self.connection.take();
        let connection = connection.map_or_else(|| self.host.connect(self.timeout), Ok);
        let answer = connection.and_then(|mut it| Ok((command.query(&mut *it)?, it)));
        let (answer, connection) = answer.map_err(|error| {
            self.listed.clear();
            self.host.explain(error)
        })?;
        self.connection = Some(connection);
        Ok(answer)
    }
}

pub struct Store {
    space: String,
    lines: Vec<Line>,
}

impl Store {
    /// It connects when it is first used.
    pub fn new(hosts: &SubHosts, space: &str) -> Self {
        Self::with_timeout(hosts, space, TIMEOUT)
    }

    pub fn with_timeout(hosts: &SubHosts, space: &str, timeout: Duration) -> Self {
        let line = |host: &SubHost| Line {
            host: host.clone(),
            timeout,
            connection: None,
            listed: HashSet::new(),
        };
        Self {
            space: format!("{PREFIX}:{space}"),
            lines: hosts.iter().map(line).collect(),
        }
    }

    fn place_of(&self, group: u64) -> usize {
        (group % self.lines.len() as u64) as usize
    }

    pub fn host_of(&self, name: Name) -> &str {
        &self.lines[self.place_of(name.offset / GROUP_BYTES)]
            .host
            .name
    }

    fn on(&self, command: &str, key: impl std::fmt::Display) -> Cmd {
        let mut command = cmd(command);
        command.arg(format!("{}:{key}", self.space));
        command
    }

    /// It succeeds only once the sub-hosts have acknowledged every copy.
    pub fn put(&mut self, copies: &[(Name, &[u8])]) -> Result<()> {
        for (group, fields) in by_group(copies.iter().map(|copy| copy.0)) {
            let (mut list, mut write) = (self.on("SADD", "groups"), self.on("HSET", group));
            for (place, field) in fields {
                write.arg(field).arg(copies[place].1);
            }
            let place = self.place_of(group);
            let line = &mut self.lines[place];
            if line.listed.insert(group) {
                line.ask::<u64>(list.arg(group))?;
            }
            line.ask::<u64>(&write)?;
        }
        Ok(())
    }

    /// What the sub-hosts give for each name, which may be anything.
    pub fn get(&mut self, names: &[Name]) -> Result<Vec<Option<Vec<u8>>>> {
        let mut copies = vec![None; names.len()];
        for (group, fields) in by_group(names.iter().copied()) {
            let mut read = self.on("HMGET", group);
            for (_, field) in &fields {
                read.arg(field);
            }
            let place = self.place_of(group);
            let answers: Vec<Value> = self.lines[place].ask(&read)?;
            for ((place, _), answer) in fields.into_iter().zip(answers) {
                if let Value::BulkString(bytes) = answer {
                    copies[place] = Some(bytes);
                }
            }
        }
        Ok(copies)
    }

    pub fn delete(&mut self, names: &[Name]) -> Result<()> {
        for (group, fields) in by_group(names.iter().copied()) {
            let mut delete = self.on("HDEL", group);
            for (_, field) in fields {
                delete.arg(field);
            }
            let place = self.place_of(group);
            self.lines[place].ask::<u64>(&delete)?;
        }
        Ok(())
    }

    /// Deletes everything, on each sub-host that answers. The set goes last, so it can be repeated.
    pub fn purge(&mut self) -> Result<()> {
        let places = 0..self.lines.len();
        let purge = |place: usize| {
            let members = self.on("SMEMBERS", "groups");
            let groups: Vec<u64> = self.lines[place].ask(&members)?;
            self.lines[place].listed.clear();
            for key in groups.iter().map(u64::to_string).chain(["groups".into()]) {
                let unlink = self.on("UNLINK", key);
                self.lines[place].ask::<u64>(&unlink)?;
            }
            Ok(())
        };
        let outcomes: Vec<Result<()>> = places.map(purge).collect();
        outcomes.into_iter().collect()
    }

    /// Tries each command on each sub-host, and refuses one that would drop pages by design. Gives
    /// a warning for each that would lose them in a restart. The space must have no other use.
    pub fn check(&mut self) -> Result<Vec<String>> {
        let (page, mut warnings) = ([0x5a; PAGE as usize], Vec::new());
        for place in 0..self.lines.len() {
            let name = Name {
                offset: place as u64 * GROUP_BYTES,
                tag: [0; 16],
            };
            let host = self.host_of(name).to_owned();
            let mut try_all = || {
                self.put(&[(name, &page[..])])?;
                let copies = self.get(&[name])?;
                self.delete(&[name]).map(|()| copies)
            };
            let (copies, purged) = (try_all(), self.purge());
            ensure!(
                copies? == [Some(page.to_vec())],
                "sub-host {host} does not give back what it was given"
            );
            purged?;

            let Ok(info) = self.lines[place].ask::<Value>(&cmd("INFO")) else {
                warnings.push(format!(
                    "sub-host {host} does not show how it keeps its data"
                ));
                continue;
            };
            let info = texts(&info).unwrap_or_default();
            let says = |start: &str| info.lines().any(|line| line.starts_with(start));
            let has_limit =
                (info.lines()).any(|it| it.starts_with("maxmemory:") && it != "maxmemory:0");
            ensure!(
                !(has_limit && says("maxmemory_policy:allkeys")),
                "sub-host {host} drops keys when it is full, which would end the enclave: \
                 set its maxmemory-policy to noeviction"
            );
            if says("aof_enabled:0") {
                warnings.push(format!(
                    "sub-host {host} runs without appendonly: if it crashes, the enclave is lost"
                ));
            }
        }
        Ok(warnings)
    }
}

/// A server's answer, or those of a cluster's nodes one after another.
fn texts(answer: &Value) -> Option<String> {
    match answer {
        Value::Map(nodes) => nodes.iter().map(|(_, answer)| texts(answer)).collect(),
        answer => String::from_redis_value_ref(answer).ok(),
    }
}
