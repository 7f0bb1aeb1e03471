use crate::rig::*;
use nestedsgx_monitor::{Layout, Monitor, Refusal, Region};

#[test]
fn destroying_an_enclave_returns_and_scrubs_every_page() {
    let rig = Rig::new();
    let before = rig.info();
    let id = rig.load(&Image::new());
    let mut cpu = rig.eenter(id).unwrap();
    rig.map(0x1000);
    cpu.word(0x1000).unwrap();
    cpu.registers().r8 = cpu.word(BASE + VAULT).unwrap();
    cpu.tick();
    assert_eq!(rig.evict(id, DATA, 0).result, OK);
    assert_eq!(rig.destroy(id), OK);
    assert_eq!(rig.info(), before);
    assert!(!rig.hardware.holds(EPC..EPC + 512 * PAGE_SIZE, SECRET));

    // Its number does not lead to the next tenant of its slot.
    assert_ne!(rig.load(&Image::new()), id);
    assert_eq!(
        (rig.destroy(id), rig.op(call::EAUG, id, FREE, 0)),
        (status::NO_ENCLAVE, status::NO_ENCLAVE)
    );
}

#[test]
fn a_large_enclave_is_destroyed_in_steps_and_is_dead_from_the_first() {
    let rig = Rig::sized(5200, 64);
    let before = rig.info();
    let id = rig.load(&Image::with(|image| image.secs.size = 1 << 26));
    for page in 0..5000 {
        assert_eq!(rig.op(call::EAUG, id, FREE + page * PAGE_SIZE, 0), OK);
    }
    assert_eq!(rig.call(call::DESTROY, [id, 0, 0, 0]).0, status::INCOMPLETE);
    assert_eq!(
        rig.grant(id, BASE, BASE + SIZE, R | W | X),
        status::NO_ENCLAVE
    );
    assert_eq!(rig.op(call::EREMOVE, id, DATA, 0), status::NO_ENCLAVE);
    assert_eq!((rig.destroy(id), rig.info()), (OK, before));
}

#[test]
fn a_huge_range_costs_only_its_pages() {
    let rig = Rig::new();
    let before = rig.info();
    rig.load(&Image::with(|image| image.secs.size = 64 << 30));
    let after = rig.info();
    // Three levels of EPCM, a view, and the root of its shadow table.
    assert_eq!(
        (
            before.epc_free - after.epc_free,
            before.table_free - after.table_free
        ),
        (10, 5)
    );
}

#[test]
fn a_full_epc_or_table_pool_fails_the_call_and_harms_nobody() {
    let rig = Rig::sized(64, 32);
    let mut cpu = rig.eenter(rig.load(&Image::new())).unwrap();
    let greedy = Image::with(|image| image.secs.size = 1 << 30);
    for (stride, expected) in [
        (PAGE_SIZE, status::NO_EPC),
        (512 * PAGE_SIZE, status::NO_MEMORY),
    ] {
        let (before, id) = (rig.info(), rig.ecreate(&greedy.secs).1);
        let mut statuses = (0..).map(|page| rig.eadd(id, page * stride, PT_REG, &[]));
        assert_eq!(statuses.find(|&status| status != OK), Some(expected));
        if expected == status::NO_MEMORY {
            assert_eq!(rig.ecreate(&greedy.secs).0, expected);
            assert_eq!(rig.grant(id, BASE, BASE + SIZE, R), expected);
            assert_eq!(cpu.word(BASE + VAULT).unwrap(), SECRET);
        }
        assert_eq!(rig.destroy(id), OK);
        assert_eq!(
            (rig.info().epc_free, rig.info().enclaves),
            (before.epc_free, 1)
        );
    }
}

#[test]
fn the_number_of_enclaves_is_bounded() {
    let (rig, image) = (Rig::sized(1, 8400), Image::new());
    let created = (0..)
        .take_while(|_| rig.ecreate(&image.secs).0 == OK)
        .count();
    assert_eq!(created as u64, rig.info().max_enclaves);
}

#[test]
fn shadow_tables_are_reclaimed_under_running_threads() {
    let rig = Rig::sized(64, 32);
    let mut bystander = rig.eenter(rig.load(&Image::new())).unwrap();
    let mut greedy = rig.eenter(rig.load(&Image::new())).unwrap();
    for gigabyte in 1..60 {
        let frame = rig.map(gigabyte << 30);
        assert_eq!(greedy.translate(gigabyte << 30, 0).unwrap(), frame);
        assert_eq!(bystander.word(BASE + VAULT).unwrap(), SECRET);
    }
}

#[test]
fn the_monitor_takes_only_whole_pages_and_enough_for_its_tables() {
    let region = |start: u64, pages: u64| Region {
        start,
        bytes: pages * PAGE_SIZE,
    };
    for tables in [region(2 * EPC + 8, 32), region(2 * EPC, 31)] {
        let epc = region(EPC, 1);
        let refusal = Monitor::new(processor(), Layout { epc, tables }).err();
        assert_eq!(refusal, Some(Refusal::InvalidParameter));
    }
}
