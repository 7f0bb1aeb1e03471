use crate::rig::*;
use enclu::{EACCEPT, EACCEPTCOPY, EMODPE};

const MISMATCH: u64 = ErrorCode::PageAttributesMismatch as u64;
const NEW: u64 = PT_REG | R | W | PENDING;

#[test]
fn an_added_page_is_zero_and_closed_until_it_is_accepted() {
    let (rig, id, mut cpu) = running();
    assert_eq!(rig.op(call::EAUG, id, FREE, 0), OK);
    assert_eq!(cpu.write(BASE + FREE, 1u8).exit().error_code, 0x8007);
    let mut cpu = rig.eresume(id).unwrap();
    for wrong in [NEW | X, NEW - W, NEW - PENDING + PR, PT_TRIM | MODIFIED] {
        assert_eq!(
            cpu.with_secinfo(EACCEPT, wrong, BASE + FREE, 0).unwrap(),
            MISMATCH
        );
        assert_eq!(cpu.registers().rflags & ZF, ZF);
    }
    assert_eq!(cpu.with_secinfo(EACCEPT, NEW, BASE + FREE, 0).unwrap(), 0);
    assert_eq!(cpu.registers().rflags & ZF, 0);
    assert_eq!(cpu.read::<[u8; 4096]>(BASE + FREE).unwrap(), [0; 4096]);
    assert_eq!(
        cpu.with_secinfo(EACCEPT, NEW, BASE + FREE, 0).unwrap(),
        MISMATCH
    );
}

#[test]
fn the_kernel_leaves_need_an_initialised_enclave() {
    let rig = Rig::new();
    let id = rig.build(&Image::new());
    assert_eq!(rig.op(call::EAUG, id, FREE, 0), GP);
    assert_eq!(rig.op(call::EMODPR, id, DATA, R), GP);
    assert_eq!(rig.op(call::EMODT, id, DATA, PT_TRIM), GP);
}

#[test]
fn the_kernel_leaves_check_secinfo_and_page() {
    let (rig, id) = loaded(&Image::new());
    assert_eq!(rig.op(call::EAUG, id, FREE, 0), OK);
    assert_eq!(rig.op(call::EMODT, id, VAULT, PT_TRIM), OK);
    let unmodifiable = sgx(ErrorCode::PageNotModifiable);
    for (number, offset, flags, expected) in [
        (call::EAUG, DATA, 0, status::WRONG_PAGE),
        (call::EAUG, SIZE, 0, GP),
        (call::EAUG, FREE + 1, 0, GP),
        (call::EMODPR, DATA, W, GP),
        (call::EMODPR, DATA, 0x40, GP),
        (call::EMODPR, TCS, R, status::WRONG_PAGE),
        (call::EMODPR, FREE + PAGE_SIZE, R, status::WRONG_PAGE),
        (call::EMODPR, FREE, R, unmodifiable),
        (call::EMODPR, VAULT, R, unmodifiable),
        (call::EMODT, DATA, PT_REG, GP),
        (call::EMODT, DATA, PT_TRIM | 0x40, GP),
        (call::EMODT, TCS, PT_TCS, status::WRONG_PAGE),
        (call::EMODT, VAULT, PT_TRIM, status::WRONG_PAGE),
        (call::EMODT, FREE, PT_TRIM, unmodifiable),
    ] {
        assert_eq!(
            rig.op(number, id, offset, flags),
            expected,
            "{number} {offset:#x} {flags:#x}"
        );
    }
}

#[test]
fn emodpr_only_narrows_and_reaches_a_running_thread() {
    let (rig, id, mut cpu) = running();
    cpu.write(BASE + VAULT, 1u8).unwrap();
    assert_eq!(rig.op(call::EMODPR, id, VAULT, R | X), OK);
    assert_eq!(cpu.write(BASE + VAULT, 1u8).exit().error_code, 0x8007);
    let mut cpu = rig.eresume(id).unwrap();
    assert_eq!(
        cpu.with_secinfo(EACCEPT, PT_REG | R | PR, BASE + VAULT, 0)
            .unwrap(),
        0
    );
    cpu.word(BASE + VAULT).unwrap();
    cpu.with_secinfo(EMODPE, W | X, BASE + VAULT, 0).unwrap();
    cpu.write(BASE + VAULT, 1u8).unwrap();
    cpu.translate(BASE + VAULT, FETCH).unwrap();
}

#[test]
fn a_running_thread_keeps_its_tcs_and_ssa_frame() {
    let (rig, id, mut cpu) = running();
    let changes = [
        (call::EMODT, TCS, PT_TRIM),
        (call::EMODT, SSA, PT_TCS),
        (call::EMODPR, SSA, R),
    ];
    for (number, offset, flags) in changes {
        assert_eq!(
            rig.op(number, id, offset, flags),
            sgx(ErrorCode::EpcPageConflict)
        );
    }
    cpu.eexit();
    assert_eq!(rig.op(call::EMODT, id, TCS, PT_TRIM), OK);
}

#[test]
fn a_trimmed_page_can_be_removed_under_running_threads_once_accepted() {
    let (rig, id, mut cpu) = running();
    let (remove, free) = (
        || rig.op(call::EREMOVE, id, VAULT, page_flag::ONLY_TRIMMED),
        rig.info().epc_free,
    );
    cpu.word(BASE + VAULT).unwrap();
    assert_eq!(remove(), status::WRONG_PAGE);
    assert_eq!(rig.op(call::EMODT, id, VAULT, PT_TRIM), OK);
    assert_eq!(remove(), status::WRONG_PAGE);
    assert_eq!(cpu.word(BASE + VAULT).exit().error_code, 0x8005);
    let mut cpu = rig.eresume(id).unwrap();
    assert_eq!(
        cpu.with_secinfo(EACCEPT, PT_TRIM | MODIFIED, BASE + VAULT, 0)
            .unwrap(),
        0
    );
    assert_eq!(remove(), OK);
    assert_eq!(rig.info().epc_free, free + 1);
}

#[test]
fn eaccept_checks_a_new_tcs() {
    let good = Tcs {
        ossa: SSA + 0x2000,
        nssa: 1,
        ..Image::new().tcs
    };
    let spoilers: [(u64, u32); 6] = [(0, 1), (8, 1), (24, 1), (40, 1), (4092, 1), (64, 0xfff)];
    for (at, value) in spoilers {
        let (rig, id, mut cpu) = running();
        cpu.write(BASE + VAULT, good).unwrap();
        cpu.write(BASE + VAULT + at, value).unwrap();
        assert_eq!(rig.op(call::EMODT, id, VAULT, PT_TCS), OK);
        let accepted = cpu.with_secinfo(EACCEPT, PT_TCS | MODIFIED, BASE + VAULT, 0);
        if at == 64 {
            assert_eq!(accepted.unwrap(), 0);
            rig.enter(id, &thread_at(enclu::EENTER, BASE + VAULT))
                .unwrap();
        } else {
            assert_eq!(accepted.exit(), exception(vector::GP), "byte {at}");
        }
    }
}

#[test]
fn eacceptcopy_fills_a_pending_page() {
    let (rig, id, mut cpu) = running();
    assert_eq!(rig.op(call::EAUG, id, FREE, 0), OK);
    for expected in [0, MISMATCH] {
        let result = cpu.with_secinfo(EACCEPTCOPY, PT_REG | R | X, BASE + FREE, BASE + VAULT);
        assert_eq!(result.unwrap(), expected);
    }
    assert_eq!(cpu.word(BASE + FREE).unwrap(), SECRET);
    cpu.translate(BASE + FREE, FETCH).unwrap();
    assert_eq!(cpu.write(BASE + FREE, 1u8).exit().error_code, 0x8007);
}

#[test]
fn the_enclave_leaves_check_their_operands() {
    let (page, source, gp) = (BASE + FREE, BASE + VAULT, exception(vector::GP));
    let denied = |address| pf(address, SGX | PRESENT, need::NOTHING);
    let absent = page + PAGE_SIZE;
    let cases = [
        (EACCEPT, PT_REG | R | W, page, 0, gp),
        (EACCEPT, NEW | MODIFIED, page, 0, gp),
        (EACCEPT, PT_TRIM, page, 0, gp),
        (EACCEPT, PT_TCS | MODIFIED | PENDING, page, 0, gp),
        (EACCEPT, PENDING, page, 0, gp),
        (EACCEPT, NEW | 1 << 20, page, 0, gp),
        (EACCEPT, NEW, page + 8, 0, gp),
        (EACCEPT, NEW, BASE + SIZE, 0, gp),
        (EACCEPT, NEW, absent, 0, pf(absent, 0, need::ENCLAVE_PAGE)),
        (EACCEPTCOPY, PT_REG | W, page, source, gp),
        (EACCEPTCOPY, PT_TCS, page, source, gp),
        (EACCEPTCOPY, PT_REG | R, page, source + 8, gp),
        (EACCEPTCOPY, PT_REG | R, page, 0x1000, gp),
        (
            EACCEPTCOPY,
            PT_REG | R,
            page,
            BASE + TCS,
            denied(BASE + TCS),
        ),
        (EMODPE, R, page, 0, denied(page)),
        (EMODPE, R, BASE + TCS, 0, denied(BASE + TCS)),
        (EMODPE, W, BASE + READ_ONLY, 0, gp),
    ];
    for (case, (leaf, flags, rcx, rdx, expected)) in cases.into_iter().enumerate() {
        let (rig, id, mut cpu) = running();
        assert_eq!(rig.op(call::EAUG, id, FREE, 0), OK);
        assert_eq!(rig.op(call::EMODPR, id, READ_ONLY, 0), OK);
        assert_eq!(
            cpu.with_secinfo(leaf, flags, rcx, rdx).exit(),
            expected,
            "case {case}"
        );
    }
    for (secinfo, expected) in [
        (BASE + DATA + 8, gp),
        (0x1000, gp),
        (BASE + DATA, gp),
        (BASE + TCS, denied(BASE + TCS)),
    ] {
        let (_, _, mut cpu) = running();
        cpu.write(BASE + DATA, [R, 0, 0, 0, 0, 0, 0, 1]).unwrap();
        assert_eq!(cpu.enclu(EMODPE, [secinfo, source, 0]).exit(), expected);
    }
}

#[test]
fn a_tcs_of_zeros_can_be_accepted_and_cannot_be_entered() {
    let (rig, id, mut cpu) = running();
    let page = BASE + READ_ONLY;
    assert_eq!(rig.op(call::EMODT, id, READ_ONLY, PT_TCS), OK);
    assert_eq!(
        cpu.with_secinfo(EACCEPT, PT_TCS | MODIFIED, page, 0)
            .unwrap(),
        0
    );
    let exit = rig.enter(id, &thread_at(enclu::EENTER, page)).exit();
    assert_eq!(exit, on_entry(exception(vector::GP)));
}

#[test]
fn a_leaf_with_two_faults_raises_the_one_that_comes_first_in_the_sdm() {
    let (absent, data) = (BASE + FREE, BASE + DATA);
    for (leaf, operands) in [
        (EMODPE, [absent, data + 8, 0]),
        (EACCEPTCOPY, [absent, data + 8, data]),
        (EACCEPTCOPY, [absent, data, BASE + SIZE]),
    ] {
        let (_, _, mut cpu) = running();
        assert_eq!(cpu.enclu(leaf, operands).exit(), exception(vector::GP));
    }
    let (_, _, mut cpu) = running();
    let exit = cpu.with_secinfo(EACCEPT, PT_REG | R, absent, 0).exit();
    assert_eq!(exit, pf(absent, 0, need::ENCLAVE_PAGE));
}
