//! Calls of a migration that the guest gets wrong, or makes at the worst time.

use super::*;

#[test]
fn the_arguments_of_a_session_are_checked() {
    let moved = Move::of(&Image::new());
    let (rig, session) = (moved.from(), moved.source.session);
    moved.freeze();
    let (page, last) = (rig.page(), EPC - AttestationReport::SIZE as u64);
    let unfrozen = connect(rig, moved.to()).unwrap().0.session;
    let too_many = MAX_CERTIFICATES as u64 + 1;
    for (number, [rcx, rdx, r8], expected) in [
        (step::OPEN, [1, 0, EPC], status::INVALID_ADDRESS),
        (step::VERIFY, [session, last, 8], status::INVALID_ADDRESS),
        (
            step::VERIFY,
            [session, page, too_many],
            status::INVALID_PARAMETER,
        ),
        (
            step::GIVE_ROOTS,
            [unfrozen, EPC, 0],
            status::INVALID_ADDRESS,
        ),
        (
            step::DESCRIBE,
            [moved.old, 2, page],
            status::INVALID_PARAMETER,
        ),
        (
            step::AUTHENTICATE + 1,
            [session, 0, 0],
            status::UNSUPPORTED_CALL,
        ),
        (step::CLOSE, [session + 16, 0, 0], WRONG_STATE),
    ] {
        assert_eq!(
            rig.call(number, [rcx, rdx, r8, 0]).0,
            expected,
            "call {number:#x}"
        );
    }
}

#[test]
fn an_enclave_moves_only_once_it_is_initialised() {
    let moved = Move::of(&Image::new());
    let unsigned = moved.from().build(&Image::new());
    assert_eq!(moved.source.offer(unsigned).err(), Some(GP));
}

#[test]
fn a_destination_that_has_lost_an_enclave_is_not_ready() {
    let moved = Move::of(&Image::new());
    moved.freeze();
    assert_eq!(moved.to().destroy(moved.new), OK);
    assert_eq!(
        moved.destination.status(step::READY, &()),
        status::NO_ENCLAVE
    );
}

/// The page may have changed since, and its final copy would share a nonce with the earlier one.
#[test]
fn an_export_does_not_outlast_its_session() {
    let moved = Move::of(&Image::new());
    let (rig, id) = (moved.from(), moved.old);
    moved.freeze();
    let mut ops = [VAULT, DATA].map(|offset| PageOp {
        offset,
        address: rig.page(),
        ..PageOp::default()
    });
    let (other, session) = (rig.another_thread(), moved.source.session);
    let (next, _) = connect(&other, moved.to()).unwrap();
    rig.hardware.before_write(ops[0].address, move || {
        assert_eq!(other.call(step::CLOSE, [session, 0, 0, 0]).0, OK);
        next.offer(id).unwrap();
    });
    assert_eq!(rig.batch(step::EXPORT, id, &mut ops), (OK, 1));
    assert_eq!(ops[1].result, WRONG_STATE);
}

#[test]
fn an_export_does_not_outlast_its_enclave() {
    let moved = Move::of(&Image::new());
    let (rig, id, other) = (moved.from(), moved.old, moved.from().another_thread());
    let mut ops = [VAULT, DATA].map(|offset| PageOp {
        offset,
        address: rig.page(),
        ..PageOp::default()
    });
    let destroy = move || assert_eq!(other.destroy(id), OK);
    rig.hardware.before_write(ops[0].address, destroy);
    assert_eq!(rig.batch(step::EXPORT, id, &mut ops), (OK, 1));
    assert_eq!(ops[1].result, status::NO_ENCLAVE);
}

#[test]
fn a_leaf_that_may_look_at_any_page_waits_for_every_description() {
    let moved = Move::of(&Image::new());
    moved.hand_over();
    for offset in moved.learn(0).1 {
        assert_eq!(moved.import(&moved.export(offset).unwrap()), OK);
    }
    let mut cpu = moved.to().eenter(moved.new).unwrap();
    assert_eq!(
        cpu.enclu(pkey::ENABLE, [0; 3]).exit().cause,
        cause::INTERRUPT
    );
}

#[test]
fn a_destination_offers_nothing() {
    let moved = Move::of(&Image::new());
    let resident = moved.to().load(&Image::new());
    assert_eq!(moved.destination.offer(resident).err(), Some(WRONG_STATE));
}

#[test]
fn an_export_whose_enclave_ends_between_two_runs_of_its_list_says_so() {
    let moved = Move::of(&Image::new());
    let (rig, id, other) = (moved.from(), moved.old, moved.from().another_thread());
    let list = rig.put(
        rig.pages(2),
        &[PageOp {
            offset: FREE,
            ..PageOp::default()
        }; 65],
    );
    rig.hardware
        .before_write(list, move || assert_eq!(other.destroy(id), OK));
    assert_eq!(
        rig.call(step::EXPORT, [id, list, 65, 0]).0,
        status::NO_ENCLAVE
    );
}
