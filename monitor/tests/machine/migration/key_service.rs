//! Sessions under a policy that names a key service, which the test plays.

use super::*;
use crate::fleets::seal_key;
use crate::rig::forger::Forger;
use crate::rig::service::{SERVICE, SHARE, host, key, request_share, unlock, wrapped_by};
use nestedsgx_abi::protocol::key_service::{ArchiveKey, AttestedEnrolment, Enrolment};
use nestedsgx_abi::sgx::Report;
use nestedsgx_attest_core::key_service as service;
use nestedsgx_attest_core::policy::Policy;
use nestedsgx_attest_core::quote::{self, Quote};
use p384::SecretKey;

/// A session that takes in what `sender` stored.
fn taking(rig: &Rig, role: u32, sender: &Hello) -> Result<Side, u32> {
    let side = Side::open(rig, role)?;
    side.step::<()>(step::ATTEST, sender).map(|()| side)
}

/// A report for the quoting target.
pub fn report_of(rig: &Rig, id: u64) -> Report {
    let buffer = rig.page();
    assert_eq!(
        rig.call(keys::call::QUOTING_TARGET, [buffer, 0, 0, 0]).0,
        OK
    );
    let operands = [BASE + DATA, BASE + DATA + 0x200, BASE + DATA + 0x400];
    let mut cpu = rig.eenter(id).unwrap();
    cpu.write(operands[0], rig.get::<TargetInfo>(buffer))
        .unwrap();
    cpu.write(operands[1], [1u8; 64]).unwrap();
    cpu.enclu(enclu::EREPORT, operands).unwrap();
    let report = cpu.read(operands[2]).unwrap();
    cpu.eexit();
    report
}

pub fn quote_of(rig: &Rig, id: u64) -> [u8; quote::MAX_SIZE] {
    quote_report(rig, report_of(rig, id))
}

pub fn quote_report(rig: &Rig, mut report: Report) -> [u8; quote::MAX_SIZE] {
    let buffer = rig.pages(2);
    let quote = |report: &_| {
        rig.call(keys::call::QUOTE, [buffer, 8192, rig.argument(report), 0])
            .0
    };
    assert_eq!(quote(&report), OK);
    let bytes: [u8; quote::MAX_SIZE] = rig.get(buffer);
    report.keyid[0] ^= 1;
    assert_eq!(quote(&report), sgx(ErrorCode::MacCompareFail));
    Quote::parse(&bytes).unwrap().check_signature().unwrap();
    bytes
}

fn enrolment(rig: &Rig) -> Enrolment {
    let at = rig.page();
    assert_eq!(rig.call(keys::call::ENROLMENT, [at, 0, 0, 0]).0, OK);
    rig.get(at)
}

fn quotes_as_restored(rig: &Rig, id: u64) -> bool {
    Quote::parse(&quote_of(rig, id)).unwrap().is_restored()
}

/// A backup that is still frozen, and a restore of it that has not started.
fn backup_and_restore() -> Move {
    let from = host(1).boot();
    let (old, source) = (
        from.load(&Image::new()),
        Side::open(&from, role::BACKUP).unwrap(),
    );
    unlock(&source, SHARE);
    let destination = taking(&host(2).boot(), role::RESTORE, &source.hello).unwrap();
    unlock(&destination, SHARE);
    let restore = Move::between(source, old, destination);
    let frozen: Frozen = restore.source.step(step::FREEZE, &()).unwrap();
    assert_eq!(restore.destination.status(step::PREPARE, &frozen), OK);
    restore
}

#[test]
fn a_migration_needs_both_the_peers_evidence_and_the_share() {
    let (from, to) = (host(1).boot(), host(2).boot());
    let id = from.load(&Image::new());
    let (source, destination) = connect(&from, &to).unwrap();
    assert_eq!(source.offer(id).err(), Some(WRONG_STATE));
    unlock(&source, SHARE);
    let manifest = source.offer(id).unwrap();
    assert_eq!(destination.adopt(&manifest), Err(WRONG_STATE));
    unlock(&destination, SHARE);
    // A second share changes nothing.
    unlock(&destination, SHARE + 1);
    assert!(destination.adopt(&manifest).is_ok());
    assert_eq!(source.status(step::ARCHIVE_KEY, &()), WRONG_STATE);

    let unverified = Side::open(&from, role::SOURCE).unwrap();
    assert_eq!(unverified.status(step::REQUEST_SHARE, &()), WRONG_STATE);
    unverified.evidence(&destination.hello).unwrap();
    unlock(&unverified, SHARE);
    assert_eq!(
        unverified.offer(from.load(&Image::new())).err(),
        Some(WRONG_STATE)
    );
}

#[test]
fn the_share_is_part_of_the_secret() {
    let from = host(1).boot();
    let (source, destination) = connect(&from, &host(2).boot()).unwrap();
    unlock(&source, SHARE);
    unlock(&destination, SHARE + 1);
    let manifest = source.offer(from.load(&Image::new())).unwrap();
    assert_eq!(destination.adopt(&manifest), Err(NOT_AUTHENTIC));
}

#[test]
fn a_grant_serves_one_session_and_only_under_the_policys_key() {
    let rig = host(1).boot();
    let [first, second] = [(); 2].map(|()| Side::open(&rig, role::BACKUP).unwrap());
    let asked = request_share(&first);
    let grant = wrapped_by(SERVICE, &asked, SHARE);
    assert_eq!(second.status(step::UNLOCK, &grant), NOT_AUTHENTIC);
    let forged = wrapped_by(SERVICE + 1, &asked, SHARE);
    assert_eq!(first.status(step::UNLOCK, &forged), NOT_AUTHENTIC);
    let mut other = asked;
    other.request.peer = other.request.own;
    let for_other = wrapped_by(SERVICE, &other, SHARE);
    assert_eq!(first.status(step::UNLOCK, &for_other), NOT_AUTHENTIC);
    assert_eq!(first.status(step::ARCHIVE_KEY, &()), WRONG_STATE);
    assert_eq!(first.status(step::UNLOCK, &grant), OK);

    let public = p384::PublicKey::from(key(SERVICE).verifying_key()).to_public_key_der();
    let public = public.unwrap().as_bytes().try_into().unwrap();
    let keys = [3, 4].map(|seed| SecretKey::from_slice(&[seed; 48]).unwrap());
    let mut known = asked;
    known.request.enrolment.encryption = service::point(&keys[0].public_key());
    known.request.own.key = service::point(&keys[1].public_key());
    let grant = wrapped_by(SERVICE, &known, SHARE);
    let open = |pair: [usize; 2]| {
        service::unwrap(&grant, &known.request, &public, pair.map(|at| &keys[at]))
            .map(|share| *share)
    };
    // Neither the enrolment's key nor the session's opens it alone.
    assert_eq!(
        [[0, 1], [0, 0], [1, 1]].map(open),
        [Ok([SHARE; 32]), Err(NOT_AUTHENTIC), Err(NOT_AUTHENTIC)]
    );
}

#[test]
fn a_service_can_check_an_enrolment_and_a_request() {
    let enrolment = |rig: &Rig| {
        let at = rig.page();
        assert_eq!(rig.call(keys::call::ENROLMENT, [at, 0, 0, 0]).0, OK);
        rig.get::<AttestedEnrolment>(at)
    };
    let rig = host(1).boot();
    let mut attested = enrolment(&rig);
    assert_eq!(attested.enrolment, enrolment(&host(1).boot()).enrolment);
    assert_ne!(attested.enrolment, enrolment(&host(2).boot()).enrolment);

    let at = rig.page();
    let size = rig.call(keys::call::READ_POLICY, [at, PAGE_SIZE, 0, 0]).1;
    let signed: [u8; 4096] = rig.get(at);
    let policy = Policy::of_any_owner(&signed[..size as usize]).unwrap();
    let mut table = [0; MAX_CERTIFICATES];
    rig.vcpu().report(&[0; 64], Some(&mut table)).unwrap();
    let good = request_share(&Side::open(&rig, role::ESCROW).unwrap());
    assert_eq!(good.request.enrolment, attested.enrolment);
    assert_eq!(service::admit_enrolment(&policy, &attested, &table), Ok(()));
    assert_eq!(service::admit_request(&policy, &good, &table), Ok(()));

    attested.enrolment.encryption = attested.enrolment.signing;
    let admitted = service::admit_enrolment(&policy, &attested, &table);
    assert_eq!(admitted, Err(PEER_SESSION));
    let (mut changed, mut unsigned) = (good, good);
    changed.request.own.role = role::BACKUP;
    unsigned.signature[95] ^= 1;
    let admitted = [changed, unsigned].map(|bad| service::admit_request(&policy, &bad, &table));
    assert_eq!(admitted, [Err(PEER_SESSION), Err(NOT_AUTHENTIC)]);
}

#[test]
fn a_service_on_one_side_only_is_refused() {
    let (with, without) = (host(1).boot(), Host::new(2).boot());
    assert_eq!(connect(&with, &without).err(), Some(SHARE_ON_ONE_SIDE));
    assert_eq!(connect(&without, &with).err(), Some(SHARE_ON_ONE_SIDE));
    let (source, _) = connect(&without, &Host::new(3).boot()).unwrap();
    assert_eq!(source.status(step::REQUEST_SHARE, &()), NOT_PERMITTED);
}

#[test]
fn backups_and_escrows_need_their_permission_and_a_service() {
    let no_service = Host::new(1)
        .with(|host| host.permissions = Permissions::all())
        .boot();
    for (permission, roles) in [
        (Permissions::BACKUP, [role::BACKUP, role::RESTORE]),
        (Permissions::ESCROW, [role::ESCROW, role::RECOVER]),
    ] {
        let forbidden = host(1).with(|host| host.permissions -= permission).boot();
        for role in roles {
            assert_eq!(Side::open(&forbidden, role).err(), Some(NOT_PERMITTED));
            assert_eq!(Side::open(&no_service, role).err(), Some(NOT_PERMITTED));
        }
    }
}

#[test]
fn a_backup_runs_on_and_its_restore_shows_in_quotes_also_after_a_move() {
    let stored = backup_and_restore();
    let (source, destination) = (&stored.source, &stored.destination);
    let archive_key = |side: &Side| side.step::<ArchiveKey>(step::ARCHIVE_KEY, &()).unwrap();
    assert_eq!(archive_key(source), archive_key(destination));
    assert_eq!(destination.status(step::READY, &()), WRONG_STATE);
    assert_eq!(source.status(step::COMMIT, &Token::default()), WRONG_STATE);
    assert!(is_held(stored.to(), stored.new));
    assert_eq!(destination.status(step::START, &()), OK);
    stored.complete();
    assert_eq!(source.status(step::CLOSE, &()), OK);
    assert!(!quotes_as_restored(stored.from(), stored.old));
    assert!(quotes_as_restored(stored.to(), stored.new));
    assert!(!quotes_as_restored(
        stored.to(),
        stored.to().load(&Image::new())
    ));

    let (source, destination) = connect(stored.to(), &host(3).boot()).unwrap();
    unlock(&source, SHARE);
    unlock(&destination, SHARE);
    let moved = Move::between(source, stored.new, destination);
    let new = moved.new;
    moved.hand_over();
    moved.complete();
    assert!(quotes_as_restored(moved.to(), new));
    assert_eq!(
        moved.to().eenter(new).unwrap().word(BASE + VAULT).unwrap(),
        SECRET
    );
}

#[test]
fn a_restored_enclave_can_be_backed_up_again() {
    let restore = backup_and_restore();
    assert_eq!(restore.destination.status(step::START, &()), OK);
    restore.complete();
    let again = Side::open(restore.to(), role::BACKUP).unwrap();
    unlock(&again, SHARE);
    assert!(again.offer(restore.new).is_ok());
}

#[test]
fn a_restore_needs_a_grant_of_its_own_and_the_backups_true_hello() {
    let stored = backup_and_restore();
    let (hello, manifest) = (
        stored.source.hello,
        stored.source.offer(stored.old).unwrap(),
    );
    let again = taking(stored.to(), role::RESTORE, &hello).unwrap();
    assert_eq!(again.adopt(&manifest), Err(WRONG_STATE));
    assert_eq!(again.status(step::START, &()), WRONG_STATE);
    let used = wrapped_by(SERVICE, &request_share(&stored.destination), SHARE);
    assert_eq!(again.status(step::UNLOCK, &used), NOT_AUTHENTIC);

    let older = host(3).with(|host| host.number -= 1).boot();
    assert_eq!(
        taking(&older, role::RESTORE, &hello).err(),
        Some(OLDER_POLICY)
    );
    let policy_number = hello.policy_number - 1;
    let lying = taking(
        &older,
        role::RESTORE,
        &Hello {
            policy_number,
            ..hello
        },
    )
    .unwrap();
    unlock(&lying, SHARE);
    assert_eq!(lying.adopt(&manifest), Err(NOT_AUTHENTIC));
    for role in [role::RECOVER, role::DESTINATION] {
        assert_eq!(taking(stored.to(), role, &hello).err(), Some(WRONG_STATE));
    }
}

#[test]
fn an_escrow_carries_the_roots_and_no_enclave() {
    let (from, to, image) = (host(1).boot(), host(2).boot(), Image::new());
    let (id, escrow) = (from.load(&image), Side::open(&from, role::ESCROW).unwrap());
    assert_eq!(escrow.give_roots(), Err(WRONG_STATE));
    unlock(&escrow, SHARE);
    assert_eq!(escrow.offer(id).err(), Some(WRONG_STATE));
    assert_eq!(escrow.status(step::FREEZE, &()), WRONG_STATE);

    let recover = taking(&to, role::RECOVER, &escrow.hello).unwrap();
    assert_eq!(
        recover.join(&escrow, fleet::join::REPLACE),
        Err(WRONG_STATE)
    );
    unlock(&recover, SHARE);
    let forger = Forger::meet(&Side::open(&to, role::RECOVER).unwrap(), |_| ()).unwrap();
    assert_eq!(
        recover.adopt(&forger.sign(b"manifest", Manifest::new_zeroed())),
        Err(WRONG_STATE)
    );
    assert_eq!(recover.status(step::START, &()), WRONG_STATE);
    recover.join(&escrow, fleet::join::REPLACE).unwrap();
    assert_eq!(
        seal_key(&to, to.load(&image), [0; 16]),
        seal_key(&from, id, [0; 16])
    );
}

#[test]
fn a_service_that_forges_a_backup_cannot_pose_as_the_quoting_target() {
    let stored = backup_and_restore();
    let rig = stored.to();
    let adopt = |mrenclave| {
        let mut manifest = stored.source.offer(stored.old).unwrap();
        manifest.identity.mrenclave = mrenclave;
        let side = Side::open(rig, role::RESTORE).unwrap();
        let forger = Forger::meet(&side, |_| ()).unwrap();
        side.adopt(&forger.sign(b"manifest", manifest)).map(drop)
    };
    let at = rig.page();
    assert_eq!(rig.call(keys::call::QUOTING_TARGET, [at, 0, 0, 0]).0, OK);
    assert_eq!(adopt([1; 32]), Ok(()));
    assert_eq!(
        adopt(rig.get::<TargetInfo>(at).measurement),
        Err(NOT_AUTHENTIC)
    );
}

/// What the monitor gave for a backup of the usual image, with `VAULT` copied before the freeze.
#[derive(FromBytes, IntoBytes, zerocopy::Immutable)]
#[repr(C)]
struct Stored {
    hello: Hello,
    archive_key: ArchiveKey,
    manifest: Manifest,
    frozen: Frozen,
    description: Description,
    page: PageOp,
    sealed: [u8; 4096],
}

#[test]
fn a_backup_of_the_first_version_restores() {
    let stored = Stored::read_from_bytes(include_bytes!("backup-v1.bin")).unwrap();
    let rig = host(2).boot();
    let side = taking(&rig, role::RESTORE, &stored.hello).unwrap();
    unlock(&side, SHARE);
    assert_eq!(side.step(step::ARCHIVE_KEY, &()), Ok(stored.archive_key));
    let id = side.adopt(&stored.manifest).unwrap();
    assert_eq!(side.status(step::PREPARE, &stored.frozen), OK);
    assert_eq!(side.learn(id, &stored.description), Ok(1));
    assert_eq!(side.status(step::START, &()), OK);
    let address = rig.put(rig.page(), &stored.sealed);
    assert_eq!(
        rig.reload(
            id,
            PageOp {
                address,
                ..stored.page
            }
        ),
        OK
    );
    assert!(rig.hardware.holds(EPC..EPC + 256 * PAGE_SIZE, SECRET));

    // Its keys would rest under a weaker root than they had.
    let mut later = stored.hello;
    later.fleet[6] = 25;
    assert_eq!(taking(&rig, role::RESTORE, &later).err(), Some(PEER_CPUSVN));
}

#[test]
fn a_machine_of_version_1_keeps_its_enrolment_until_it_has_a_later_root() {
    let rig = host(1).launch();
    rig.change(fleet::call::FOUND, &[0; 16]).unwrap();
    assert_eq!(
        enrolment(&rig).as_bytes(),
        include_bytes!("enrolment-v1.bin")
    );
    rig.change(fleet::call::ROTATE, &[0; 16]).unwrap();
    assert_ne!(
        enrolment(&rig).as_bytes(),
        include_bytes!("enrolment-v1.bin")
    );
}

#[test]
fn a_machine_keeps_its_own_enrolment_until_a_root_is_beyond_it() {
    let restore = backup_and_restore();
    let first = enrolment(&host(2).boot());
    assert_eq!(enrolment(restore.to()), first);
    assert_ne!(enrolment(restore.from()), first);
    let record = host(2).launch().change(fleet::call::FOUND, &[]).unwrap();
    let updated = host(2)
        .with(|it| (it.settings.tcb.snp, it.settings.committed_tcb.snp) = (25, 25))
        .launch();
    updated.fleet_call(fleet::call::LOAD, &record).unwrap();
    let same_versions = crate::fleets::current(&updated).cpusvn;
    updated.change(fleet::call::ROTATE, &same_versions).unwrap();
    assert_eq!(enrolment(&updated), first);
    updated.change(fleet::call::ROTATE, &[]).unwrap();
    assert_ne!(enrolment(&updated), first);
}
