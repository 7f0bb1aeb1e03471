//! Moving seal keys: out with an enclave, in from a peer, and to and from the guest's disk.

use alloc::boxed::Box;

use nestedsgx_abi::protocol::migration::refusal::{NOT_AUTHENTIC, PEER_CPUSVN};
use nestedsgx_abi::sgx::{KeyPolicy, KeyRequest, ReportBody, key_name};
use zerocopy::FromZeros;
use zeroize::Zeroizing;

use super::keyring::{Keyring, View, identities};
use super::request::{self, Wanted};
use super::seal::{Details, Node, Scope};
use super::sheet::{Record, Sheet, Wrapped};
use super::{CpuSvn, KeyError, Keys, expand};
use crate::error::require;
use crate::platform::GuestAddress;
use crate::{Platform, Refusal};

/// The keys of a session's enclaves, on their way out.
pub(crate) struct Bequest(Box<Sheet>);

impl Bequest {
    pub fn new() -> Result<Self, Refusal> {
        Sheet::new().map(Self)
    }

    pub fn send(
        self,
        platform: &impl Platform,
        key: &[u8; 32],
        to: GuestAddress,
    ) -> Result<u64, Refusal> {
        self.0.wrap(platform, key, [0; 16], to)
    }

    /// Adds as much of the two subtrees as lies within `limits`.
    fn add(
        &mut self,
        scope: &Scope,
        (isv, config): (&Node, &Node),
        limits: &Details,
    ) -> Result<(), Refusal> {
        for isv in isv.up_to(limits.isvsvn) {
            for config in config.up_to(limits.configsvn) {
                self.0.push(Record {
                    subject: scope.digest(),
                    cpusvn: scope.cpusvn,
                    isv: isv.clone(),
                    config,
                    ..Record::new_zeroed()
                })?;
            }
        }
        Ok(())
    }
}

/// The scope of each seal key that `enclave` can ask for, with the highest versions that it can
/// name. They come from `EGETKEY`'s own checks. The other keys belong to the machine, and stay.
fn scopes(enclave: &ReportBody) -> impl Iterator<Item = (Scope, Details)> {
    (0..=KeyPolicy::all().bits()).filter_map(|keypolicy| {
        let request = KeyRequest {
            keyname: key_name::SEAL,
            keypolicy,
            isvsvn: enclave.isvsvn,
            configsvn: enclave.configsvn,
            ..KeyRequest::new_zeroed()
        };
        match request::check(enclave, &request) {
            Ok(Wanted::Lasting(scope, details)) => Some((scope, details)),
            _ => None,
        }
    })
}

impl Keys {
    /// Adds to `bequest` the seal keys that `enclave` can derive under this machine's CPUSVN, the
    /// `earlier` ones, and those that it has inherited.
    pub(crate) fn bequeath<P: Platform>(
        &self,
        platform: &P,
        enclave: &ReportBody,
        earlier: &[[u8; 16]],
        bequest: &mut Bequest,
    ) -> Result<(), Refusal> {
        let (keyring, current) = (self.keyring.read(), platform.cpusvn());
        let view = View::new(&keyring, current);
        let subjects = identities(enclave);
        let brought = (subjects.into_iter()).flat_map(|subject| view.about(subject));
        let versions =
            (earlier.iter().copied().chain([current.0])).chain(brought.map(|record| record.cpusvn));
        for cpusvn in versions {
            let local = view.local_version(enclave, CpuSvn(cpusvn));
            let root = self.root(platform, local)?;
            for (mut scope, limits) in scopes(enclave) {
                scope.cpusvn = local.0;
                let (isv, config) = scope.trees(&root);
                scope.cpusvn = cpusvn;
                bequest.add(&scope, (&isv, &config), &limits)?;
            }
        }
        // These come later, so that they hide the local keys there as they do here.
        for (mut scope, limits) in scopes(enclave) {
            for record in view.about(scope.digest()) {
                scope.cpusvn = record.cpusvn;
                bequest.add(&scope, (&record.isv, &record.config), &limits)?;
            }
        }
        let cpusvn = view.cpusvn_of(enclave).0;
        subjects.into_iter().try_for_each(|subject| {
            bequest.0.push(Record {
                subject,
                cpusvn,
                ..Record::new_zeroed()
            })
        })
    }

    /// Takes in a peer's bequest, whole or not at all. It counts once the session is
    /// [settled](Self::settle).
    pub(crate) fn inherit<P: Platform>(
        &self,
        platform: &P,
        session: u64,
        key: &[u8; 32],
        (from, size): (GuestAddress, u64),
    ) -> Result<(), Refusal> {
        let bequest = Wrapped::read(platform, from, size)?.open(key)?;
        let in_range = |record: &Record| !CpuSvn(record.cpusvn).is_beyond(platform.cpusvn());
        let in_range = bequest.records().iter().all(in_range);
        require(in_range, Refusal::Migration(PEER_CPUSVN))?;
        let mut keyring = self.change_keyring();
        let sheet = match &mut *keyring {
            Some(sheet) => sheet,
            none => none.insert(Sheet::new()?),
        };
        let repeated = sheet.records().iter().filter(|r| r.pending == session);
        let fits = bequest.records().len() <= sheet.room() + repeated.count();
        require(fits, Refusal::NoMemory)?;
        sheet.retain(|record| record.pending != session);
        bequest.records().iter().try_for_each(|record| {
            sheet.push(Record {
                arrived_at: platform.cpusvn().0,
                pending: session,
                ..record.clone()
            })
        })
    }

    /// Puts what `session` brought in force, or else forgets it.
    pub(crate) fn settle(&self, session: u64, committed: bool) {
        let Some(sheet) = &mut *self.change_keyring() else {
            return;
        };
        let is_pending = |record: &Record| record.pending == session;
        while let Some(index) = sheet.records().iter().position(is_pending) {
            let record = sheet.remove(index);
            if committed {
                // There is room, since it has just been taken out.
                let _ = sheet.push(Record {
                    pending: 0,
                    ..record.clone()
                });
            }
        }
    }

    /// Writes the keyring for the guest to keep, and gives its size.
    pub(super) fn store_keyring<P: Platform>(
        &self,
        platform: &P,
        to: GuestAddress,
    ) -> Result<u64, Refusal> {
        let key = self.keyring_key(platform, platform.cpusvn())?;
        let mut copy = Sheet::new()?;
        append(&self.keyring.read(), &mut copy)?;
        copy.retain(|record| record.pending == 0);
        copy.wrap(platform, &key, platform.cpusvn().0, to)
    }

    /// Adds a stored keyring, behind whatever has arrived since this VM started.
    pub(super) fn load_keyring<P: Platform>(
        &self,
        platform: &P,
        from: GuestAddress,
        size: u64,
    ) -> Result<(), Refusal> {
        let wrapped = Wrapped::read(platform, from, size)?;
        let version = CpuSvn(wrapped.cpusvn());
        let mut stored = wrapped.open(&*self.keyring_key(platform, version)?)?;
        // Whoever has broken an old version can write its keyring, but not speak for a later one.
        let sound = |record: &Record| {
            let (cpusvn, arrived_at) = (CpuSvn(record.cpusvn), CpuSvn(record.arrived_at));
            record.pending == 0 && !cpusvn.is_beyond(arrived_at) && !arrived_at.is_beyond(version)
        };
        let sound = stored.records().iter().all(sound);
        require(sound, Refusal::Migration(NOT_AUTHENTIC))?;
        let mut keyring = self.change_keyring();
        append(&keyring, &mut stored)?;
        *keyring = Some(stored);
        Ok(())
    }

    fn keyring_key<P: Platform>(
        &self,
        platform: &P,
        version: CpuSvn,
    ) -> Result<Zeroizing<[u8; 32]>, KeyError> {
        let root = self.root(platform, version)?;
        Ok(expand(&root, &[b"NestedSGX keyring", &version.0]))
    }
}

fn append(keyring: &Keyring, to: &mut Sheet) -> Result<(), Refusal> {
    let mut records = keyring.iter().flat_map(|sheet| sheet.records());
    records.try_for_each(|record| to.push(record.clone()))
}
