use super::model::{EPC, FREE, LIST, RAM_END, SECRET, Step, Vm, entry};
use crate::guest::NotGuestMemory;
use crate::launch::{FIRMWARE, GUEST_VMSA, SHARED};
use crate::machine::{Access, Machine};
use crate::record::Role;
use nestedsgx_abi::snp::PageSize::{Large, Small};
use nestedsgx_abi::snp::svsm::{call, status};
use nestedsgx_abi::snp::{LARGE_PAGE, PAGE};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

const IGNORE_UNCHANGED: u64 = 8;
const NOT_THE_GUESTS: [u64; 7] = [
    FIRMWARE.start,
    SHARED.start,
    EPC.start,
    GUEST_VMSA,
    RAM_END,
    1 << 47,
    u64::MAX - (PAGE - 1),
];

fn changes(steps: &[Step]) -> Vec<&Step> {
    steps
        .iter()
        .filter(|step| !matches!(step, Step::Load(_) | Step::Flush))
        .collect()
}

#[test]
fn a_validated_page_is_zeroed_before_the_guest_gets_it() {
    let vm = Vm::new();
    vm.before_each_step(|step, state| {
        if let Step::Rmpadjust(page, _, Access::Full) = *step {
            assert!(!state.frame(page).bytes.contains(&SECRET));
        }
    });
    assert_eq!(
        vm.pvalidate(&[entry(FREE, Large, true), entry(FREE - PAGE, Small, true)]),
        0
    );
    for page in [FREE - PAGE, FREE, FREE + LARGE_PAGE - PAGE] {
        assert_eq!(
            (vm.frame(page).access[1], vm.frame(page).bytes),
            (Access::Full, vec![0; 4096])
        );
    }
}

#[test]
fn both_ends_of_each_validated_page_are_read_before_it_is_zeroed() {
    let vm = Vm::new();
    assert_eq!(vm.pvalidate(&[entry(FREE, Large, true)]), 0);
    let steps = vm.take_steps();
    let place = |step| steps.iter().position(|it| *it == step).unwrap();
    let between = &steps[place(Step::Pvalidate(FREE, true))..place(Step::Zero(FREE))];
    for page in (FREE..FREE + LARGE_PAGE).step_by(PAGE as usize) {
        for line in [page, page + PAGE - 64] {
            let reads = |step: &Step| matches!(step, Step::Load(at) if at / 64 == line / 64);
            assert!(between.iter().any(reads), "{line:#x}");
        }
    }
}

#[test]
fn pvalidate_leaves_alone_what_is_not_the_guests() {
    let vm = Vm::new();
    vm.take_steps();
    for address in NOT_THE_GUESTS {
        for validate in [true, false] {
            let word = entry(address, Small, validate) | IGNORE_UNCHANGED;
            assert_eq!(
                vm.pvalidate(&[word]),
                status::INVALID_ADDRESS,
                "{address:#x}"
            );
        }
    }
    for straddling in [EPC.start - PAGE, RAM_END, u64::MAX - (LARGE_PAGE - 1)] {
        assert_eq!(
            vm.pvalidate(&[entry(straddling, Large, true)]),
            status::INVALID_ADDRESS
        );
    }
    assert_eq!(changes(&vm.take_steps()), [] as [&Step; 0]);
    assert_eq!(vm.pvalidate(&[entry(EPC.start - PAGE, Small, true)]), 0);
}

#[test]
fn copies_reach_only_validated_pages_of_the_guest() {
    let vm = Vm::with_memory();
    let (guest, model) = (&vm.guest, &vm.model);
    // The host can have a validated page here only if the firmware lost track of one.
    model.state().frame(FREE + LARGE_PAGE).validated = true;
    for address in NOT_THE_GUESTS
        .into_iter()
        .chain([FREE + LARGE_PAGE, u64::MAX - 7])
    {
        assert_eq!(
            guest.read(model, address, &mut [0; 16]),
            Err(NotGuestMemory)
        );
        assert_eq!(guest.write(model, address, &[0; 16]), Err(NotGuestMemory));
        assert_eq!(
            guest.compare_exchange(model, address, 0, 1),
            Err(NotGuestMemory)
        );
        assert!(!guest.owns(address));
    }
    assert_eq!(
        guest.write(model, FREE + LARGE_PAGE - 8, &[0; 16]),
        Err(NotGuestMemory)
    );
    assert_eq!(vm.frame(FREE + LARGE_PAGE).bytes[0], SECRET);
    assert_eq!(
        guest.compare_exchange(model, FREE + PAGE - 4, 0, 1),
        Err(NotGuestMemory)
    );

    let (written, mut read) = (
        (0..=255).cycle().take(9000).collect::<Vec<u8>>(),
        vec![0; 9000],
    );
    guest.write(model, FREE + 100, &written).unwrap();
    guest.read(model, FREE + 100, &mut read).unwrap();
    assert_eq!(read, written);
}

#[test]
fn a_page_that_the_host_takes_away_is_an_error_for_the_caller() {
    let vm = Vm::with_memory();
    vm.model.state().swap(FREE);
    assert_eq!(
        vm.guest.read(&vm.model, FREE, &mut [0; 8]),
        Err(NotGuestMemory)
    );
    assert_eq!(vm.call(call::PVALIDATE, FREE), status::INVALID_ADDRESS);
}

#[test]
fn an_address_is_never_validated_twice() {
    let vm = Vm::with_memory();
    vm.model.state().swap(FREE);
    assert_eq!(
        vm.pvalidate(&[entry(FREE, Small, true)]),
        status::FAIL_UNCHANGED
    );
    assert_eq!(
        vm.pvalidate(&[entry(FREE, Large, true) | IGNORE_UNCHANGED]),
        0
    );
    assert!(!vm.frame(FREE).validated);
}

#[test]
fn a_rescind_that_missed_the_validated_page_does_not_free_its_address() {
    let vm = Vm::with_memory();
    vm.before_each_step(|step, state| {
        if *step == Step::Pvalidate(FREE, false) {
            assert!(state.swap(FREE).validated);
        }
    });
    assert_eq!(
        vm.pvalidate(&[entry(FREE, Small, false) | IGNORE_UNCHANGED]),
        status::FAIL_UNCHANGED
    );
    assert_ne!(vm.pvalidate(&[entry(FREE, Small, true)]), 0);
    assert!(!vm.frame(FREE).validated);
}

#[test]
fn a_page_that_could_not_be_zeroed_is_lost_for_good() {
    let vm = Vm::new();
    vm.before_each_step(|step, state| {
        if *step == Step::Zero(FREE) {
            state.swap(FREE);
        }
    });
    assert_eq!(
        vm.pvalidate(&[entry(FREE, Small, true)]),
        status::INVALID_ADDRESS
    );
    // The host brings back the validated page, with the secret still in it.
    vm.model.state().frame(FREE).validated = true;
    assert_eq!(
        vm.guest.read(&vm.model, FREE, &mut [0]),
        Err(NotGuestMemory)
    );
    for validate in [true, false] {
        assert_eq!(
            vm.pvalidate(&[entry(FREE, Small, validate)]),
            status::INVALID_ADDRESS
        );
    }
}

#[test]
fn a_rescinded_page_first_leaves_enclaves_and_every_level() {
    let vm = Vm::with_memory();
    assert_eq!(vm.pvalidate(&[entry(FREE, Small, false)]), 0);
    let steps: Vec<Step> = vm
        .take_steps()
        .into_iter()
        .filter(|step| !matches!(step, Step::Load(_)))
        .collect();
    let revoke = |vmpl: u8| Step::Rmpadjust(FREE, vmpl, Access::None);
    let withdraw = Step::Withdraw(FREE..FREE + PAGE);
    assert_eq!(
        steps,
        [
            withdraw,
            revoke(1),
            revoke(2),
            revoke(3),
            Step::Pvalidate(FREE, false),
            Step::Flush
        ]
    );
    assert!(!vm.guest.owns(FREE) && vm.guest.owns(FREE + PAGE));
    assert_eq!(vm.pvalidate(&[entry(FREE, Small, true)]), 0);
}

#[test]
fn a_rescinded_address_is_flushed_before_it_can_be_validated_again() {
    let vm = Vm::with_memory();
    assert_eq!(
        vm.pvalidate(&[entry(FREE, Small, false), entry(FREE, Small, true)]),
        0
    );
    let expected = [
        Step::Pvalidate(FREE, false),
        Step::Flush,
        Step::Pvalidate(FREE, true),
    ];
    assert!(vm.take_steps().windows(3).any(|steps| steps == expected));
}

#[test]
fn a_change_of_role_waits_for_an_access_in_progress() {
    let vm = Vm::with_memory();
    let accessing = AtomicBool::new(true);
    let pin = vm.guest.record.pin(FREE).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            assert_eq!(vm.pvalidate(&[entry(FREE, Small, false)]), 0);
            assert!(!accessing.load(SeqCst), "the page changed under a copy");
        });
        while vm.guest.record.role(FREE) == Role::Guest {
            std::thread::yield_now();
        }
        assert!(vm.guest.record.pin(FREE).is_none());
        std::thread::sleep(std::time::Duration::from_millis(100));
        accessing.store(false, SeqCst);
        drop(pin);
    });
}

#[test]
fn any_mix_of_page_sizes_works() {
    let vm = Vm::new();
    vm.model.state().small_pages = true;
    assert_eq!(
        vm.pvalidate(&[entry(FREE, Large, true)]),
        status::FAIL_SIZEMISMATCH
    );
    assert_eq!(vm.pvalidate(&[entry(FREE + 511 * PAGE, Small, true)]), 0);

    vm.model.state().small_pages = false;
    for validate in [true, false] {
        assert_eq!(
            vm.pvalidate(&[entry(FREE, Large, validate)]),
            status::FAIL_SIZEMISMATCH
        );
    }
    assert_eq!(vm.guest.record.role(FREE), Role::Unvalidated);

    // The host splits a large page between two of the firmware's instructions.
    let next = FREE + LARGE_PAGE;
    vm.before_each_step(|step, state| state.small_pages |= matches!(step, Step::Zero(_)));
    assert_eq!(vm.pvalidate(&[entry(next, Large, true)]), 0);
    assert_eq!(
        vm.pvalidate(&[entry(next, Large, false)]),
        status::FAIL_SIZEMISMATCH
    );
    assert!(vm.guest.owns(next) && vm.frame(next + 511 * PAGE).access[1] == Access::Full);
}

#[test]
fn a_list_says_how_far_it_got() {
    let vm = Vm::new();
    let list = [
        entry(FREE, Small, true),
        entry(EPC.start, Small, true),
        entry(FREE + PAGE, Small, true),
    ];
    assert_eq!(vm.pvalidate(&list), status::INVALID_ADDRESS);
    assert_eq!(vm.model.load(LIST), Ok((1 << 16) | 3));
    assert!(vm.guest.owns(FREE) && !vm.guest.owns(FREE + PAGE));

    vm.model.store(LIST, (2 << 16) | 3).unwrap();
    assert_eq!(vm.call(call::PVALIDATE, LIST), 0);
    assert!(vm.guest.owns(FREE + PAGE));
}

#[test]
fn malformed_lists_are_refused() {
    let vm = Vm::with_memory();
    for word in [FREE | 2, FREE | 0x10, (FREE + PAGE) | 1] {
        assert_eq!(vm.pvalidate(&[word]), status::INVALID_PARAMETER);
    }
    for (list, header) in [
        (FREE, 0),
        (FREE, (1 << 16) | 1),
        (FREE, 512),
        (FREE + PAGE - 8, 1),
        (FREE + 4, 1),
    ] {
        vm.model.store(list, header).unwrap();
        assert_eq!(vm.call(call::PVALIDATE, list), status::INVALID_PARAMETER);
    }
    assert_eq!(vm.call(call::PVALIDATE, EPC.start), status::INVALID_ADDRESS);
}

#[test]
fn a_list_is_read_once() {
    let vm = Vm::new();
    vm.before_each_step(|step, state| {
        if matches!(step, Step::Pvalidate(..)) {
            state.frame(LIST).bytes[16..].fill(0xff);
        }
    });
    assert_eq!(
        vm.pvalidate(&[entry(FREE, Small, true), entry(FREE + PAGE, Small, true)]),
        0
    );
}
