//! Making a backup or an escrow. The program goes on running, whatever fails.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Instant, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use nestedsgx_abi::protocol::migration::{Description, form, role};
use nestedsgx_fleet::Monitor;
use nestedsgx_keyd_protocol::Hex;
use serde::Serialize;
use tempfile::TempPath;
use zerocopy::FromBytes;

use crate::Environment;
use crate::archive::{Header, Label, Part, Writer};
use crate::work_folder::WorkFolder;
use nestedsgx_migrate_core::Criu;
use nestedsgx_migrate_core::criu::{PROCESSOR, Run};
use nestedsgx_migrate_core::driver::{Batch, Enclave, GROUP_BYTES, PAGE, Session, Step};
use nestedsgx_migrate_core::journal::Journal;
use nestedsgx_migrate_core::layout;
use nestedsgx_migrate_core::network::{Network, Tcp};
use nestedsgx_migrate_core::tree::{Process, Survey};

/// Each round before the pause shortens it, and lengthens the file.
const MAX_ROUNDS: usize = 3;
/// After a round of no more pages than this, another gains little.
const FEW_PAGES: u64 = 4096;
const IMAGE_PIECE: u64 = 1 << 20;

#[derive(Serialize)]
pub struct Saved {
    #[serde(flatten)]
    pub label: Label,
    pub enclaves: usize,
    pub bytes: u64,
    pub pause_ms: u64,
}

/// Writes the fleet's roots to the new file `output`. With a `pid` it is a backup, and also has that
/// process, its descendants and their enclaves.
pub fn save(
    environment: &Environment,
    monitor: &impl Monitor,
    pid: Option<i32>,
    output: &Path,
) -> Result<Saved> {
    let name = output.display();
    ensure!(
        output.symlink_metadata().is_err(),
        "{name} exists, and a backup replaces no file"
    );
    let root = pid.map(Process::find).transpose()?;
    let mut survey = root.map(Survey::of).transpose()?.unwrap_or_default();
    if let Some(root) = root {
        ensure!(
            !survey.enclaves.is_empty(),
            "process {} and its children have no enclave",
            root.pid
        );
        survey.check(root)?;
    }

    // Made first, so that it is dropped after the session.
    let place = WorkFolder::new(environment.watcher)?;
    let partial = output.with_extension(format!("{}.partial", place.journal.id));
    place.discard_later(&partial)?;
    let file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&partial);
    let file = file.with_context(|| format!("cannot create {name}"))?;

    let (session, hello) = Session::open_as(root.map_or(role::ESCROW, |_| role::BACKUP))?;
    let (key, log) = environment.unlock(&session, None)?;
    let header = Header {
        log: Some(log),
        made: UNIX_EPOCH.elapsed()?.as_secs(),
        ids: survey.needs.ids.clone(),
        fleet: Some(Hex::of(monitor.status()?.current()?.fleet)),
    };
    let mut archive = Writer::begin(file, &header, &hello, &key)?;
    archive.add(&Part::SealKeys, &session.give_roots()?)?;
    for enclave in survey.enclaves.values() {
        archive.add(&Part::Manifest, &session.offer(enclave)?)?;
    }
    let (enclaves, mut pause_ms) = (survey.enclaves.len(), 0);
    if let Some(root) = root {
        Criu::processor("dump", &place.journal.folder)?;
        let processor = fs::read(place.journal.folder.join(PROCESSOR))?;
        survey.needs.network = Network::of(&survey.sockets, Tcp::Close, &[])?;
        archive.add(&Part::Needs(survey.needs), &processor)?;
        let mut snapshot = Snapshot {
            archive: &mut archive,
            batch: Batch::default(),
        };
        pause_ms = snapshot.take(environment, &place.journal, session, root)?;
    }

    let file = archive.finish()?;
    let publish = || {
        file.sync_all()?;
        TempPath::try_from_path(&partial)?.persist_noclobber(output)?;
        File::open(output.with_file_name("."))?.sync_all()
    };
    publish().with_context(|| format!("cannot write {name}"))?;
    Ok(Saved {
        label: Label::of(&header, &hello).context("the monitor's hello has another role")?,
        bytes: file.metadata()?.len(),
        enclaves,
        pause_ms,
    })
}

struct Snapshot<'a> {
    archive: &'a mut Writer<File>,
    batch: Batch,
}

impl Snapshot<'_> {
    /// Gives the length of the pause, in milliseconds.
    fn take(
        &mut self,
        environment: &Environment,
        journal: &Journal,
        session: Session,
        root: Process,
    ) -> Result<u64> {
        let (run, enclaves) = (Run(journal), session.members()?);
        for _ in 0..MAX_ROUNDS {
            if self.copy_changed(&enclaves)? <= FEW_PAGES {
                break;
            }
        }

        let paused = Instant::now();
        // Connections stay open here, and are closed in the images.
        run.dump(&environment.criu, root, Tcp::Close)?;
        while !run.is_held()? {}
        self.archive
            .add(&Part::Frozen, &session.step(Step::Freeze, &[])?)?;
        let folder = run.images()?;
        layout::write(&folder, &Survey::of(root)?, &enclaves)?;
        // Had CRIU ended, the processes would have run on, and their images be older than the pages.
        ensure!(run.is_held()?, "CRIU no longer holds the processes");
        for (index, enclave) in enclaves.iter().enumerate() {
            self.copy_frozen(index, enclave)?;
        }
        drop(session);
        run.release(false);
        let pause_ms = paused.elapsed().as_millis() as u64;

        self.copy_images(&folder).map(|()| pause_ms)
    }

    fn store_batch(&mut self, enclave: usize) -> Result<u64> {
        let mut bytes = Vec::new();
        let count = self.batch.pack(&mut bytes);
        if count > 0 {
            self.archive.add(&Part::Pages { enclave }, &bytes)?;
        }
        Ok(count)
    }

    /// One round while the enclaves run. Gives the number of pages.
    fn copy_changed(&mut self, enclaves: &[Enclave]) -> Result<u64> {
        let mut count = 0;
        for (index, enclave) in enclaves.iter().enumerate() {
            let (mut cursor, size) = (0, enclave.info()?.size);
            while cursor < size {
                cursor = enclave.export_changed(cursor..size, &mut self.batch)?;
                count += self.store_batch(index)?;
            }
        }
        Ok(count)
    }

    /// The file has every copy that was made, so it lacks just the pages that have no good one.
    fn copy_frozen(&mut self, index: usize, enclave: &Enclave) -> Result<()> {
        let (mut from, size) = (0, enclave.info()?.size);
        while from * GROUP_BYTES < size {
            let (group, bytes) = enclave.describe(from)?;
            let described = Description::read_from_prefix(&bytes).ok();
            let (description, _) = described.context("a description has the wrong size")?;
            let offsets = (group * GROUP_BYTES..).step_by(PAGE as usize);
            let missing: Vec<u64> = (description.pages.iter().zip(offsets))
                .filter(|&(&word, _)| word != 0 && word >> form::VERSION_SHIFT == 0)
                .map(|(_, offset)| offset)
                .collect();
            self.archive
                .add(&Part::Description { enclave: index }, &bytes)?;
            enclave.export(&missing, &mut self.batch)?;
            self.store_batch(index)?;
            from = group + 1;
        }
        Ok(())
    }

    fn copy_images(&mut self, folder: &Path) -> Result<()> {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let part = Part::Image(entry.file_name().to_string_lossy().into_owned());
            let file = File::open(entry.path())?;
            loop {
                let mut piece = Vec::new();
                let length = (&file).take(IMAGE_PIECE).read_to_end(&mut piece)? as u64;
                self.archive.add(&part, &piece)?;
                if length < IMAGE_PIECE {
                    break;
                }
            }
        }
        Ok(())
    }
}
