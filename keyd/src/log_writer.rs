//! Writing the log. A record is signed, then on disk, then under the head in the token, and only
//! then does its request get an answer.
//!
//! So after a crash the log is level with the head or ahead of it, and never behind. The records
//! that are ahead were not answered, and still count: their sessions may ask again, and no others.

use std::fs::{DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{FlockOperation, flock};

use crate::chain::{self, Trust};
use crate::ledger::Ledger;
use crate::record::{self, Client, Event, Head, Record, VERSION};
use crate::token::Anchor;
use crate::{Token, lock, now};

struct LogFile {
    file: File,
    head: Head,
}

impl LogFile {
    fn append(
        &mut self,
        token: &Token,
        time: u64,
        client: Option<&Client>,
        event: Event,
    ) -> Result<Record> {
        let record = Record {
            version: VERSION,
            number: self.head.number + 1,
            previous: self.head.hash.clone(),
            time,
            client: client.cloned(),
            event,
        };
        let json = serde_json::to_string(&record)?;
        let line = record::join(&json, &token.sign(&record::signed_bytes(&json))?);
        let written = self.file.write_all(format!("{line}\n").as_bytes());
        (written.and_then(|()| self.file.sync_data())).context("cannot write the log")?;
        self.head = Head::of(record.number, &line);
        Ok(record)
    }
}

/// The open log, the ledger that follows from it, and the token's head.
///
/// After a failure nobody knows what the disk or the token holds. The part that failed is then
/// gone, and only a new start, which reads both, can go on.
pub struct LogWriter {
    open: Mutex<Option<(LogFile, Ledger)>>,
    /// The last record on disk.
    written: Mutex<Head>,
    anchor: Mutex<Option<Anchor>>,
}

const FAILED: &str = "an earlier record could not be kept";

impl LogWriter {
    /// Begins a log. `first` is given the head of the log that the token had before, if any.
    pub fn create(
        path: &Path,
        token: &Token,
        first: impl FnOnce(Option<Head>) -> Result<Event>,
    ) -> Result<()> {
        let name = path.display();
        let mut anchor = token.anchor()?;
        ensure!(
            !path.exists(),
            "{name} exists: the service is set up already"
        );
        let event = first(anchor.head.clone())?;
        let folder = path.with_file_name(".");
        let create = || {
            let parent = path.parent().unwrap_or(&folder);
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(parent)?;
            let mut options = File::options();
            let file = options
                .append(true)
                .create_new(true)
                .mode(0o600)
                .open(path)?;
            File::open(&folder)?.sync_all().map(|()| file)
        };
        let mut writer = LogFile {
            file: create().with_context(|| format!("cannot create {name}"))?,
            head: Head::default(),
        };
        writer.append(token, now(), None, event)?;
        token.advance(&mut anchor, &writer.head)
    }

    /// Reads the log against the token's head, and records the start.
    pub fn open(path: &Path, token: &Token) -> Result<Self> {
        let name = path.display();
        let file = File::options().read(true).append(true).open(path);
        let mut file = file.with_context(|| format!("cannot open the log {name}"))?;
        flock(&file, FlockOperation::NonBlockingLockExclusive)
            .map_err(|_| anyhow!("another service is using {name}"))?;
        let anchor = token.anchor()?;
        let Some(head) = anchor.head.clone() else {
            bail!(
                "the token has no head: move {name} away, and run `nestedsgx keyd init --after-loss`"
            );
        };
        let trust = Trust {
            key: token.public_key(),
            covered: head.number,
            heads: &[head],
        };
        let chain = chain::read(&file, &trust, drop).with_context(|| {
            format!("{name} is not the log that this token kept; put an intact copy back")
        })?;
        file.set_len(chain.length)?;
        if !chain.ends_its_line {
            file.write_all(b"\n")?;
        }
        let writer = LogFile {
            file,
            head: chain.head,
        };
        let log_writer = Self {
            written: Mutex::new(writer.head.clone()),
            open: Mutex::new(Some((writer, chain.ledger))),
            anchor: Mutex::new(Some(anchor)),
        };
        log_writer.record(token, None, |_, _| Event::Started {
            discarded_bytes: chain.unfinished,
        })?;
        Ok(log_writer)
    }

    pub fn read_ledger<T>(&self, read: impl FnOnce(&Ledger) -> T) -> Result<T> {
        let open = lock(&self.open)?;
        Ok(read(&open.as_ref().context(FAILED)?.1))
    }

    /// Records the event that `decide` gives, which has the ledger to itself, and the time. It
    /// returns once the token's head covers the record.
    pub fn record(
        &self,
        token: &Token,
        client: Option<&Client>,
        decide: impl FnOnce(&mut Ledger, u64) -> Event,
    ) -> Result<Record> {
        let record = {
            let mut open = lock(&self.open)?;
            let (mut writer, mut ledger) = open.take().context(FAILED)?;
            let time = now();
            let record = writer.append(token, time, client, decide(&mut ledger, time))?;
            *lock(&self.written)? = writer.head.clone();
            *open = Some((writer, ledger));
            record
        };
        // One new head serves all the records that were written while the last was being stored.
        let mut slot = lock(&self.anchor)?;
        let mut anchor = slot.take().context(FAILED)?;
        if (anchor.head.as_ref()).is_none_or(|head| head.number < record.number) {
            let written = lock(&self.written)?.clone();
            token.advance(&mut anchor, &written)?;
        }
        *slot = Some(anchor);
        Ok(record)
    }
}
