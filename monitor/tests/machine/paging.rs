use crate::rig::*;
use std::sync::atomic::Ordering::SeqCst;

const REFUSED: u32 = status::SGX_ERROR + ErrorCode::MacCompareFail as u32;

#[test]
fn an_evicted_page_leaves_a_running_thread_and_comes_back() {
    let (rig, id, mut cpu) = running();
    cpu.write(BASE + VAULT + 4088, 5u64).unwrap();
    let free = rig.info().epc_free;
    let sealed = rig.evict(id, VAULT, 0);
    assert_eq!((sealed.result, rig.info().epc_free), (OK, free + 1));
    assert!(
        !rig.hardware
            .holds(sealed.address..sealed.address + PAGE_SIZE, SECRET)
    );
    assert!(!rig.hardware.holds(EPC..EPC + 256 * PAGE_SIZE, SECRET));
    assert_eq!(
        cpu.word(BASE + VAULT).exit(),
        pf(BASE + VAULT, 0, need::ENCLAVE_PAGE)
    );

    assert_eq!(rig.reload(id, sealed), OK);
    let mut cpu = rig.eresume(id).unwrap();
    assert_eq!(
        (
            cpu.word(BASE + VAULT).unwrap(),
            cpu.word(BASE + VAULT + 4088).unwrap()
        ),
        (SECRET, 5)
    );
    assert_eq!(rig.reload(id, sealed), status::WRONG_PAGE);
}

#[test]
fn a_changed_page_or_tag_is_refused() {
    let (rig, id) = loaded(&Image::new());
    let (sealed, free) = (rig.evict(id, VAULT, 0), rig.info().epc_free);
    for at in [sealed.address, sealed.address + 4095] {
        let flip = || rig.put(at, &(rig.get::<u8>(at) ^ 1));
        flip();
        assert_eq!(rig.reload(id, sealed), REFUSED);
        flip();
    }
    let mut changed = sealed;
    changed.tag[15] ^= 1;
    assert_eq!(
        (rig.reload(id, changed), rig.info().epc_free),
        (REFUSED, free)
    );
    assert_eq!(rig.reload(id, sealed), OK);
}

#[test]
fn a_page_from_another_address_or_enclave_is_refused() {
    let (rig, id) = loaded(&Image::new());
    let twin = rig.load(&Image::new());
    let (vault, data, twins) = (
        rig.evict(id, VAULT, 0),
        rig.evict(id, DATA, 0),
        rig.evict(twin, VAULT, 0),
    );
    assert_eq!(
        rig.reload(
            id,
            PageOp {
                offset: DATA,
                ..vault
            }
        ),
        REFUSED
    );
    assert_eq!(
        rig.reload(
            id,
            PageOp {
                offset: VAULT,
                ..data
            }
        ),
        REFUSED
    );
    assert_eq!(rig.reload(id, twins), REFUSED);
}

#[test]
fn a_replayed_page_is_refused() {
    let (rig, id) = loaded(&Image::new());
    let old = rig.evict(id, VAULT, 0);
    assert_eq!(rig.reload(id, old), OK);
    let new = rig.evict(id, VAULT, 0);
    assert_ne!(
        rig.get::<[u8; 32]>(old.address),
        rig.get::<[u8; 32]>(new.address)
    );
    assert_eq!(rig.reload(id, old), REFUSED);

    // Nor does a page come back once it was removed and added anew.
    assert_eq!(rig.op(call::EREMOVE, id, VAULT, 0), OK);
    assert_eq!(rig.reload(id, new), status::WRONG_PAGE);
    assert_eq!(rig.op(call::EAUG, id, VAULT, 0), OK);
    assert_eq!(rig.evict(id, VAULT, 0).result, OK);
    assert_eq!(
        (rig.reload(id, old), rig.reload(id, new)),
        (REFUSED, REFUSED)
    );
}

#[test]
fn eviction_keeps_the_type_and_later_changes() {
    let (rig, id) = loaded(&Image::new());
    let (tcs, vault) = (rig.evict(id, TCS, 0), rig.evict(id, VAULT, 0));
    assert_eq!(rig.op(call::EMODPR, id, VAULT, R), OK);
    assert_eq!(
        rig.eenter(id).exit(),
        on_entry(pf(BASE + TCS, WRITE, need::ENCLAVE_PAGE))
    );
    assert_eq!(rig.batch(call::ELDU, id, &mut [tcs, vault]), (OK, 2));
    assert_eq!(
        rig.eenter(id)
            .unwrap()
            .write(BASE + VAULT, 1u8)
            .exit()
            .error_code,
        0x8007
    );
}

#[test]
fn ewb_goes_on_past_pages_that_it_cannot_take_and_flushes_once() {
    let (rig, id, mut cpu) = running();
    cpu.word(BASE + DATA).unwrap();
    cpu.word(BASE + VAULT).unwrap();
    let mut ops = [TCS, SSA, FREE, DATA, DATA, READ_ONLY, VAULT].map(|offset| PageOp {
        offset,
        address: if offset == READ_ONLY { EPC } else { rig.page() },
        ..PageOp::default()
    });
    let flushes = rig.hardware.flushes.load(SeqCst);
    assert_eq!(rig.batch(call::EWB, id, &mut ops), (OK, 2));
    assert_eq!(rig.hardware.flushes.load(SeqCst), flushes + 1);
    let pinned = sgx(ErrorCode::EpcPageConflict);
    let results = [
        pinned,
        pinned,
        status::WRONG_PAGE,
        OK,
        status::NOT_RESIDENT,
        status::INVALID_ADDRESS,
        OK,
    ];
    assert_eq!(ops.map(|op| op.result), results);
    cpu.word(BASE + READ_ONLY).unwrap();
}

/// A thread could otherwise write to the page after it was read, and lose that write.
#[test]
fn evict_flushes_every_tlb_before_it_seals() {
    let (rig, id, mut cpu) = running();
    cpu.write(BASE + VAULT, 1u8).unwrap();
    let (hardware, address) = (rig.hardware.clone(), rig.page());
    let before = hardware.flushes.load(SeqCst);
    rig.hardware.before_write(address, move || {
        assert!(hardware.flushes.load(SeqCst) > before);
    });
    let op = PageOp {
        offset: VAULT,
        address,
        ..PageOp::default()
    };
    assert_eq!(rig.batch(call::EWB, id, &mut [op]), (OK, 1));
}

#[test]
fn a_page_in_use_gets_a_second_chance() {
    let (rig, id, mut cpu) = running();
    let attempt = |offset| rig.evict(id, offset, page_flag::ONLY_IDLE).result;
    cpu.word(BASE + VAULT).unwrap();
    cpu.eexit();
    assert_eq!(
        [VAULT, TCS, DATA].map(attempt),
        [status::RECENTLY_USED, status::RECENTLY_USED, OK]
    );
    rig.eenter(id).unwrap().word(BASE + VAULT).unwrap();
    assert_eq!([VAULT, VAULT].map(attempt), [status::RECENTLY_USED, OK]);
}

#[test]
fn eldu_into_a_full_epc_loses_nothing() {
    let rig = Rig::sized(10, 64);
    let id = rig.load(&Image::new());
    let sealed = rig.evict(id, VAULT, 0);
    assert_eq!(rig.op(call::EAUG, id, FREE, 0), OK);
    assert_eq!(rig.reload(id, sealed), status::NO_EPC);
    assert_eq!(rig.evict(id, FREE, 0).result, OK);
    assert_eq!(rig.reload(id, sealed), OK);
    assert_eq!(rig.eenter(id).unwrap().word(BASE + VAULT).unwrap(), SECRET);
}

#[test]
fn both_ends_of_a_long_ssa_frame_stay_while_its_thread_runs() {
    let (rig, id) = loaded(&Image::with(|image| image.secs.ssa_frame_size = 3));
    let _cpu = rig.eenter(id).unwrap();
    let results = [0, 1, 2].map(|page| rig.evict(id, SSA + page * PAGE_SIZE, 0).result);
    let pinned = sgx(ErrorCode::EpcPageConflict);
    assert_eq!(results, [pinned, OK, pinned]);
}
