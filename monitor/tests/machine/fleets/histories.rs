//! Random histories of a few machines, through the guest's own store. `HISTORIES` says how many to run.

use super::*;
use crate::migration::key_service::report_of;
use crate::rig::chip::{LAUNCH, signed};
use crate::rig::service::{SHARE, host, unlock};
use nestedsgx_attest_core::policy::{Rule, SignedFirmware};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use std::collections::{BTreeMap, BTreeSet};
use tempfile::TempDir;

const STEPS: usize = 40;
const ZEROS: [u8; 16] = [0; 16];

/// What the owner and the host have done to one machine.
#[derive(Clone, Copy)]
struct Release {
    chip: u8,
    snp: u8,
    svn: u8,
    policy: u64,
}

struct Member {
    release: Release,
    folder: TempDir,
    store: Store<Rig>,
    /// Each key that the machine must go on giving, by the CPUSVN asked for.
    keys: BTreeMap<[u8; 16], u128>,
    /// The CPUSVN that an enclave which stores none has sealed to.
    shown: Option<[u8; 16]>,
}

impl Release {
    fn host(self) -> Host {
        let mut host = host(self.chip);
        host.launch.measurement[0] = self.svn;
        host.settings = signed(&host.launch, 1, 1, 1, self.svn);
        (host.settings.chip, host.number) = ([self.chip; 32], self.policy);
        static ID_KEY: std::sync::LazyLock<[u8; 48]> = std::sync::LazyLock::new(|| {
            let rig = Host::new(1)
                .with(|it| it.settings = signed(&LAUNCH, 1, 1, 1, 1))
                .launch();
            rig.status().unwrap().info.binding.id_key_digest
        });
        host.rules[1] = Rule::SignedFirmware(SignedFirmware {
            id_key_digest: *ID_KEY,
            family_id: [1; 16],
            image_id: [1; 16],
            least_svn: 1.into(),
        });
        at_snp(host, self.snp)
    }
}

impl Member {
    fn new(chip: u8, is_v1: bool) -> Self {
        let (release, folder) = (
            Release {
                chip,
                snp: 24,
                svn: 1,
                policy: 5,
            },
            TempDir::new().unwrap(),
        );
        if is_v1 {
            let cpusvn = format!("04000000000018db01000000000000{chip:02x}");
            std::fs::write(folder.path().join("cpusvn"), cpusvn).unwrap();
        }
        let store = boot(&release.host(), folder.path()).unwrap();
        Self {
            release,
            folder,
            store,
            keys: BTreeMap::new(),
            shown: None,
        }
    }

    fn rig(&self) -> &Rig {
        self.store.monitor()
    }

    fn reboot(&mut self, is_clean: bool) {
        if is_clean {
            self.store.close().unwrap();
        }
        self.store = boot(&self.release.host(), self.folder.path()).unwrap();
    }

    fn seal(&mut self) {
        let rig = self.rig().clone();
        let id = rig.load(&Image::new());
        let shown = report_of(&rig, id).body.cpusvn;
        for cpusvn in [shown, ZEROS] {
            self.keys
                .entry(cpusvn)
                .or_insert_with(|| seal_key(&rig, id, cpusvn).unwrap());
        }
        assert_eq!(*self.shown.get_or_insert(shown), shown);
        assert_eq!(rig.destroy(id), OK);
    }

    fn check(&self) {
        let id = self.rig().load(&Image::new());
        for (&cpusvn, &key) in &self.keys {
            assert_eq!(seal_key(self.rig(), id, cpusvn), Ok(key), "{cpusvn:02x?}");
        }
        let shown = report_of(self.rig(), id).body.cpusvn;
        assert_eq!(self.shown.unwrap_or(shown), shown);
        assert_eq!(self.rig().destroy(id), OK);
    }
}

/// Has `to` take in the roots of `from`, and an enclave too unless the role is that of a join or a
/// recovery. Gives the cause of a refusal.
fn transfer(
    from: &Member,
    to: &mut Member,
    role: u32,
    has_enclave: bool,
    join: Join,
) -> Result<(), String> {
    let source = Side::open(from.rig(), role).unwrap();
    let destination = Side::open(to.rig(), role + 1).unwrap();
    let (before, theirs) = (current(to.rig()), current(from.rig()));
    let verify = || {
        if role == role::SOURCE {
            let (ours, theirs) = (
                source.evidence(&destination.hello)?,
                destination.evidence(&source.hello)?,
            );
            let refusal = [source.verify(&theirs), destination.verify(&ours)]
                .into_iter()
                .find(|&it| it != OK);
            refusal.map_or(Ok(()), Err)?;
        } else {
            destination.step::<()>(step::ATTEST, &source.hello)?;
        }
        [&source, &destination]
            .into_iter()
            .for_each(|side| unlock(side, SHARE));
        Ok(())
    };
    let outcome = verify().map_err(|status| Refused(status).into());
    let outcome = outcome.and_then(|()| take(&to.store, [&source, &destination], join, false));
    if outcome.is_ok() && has_enclave {
        let old = from.rig().load(&Image::new());
        let new = destination.adopt(&source.offer(old).unwrap()).unwrap();
        let frozen: Frozen = source.step(step::FREEZE, &()).unwrap();
        assert_eq!(destination.status(step::PREPARE, &frozen), OK);
        assert_eq!([from.rig().destroy(old), to.rig().destroy(new)], [OK; 2]);
    }
    close([&source, &destination]);
    outcome.map_err(|error| error.to_string())?;

    let after = current(to.rig());
    assert_eq!(after.fleet, theirs.fleet);
    if before.fleet != after.fleet && join == Join::ChangingKeys {
        // The operator has given up the data that names no root.
        (_, to.shown) = (to.keys.remove(&ZEROS), None);
    } else if before.fleet == after.fleet && after.generation > 0 && before != after {
        // The operator has rotated on another member.
        to.shown = None;
    }
    for (&cpusvn, &key) in &from.keys {
        assert_eq!(*to.keys.entry(cpusvn).or_insert(key), key, "{cpusvn:02x?}");
    }
    Ok(())
}

/// Gives the kinds of step that took effect.
fn run(seed: u64) -> BTreeSet<&'static str> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let mut below = |limit: u32| random.next_u32() % limit;
    let mut members = [1, 2, 3].map(|chip| Member::new(chip, below(4) == 0));
    let mut seen = BTreeSet::new();
    for _ in 0..STEPS {
        members.swap(0, below(3) as usize);
        members.swap(1, 1 + below(2) as usize);
        let [member, other, _] = &mut members;
        let join = if below(3) == 0 {
            Join::ChangingKeys
        } else {
            Join::IfUnused
        };
        let (kind, outcome) = match below(16) {
            0..3 => {
                member.seal();
                ("seal", Ok(()))
            }
            3..5 => {
                member.reboot(below(3) != 0);
                ("boot", Ok(()))
            }
            5 => {
                // Whichever is behind catches up, and otherwise one thing moves on.
                let (own, theirs) = (&mut member.release, other.release);
                let before = (own.snp, own.svn, own.policy);
                (own.snp, own.svn, own.policy) = (
                    own.snp.max(theirs.snp),
                    own.svn.max(theirs.svn),
                    own.policy.max(theirs.policy),
                );
                match below(3) {
                    _ if before != (own.snp, own.svn, own.policy) => {}
                    0 => own.snp += 1,
                    1 => own.svn += 1,
                    _ => own.policy += 1,
                }
                member.reboot(true);
                ("upgrade", Ok(()))
            }
            6 => {
                member.shown = None;
                member.store.rotate(None).unwrap();
                ("rotate", Ok(()))
            }
            7..10 => ("join", transfer(other, member, role::SOURCE, false, join)),
            10..13 => (
                "migrate",
                transfer(other, member, role::SOURCE, true, Join::IfUnused),
            ),
            13..15 => ("restore", transfer(other, member, role::BACKUP, true, join)),
            _ => (
                "recover",
                transfer(other, member, role::ESCROW, false, join),
            ),
        };
        println!(
            "{seed}: {kind} on {} with {}, {join:?}: {outcome:.40?}",
            member.release.chip, other.release.chip
        );
        seen.insert(if outcome.is_ok() { kind } else { "refusal" });
        members.iter().for_each(Member::check);
    }
    seen
}

#[test]
fn no_history_changes_a_key_unless_the_operator_rotated_or_gave_the_data_up() {
    let count = std::env::var("HISTORIES").map_or(6, |count| count.parse().unwrap());
    let seen: BTreeSet<_> = (0..count).flat_map(run).collect();
    let all = [
        "boot", "join", "migrate", "recover", "refusal", "restore", "rotate", "seal", "upgrade",
    ];
    assert_eq!(seen, all.into());
}
