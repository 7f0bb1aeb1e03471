use super::*;

#[test]
fn a_thread_stops_where_it_is_and_goes_on_there_and_back() {
    let (a, b) = (Host::new(1).boot(), Host::new(2).boot());
    let before = [a.info(), b.info()];
    let mut id = a.load(&Image::new());
    let identity = a.enclave_info(id);
    let mut cpu = a.eenter(id).unwrap();
    for (hop, (from, to)) in (1u8..).zip([(&a, &b), (&b, &a)]) {
        let moved = Move::begin(from, id, to);
        cpu.write(BASE + DATA, hop).unwrap();
        (
            cpu.registers().r13,
            cpu.state.xsave[700],
            cpu.state.xsave[512],
        ) = (hop.into(), hop, 7);
        assert_eq!(
            moved.source.status(step::FREEZE, &()),
            sgx(ErrorCode::EnclaveAct)
        );
        assert!(is_held(from, id));
        let context = cpu.state.context;
        cpu.tick();
        moved.hand_over();
        moved.complete();
        for side in [&moved.source, &moved.destination] {
            assert_eq!(side.status(step::CLOSE, &()), OK);
        }
        assert!(is_held(from, id));
        assert_eq!(from.destroy(id), OK);

        id = moved.new;
        cpu = to.eresume(id).unwrap();
        assert_eq!((cpu.state.context, cpu.state.xsave[700]), (context, hop));
        assert_eq!(cpu.read::<u8>(BASE + DATA).unwrap(), hop);
        assert_eq!(
            EnclaveInfo {
                counts: identity.counts,
                ..to.enclave_info(id)
            },
            identity
        );
    }
    cpu.eexit();
    assert_eq!((a.destroy(id), [a.info(), b.info()]), (OK, before));
}

#[test]
fn a_new_quote_names_the_same_enclave_and_the_new_chip() {
    let named = |rig: &Rig, id| {
        let bytes = super::key_service::quote_of(rig, id);
        let quote = nestedsgx_attest_core::quote::Quote::parse(&bytes).unwrap();
        quote.check_aik_binding().unwrap();
        // All of the body but its CPUSVN.
        let enclave = quote.report_body()[16..].to_vec();
        (enclave, quote.snp_report().chip_id)
    };
    let moved = Move::of(&Image::new());
    let (enclave, old_chip) = named(moved.from(), moved.old);
    let (_, new_chip) = named(moved.to(), moved.to().load(&Image::new()));
    assert_ne!(old_chip, new_chip);
    moved.hand_over();
    moved.complete();
    assert_eq!(named(moved.to(), moved.new), (enclave, new_chip));
}

#[test]
fn the_destination_runs_only_with_the_token() {
    let moved = Move::of(&Image::new());
    assert_eq!(moved.destination.status(step::READY, &()), WRONG_STATE);
    let ready = moved.freeze();
    moved.complete();
    for forged in [ready, [0; 32]] {
        assert_eq!(
            moved.destination.status(step::START, &forged),
            NOT_AUTHENTIC
        );
    }
    assert_eq!(moved.source.status(step::COMMIT, &[0u8; 32]), NOT_AUTHENTIC);
    assert_eq!(moved.destination.status(step::COMMIT, &ready), WRONG_STATE);
    assert_eq!(moved.source.status(step::READY, &()), WRONG_STATE);
    assert!(is_held(moved.from(), moved.old) && is_held(moved.to(), moved.new));

    let go: Token = moved.source.step(step::COMMIT, &ready).unwrap();
    assert_eq!(moved.source.step(step::COMMIT, &ready), Ok(go));
    assert_eq!(moved.source.status(step::START, &go), WRONG_STATE);
    assert_eq!(moved.destination.status(step::START, &go), OK);
    assert!(is_held(moved.from(), moved.old) && !is_held(moved.to(), moved.new));
}

#[test]
fn calling_it_off_before_the_commit_leaves_the_source_alone_running() {
    let moved = Move::of(&Image::new());
    let ready = moved.freeze();
    moved.complete();
    assert_eq!(moved.source.status(step::CLOSE, &()), OK);
    assert_eq!(moved.source.status(step::COMMIT, &ready), WRONG_STATE);
    assert_eq!(moved.export(VAULT).err(), Some(WRONG_STATE));
    assert_eq!(moved.destination.status(step::CLOSE, &()), OK);
    assert!(!is_held(moved.from(), moved.old) && is_held(moved.to(), moved.new));

    // Nor can the copy that is left over move on.
    let (onward, _) = connect(moved.to(), moved.from()).unwrap();
    assert_eq!(onward.offer(moved.new).err(), Some(MIGRATING));
}

#[test]
fn an_enclave_that_has_left_cannot_leave_again() {
    let moved = Move::of(&Image::new());
    moved.hand_over();
    assert_eq!(moved.source.status(step::CLOSE, &()), OK);
    let (again, _) = connect(moved.from(), moved.to()).unwrap();
    assert_eq!(again.offer(moved.old).err(), Some(MIGRATING));
    moved.complete();
}

#[test]
fn a_manifest_makes_one_enclave_however_often_it_comes() {
    let moved = Move::of(&Image::new());
    let manifest = moved.source.offer(moved.old).unwrap();
    let mut debug = manifest;
    debug.identity.attributes.flags |= AttributeFlags::DEBUG.bits();
    assert_eq!(moved.destination.adopt(&debug), Err(NOT_AUTHENTIC));
    moved.hand_over();
    assert_eq!(moved.to().destroy(moved.new), OK);
    assert_eq!(moved.destination.adopt(&manifest), Ok(moved.new));
    assert_eq!(moved.to().info().enclaves, 0);
}

#[test]
fn all_enclaves_of_a_session_move_under_one_commit() {
    let moved = Move::of(&Image::new());
    let (second, late) = (
        moved.from().load(&Image::new()),
        moved.from().load(&Image::new()),
    );
    let manifest = moved.source.offer(second).unwrap();
    let frozen: Frozen = moved.source.step(step::FREEZE, &()).unwrap();
    assert_eq!(moved.source.offer(late).err(), Some(WRONG_STATE));
    assert_eq!(
        moved.destination.status(step::PREPARE, &frozen),
        WRONG_STATE
    );
    assert_eq!(
        moved
            .destination
            .status(step::PREPARE, &Frozen { count: 1, ..frozen }),
        NOT_AUTHENTIC
    );
    let new = moved.destination.adopt(&manifest).unwrap();
    moved.hand_over();
    assert!(is_held(moved.from(), second) && !is_held(moved.to(), new));

    // Each has keys of its own.
    let description = moved.source.describe(moved.old, 0).unwrap();
    assert_eq!(
        moved.destination.learn(new, &description),
        Err(NOT_AUTHENTIC)
    );
}

#[test]
fn a_held_enclave_cannot_be_changed() {
    let moved = Move::of(&Image::having(AttributeFlags::DEBUG));
    moved.freeze();
    moved.complete();
    for (rig, id) in [(moved.from(), moved.old), (moved.to(), moved.new)] {
        for (number, offset, flags) in [
            (call::EAUG, FREE, 0),
            (call::EREMOVE, DATA, 0),
            (call::EMODPR, DATA, R),
            (call::EMODT, DATA, PT_TRIM),
        ] {
            assert_eq!(rig.op(number, id, offset, flags), FROZEN);
        }
        assert_eq!(rig.call(call::EDBGWR, [id, DATA, rig.page(), 8]).0, FROZEN);
    }
}

#[test]
fn protection_keys_move_too_and_a_repeated_message_does_not_wind_them_back() {
    let moved = Move::of(&Image::new());
    let mut cpu = moved.from().eenter(moved.old).unwrap();
    cpu.enclu(pkey::ENABLE, [0; 3]).unwrap();
    cpu.enclu(pkey::ALLOC, [pkey::DISABLE_ACCESS, 0, 0])
        .unwrap();
    cpu.enclu(pkey::MPROTECT, [BASE + VAULT, 1, 1]).unwrap();
    cpu.eexit();
    moved.hand_over();
    moved.complete();
    let mut cpu = moved.to().eenter(moved.new).unwrap();
    assert_eq!(cpu.enclu(pkey::ALLOC, [0; 3]).unwrap(), 2);
    moved.freeze();
    assert_eq!(cpu.enclu(pkey::ALLOC, [0; 3]).unwrap(), 3);
    assert_eq!(cpu.word(BASE + VAULT).exit().error_code & KEY, KEY);
}

#[test]
fn the_pause_does_not_grow_with_the_enclave() {
    let accesses = [1, 60].map(|groups| {
        let moved = Move::of(&Image::with(|image| {
            image.secs.size = 1 << 30;
            image
                .pages
                .extend((1..=groups).map(|group| (group << 21, PT_REG, vec![])));
        }));
        let count = || moved.from().hardware.accesses() + moved.to().hardware.accesses();
        let before = count();
        moved.hand_over();
        count() - before
    });
    assert_eq!(accesses[0], accesses[1]);
}
