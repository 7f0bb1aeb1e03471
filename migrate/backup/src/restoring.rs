//! Restoring a backup, or recovering escrowed keys. Either uses up a release of the officer's.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nestedsgx_abi::protocol::migration::{Token, role};
use nestedsgx_fleet::{Join, Store};
use serde::Serialize;

use crate::archive::{Label, Locked, Part, Reader};
use crate::work_folder::{UNSTARTED, WorkFolder};
use crate::{Environment, Kind};
use nestedsgx_migrate_core::Criu;
use nestedsgx_migrate_core::criu::{PROCESSOR, Run};
use nestedsgx_migrate_core::driver::{Batch, Enclave, Session, Step};
use nestedsgx_migrate_core::journal::Journal;
use nestedsgx_migrate_core::network::Tcp;
use nestedsgx_migrate_core::readiness;
use nestedsgx_migrate_core::readiness::Needs;
use nestedsgx_migrate_core::tree::Process;

#[derive(Serialize)]
pub struct Restored {
    #[serde(flatten)]
    pub label: Label,
    /// Of the restored process. An escrow has none.
    pub pid: Option<i32>,
}

/// The file's sealing roots go into `fleet`.
pub fn restore(
    environment: &Environment,
    path: &Path,
    fleet: &Store,
    join: Join,
) -> Result<Restored> {
    // First whatever can fail without costing the release.
    let archive = Locked::at(path)?;
    let (label, kind) = (archive.label.clone(), archive.label.kind);
    fleet.load()?;
    // The keys in a file of format version 1 are of no fleet, and displace their enclaves' present ones.
    fleet.check_join(archive.header.fleet.as_ref().map_or(&[], |id| &id.0), join)?;
    if kind == Kind::Backup {
        Criu::probe()?;
        readiness::check(&Needs {
            ids: archive.header.ids.clone(),
            ..Needs::default()
        })?;
    }
    let place = WorkFolder::new(environment.watcher)?;
    let (session, _) = Session::open_as(match kind {
        Kind::Backup => role::RESTORE,
        Kind::Escrow => role::RECOVER,
    })?;
    (session.step(Step::Attest, &archive.hello))
        .context("as the backup's destination, this machine is refused")?;

    let (key, _) = environment.unlock(&session, archive.header.log.clone())?;
    let archive = archive.unlock(&key);
    let take_roots = |roots: &[u8]| session.take_roots(fleet, roots, join, false).map(drop);
    let enclaves = unpack(&place.journal, &session, kind, archive, take_roots);
    let pid = enclaves.and_then(|enclaves| match kind {
        Kind::Backup => {
            restore_processes(environment, &place.journal, &session, &enclaves).map(Some)
        }
        Kind::Escrow => Ok(None),
    });
    let pid = pid.map_err(|error| anyhow::anyhow!("{error:#}. The release is used up"))?;
    Run(&place.journal).release(true);
    let is_alive = |pid| Process::find(pid).is_ok_and(Process::is_alive);
    ensure!(
        place.journal.has("running") || pid.is_none_or(is_alive),
        "the restored processes were killed before they ran. The release is used up"
    );
    Ok(Restored { label, pid })
}

/// Ends with the enclaves started, and the processes still held.
fn restore_processes(
    environment: &Environment,
    journal: &Journal,
    session: &Session,
    enclaves: &[Enclave],
) -> Result<i32> {
    for enclave in enclaves {
        ensure!(enclave.demands(true)?.arrived, "the backup lacks pages");
    }
    let run = Run(journal);
    journal.note(UNSTARTED, &())?;
    run.restore(&environment.criu, enclaves, Tcp::Close)?;
    while !run.is_held()? {}
    let pid = run.restored_pid()?;
    session.step(Step::Start, &Token::default())?;
    journal.forget(UNSTARTED).map(|()| pid)
}

/// Succeeds only if the whole file is authentic.
fn unpack(
    journal: &Journal,
    session: &Session,
    kind: Kind,
    mut archive: Reader<File>,
    take_roots: impl Fn(&[u8]) -> Result<()>,
) -> Result<Vec<Enclave>> {
    const UNKNOWN: &str = "the backup has pages of an enclave that is not in it";
    let (mut enclaves, mut batch) = (Vec::new(), Batch::default());
    let images = Run(journal).images()?;
    // A file of format version 1 has its keys after its manifests, and those need a machine with no enclave.
    let mut manifests: Vec<Vec<u8>> = Vec::new();
    while let Some((part, bytes)) = archive.next_part()? {
        if !matches!(part, Part::Manifest | Part::SealKeys) {
            for manifest in manifests.drain(..) {
                enclaves.push(session.adopt(&manifest)?);
            }
        }
        match part {
            Part::Manifest if kind == Kind::Backup => manifests.push(bytes),
            Part::Manifest | Part::End => {}
            Part::SealKeys => take_roots(&bytes)?,
            Part::Needs(needs) => {
                fs::write(journal.folder.join(PROCESSOR), bytes)?;
                Criu::processor("check", &journal.folder)?;
                readiness::check(&needs)?;
            }
            Part::Pages { enclave } => {
                batch.unpack(&bytes)?;
                enclaves.get(enclave).context(UNKNOWN)?.import(&mut batch)?;
            }
            Part::Frozen => drop(session.step(Step::Prepare, &bytes)?),
            Part::Description { enclave } => {
                enclaves.get(enclave).context(UNKNOWN)?.learn(&bytes)?;
            }
            Part::Image(name) => {
                ensure!(!name.contains('/'), "{name:?} is not the name of an image");
                let file = File::options()
                    .append(true)
                    .create(true)
                    .open(images.join(name));
                (file.and_then(|mut file| file.write_all(&bytes)))
                    .with_context(|| format!("cannot store an image in {}", images.display()))?;
            }
        }
    }
    Ok(enclaves)
}
