use crate::rig::*;

fn gp() -> Exit {
    on_entry(exception(vector::GP))
}

#[test]
fn eenter_loads_the_tcs_and_passes_the_other_registers() {
    let (rig, id) = loaded(&Image::new());
    let mut thread = thread_at(enclu::EENTER, BASE + TCS);
    thread.context.registers.rip = 0x5000;
    thread.context.registers.rdi = 77;
    thread.context.pkru = 0x50;
    (thread.xsave[512], thread.xsave[160], thread.xsave[831]) = (6, 1, 2);
    let mut cpu = rig.enter(id, &thread).unwrap();
    let expected = Context {
        registers: Registers {
            rax: 0,
            rcx: 0x5003,
            rip: BASE + CODE,
            rflags: 0,
            ..thread.context.registers
        },
        fs_base: BASE + DATA,
        gs_base: BASE + VAULT,
        ..thread.context
    };
    assert_eq!(cpu.state.context, expected);
    assert_eq!(
        (cpu.state.xfrm, &cpu.state.xsave[..]),
        (7, &thread.xsave[..])
    );
    let saved: GprSgx = cpu.read(gpr(0)).unwrap();
    assert_eq!((saved.ursp, saved.urbp), (0x7000_0000, 0x7000_0100));
}

#[test]
fn entry_refuses_a_bad_leaf_tcs_address_or_aep() {
    let (rig, id) = loaded(&Image::new());
    let changes: [fn(&mut Registers); 4] = [
        |registers| registers.rax = enclu::EEXIT.into(),
        |registers| registers.rax = enclu::EGETKEY.into(),
        |registers| registers.rbx += 8,
        |registers| registers.rcx = 1 << 47,
    ];
    for change in changes {
        let mut thread = thread_at(enclu::EENTER, BASE + TCS);
        change(&mut thread.context.registers);
        let left = rig.enter(id, &thread).left();
        assert_eq!((left.exit, left.context), (gp(), thread.context));
    }
}

#[test]
fn entry_needs_a_tcs_page() {
    let (rig, id) = loaded(&Image::new());
    assert_eq!(rig.op(call::EMODT, id, VAULT, PT_TCS), OK);
    for address in [BASE + DATA, BASE + VAULT, BASE + SIZE] {
        let exit = rig.enter(id, &thread_at(enclu::EENTER, address)).exit();
        assert_eq!(
            exit,
            on_entry(pf(address, SGX | PRESENT | WRITE, need::NOTHING))
        );
    }
}

#[test]
fn entry_before_einit_is_refused() {
    let rig = Rig::new();
    assert_eq!(rig.eenter(rig.build(&Image::new())).exit(), gp());
}

#[test]
fn entry_refuses_a_malformed_tcs() {
    let changes: [fn(&mut Tcs); 9] = [
        |tcs| tcs.ossa += 8,
        |tcs| tcs.ofsbase += 8,
        |tcs| tcs.ogsbase += 8,
        |tcs| tcs.flags = 4,
        |tcs| tcs.flags = TcsFlags::AEXNOTIFY.bits(),
        |tcs| tcs.nssa = 0,
        |tcs| tcs.oentry = 1 << 47,
        |tcs| tcs.ofsbase = 1 << 47,
        |tcs| tcs.ogsbase = 1 << 47,
    ];
    let rig = Rig::new();
    for (case, change) in changes.into_iter().enumerate() {
        let id = rig.load(&Image::with(|image| change(&mut image.tcs)));
        assert_eq!(rig.eenter(id).exit(), gp(), "case {case}");
        assert_eq!(rig.evict(id, TCS, 0).result, OK, "the TCS stayed busy");
    }
}

#[test]
fn entry_needs_a_writable_ssa_frame() {
    let rig = Rig::new();
    for (ossa, frame_size, faulting) in [
        (READ_ONLY, 1, READ_ONLY),
        (TCS, 1, TCS),
        (DATA, 3, READ_ONLY),
        (SIZE, 1, SIZE),
    ] {
        let id = rig.load(&Image::with(|image| {
            (image.tcs.ossa, image.secs.ssa_frame_size) = (ossa, frame_size);
        }));
        let fault = pf(BASE + faulting, SGX | PRESENT | WRITE, need::NOTHING);
        assert_eq!(rig.eenter(id).exit(), on_entry(fault));
    }
}

#[test]
fn a_tcs_takes_one_thread_at_a_time() {
    let (rig, id, mut cpu) = running();
    assert_eq!(rig.eenter(id).exit(), gp());
    let mut other = rig
        .enter(id, &thread_at(enclu::EENTER, BASE + SECOND_TCS))
        .unwrap();
    other.eexit();
    cpu.eexit();
    rig.eenter(id).unwrap();
}

#[test]
fn frames_nest_up_to_nssa() {
    let (rig, id) = loaded(&Image::new());
    assert_eq!(rig.eresume(id).exit(), gp());
    for depth in 0..3 {
        let mut cpu = rig.eenter(id).unwrap();
        assert_eq!(cpu.registers().rax, depth);
        cpu.registers().r12 = 100 + depth;
        cpu.tick();
    }
    assert_eq!(rig.eenter(id).exit(), gp());
    for depth in (0..3).rev() {
        let mut cpu = rig.eresume(id).unwrap();
        assert_eq!(cpu.registers().r12, 100 + depth);
        cpu.eexit();
    }
    assert_eq!(rig.eresume(id).exit(), gp());
}

#[test]
fn eresume_refuses_a_frame_that_the_processor_could_not_load() {
    let xsave = BASE + SSA;
    let spoilers = [
        (gpr(0) + 136, 1 << 47),
        (gpr(0) + 168, 1 << 47),
        (gpr(0) + 176, 1 << 47),
        (xsave + 24, 1 << 16),
        (xsave + 512, 0x23),
        (xsave + 520, 1 << 63),
        (xsave + 528, 1),
    ];
    for (address, value) in spoilers {
        let (rig, id, mut cpu) = running();
        cpu.tick();
        let mut handler = rig.eenter(id).unwrap();
        handler.write::<u64>(address, value).unwrap();
        handler.eexit();
        let left = rig.eresume(id).left();
        assert_eq!(left.exit, gp(), "{address:#x}");
        assert_eq!(left.xsave, [0; XSAVE_BYTES]);
    }
}

#[test]
fn no_entry_gives_ring_3_privileged_flags() {
    let (rig, id) = loaded(&Image::new());
    let mut thread = thread_at(enclu::EENTER, BASE + TCS);
    thread.context.registers.rflags = !0;
    thread.xsave[512..576].fill(0xff);
    let mut cpu = rig.enter(id, &thread).unwrap();
    assert_eq!(cpu.registers().rflags, 0x25_4cd5);
    cpu.tick();
    let mut handler = rig.eenter(id).unwrap();
    handler.write(gpr(0) + 128, u64::MAX).unwrap();
    handler.eexit();
    assert_eq!(rig.eresume(id).unwrap().registers().rflags, 0x25_4cd5);

    thread.xsave[27] = 1;
    let status = rig
        .call(call::ENTER, [id, rig.argument(&*thread), rig.space, 0])
        .0;
    assert_eq!(status, status::INVALID_PARAMETER);
}

fn notifying(nssa: u32) -> (Rig, u64) {
    let mut image = Image::having(AttributeFlags::AEXNOTIFY);
    (image.tcs.flags, image.tcs.nssa) = (TcsFlags::AEXNOTIFY.bits(), nssa);
    loaded(&image)
}

#[test]
fn aex_notify_turns_eresume_into_an_entry_until_edeccssa() {
    let (rig, id) = notifying(3);
    rig.eenter(id).unwrap().tick();
    let mut cpu = rig.eresume(id).unwrap();
    cpu.write(gpr(0) + 167, 1u8).unwrap();
    cpu.registers().r12 = 1;
    cpu.tick();

    let mut cpu = rig.eresume(id).unwrap();
    let Registers { rax, rip, r12, .. } = *cpu.registers();
    assert_eq!((rax, rip, r12), (1, BASE + CODE, 0));
    assert_eq!(cpu.registers().rcx, rip);
    cpu.enclu(enclu::EDECCSSA, [0; 3]).unwrap();
    assert_eq!(rig.evict(id, SSA + PAGE_SIZE, 0).result, OK);
    cpu.write(gpr(0) + 167, 0u8).unwrap();
    cpu.registers().r12 = 2;
    cpu.tick();

    let mut cpu = rig.eresume(id).unwrap();
    assert_eq!(cpu.registers().r12, 2);
    assert_eq!(
        cpu.enclu(enclu::EDECCSSA, [0; 3]).exit(),
        exception(vector::GP)
    );
}

#[test]
fn a_notification_needs_a_free_frame_and_the_tcs_flag() {
    let (rig, id) = notifying(1);
    let (plain, plain_id) = loaded(&Image::new());
    for (rig, id) in [(&rig, id), (&plain, plain_id)] {
        let mut cpu = rig.eenter(id).unwrap();
        cpu.write(gpr(0) + 167, 1u8).unwrap();
        cpu.registers().r12 = 1;
        cpu.tick();
    }
    assert_eq!(rig.eresume(id).exit(), gp());
    assert_eq!(plain.eresume(plain_id).unwrap().registers().r12, 1);
}

#[test]
fn edeccssa_checks_the_frame_below() {
    let (rig, id, mut cpu) = running();
    cpu.tick();
    assert_eq!(rig.evict(id, SSA, 0).result, OK);
    let exit = rig
        .eenter(id)
        .unwrap()
        .enclu(enclu::EDECCSSA, [0; 3])
        .exit();
    assert_eq!(exit, pf(BASE + SSA, WRITE, need::ENCLAVE_PAGE));
}

#[test]
fn an_enclave_may_start_at_address_zero() {
    let (rig, id) = loaded(&Image::with(|image| image.secs.base = 0));
    let mut cpu = rig
        .enter(id, &thread_at(enclu::EENTER, SECOND_TCS))
        .unwrap();
    assert_eq!(cpu.word(VAULT).unwrap(), SECRET);
}

#[test]
fn a_sixteenth_thread_cannot_share_the_last_page_of_its_frame() {
    let tcs_of = |thread: u64| FREE + thread * PAGE_SIZE;
    let (rig, id) = loaded(&Image::with(|image| {
        image.secs.ssa_frame_size = 2;
        for thread in 0..15 {
            let tcs = Tcs {
                ossa: SSA + PAGE_SIZE,
                nssa: 1,
                ..image.tcs
            };
            image
                .pages
                .push((tcs_of(thread), PT_TCS, tcs.as_bytes().to_vec()));
        }
    }));
    let enter = |thread| {
        rig.enter(id, &thread_at(enclu::EENTER, BASE + tcs_of(thread)))
            .unwrap()
    };
    let mut inside: Vec<_> = (0..15).map(enter).collect();
    assert_eq!(rig.eenter(id).exit(), on_entry(exception(vector::GP)));
    inside.pop().unwrap().eexit();
    inside.push(rig.eenter(id).unwrap());
    for mut cpu in inside {
        cpu.eexit();
    }
    assert_eq!(rig.evict(id, SSA, 0).result, OK);
}
