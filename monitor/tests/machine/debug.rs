use crate::rig::*;

fn peek(rig: &Rig, id: u64, offset: u64) -> (u32, u64) {
    let buffer = rig.argument(&0u64);
    (
        rig.call(call::EDBGRD, [id, offset, buffer, 8]).0,
        rig.get(buffer),
    )
}

fn poke(rig: &Rig, id: u64, offset: u64, value: u64) -> u32 {
    rig.call(call::EDBGWR, [id, offset, rig.argument(&value), 8])
        .0
}

fn stepping(leaf: u32) -> Box<Thread> {
    let mut thread = thread_at(leaf, BASE + TCS);
    thread.context.registers.rflags |= TF;
    thread
}

#[test]
fn a_production_enclave_cannot_be_debugged() {
    let (rig, id) = loaded(&Image::new());
    assert_eq!(peek(&rig, id, VAULT), (GP, 0));
    assert_eq!(
        [VAULT, TCS + 8].map(|offset| poke(&rig, id, offset, 1)),
        [GP, GP]
    );
}

#[test]
fn a_debugger_reads_and_writes_any_regular_page() {
    let (rig, id) = loaded(&Image::having(AttributeFlags::DEBUG));
    assert_eq!(peek(&rig, id, VAULT), (OK, SECRET));
    assert_eq!(poke(&rig, id, CODE + 3, 0xcc), OK);
    assert_eq!(
        rig.eenter(id).unwrap().word(BASE + CODE).unwrap(),
        0xcc00_0000
    );
}

#[test]
fn debug_access_checks_the_page() {
    let (rig, id) = loaded(&Image::having(AttributeFlags::DEBUG));
    assert_eq!(rig.op(call::EAUG, id, FREE, 0), OK);
    assert_eq!(rig.op(call::EMODT, id, READ_ONLY, PT_TRIM), OK);
    assert_eq!(rig.evict(id, VAULT, 0).result, OK);
    for (offset, expected) in [
        (FREE, sgx(ErrorCode::PageNotDebuggable)),
        (READ_ONLY, status::WRONG_PAGE),
        (FREE + PAGE_SIZE, status::WRONG_PAGE),
        (VAULT, status::NOT_RESIDENT),
        (SIZE, GP),
        (DATA + 4089, status::INVALID_PARAMETER),
    ] {
        assert_eq!(
            (peek(&rig, id, offset).0, poke(&rig, id, offset, 0)),
            (expected, expected)
        );
    }
    assert_eq!(
        [0, 4, 8, 12, 16].map(|at| poke(&rig, id, TCS + at, 0)),
        [GP, GP, OK, GP, GP]
    );
}

#[test]
fn without_the_opt_in_a_single_step_covers_the_whole_call() {
    let (rig, id) = loaded(&Image::having(AttributeFlags::DEBUG));
    let mut cpu = rig.enter(id, &stepping(enclu::EENTER)).unwrap();
    assert_eq!(cpu.registers().rflags & TF, 0);
    // Nor can the enclave set the flag itself.
    cpu.registers().rflags |= TF;
    cpu.raise(vector::DB, 0, 0).unwrap();
    assert_eq!(cpu.registers().rflags & TF, 0);
    let secinfo = BASE + DATA + 0xfc0;
    cpu.write(secinfo, R).unwrap();
    cpu.translate(BASE + CODE, FETCH).unwrap();
    cpu.registers().rflags |= TF;
    cpu.enclu(enclu::EMODPE, [secinfo, BASE + DATA, 0]).unwrap();
    assert_eq!(cpu.tick().context.registers.rflags & TF, TF);
    let mut cpu = rig.enter(id, &stepping(enclu::ERESUME)).unwrap();
    assert_eq!(cpu.registers().rflags & TF, 0);
    assert_eq!(cpu.eexit().context.registers.rflags & TF, TF);
}

#[test]
fn with_the_opt_in_steps_and_breakpoints_stop_inside() {
    let (rig, id) = loaded(&Image::having(AttributeFlags::DEBUG));
    assert_eq!(poke(&rig, id, TCS + 8, 1), OK);
    let saved_rip = || peek(&rig, id, gpr(0) - BASE + 136).1;
    assert_eq!(
        rig.enter(id, &stepping(enclu::EENTER)).exit(),
        exception(vector::DB)
    );
    assert_eq!(saved_rip(), BASE + CODE);

    let mut cpu = rig.enter(id, &stepping(enclu::ERESUME)).unwrap();
    assert_eq!(cpu.registers().rflags & TF, TF);
    assert_eq!(
        cpu.with_secinfo(enclu::EMODPE, R, BASE + DATA, 0).exit(),
        exception(vector::DB)
    );
    assert_eq!(saved_rip(), BASE + CODE + PAGE_SIZE);

    let exit = rig
        .eresume(id)
        .unwrap()
        .execute(&[0xcc], vector::GP, 0x1a)
        .exit();
    assert_eq!(
        (exit, saved_rip()),
        (exception(vector::BP), BASE + CODE + PAGE_SIZE - 1)
    );
    assert_eq!(peek(&rig, id, gpr(0) - BASE + 160).1, 0x8000_0603);
}

#[test]
fn the_opt_in_alone_stops_no_leaf() {
    let (rig, id) = loaded(&Image::having(AttributeFlags::DEBUG));
    assert_eq!(poke(&rig, id, TCS + 8, 1), OK);
    let mut cpu = rig.eenter(id).unwrap();
    assert!(cpu.with_secinfo(enclu::EMODPE, R, BASE + DATA, 0).is_ok());
}

#[test]
fn a_frame_that_a_runtime_has_rewritten_does_not_open_every_protection_key() {
    let (rig, id) = loaded(&Image::having(AttributeFlags::DEBUG));
    rig.eenter(id).unwrap().tick();
    assert_eq!(poke(&rig, id, SSA + 416, 0), OK);
    let mut thread = thread_at(enclu::ERESUME, BASE + TCS);
    thread.context.pkru = 0x30;
    assert_eq!(rig.enter(id, &thread).unwrap().state.context.pkru, 0x30);
}
