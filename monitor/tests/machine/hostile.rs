//! A guest that makes calls at random, from several vCPUs.

use crate::rig::*;
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

#[test]
fn no_call_takes_an_address_that_is_not_the_guests() {
    let rig = Rig::new();
    let id = rig.build(&Image::having(AttributeFlags::DEBUG));
    let sealed = rig.evict(id, DATA, 0);
    for at in [EPC, 0, PAGE_SIZE.wrapping_neg()] {
        for (number, arguments) in [
            (call::MACHINE_INFO, [at, 0, 0, 0]),
            (call::ENCLAVE_INFO, [id, at, 0, 0]),
            (call::ECREATE, [at, 0, 0, 0]),
            (call::ECREATE, [EPC - 8, 0, 0, 0]),
            (call::EINIT, [id, at, 0, 0]),
            (call::ENTER, [id, at, rig.space, 0]),
            (call::GRANT, [id, at, rig.space, 0]),
            (call::EADD, [id, at, 1000, 0]),
            (call::EWB, [id, at, 1000, 0]),
            (call::EDBGRD, [id, VAULT, at, 8]),
            (call::EDBGWR, [id, VAULT, at, 8]),
            (fleet::call::INFO, [at, 0, 0, 0]),
            (fleet::call::LOAD, [at, 64, 0, 0]),
            (fleet::call::FOUND, [at, 16, 0, 0]),
            (fleet::call::ROTATE, [at, 0, 0, 0]),
            (fleet::call::ROTATE, [at, 16, 0, 0]),
        ] {
            assert_eq!(
                rig.call(number, arguments).0,
                status::INVALID_ADDRESS,
                "call {number}"
            );
        }
        let add = PageOp {
            offset: FREE,
            address: at,
            flags: PT_REG,
            ..PageOp::default()
        };
        assert_eq!(
            rig.batch(call::EADD, id, &mut [add]).0,
            status::INVALID_ADDRESS
        );
        assert_eq!(
            rig.reload(
                id,
                PageOp {
                    address: at,
                    ..sealed
                }
            ),
            status::INVALID_ADDRESS
        );
    }
}

fn misbehave(rig: &Rig, id: u64, seed: u64) -> [u32; 18] {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let mut pick = move |values: &[u64]| match random.next_u32() as usize % (values.len() * 8 + 1) {
        0 => random.next_u64(),
        index => values[index % values.len()],
    };
    let (page, thread_page) = (rig.page(), rig.page());
    let mut sealed = PageOp::default();
    let mut successes = [0; 18];
    for _ in 0..300 {
        let number = pick(&[1, 3, 5, 7, 7, 8, 8, 9, 10, 11, 12, 13, 14, 15, 15, 16, 17]) as u32;
        let offset = pick(&[
            TCS,
            SSA,
            CODE,
            DATA,
            FREE,
            FREE + 0x1000,
            SIZE - 0x1000,
            SIZE,
        ]);
        let edge = pick(&[0, BASE, BASE + SIZE, 1 << 47, u64::MAX]);
        let flags = pick(&[0, 0, 1, R | W, R | W | X, PT_TRIM, PT_TCS]);
        let mut op = [PageOp {
            offset,
            flags,
            address: pick(&[page]),
            ..PageOp::default()
        }];
        let status = match number {
            // These would soon leave no thread that can enter.
            call::EREMOVE | call::EMODPR | call::EMODT if offset < CODE => continue,
            call::ENTER => {
                let thread = thread_at(pick(&[2, 3]) as u32, BASE.wrapping_add(offset));
                rig.call(
                    number,
                    [id, rig.put(thread_page, &*thread), pick(&[rig.space]), 0],
                )
                .0
            }
            call::GRANT => rig.grant(id, BASE.wrapping_add(offset), edge, flags),
            call::WITHDRAW | call::RELEASE => {
                rig.call(number, [pick(&[rig.space]), offset, edge, flags])
                    .0
            }
            call::EWB if sealed.address == 0 => {
                let status = rig.batch(number, id, &mut op).0;
                if op[0].result == OK {
                    sealed = op[0];
                }
                status
            }
            call::EWB => continue,
            call::ELDU => rig.reload(id, std::mem::take(&mut sealed)),
            call::EDBGRD | call::EDBGWR => rig.call(number, [id, offset, thread_page, flags]).0,
            _ => rig.batch(number, pick(&[id]), &mut op).0,
        };
        if let (OK, Some(count)) = (status, successes.get_mut(number as usize)) {
            *count += 1;
        }
    }
    successes
}

#[test]
fn random_calls_on_several_vcpus_panic_nothing_and_leak_nothing() {
    let rig = Rig::new();
    let before = rig.info();
    let bystander = rig.load(&Image::new());
    let vcpus = [
        rig.another_thread(),
        rig.another_thread(),
        rig.another_process(),
    ];
    let mut results = Vec::new();
    for round in 0..40 {
        let victim = rig.load(&Image::having(AttributeFlags::DEBUG));
        std::thread::scope(|scope| {
            let threads = [0, 1, 2].map(|n| {
                let (rig, seed) = (&vcpus[n], round * 3 + n as u64);
                scope.spawn(move || misbehave(rig, victim, seed))
            });
            results.extend(threads.map(|thread| thread.join().unwrap()));
        });
        assert_eq!(rig.destroy(victim), OK);
    }
    for number in [
        call::EREMOVE,
        call::ENTER,
        call::GRANT,
        call::EAUG,
        call::EMODT,
        call::ELDU,
    ] {
        assert!(
            results
                .iter()
                .any(|successes| successes[number as usize] > 0),
            "call {number}"
        );
    }

    assert_eq!(rig.grant(bystander, BASE, BASE + SIZE, R | W | X), OK);
    let mut cpu = rig.eenter(bystander).unwrap();
    assert_eq!(cpu.word(BASE + VAULT).unwrap(), SECRET);
    cpu.eexit();
    assert_eq!((rig.destroy(bystander), rig.info()), (OK, before));
}
