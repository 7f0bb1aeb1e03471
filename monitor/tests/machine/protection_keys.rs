use crate::rig::*;
use pkey::{ALLOC, DISABLE, DISABLE_ACCESS, DISABLE_WRITE, ENABLE, FREE, MPROTECT, SET};
use pkey::{EBUSY, EINVAL, ENOMEM, ENOSPC, EPERM};

const PAGE: u64 = BASE + VAULT;

fn leaf(cpu: &mut Cpu, leaf: u32, operands: [u64; 3]) -> i64 {
    cpu.enclu(leaf, operands).unwrap() as i64
}

/// A thread that has put the secret under key 1.
fn guarded(rights: u64) -> (Rig, u64, Cpu) {
    let (rig, id, mut cpu) = running();
    cpu.word(PAGE).unwrap();
    assert_eq!(leaf(&mut cpu, ENABLE, [0; 3]), 0);
    assert_eq!(leaf(&mut cpu, ALLOC, [rights, 0, 0]), 1);
    cpu.word(PAGE).unwrap();
    assert_eq!(leaf(&mut cpu, MPROTECT, [PAGE, 1, 1]), 0);
    (rig, id, cpu)
}

fn locked(access: u32) -> Exit {
    pf(PAGE, KEY | PRESENT | access, need::NOTHING)
}

#[test]
fn a_key_closes_its_pages_until_the_thread_opens_it() {
    let (rig, id, mut cpu) = guarded(DISABLE_ACCESS);
    assert_eq!(cpu.word(PAGE).exit(), locked(0));
    let mut cpu = rig.eresume(id).unwrap();
    assert_eq!(leaf(&mut cpu, SET, [1, DISABLE_WRITE, 0]), 0);
    assert_eq!(cpu.word(PAGE).unwrap(), SECRET);
    assert_eq!(cpu.write(PAGE, 1u8).exit(), locked(WRITE));
}

#[test]
fn leaves_obey_keys_too() {
    let (_, _, mut cpu) = guarded(DISABLE_ACCESS);
    assert_eq!(
        cpu.enclu(enclu::EREPORT, [BASE + DATA, PAGE, BASE + DATA])
            .exit(),
        locked(0)
    );
}

#[test]
fn the_application_cannot_open_a_key_or_see_the_rights() {
    let (rig, id, mut cpu) = guarded(DISABLE_ACCESS);
    assert_eq!(cpu.eexit().context.pkru, 0);
    assert_eq!(rig.eenter(id).unwrap().word(PAGE).exit(), locked(0));
    assert_eq!(rig.eresume(id).unwrap().word(PAGE).exit(), locked(0));
}

#[test]
fn rights_belong_to_a_tcs_and_outlast_its_exits_and_eviction() {
    let (rig, id, mut cpu) = guarded(0);
    cpu.eexit();
    for offset in [VAULT, TCS] {
        assert_eq!(rig.reload(id, rig.evict(id, offset, 0)), OK);
    }
    assert_eq!(rig.eenter(id).unwrap().word(PAGE).unwrap(), SECRET);
    let mut other = rig
        .enter(id, &thread_at(enclu::EENTER, BASE + SECOND_TCS))
        .unwrap();
    assert_eq!(other.word(PAGE).exit(), locked(0));
}

#[test]
fn a_thread_from_before_enable_resumes_with_keys_closed() {
    let (rig, id, mut cpu) = running();
    rig.enter(id, &thread_at(enclu::EENTER, BASE + SECOND_TCS))
        .unwrap()
        .tick();
    assert_eq!(leaf(&mut cpu, ENABLE, [0; 3]), 0);
    let other = rig
        .enter(id, &thread_at(enclu::ERESUME, BASE + SECOND_TCS))
        .unwrap();
    assert_eq!(other.state.context.pkru, 0x5555_5554);
}

#[test]
fn free_and_disable_give_pages_back_to_key_zero() {
    for (number, operand) in [(FREE, 1), (DISABLE, 0)] {
        let (_, _, mut cpu) = guarded(DISABLE_WRITE);
        cpu.word(PAGE).unwrap();
        assert_eq!(leaf(&mut cpu, number, [operand, 0, 0]), 0);
        cpu.state.context.pkru = 0x5555_5554;
        cpu.write(PAGE, 1u8).unwrap();
    }
}

#[test]
fn a_process_page_with_a_key_is_closed_while_keys_are_enabled() {
    let (rig, _, mut cpu) = running();
    rig.set_entry(0x1000, 0, rig.page() | USER_RW | 1 << 59);
    cpu.word(0x1000).unwrap();
    assert_eq!(leaf(&mut cpu, ENABLE, [0; 3]), 0);
    assert_eq!(leaf(&mut cpu, ALLOC, [0; 3]), 1);
    rig.map(0x2000);
    cpu.word(0x2000).unwrap();
    assert_eq!(
        cpu.word(0x1000).exit(),
        pf(0x1000, KEY | PRESENT, need::NOTHING)
    );
}

#[test]
fn bad_requests_get_an_error_number() {
    assert_eq!(leaf(&mut running().2, ALLOC, [0; 3]), -EPERM);
    let (_, _, mut cpu) = guarded(0);
    for (number, operands, error) in [
        (ALLOC, [4, 0, 0], EINVAL),
        (FREE, [0, 0, 0], EINVAL),
        (FREE, [2, 0, 0], EINVAL),
        (SET, [64, 0, 0], EINVAL),
        (SET, [1, 4, 0], EINVAL),
        (MPROTECT, [PAGE + 1, 1, 1], EINVAL),
        (MPROTECT, [PAGE, 1, 2], EINVAL),
        (MPROTECT, [0x1000, 1, 1], ENOMEM),
        (MPROTECT, [BASE + TCS, 1, 1], ENOMEM),
        (MPROTECT, [BASE + DATA, u64::MAX, 1], ENOMEM),
    ] {
        assert_eq!(leaf(&mut cpu, number, operands), -error, "{operands:x?}");
    }
    let keys: Vec<_> = (2..=16).map(|_| leaf(&mut cpu, ALLOC, [0; 3])).collect();
    assert_eq!(
        keys,
        [2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, -ENOSPC]
    );
}

#[test]
fn keys_are_not_enabled_under_a_thread_that_has_the_applications_pkru() {
    let (rig, id, mut cpu) = running();
    let mut other = rig
        .enter(id, &thread_at(enclu::EENTER, BASE + SECOND_TCS))
        .unwrap();
    assert_eq!(leaf(&mut cpu, ENABLE, [0; 3]), -EBUSY);
    other.eexit();
    assert_eq!(leaf(&mut cpu, ENABLE, [0; 3]), 0);
}

#[test]
fn a_thread_from_before_disable_resumes_with_the_applications_pkru() {
    let (rig, id, mut cpu) = guarded(DISABLE_ACCESS);
    cpu.tick();
    let mut other = rig
        .enter(id, &thread_at(enclu::EENTER, BASE + SECOND_TCS))
        .unwrap();
    assert_eq!(leaf(&mut other, DISABLE, [0; 3]), 0);
    assert_eq!(rig.eresume(id).unwrap().state.context.pkru, 0);
}
