//! Messages that are authentic and wrong, as a key service could make them.

use super::*;
use crate::rig::forger::Forger;

/// A destination, and the test as its source, with what a true source said of the usual image.
struct Forged {
    side: Side,
    forger: Forger,
    manifest: Manifest,
}

impl Forged {
    fn new() -> Self {
        let rig = Host::new(1).boot();
        let [(source, _), (side, forger)] = [role::SOURCE, role::DESTINATION].map(|role| {
            let side = Side::open(&rig, role).unwrap();
            let forger = Forger::meet(&side, |_| ()).unwrap();
            (side, forger)
        });
        let manifest = source.offer(rig.load(&Image::new())).unwrap();
        Self {
            side,
            forger,
            manifest,
        }
    }

    fn adopt(&self, change: impl FnOnce(&mut Manifest)) -> Result<u64, u32> {
        let mut manifest = self.manifest;
        change(&mut manifest);
        self.side.adopt(&self.forger.sign(b"manifest", manifest))
    }

    fn learn(&self, id: u64, from: u64, group: u64, first_word: u64) -> Result<u64, u32> {
        let mut description = Description {
            from,
            group,
            ..Description::new_zeroed()
        };
        description.pages[0] = first_word;
        let forger = self.forger.of_enclave(0);
        self.side.learn(id, &forger.sign(b"describe", description))
    }
}

#[test]
fn a_description_cannot_give_a_page_a_frame() {
    const RESIDENT: u64 = 1 << 6;
    let forged = Forged::new();
    let (rig, id) = (&forged.side.rig, forged.adopt(|_| ()).unwrap());
    let frame = (EPC / PAGE_SIZE) << form::VERSION_SHIFT;
    assert_eq!(forged.learn(id, 0, 0, PT_REG | R | RESIDENT | frame), Ok(1));
    assert_eq!(rig.evict(id, 0, 0).result, status::NOT_RESIDENT);

    let op = PageOp {
        address: rig.page(),
        flags: frame,
        ..PageOp::default()
    };
    let copy = forged.forger.of_enclave(0).seal(op, [7; 4096]);
    rig.put(op.address, &copy.bytes);
    assert_eq!(rig.reload(id, copy.op), OK);
}

#[test]
fn a_manifest_must_be_of_an_enclave_that_could_be_built_here() {
    let forged = Forged::new();
    assert_eq!(forged.adopt(|it| it.ssa_frame_bytes = 8), Err(GP));
    assert_eq!(
        forged.adopt(|it| it.identity.attributes.xfrm = 5),
        Err(MISSING_FEATURE)
    );
    assert_eq!(
        forged.adopt(|it| it.mxcsr_mask |= 1 << 17),
        Err(MISSING_FEATURE)
    );
    assert_eq!(
        forged.adopt(|it| it.identity.attributes.flags |= 1 << 3),
        Err(MISSING_FEATURE)
    );
    assert_eq!(
        forged.adopt(|it| it.index = 64),
        Err(status::INVALID_PARAMETER)
    );
}

#[test]
fn a_description_must_be_of_the_enclaves_groups_in_order() {
    let forged = Forged::new();
    let id = forged.adopt(|_| ()).unwrap();
    for (from, group) in [(1, 0), (0, 2)] {
        assert_eq!(
            forged.learn(id, from, group, 0),
            Err(status::INVALID_PARAMETER)
        );
    }
}

#[test]
fn a_session_takes_no_step_of_another_role() {
    let rig = crate::rig::service::host(1).boot();
    let id = rig.load(&Image::new());
    for (role, count) in [(role::BACKUP, 1), (role::RECOVER, 0)] {
        let side = Side::open(&rig, role).unwrap();
        let forger = Forger::meet(&side, |_| ()).unwrap();
        assert_eq!(side.offer(id).is_ok(), count == 1);
        let frozen = Frozen {
            count,
            ..Frozen::new_zeroed()
        };
        assert_eq!(
            side.status(step::PREPARE, &forger.sign(b"frozen  ", frozen)),
            WRONG_STATE
        );
        assert_eq!(side.verify(&[0; AttestationReport::SIZE]), WRONG_STATE);
        assert_eq!(rig.enclave_info(id).pages, 10);
    }
}

#[test]
fn a_source_adopts_nothing_and_an_escrow_freezes_nothing() {
    let forged = Forged::new();
    let source = Side::open(&forged.side.rig, role::SOURCE).unwrap();
    let manifest = (Forger::meet(&source, |_| ()).unwrap()).sign(b"manifest", forged.manifest);
    assert_eq!(source.adopt(&manifest), Err(WRONG_STATE));

    let escrow = Side::open(&crate::rig::service::host(1).boot(), role::ESCROW).unwrap();
    Forger::meet(&escrow, |_| ()).unwrap();
    assert_eq!(escrow.status(step::FREEZE, &()), WRONG_STATE);
}

#[test]
fn the_groups_that_a_description_passes_over_are_known_to_be_empty() {
    let forged = Forged::new();
    let id = forged.adopt(|it| it.size = 4 * SIZE).unwrap();
    let evict = |group: u64| {
        forged
            .side
            .rig
            .evict(id, group * GROUP * PAGE_SIZE, 0)
            .result
    };
    assert_eq!(forged.learn(id, 0, 3, 0), Ok(1));
    assert_eq!([2, 4].map(evict), [status::WRONG_PAGE, UNLEARNED]);
}
