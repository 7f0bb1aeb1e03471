use crate::rig::*;
use need::{ENCLAVE_PAGE, GRANT, NOTHING, PROCESS_PAGE};

const OUTSIDE: u64 = 0x7f00_0040_0000;
const ACCESSED_DIRTY: u64 = 0x60;

#[test]
fn the_epcm_limits_what_the_process_allows() {
    for (offset, access) in [
        (READ_ONLY, WRITE),
        (CODE, WRITE),
        (DATA, FETCH),
        (TCS, 0),
        (SECOND_TCS, WRITE),
    ] {
        let exit = running().2.translate(BASE + offset, access).exit();
        assert_eq!(exit, pf(BASE + offset, SGX | PRESENT | access, NOTHING));
    }
    // Nor does an access that is allowed open the way for one that is not.
    let (_, _, mut cpu) = running();
    cpu.word(BASE + READ_ONLY).unwrap();
    assert_eq!(cpu.write(BASE + READ_ONLY, 1u8).exit().error_code, 0x8007);
}

#[test]
fn the_process_limits_what_the_epcm_allows() {
    let (rig, id, mut cpu) = running();
    let page = BASE + VAULT;
    cpu.write(page, 1u8).unwrap();
    rig.withdraw(page, page + PAGE_SIZE, withdraw::GRANTS);
    cpu.write(BASE + DATA, 1u8).unwrap();
    cpu.word(BASE + READ_ONLY).unwrap();
    assert_eq!(cpu.write(page, 2u8).exit(), pf(page, WRITE, GRANT));

    assert_eq!(rig.grant(id, page, page + PAGE_SIZE, R), OK);
    let mut cpu = rig.eresume(id).unwrap();
    assert_eq!(cpu.read::<u8>(page).unwrap(), 1);
    assert_eq!(
        cpu.write(page, 2u8).exit(),
        pf(page, PRESENT | WRITE, NOTHING)
    );

    rig.withdraw(page, page + PAGE_SIZE, withdraw::GRANTS);
    assert_eq!(rig.grant(id, page, page + PAGE_SIZE, 0), OK);
    assert_eq!(
        rig.eresume(id).unwrap().word(page).exit(),
        pf(page, 0, NOTHING)
    );
}

#[test]
fn a_missing_page_is_asked_of_the_driver() {
    assert_eq!(
        running().2.write(BASE + FREE + 8, 1u8).exit(),
        pf(BASE + FREE, WRITE, ENCLAVE_PAGE)
    );
}

#[test]
fn more_grants_than_a_view_holds_are_asked_for_again() {
    let (rig, id, mut cpu) = running();
    for page in (BASE + FREE..BASE + SIZE).step_by(0x2000) {
        assert_eq!(rig.grant(id, page, page + PAGE_SIZE, R), OK);
    }
    assert_eq!(cpu.word(BASE + VAULT).exit(), pf(BASE + VAULT, 0, GRANT));
    assert_eq!(rig.grant(id, BASE, BASE + FREE, R | W | X), OK);
    assert_eq!(rig.eresume(id).unwrap().word(BASE + VAULT).unwrap(), SECRET);
}

#[test]
fn the_enclave_uses_a_resident_page_of_its_process_without_an_exit() {
    let (rig, _, mut cpu) = running();
    let frame = rig.put(rig.page(), &41u64);
    let entry = rig.set_entry(OUTSIDE, 0, frame | USER_RW);
    assert_eq!(cpu.word(OUTSIDE).unwrap(), 41);
    assert_eq!(rig.get::<u64>(entry) & ACCESSED_DIRTY, 0x20);
    cpu.write(OUTSIDE, 42u64).unwrap();
    assert_eq!(rig.get::<u64>(entry) & ACCESSED_DIRTY, 0x60);
    assert_eq!(rig.get::<u64>(frame), 42);
}

#[test]
fn huge_pages_and_five_levels_are_followed() {
    const HUGE_WITH_PAT: u64 = 0x1080;
    for (level, five) in [(1, 0), (2, 0), (0, SPACE_FIVE_LEVEL)] {
        let mut rig = Rig::new();
        rig.space |= five;
        let mut cpu = rig.eenter(rig.load(&Image::new())).unwrap();
        let (address, entry) = match level {
            0 => (OUTSIDE, 0x60_2000),
            1 => (OUTSIDE + 0x2000, 0x60_0000 | HUGE_WITH_PAT),
            _ => (OUTSIDE + 0x20_2000, HUGE_WITH_PAT),
        };
        rig.set_entry(address, level, entry | USER_RW);
        assert_eq!(cpu.translate(address, WRITE).unwrap(), 0x60_2000);
    }
}

#[test]
fn the_enclave_gets_no_more_than_its_process_has() {
    let cases = [
        (0, 0, 0),
        (USER_RW - 1, 0, 0),
        (USER_RW - 2, WRITE, PRESENT),
        (USER_RW - 4, 0, PRESENT),
    ];
    for (bits, access, present) in cases {
        let (rig, _, mut cpu) = running();
        rig.set_entry(OUTSIDE, 0, rig.page() | bits);
        assert_eq!(
            cpu.translate(OUTSIDE, access).exit(),
            pf(OUTSIDE, access | present, PROCESS_PAGE)
        );
    }
    // A higher level's limit counts too.
    let (rig, _, mut cpu) = running();
    rig.set_entry(OUTSIDE, 0, rig.page() | USER_RW | ACCESSED_DIRTY);
    let top = rig.space + (OUTSIDE >> 39) * 8;
    rig.put(top, &(rig.get::<u64>(top) - 2));
    cpu.word(OUTSIDE).unwrap();
    assert_eq!(cpu.write(OUTSIDE, 1u8).exit().need, PROCESS_PAGE);
}

#[test]
fn the_protection_key_of_a_process_page_holds() {
    let (rig, _, mut cpu) = running();
    rig.set_entry(OUTSIDE, 0, rig.page() | USER_RW | 3 << 59);
    cpu.state.context.pkru = 2 << 6;
    cpu.word(OUTSIDE).unwrap();
    assert_eq!(
        cpu.write(OUTSIDE, 1u8).exit(),
        pf(OUTSIDE, KEY | PRESENT | WRITE, NOTHING)
    );
}

#[test]
fn the_enclave_cannot_run_code_outside_itself() {
    let (rig, _, mut cpu) = running();
    rig.map(OUTSIDE);
    cpu.word(OUTSIDE).unwrap();
    assert_eq!(cpu.translate(OUTSIDE, FETCH).exit(), exception(vector::GP));
}

#[test]
fn a_process_page_must_be_private_memory_of_the_guest() {
    let (rig, id) = loaded(&Image::new());
    let vmsa = rig.page();
    rig.hardware.taken_from_guest.write().unwrap().insert(vmsa);
    let shared = rig.page() | 7;
    let tables = EPC + 256 * PAGE_SIZE;
    for (level, entry) in [
        (0, EPC | USER_RW),
        (0, tables | USER_RW),
        (0, vmsa | USER_RW),
        (0, shared),
        (1, EPC | USER_RW | 0x80),
        (1, EPC | USER_RW),
    ] {
        rig.set_entry(OUTSIDE, level, entry);
        assert_eq!(
            rig.eenter(id).unwrap().word(OUTSIDE).exit(),
            pf(OUTSIDE, PRESENT, NOTHING)
        );
        rig.eresume(id).unwrap().eexit();
    }
}

#[test]
fn the_firmware_half_of_the_address_space_is_never_filled() {
    let (rig, _, mut cpu) = running();
    let address = 0xffff_ff80_0000_0000;
    rig.map(address);
    assert_eq!(cpu.word(address).exit(), pf(address, 0, NOTHING));
}

#[test]
fn the_process_cannot_put_its_own_page_inside_the_enclave() {
    let (rig, _, mut cpu) = running();
    rig.map(BASE + VAULT);
    rig.map(BASE + FREE);
    assert_eq!(cpu.word(BASE + VAULT).unwrap(), SECRET);
    assert_eq!(cpu.word(BASE + FREE).exit().need, ENCLAVE_PAGE);
}

#[test]
fn withdraw_reaches_a_running_thread_and_spares_the_rest() {
    let (rig, id, mut cpu) = running();
    for address in [0x1000, OUTSIDE] {
        let old = rig.map(address);
        assert_eq!(cpu.translate(address, WRITE).unwrap(), old);
        let new = rig.map(address);
        rig.withdraw(address + 8, address + 9, withdraw::PROCESS_PAGES);
        assert_eq!(cpu.translate(address, 0).unwrap(), new);
    }
    cpu.word(BASE + VAULT).unwrap();
    let fills = rig.enclave_info(id).counts.shadow_fills;
    rig.withdraw(0x2000, u64::MAX, withdraw::PROCESS_PAGES);
    rig.another_process()
        .withdraw(0, u64::MAX, withdraw::GRANTS);
    cpu.word(BASE + VAULT).unwrap();
    cpu.word(0x1000).unwrap();
    assert_eq!(rig.enclave_info(id).counts.shadow_fills, fills);
}

#[test]
fn a_page_that_changes_role_leaves_every_shadow_table_and_tlb() {
    let (rig, _, mut cpu) = running();
    let frame = rig.map(OUTSIDE);
    cpu.write(OUTSIDE, 1u8).unwrap();
    rig.hardware.taken_from_guest.write().unwrap().insert(frame);
    rig.monitor
        .forget_guest_pages(&rig.vcpu(), frame..frame + PAGE_SIZE);
    assert_eq!(
        cpu.write(OUTSIDE, 2u8).exit(),
        pf(OUTSIDE, PRESENT | WRITE, NOTHING)
    );
}

#[test]
fn a_replaced_entry_leaves_every_tlb() {
    // Or else no table would show that a TLB still has the old frame.
    let (rig, id, mut cpu) = running();
    let mut other = rig
        .enter(id, &thread_at(enclu::EENTER, BASE + SECOND_TCS))
        .unwrap();
    rig.map(OUTSIDE);
    cpu.write(OUTSIDE, 1u8).unwrap();
    let new = rig.map(OUTSIDE);
    other
        .raise(vector::PF, (USER | WRITE).into(), OUTSIDE)
        .unwrap();
    assert_eq!(cpu.translate(OUTSIDE, WRITE).unwrap(), new);
}

#[test]
fn each_process_has_its_own_view() {
    let (parent, id, mut cpu) = running();
    let child = parent.another_process();
    let second = thread_at(enclu::EENTER, BASE + SECOND_TCS);
    assert_eq!(
        child.enter(id, &second).exit(),
        on_entry(pf(BASE + SECOND_TCS, WRITE, GRANT))
    );
    assert_eq!(child.grant(id, BASE, BASE + SIZE, R | W | X), OK);
    let mut other = child.enter(id, &second).unwrap();
    let frames = (parent.map(OUTSIDE), child.map(OUTSIDE));
    assert_eq!(
        (
            cpu.translate(OUTSIDE, 0).unwrap(),
            other.translate(OUTSIDE, 0).unwrap()
        ),
        frames
    );

    cpu.eexit();
    assert_eq!(parent.call(call::RELEASE, [parent.space, 0, 0, 0]).0, OK);
    assert_eq!(other.word(BASE + VAULT).unwrap(), SECRET);
    assert_eq!(parent.eenter(id).exit().need, GRANT);
}
