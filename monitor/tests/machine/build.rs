use crate::rig::*;
use sha2::{Digest, Sha256};

fn ecreate_refuses(changes: &[fn(&mut Secs)]) {
    let rig = Rig::new();
    let before = rig.info();
    for (case, change) in changes.iter().enumerate() {
        let image = Image::with(|image| change(&mut image.secs));
        assert_eq!(rig.ecreate(&image.secs).0, GP, "case {case}");
    }
    assert_eq!(rig.info(), before);
}

#[test]
fn ecreate_refuses_an_illegal_xfrm() {
    ecreate_refuses(&[
        |secs| secs.attributes.xfrm = 1,
        |secs| secs.attributes.xfrm = 5,
        |secs| secs.attributes.xfrm = 0xe3,
        |secs| secs.attributes.xfrm = 0x67,
        |secs| secs.attributes.xfrm = 0x1f,
        |secs| secs.attributes.xfrm = 0x6_0007,
    ]);
}

#[test]
fn ecreate_refuses_a_frame_that_is_too_small() {
    ecreate_refuses(&[|secs| secs.ssa_frame_size = 0]);
    let image = Image::with(|image| image.secs.attributes.xfrm = 0x2e7);
    assert_eq!(Rig::new().ecreate(&image.secs).0, OK);
}

#[test]
fn ecreate_refuses_a_bad_range() {
    ecreate_refuses(&[
        |secs| secs.size = 0,
        |secs| secs.size = 0x1000,
        |secs| (secs.base, secs.size) = (0, 0x3000),
        |secs| (secs.base, secs.size) = (0, 1 << 46),
        |secs| (secs.base, secs.size) = (0, 1 << 47),
        |secs| secs.base += 0x1000,
        |secs| secs.base = (1 << 47) - SIZE,
        |secs| secs.base = 1 << 47,
        |secs| secs.base = SIZE.wrapping_neg(),
    ]);
}

#[test]
fn ecreate_refuses_unsupported_attributes_and_reserved_bytes() {
    ecreate_refuses(&[
        |secs| secs.attributes.flags |= 1,
        |secs| secs.attributes.flags |= 1 << 6,
        |secs| secs.attributes.flags = 0,
        |secs| secs.miscselect = 2,
        |secs| secs.reserved1[0] = 1,
        |secs| secs.reserved2[31] = 1,
        |secs| secs.reserved3[0] = 1,
        |secs| secs.reserved4[3833] = 1,
    ]);
}

#[test]
fn ecreate_takes_a_configuration_only_with_kss() {
    ecreate_refuses(&[|secs| secs.configid[63] = 1, |secs| secs.configsvn = 1]);
}

#[test]
fn a_feature_that_cpuid_does_not_describe_is_not_offered() {
    let offered = |place| nestedsgx_monitor::Processor::new(7, 0, move |_| place).xfrm();
    assert_eq!(
        [(576, 256), (0, 0), (576, 4), (3400, 256)].map(offered),
        [7, 3, 3, 3]
    );
}

#[test]
fn cpuid_tells_what_ecreate_takes() {
    let epc = nestedsgx_monitor::Region {
        start: 0x1_2000_0000,
        bytes: 0x800_0000,
    };
    let leaves = [
        [0x803, 1, 0, 0x2e1f],
        [0x4b6, 0, 0x2e7, 0],
        [0x2000_0001, 1, 0x800_0001, 0],
        [0; 4],
    ];
    assert_eq!(processor().sgx_cpuid(epc), leaves);
    let image = Image::with(|image| {
        (image.secs.base, image.secs.size, image.secs.miscselect) = (0, 1 << 0x2d, 1);
        image.secs.attributes = Attributes {
            flags: 0x4b6,
            xfrm: 0x2e7,
        };
    });
    assert_eq!(Rig::new().ecreate(&image.secs).0, OK);
}

#[test]
fn eadd_refuses_a_bad_secinfo_offset_or_tcs() {
    let (rig, image) = (Rig::new(), Image::new());
    let id = rig.build(&image);
    for flags in [
        R,
        PT_TRIM,
        0x300,
        PT_REG | W,
        PT_REG | PENDING,
        PT_REG | 1 << 16,
    ] {
        assert_eq!(rig.eadd(id, FREE, flags, &[]), GP, "{flags:#x}");
    }
    for offset in [FREE + 8, SIZE, PAGE_SIZE.wrapping_neg()] {
        assert_eq!(rig.eadd(id, offset, PT_REG, &[]), GP);
    }
    assert_eq!(rig.eadd(id, FREE, PT_TCS, &[1; 73]), GP);
    assert_eq!(rig.eadd(id, DATA, PT_REG, &[]), status::WRONG_PAGE);
    // None of them was measured.
    assert_eq!(rig.einit(id, &image.sigstruct(|_| ())), OK);
}

#[test]
fn eadd_after_einit_is_refused() {
    let (rig, id) = loaded(&Image::new());
    assert_eq!(rig.eadd(id, FREE, PT_REG | R, &[]), GP);
}

#[test]
fn eadd_clears_what_a_loader_may_not_choose_in_a_tcs() {
    let dirty = Image::with(|image| {
        (
            image.tcs.state,
            image.tcs.flags,
            image.tcs.cssa,
            image.tcs.aep,
        ) = (1, 1, 2, 3);
        image.pages[5].1 |= R | W | X;
    });
    let rig = Rig::new();
    let id = rig.build(&dirty);
    assert_eq!(rig.einit(id, &Image::new().sigstruct(|_| ())), OK);
    assert_eq!(rig.eenter(id).unwrap().registers().rax, 0);
}

#[test]
fn eextend_measures_only_the_chosen_chunks() {
    let (rig, image) = (Rig::new(), Image::new());
    let (_, id) = rig.ecreate(&image.secs);
    let op = PageOp {
        offset: 0x1000,
        address: rig.put(rig.page(), &[9u8; 4096]),
        flags: PT_REG,
        chunks: 0b100,
        ..PageOp::default()
    };
    assert_eq!(rig.batch(call::EADD, id, &mut [op]), (OK, 1));
    let mut stream = [0; 3 * 64 + 256];
    stream[..20].copy_from_slice(b"ECREATE\0\x01\0\0\0\0\0\x40\0\0\0\0\0");
    stream[64..82].copy_from_slice(b"EADD\0\0\0\0\0\x10\0\0\0\0\0\0\0\x02");
    stream[128..138].copy_from_slice(b"EEXTEND\0\0\x12");
    stream[192..].fill(9);
    let sig = image.sigstruct(|sig| sig.enclavehash = Sha256::digest(stream).into());
    assert_eq!(rig.einit(id, &sig), OK);
}

#[test]
fn a_batch_stops_at_its_first_failure_and_says_where() {
    let (rig, id) = loaded(&Image::new());
    let mut ops = [FREE, FREE + 0x1000, DATA, FREE + 0x2000].map(|offset| PageOp {
        offset,
        ..PageOp::default()
    });
    let before = rig.enclave_info(id).pages;
    assert_eq!(rig.batch(call::EAUG, id, &mut ops), (status::WRONG_PAGE, 2));
    assert_eq!(rig.enclave_info(id).pages, before + 2);
    assert_eq!(
        rig.call(call::EAUG, [id, 0x1000, MAX_BATCH + 1, 0]),
        (status::INVALID_PARAMETER, 0)
    );
}

#[test]
fn einit_records_the_identity_once() {
    let image = Image::new();
    let ((rig, id), sig) = (loaded(&image), image.sigstruct(|_| ()));
    let info = rig.enclave_info(id);
    assert_eq!(info.mrenclave, image.mrenclave());
    assert_eq!(info.mrsigner[..], Sha256::digest(sig.modulus)[..]);
    assert!(info.attributes.has(AttributeFlags::INIT));
    assert_eq!(rig.einit(id, &sig), GP);
}

#[test]
fn einit_refuses_any_changed_byte_of_the_sigstruct() {
    let (rig, image) = (Rig::new(), Image::new());
    let (id, good) = (rig.build(&image), image.sigstruct(|_| ()));
    let structural = [
        0..20,
        24..40,
        44..128,
        512..516,
        908..912,
        992..1008,
        1028..1040,
    ];
    for at in 0..1808 {
        let mut sig = good.clone();
        sig.as_mut_bytes()[at] ^= 0x10;
        let code = match structural.iter().any(|bytes| bytes.contains(&at)) {
            true => ErrorCode::InvalidSigStruct,
            false => ErrorCode::InvalidSignature,
        };
        assert_eq!(rig.einit(id, &sig), sgx(code), "byte {at}");
    }
    for modulus in [0, 0xff] {
        let sig = SigStruct {
            modulus: [modulus; 384],
            ..good.clone()
        };
        assert_eq!(rig.einit(id, &sig), sgx(ErrorCode::InvalidSignature));
    }
    assert_eq!(rig.einit(id, &good), OK);
}

#[test]
fn einit_refuses_a_changed_page() {
    let rig = Rig::new();
    let id = rig.build(&Image::with(|image| image.pages[0].2 = vec![1]));
    let status = rig.einit(id, &Image::new().sigstruct(|_| ()));
    assert_eq!(status, sgx(ErrorCode::InvalidMeasurement));
}

#[test]
fn einit_holds_attributes_and_miscselect_to_their_masks() {
    let (rig, image) = (Rig::new(), Image::new());
    let id = rig.build(&image);
    let changes: [fn(&mut SigStruct); 3] = [
        |sig| sig.attributes.flags |= AttributeFlags::DEBUG.bits(),
        |sig| sig.attributes.xfrm = 3,
        |sig| sig.miscselect = 1,
    ];
    for change in changes {
        assert_eq!(
            rig.einit(id, &image.sigstruct(change)),
            sgx(ErrorCode::InvalidAttribute)
        );
    }
    let masked = image.sigstruct(|sig| {
        changes.iter().for_each(|change| change(sig));
        (
            sig.attributemask.flags,
            sig.attributemask.xfrm,
            sig.miscmask,
        ) = (!2, 3, !1);
    });
    assert_eq!(rig.einit(id, &masked), OK);
}

#[test]
fn einit_takes_a_family_only_with_kss() {
    let rig = Rig::new();
    let einit = |image: Image, change: fn(&mut SigStruct)| {
        rig.einit(rig.build(&image), &image.sigstruct(change))
    };
    let family = |sig: &mut SigStruct| sig.isvfamilyid[0] = 1;
    assert_eq!(
        einit(Image::new(), family),
        sgx(ErrorCode::InvalidSigStruct)
    );
    assert_eq!(einit(Image::having(AttributeFlags::KSS), family), OK);
    assert_eq!(einit(Image::new(), |sig| sig.isvextprodid[0] = 1), OK);
}

#[test]
fn eremove_waits_until_no_thread_is_inside() {
    let (rig, id, mut cpu) = running();
    assert_eq!(cpu.word(BASE + VAULT).unwrap(), SECRET);
    let active = sgx(ErrorCode::EnclaveAct);
    assert_eq!(rig.op(call::EREMOVE, id, VAULT, 0), active);
    assert_eq!(rig.destroy(id), active);
    assert_eq!(rig.call(call::RELEASE, [rig.space, 0, 0, 0]).0, active);
    cpu.eexit();
    assert_eq!(rig.op(call::EREMOVE, id, VAULT, 0), OK);
    assert_eq!(rig.op(call::EREMOVE, id, VAULT, 0), status::WRONG_PAGE);
    let exit = rig.eenter(id).unwrap().word(BASE + VAULT).exit();
    assert_eq!(exit, pf(BASE + VAULT, 0, need::ENCLAVE_PAGE));
}
