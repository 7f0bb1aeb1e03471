//! The operands of `EREPORT` and `EGETKEY`. The keys themselves are tested beside their code.

use crate::rig::*;
use enclu::{EGETKEY, EREPORT};
use std::sync::atomic::Ordering::SeqCst;

const INPUT: u64 = BASE + DATA;
const OUTPUT: u64 = BASE + DATA + 0x400;

fn request(keyname: u16, isvsvn: u16) -> KeyRequest {
    KeyRequest {
        keyname,
        isvsvn,
        ..KeyRequest::new_zeroed()
    }
}

#[test]
fn a_report_carries_the_whole_identity() {
    let mut image = Image::having(AttributeFlags::KSS);
    (
        image.secs.configid,
        image.secs.configsvn,
        image.secs.miscselect,
    ) = ([3; 64], 4, 1);
    let rig = Rig::new();
    let id = rig.build(&image);
    let sig = image.sigstruct(|sig| (sig.isvfamilyid, sig.isvextprodid) = ([5; 16], [6; 16]));
    assert_eq!(rig.einit(id, &sig), OK);
    let mut cpu = rig.eenter(id).unwrap();
    cpu.write(INPUT + 0x200, [9u8; 64]).unwrap();
    assert_eq!(
        cpu.enclu(EREPORT, [INPUT, INPUT + 0x200, OUTPUT]).unwrap(),
        u64::from(EREPORT)
    );
    let expected = ReportBody {
        cpusvn: crate::fleets::current(&rig).cpusvn,
        miscselect: 1,
        isvextprodid: [6; 16],
        attributes: Attributes {
            flags: 0x85,
            xfrm: 7,
        },
        mrenclave: image.mrenclave(),
        mrsigner: rig.enclave_info(id).mrsigner,
        configid: [3; 64],
        isvprodid: 11,
        isvsvn: 2,
        configsvn: 4,
        isvfamilyid: [5; 16],
        reportdata: [9; 64],
        ..ReportBody::new_zeroed()
    };
    assert_eq!(cpu.read::<ReportBody>(OUTPUT).unwrap(), expected);
}

#[test]
fn ereport_refuses_a_target_with_a_reserved_byte() {
    for offset in [48, 49, 56, 63, 128, 511] {
        let (_, _, mut cpu) = running();
        cpu.write(INPUT + offset, 1u8).unwrap();
        let exit = cpu.enclu(EREPORT, [INPUT, INPUT, OUTPUT]).exit();
        assert_eq!(exit, exception(vector::GP), "byte {offset}");
    }
}

#[test]
fn operands_must_be_aligned_accessible_and_inside() {
    let (gp, outside) = (exception(vector::GP), 0x1000);
    let closed = pf(BASE + READ_ONLY, SGX | PRESENT | WRITE, need::NOTHING);
    let unreadable = pf(BASE + TCS, SGX | PRESENT, need::NOTHING);
    for (leaf, operands, expected) in [
        (EREPORT, [INPUT + 256, INPUT, OUTPUT], gp),
        (EREPORT, [INPUT, INPUT + 64, OUTPUT], gp),
        (EREPORT, [INPUT, INPUT, OUTPUT + 256], gp),
        (EREPORT, [outside, INPUT, OUTPUT], gp),
        (EREPORT, [INPUT, outside, OUTPUT], gp),
        (EREPORT, [INPUT, INPUT, outside], gp),
        (EREPORT, [BASE + TCS, INPUT, OUTPUT], unreadable),
        (EREPORT, [INPUT, INPUT, BASE + READ_ONLY], closed),
        (EGETKEY, [INPUT + 256, OUTPUT, 0], gp),
        (EGETKEY, [INPUT, OUTPUT + 8, 0], gp),
        (EGETKEY, [outside, OUTPUT, 0], gp),
        (EGETKEY, [INPUT, outside, 0], gp),
        (EGETKEY, [BASE + TCS, OUTPUT, 0], unreadable),
        (EGETKEY, [INPUT, BASE + READ_ONLY, 0], closed),
    ] {
        let (rig, _, mut cpu) = running();
        rig.map(outside);
        assert_eq!(
            cpu.enclu(leaf, operands).exit(),
            expected,
            "{leaf} {operands:x?}"
        );
    }
}

#[test]
fn egetkey_reports_in_rax_and_zf_and_writes_only_on_success() {
    let (_, _, mut cpu) = running();
    for (request, code) in [
        (request(9, 0), 256),
        (request(key_name::SEAL, 3), 64),
        (request(key_name::SEAL, 2), 0),
    ] {
        cpu.write(INPUT, request).unwrap();
        assert_eq!(cpu.enclu(EGETKEY, [INPUT, OUTPUT, 0]).unwrap(), code);
        assert_eq!(cpu.registers().rflags & ZF == 0, code == 0);
        assert_eq!(cpu.read::<u128>(OUTPUT).unwrap() != 0, code == 0);
    }
    cpu.write(INPUT + 511, 1u8).unwrap();
    assert_eq!(
        cpu.enclu(EGETKEY, [INPUT, OUTPUT, 0]).exit(),
        exception(vector::GP)
    );
}

#[test]
fn a_silent_amd_sp_delays_egetkey_and_does_not_fault_it() {
    // Only a machine of version 1 turns to the AMD-SP, for a CPUSVN that is not in its record.
    let rig = moving::Host::new(1).launch();
    rig.change(
        fleet::call::FOUND,
        &[4, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0],
    )
    .unwrap();
    let id = rig.load(&Image::new());
    let (mut cpu, mut request) = (rig.eenter(id).unwrap(), request(key_name::SEAL, 0));
    request.cpusvn[0] = 3;
    rig.hardware.amd_sp_answers.store(false, SeqCst);
    cpu.write(INPUT, request).unwrap();
    assert_eq!(
        cpu.enclu(EGETKEY, [INPUT, OUTPUT, 0]).exit().cause,
        cause::INTERRUPT
    );
    rig.hardware.amd_sp_answers.store(true, SeqCst);
    let mut cpu = rig.eresume(id).unwrap();
    cpu.raise(vector::UD, 0, 0).unwrap();
    assert_eq!(cpu.registers().rax, 0);
}
