//! Arguments that are nearly right, and memory that changes hands in the middle of a call.

use crate::rig::*;
use std::sync::atomic::Ordering::SeqCst;

#[test]
fn no_call_takes_a_vacant_slot_for_an_enclave() {
    let (rig, gone) = loaded(&Image::new());
    assert_eq!(rig.destroy(gone), OK);
    let page = rig.put(rig.page(), &*thread_at(enclu::EENTER, BASE + TCS));
    for id in [0, gone] {
        for number in [call::ENCLAVE_INFO, call::DESTROY, call::ENTER] {
            let (status, _) = rig.call(number, [id, page, rig.space, 0]);
            assert_eq!(status, status::NO_ENCLAVE, "call {number}");
        }
    }
}

#[test]
fn a_thread_and_a_space_must_be_aligned() {
    let (mut rig, id) = loaded(&Image::new());
    let (status, _) = rig.call(call::ENTER, [id, rig.pages(2) + 64, rig.space, 0]);
    assert_eq!(status, status::INVALID_PARAMETER);
    rig.space += 2;
    let status = rig.grant(id, BASE, BASE + SIZE, R);
    assert_eq!(status, status::INVALID_PARAMETER);
}

#[test]
fn a_process_page_that_is_unmapped_during_the_walk_is_not_lent() {
    let (rig, _, mut cpu) = running();
    let entry = rig.set_entry(0x1000, 0, rig.page() | USER_RW);
    let other = rig.another_thread();
    rig.hardware.before_write(entry, move || {
        other.put(entry, &0u64);
    });
    assert_eq!(cpu.word(0x1000).exit().cause, cause::INTERRUPT);
}

#[test]
fn no_key_or_nonce_comes_from_a_draw_that_failed() {
    let rig = moving::Host::new(1).boot();
    let (id, page) = (rig.load(&Image::new()), rig.page());
    for (draw, number, arguments) in [
        (1, call::EWB, [id, page, 1, 0]),
        (1, moving::step::OPEN, [1, 0, page, 0]),
        (1, fleet::call::ROTATE, [rig.record, 0, 0, 0]),
        (2, fleet::call::ROTATE, [rig.record, 0, 0, 0]),
        (1, keys::call::QUOTE, [page, 0, page, 0]),
        (2, keys::call::QUOTE, [page, 0, page, 0]),
    ] {
        rig.hardware.failing_draw.store(draw, SeqCst);
        let (status, _) = rig.call(number, arguments);
        assert_eq!(status, status::UNAVAILABLE, "call {number:#x}");
    }
}

#[test]
fn a_grant_a_withdrawal_and_a_removal_take_only_the_bits_that_they_know() {
    let (rig, id) = loaded(&Image::new());
    for status in [
        rig.grant(id, BASE + 8, BASE + SIZE, R),
        rig.grant(id, BASE, BASE + SIZE, R | PENDING),
        rig.grant(id, 0, BASE, R),
        rig.call(call::WITHDRAW, [rig.space, 0, BASE, 2]).0,
        rig.op(call::EREMOVE, id, DATA, 2),
    ] {
        assert_eq!(status, status::INVALID_PARAMETER);
    }
}

/// Else the guest would get what the monitor's own copy held before, such as another thread's registers.
#[test]
fn a_call_that_could_not_read_its_input_writes_nothing_back() {
    let (rig, id) = loaded(&Image::new());
    let page = rig.page();
    let exit = std::mem::offset_of!(Thread, exit) as u64;
    for (number, r8, written) in [(call::ENTER, rig.space, page + exit), (call::EWB, 1, page)] {
        let hardware = rig.hardware.clone();
        hardware.taken_from_guest.write().unwrap().insert(page);
        let give_back = move || hardware.taken_from_guest.write().unwrap().clear();
        rig.hardware.before_write(written, give_back);
        let (status, _) = rig.call(number, [id, page, r8, 0]);
        assert_eq!(status, status::INVALID_ADDRESS);
    }
}

/// The guest would otherwise count on tags that it never got.
#[test]
fn a_list_that_is_taken_away_during_its_call_is_an_error() {
    let (rig, id) = loaded(&Image::new());
    let (list, hardware) = (rig.page(), rig.hardware.clone());
    rig.hardware.before_write(list, move || {
        hardware.taken_from_guest.write().unwrap().insert(list);
    });
    let (status, _) = rig.call(call::EWB, [id, list, 1, 0]);
    assert_eq!(status, status::INVALID_ADDRESS);
}

#[test]
fn a_page_is_written_back_only_to_the_start_of_a_page() {
    let (rig, id) = loaded(&Image::new());
    let mut ops = [PageOp {
        offset: DATA,
        address: rig.pages(2) + 8,
        ..PageOp::default()
    }];
    assert_eq!(rig.batch(call::EWB, id, &mut ops), (OK, 0));
    assert_eq!(ops[0].result, GP);
}

#[test]
fn an_empty_range_within_a_page_withdraws_nothing() {
    let (rig, _, mut cpu) = running();
    rig.withdraw(BASE + VAULT + 8, BASE + VAULT + 8, withdraw::GRANTS);
    assert_eq!(cpu.word(BASE + VAULT).unwrap(), SECRET);
}

#[test]
fn a_grant_takes_the_place_of_an_earlier_one() {
    let (rig, id) = loaded(&Image::new());
    let page = BASE + VAULT;
    assert_eq!(rig.grant(id, page, page + PAGE_SIZE, 0), OK);
    assert_eq!(
        rig.eenter(id).unwrap().word(page).exit(),
        pf(page, 0, need::NOTHING)
    );
}

/// The first two subleaves of CPUID's leaf 0xD hold masks, not offsets.
#[test]
fn only_extended_components_are_looked_up_in_cpuid() {
    let asked = std::cell::RefCell::new(Vec::new());
    nestedsgx_monitor::Processor::new(0x207, 0xffff, |bit| {
        asked.borrow_mut().push(bit);
        (0, 0)
    });
    assert_eq!(asked.into_inner(), [2, 9]);
}
