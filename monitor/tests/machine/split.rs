//! Paging with a pager, `SAMPLE_USE`, and the enclave's mark for integrity only.

use crate::rig::moving::{Host, Move, form, step};
use crate::rig::split::call::SAMPLE_USE;
use crate::rig::split::{HAS_COPY, SAMPLE_PAGES, WITH_PAGER};
use crate::rig::*;

const REFUSED: u32 = status::SGX_ERROR + ErrorCode::MacCompareFail as u32;

fn spill(rig: &Rig, id: u64, offset: u64, flags: u64) -> PageOp {
    let mut ops = [PageOp {
        offset,
        flags: flags | WITH_PAGER,
        address: rig.put(rig.page(), &[0xeeu8; 4096]),
        ..PageOp::default()
    }];
    assert_eq!(rig.batch(call::EWB, id, &mut ops), (OK, 1));
    ops[0]
}

fn recall(rig: &Rig, id: u64, op: PageOp) -> u32 {
    let flags = op.flags | WITH_PAGER;
    rig.reload(id, PageOp { flags, ..op })
}

fn is_untouched(rig: &Rig, op: PageOp) -> bool {
    rig.get::<[u8; 4096]>(op.address) == [0xee; 4096]
}

fn inside<T>(rig: &Rig, id: u64, action: impl FnOnce(&mut Cpu) -> T) -> T {
    let mut cpu = rig.eenter(id).unwrap();
    let result = action(&mut cpu);
    cpu.eexit();
    result
}

fn protect(rig: &Rig, id: u64, offset: u64, bytes: u64, how: u64) -> i64 {
    let arguments = [BASE + offset, bytes, how];
    inside(rig, id, |cpu| {
        cpu.enclu(protection::SET, arguments).unwrap()
    }) as i64
}

#[test]
fn a_page_that_was_only_read_is_not_written_out_twice() {
    let (rig, id) = loaded(&Image::new());
    let first = spill(&rig, id, VAULT, HAS_COPY);
    assert_eq!(first.flags, 0);
    for _ in 0..2 {
        assert_eq!(recall(&rig, id, first), OK);
        assert_eq!(
            inside(&rig, id, |cpu| cpu.word(BASE + VAULT).unwrap()),
            SECRET
        );
        let again = spill(&rig, id, VAULT, HAS_COPY);
        assert_eq!(again.flags, form::KEPT);
        assert!(is_untouched(&rig, again));
    }
    assert_eq!(recall(&rig, id, first), OK);
    let forgotten = spill(&rig, id, VAULT, 0);
    assert_eq!(recall(&rig, id, first), REFUSED);
    assert_eq!(recall(&rig, id, forgotten), OK);
}

#[test]
fn no_write_to_a_recalled_page_lets_its_old_copy_back() {
    type Write = fn(&Rig, u64);
    let writes: [(u64, Write); 5] = [
        (VAULT, |rig, id| {
            inside(rig, id, |cpu| {
                cpu.word(BASE + VAULT).unwrap();
                cpu.write(BASE + VAULT, 1u64).unwrap();
            })
        }),
        (VAULT, |rig, id| {
            let operands = [BASE + DATA, BASE + DATA + 0x200, BASE + VAULT];
            inside(rig, id, |cpu| cpu.enclu(enclu::EREPORT, operands).unwrap());
        }),
        (VAULT, |rig, id| {
            let arguments = [id, VAULT, rig.argument(&1u64), 8];
            assert_eq!(rig.call(call::EDBGWR, arguments).0, OK);
        }),
        (SSA, |rig, id| inside(rig, id, |_| ())),
        (TCS, |rig, id| inside(rig, id, |_| ())),
    ];
    for (offset, write) in writes {
        let (rig, id) = loaded(&Image::having(AttributeFlags::DEBUG));
        let old = spill(&rig, id, offset, 0);
        assert_eq!(recall(&rig, id, old), OK);
        write(&rig, id);
        let new = spill(&rig, id, offset, HAS_COPY);
        assert_eq!((new.flags, recall(&rig, id, old)), (0, REFUSED));
        assert_eq!(recall(&rig, id, new), OK);
    }
}

#[test]
fn a_page_added_in_a_removed_ones_place_does_not_get_its_copy() {
    let (rig, id) = loaded(&Image::new());
    let old = spill(&rig, id, VAULT, 0);
    assert_eq!(recall(&rig, id, old), OK);
    assert_eq!(rig.op(call::EREMOVE, id, VAULT, 0), OK);
    assert_eq!(rig.op(call::EAUG, id, VAULT, 0), OK);
    assert_eq!(spill(&rig, id, VAULT, HAS_COPY).flags, 0);
    assert_eq!(recall(&rig, id, old), REFUSED);
}

#[test]
fn a_zero_page_is_a_tag_alone_only_where_the_policy_allows() {
    let (rig, id) = loaded(&Image::new());
    assert_eq!(spill(&rig, id, DATA, 0).flags, 0);

    let rig = Host::new(1).boot();
    let id = rig.load(&Image::new());
    let (zero, vault) = (spill(&rig, id, DATA, 0), spill(&rig, id, VAULT, 0));
    assert_eq!((zero.flags, vault.flags), (form::ZERO, 0));
    assert!(is_untouched(&rig, zero));
    let flags = form::ZERO;
    assert_eq!(recall(&rig, id, PageOp { flags, ..vault }), REFUSED);
    assert_eq!(recall(&rig, id, zero), OK);
    assert_eq!(inside(&rig, id, |cpu| cpu.word(BASE + DATA).unwrap()), 0);
}

#[test]
fn only_a_page_that_the_enclave_marked_leaves_in_the_clear_and_it_cannot_be_changed() {
    let (rig, id) = loaded(&Image::new());
    let mut forced = [PageOp {
        offset: VAULT,
        flags: form::CLEAR | WITH_PAGER,
        address: rig.page(),
        ..PageOp::default()
    }];
    assert_eq!(rig.batch(call::EWB, id, &mut forced), (OK, 0));
    assert_eq!(protect(&rig, id, VAULT, 1, protection::INTEGRITY_ONLY), 0);
    assert_eq!(spill(&rig, id, READ_ONLY, 0).flags, 0);

    let clear = spill(&rig, id, VAULT, 0);
    assert_eq!((clear.flags, rig.get(clear.address)), (form::CLEAR, SECRET));
    rig.put(clear.address + 4095, &1u8);
    assert_eq!(recall(&rig, id, clear), REFUSED);
    rig.put(clear.address + 4095, &0u8);
    for flags in [0, form::ZERO, form::ZERO | form::CLEAR] {
        assert_eq!(recall(&rig, id, PageOp { flags, ..clear }), REFUSED);
    }
    assert_eq!(recall(&rig, id, clear), OK);

    assert_eq!(protect(&rig, id, VAULT, 1, protection::SECRET), 0);
    let secret = spill(&rig, id, VAULT, 0);
    assert_eq!(secret.flags, 0);
    assert_ne!(rig.get::<u64>(secret.address), SECRET);
}

#[test]
fn a_mark_takes_whole_ranges_of_regular_pages_and_ends_with_the_type() {
    let (rig, id) = loaded(&Image::new());
    let mark = |offset, bytes| protect(&rig, id, offset, bytes, protection::INTEGRITY_ONLY);
    assert_eq!(mark(VAULT + 8, 1), -pkey::EINVAL);
    assert_eq!(protect(&rig, id, VAULT, 1, 2), -pkey::EINVAL);
    assert_eq!(mark(TCS, 1), -pkey::ENOMEM);
    assert_eq!(mark(READ_ONLY, u64::MAX), -pkey::ENOMEM);
    assert_eq!(spill(&rig, id, READ_ONLY, 0).flags, 0);
    assert_eq!(mark(VAULT, 1), 0);
    assert_eq!(rig.op(call::EMODT, id, VAULT, PT_TCS), OK);
    assert_eq!(spill(&rig, id, VAULT, 0).flags, 0);
}

#[test]
fn an_exported_copy_stays_good_while_its_page_is_clean_and_the_mark_moves_too() {
    let moved = Move::of(&Image::new());
    let marked = protect(
        moved.from(),
        moved.old,
        VAULT,
        1,
        protection::INTEGRITY_ONLY,
    );
    assert_eq!(marked, 0);
    moved.hand_over();
    moved.learn(0);
    assert_eq!(moved.export(VAULT).unwrap().op.flags, form::FINAL);
    let export = |offset| {
        let op = PageOp {
            offset,
            address: moved.from().page(),
            flags: form::MAY_BE_CLEAR,
            ..PageOp::default()
        };
        moved.export_op(op).unwrap()
    };
    let copy = export(VAULT);
    assert_eq!(copy.op.flags, form::FINAL | form::CLEAR);

    let (to, id) = (moved.to(), moved.new);
    let address = to.put(to.page(), &copy.bytes);
    let stored = PageOp { address, ..copy.op };
    assert_eq!(recall(to, id, stored), OK);
    assert_eq!(spill(to, id, VAULT, HAS_COPY).flags, form::KEPT);
    assert_eq!(recall(to, id, stored), OK);
    let own = spill(to, id, VAULT, 0);
    assert_eq!((own.flags, to.get(own.address)), (form::CLEAR, SECRET));
}

#[test]
fn a_spilled_page_of_any_form_can_move_on() {
    let moved = Move::of(&Image::new());
    let (from, id) = (moved.from(), moved.old);
    assert_eq!(protect(from, id, VAULT, 1, protection::INTEGRITY_ONLY), 0);
    let spilled = [spill(from, id, VAULT, 0), spill(from, id, READ_ONLY, 0)];
    assert_eq!(spilled.map(|op| op.flags), [form::CLEAR, form::ZERO]);
    moved.hand_over();
    moved.learn(0);
    for op in spilled {
        let flags = op.flags | form::SUPPLIED;
        let copy = moved.export_op(PageOp { flags, ..op }).unwrap();
        assert_ne!(copy.bytes[..8], SECRET.to_le_bytes());
        assert_eq!(moved.import(&copy), OK);
    }
    assert_eq!(moved.source.status(step::CLOSE, &()), OK);
}

#[test]
fn a_sample_has_the_pages_used_since_the_last_one() {
    let (rig, id, mut cpu) = running();
    let sample = || {
        let to = rig.page();
        assert_eq!(rig.call(SAMPLE_USE, [id, 0, to, 0]).0, OK);
        let bits: [u8; SAMPLE_PAGES as usize / 8] = rig.get(to);
        let used = (0..SAMPLE_PAGES).filter(|page| bits[*page as usize / 8] >> (page % 8) & 1 == 1);
        used.map(|page| page * PAGE_SIZE).collect::<Vec<_>>()
    };
    cpu.word(BASE + DATA).unwrap();
    cpu.word(BASE + VAULT).unwrap();
    assert_eq!(sample(), [TCS, SSA, DATA, VAULT]);
    cpu.word(BASE + VAULT).unwrap();
    assert_eq!(sample(), [VAULT]);
    assert_eq!(rig.reload(id, rig.evict(id, DATA, 0)), OK);
    assert_eq!(rig.evict(id, DATA, 0).result, OK);
    assert!(sample().is_empty());
    assert_eq!(rig.call(SAMPLE_USE, [id, SIZE, rig.page(), 0]).0, GP);
}

#[test]
fn the_tables_that_watch_recalled_pages_come_back() {
    let rig = Rig::new();
    let free = rig.info().table_free;
    let id = rig.load(&Image::new());
    assert_eq!(recall(&rig, id, spill(&rig, id, VAULT, 0)), OK);
    assert_eq!((rig.destroy(id), rig.info().table_free), (OK, free));
}
