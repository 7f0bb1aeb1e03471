//! `EGETKEY` and `EREPORT`: from the #UD that reaches the monitor to its return to ring 3.

use crate::direct::Direct;
use crate::rig::*;
use crate::{Goal, best, row, seconds};
use nestedsgx_monitor::Platform;
use nestedsgx_monitor::platform::{Event, PrivateAddress};
use serde_json::Value;
use std::cell::Cell;

const CALLS: u32 = 200;
/// Enough to outlast a busy spell of a shared host.
const SAMPLES: u32 = 2000;
const OPERANDS: [u64; 3] = [BASE + DATA, BASE + DATA + 0x200, BASE + DATA + 0x400];

/// Microseconds for each call. `input(n)` is what RBX points to in call `n`.
fn time(leaf: u32, input: impl Fn(u32) -> Vec<u8>) -> f64 {
    let image = Image::with(|image| {
        let code = image.pages.iter_mut().find(|page| page.0 == CODE);
        code.expect("the image has code").2 = ENCLU.to_vec();
    });
    let rig = Rig::new();
    let id = rig.build(&image);
    assert_eq!(
        rig.einit(id, &image.sigstruct(|sig| sig.isvsvn = u16::MAX)),
        OK
    );
    let mut cpu = rig.eenter(id).expect("the enclave runs");
    let at = cpu
        .translate(OPERANDS[0], WRITE)
        .expect("the page is there");
    cpu.enclu(enclu::EEXIT, [AEP, 0, 0]).left();

    let inputs: Vec<_> = (0..CALLS).map(input).collect();
    let (made, memory) = (Cell::new(0), Direct::new(&rig));
    let enclave = |context: &mut Context| {
        let registers = &mut context.registers;
        let succeeded = made.get() == 0 || registers.rax == 0;
        assert!(succeeded, "the leaf gave {}", registers.rax);
        (registers.rax, registers.rip) = (leaf.into(), BASE + CODE);
        [registers.rbx, registers.rcx, registers.rdx] = OPERANDS;
        match inputs.get(made.replace(made.get() + 1)) {
            Some(input) => memory.write(PrivateAddress(at), input),
            None => registers.rax = enclu::EEXIT.into(),
        }
        Event::Exception {
            vector: vector::UD,
            error_code: 0,
            address: 0,
        }
    };
    let (vcpu, page) = (Direct::running(&rig, &enclave), rig.page());
    let samples = (0..SAMPLES).map(|_| {
        made.set(0);
        rig.put(page, &*thread_at(enclu::EENTER, BASE + TCS));
        let time = seconds(|| _ = vcpu.call(call::ENTER, [id, page, rig.space]));
        assert_eq!(made.get(), CALLS as usize + 1);
        time
    });
    best(samples.collect()) * 1e6 / f64::from(CALLS)
}

fn key_request(keyname: u16, isvsvn: u32, keyid: u32) -> Vec<u8> {
    let request = KeyRequest {
        keyname,
        keypolicy: KeyPolicy::MRSIGNER.bits(),
        isvsvn: isvsvn as u16,
        keyid: [keyid as u8; 32],
        ..KeyRequest::new_zeroed()
    };
    request.as_bytes().to_vec()
}

pub fn rows() -> Vec<Value> {
    let egetkey = |input: fn(u32) -> Vec<u8>| time(enclu::EGETKEY, input);
    let fast = Goal::AtMost(1.0);
    [
        (
            "egetkey.monitor_time",
            egetkey(|n| key_request(key_name::SEAL, 1, n)),
            "a seal key with a new KEYID each time",
            fast,
        ),
        (
            "egetkey.monitor_time.first",
            egetkey(|n| key_request(key_name::SEAL, n, 0)),
            "a seal key of an ISVSVN that was not asked for lately",
            Goal::None,
        ),
        (
            "egetkey.monitor_time.report_key",
            egetkey(|n| key_request(key_name::REPORT, 0, n)),
            "a report key",
            fast,
        ),
        (
            "ereport.monitor_time",
            time(enclu::EREPORT, |n| vec![n as u8; 32]),
            "a report for a new target each time",
            fast,
        ),
    ]
    .map(|(name, time, what, goal)| {
        let method = format!("{what}, from the #UD to the return, with decoding and checks");
        row(name, time, "µs", &method, goal)
    })
    .into()
}
