use super::model::{FREE, Vm, entry};
use crate::guest::Call;
use crate::launch::{GUEST_CALLING_AREA, GUEST_VMSA};
use crate::machine::{Access, Failure, Machine};
use core::mem::offset_of;
use nestedsgx_abi::snp::PageSize;
use nestedsgx_abi::snp::svsm::{call, status};
use nestedsgx_abi::snp::vmsa::{EFER_SVME, Vmsa};

fn runnable(vm: &Vm) -> bool {
    vm.field(GUEST_VMSA, offset_of!(Vmsa, efer)) & EFER_SVME != 0
}

/// The host resumes VMPL0. Says whether a call was served.
fn resume(vm: &Vm) -> bool {
    let mut served = false;
    vm.guest.serve(&vm.model, 0, |_| {
        served = true;
        0
    });
    assert!(runnable(vm));
    served
}

#[test]
fn a_call_is_served_once_however_often_the_host_resumes_vmpl0() {
    let vm = Vm::new();
    assert!(!resume(&vm));
    vm.prepare_call(0, 0, [0; 3]);
    assert!(resume(&vm));
    assert!(!resume(&vm));
}

#[test]
fn a_guest_that_was_stopped_before_its_vmgexit_has_made_no_call() {
    const INTERRUPT: u64 = 0x60;
    let vm = Vm::new();
    vm.prepare_call(0, 0x1234, [0; 3]);
    vm.set_field(GUEST_VMSA, offset_of!(Vmsa, guest_exit_code), INTERRUPT);
    assert!(!resume(&vm));
    assert_eq!(vm.field(GUEST_VMSA, offset_of!(Vmsa, rax)), 0x1234);
    assert_eq!(
        vm.model.load(GUEST_CALLING_AREA),
        Ok(1),
        "the call is still to come"
    );
}

#[test]
fn the_guest_cannot_run_while_its_call_is_served() {
    let vm = Vm::new();
    vm.prepare_call(0, (9 << 32) | 8, [1, 2, 3]);
    vm.guest.serve(&vm.model, 0, |call| {
        assert!(!runnable(&vm));
        assert!(matches!(
            call,
            Call {
                protocol: 9,
                number: 8,
                rcx: 1,
                rdx: 2,
                r8: 3,
                r9: 0
            }
        ));
        call.r9 = 4;
        status::BUSY
    });
    assert!(runnable(&vm));
    assert_eq!(
        vm.field(GUEST_VMSA, offset_of!(Vmsa, rax)),
        status::BUSY.into()
    );
    assert_eq!(vm.field(GUEST_VMSA, offset_of!(Vmsa, r9)), 4);
}

#[test]
fn query_protocol_gives_the_range_of_versions() {
    let vm = Vm::new();
    let query = |protocol: u64, version: u64| {
        vm.call_on(0, call::QUERY_PROTOCOL, [(protocol << 32) | version, 0, 0])
    };
    assert_eq!(query(0, 1), (0, (1 << 32) | 1));
    assert_eq!(query(77, 3), (0, (3 << 32) | 3));
    assert_eq!(
        [
            query(0, 0),
            query(0, 2),
            query(77, 2),
            query(77, 4),
            query(5, 1)
        ],
        [(0, 0); 5]
    );
}

#[test]
fn calls_with_nothing_to_do_answer_as_the_specification_allows() {
    let vm = Vm::with_memory();
    assert_eq!(vm.call_on(0, call::CONFIGURE_VTOM, [1, 0, 0]), (0, 0));
    assert_eq!(vm.call(call::CONFIGURE_VTOM, 2), status::INVALID_REQUEST);
    assert_eq!(vm.call(call::DEPOSIT_MEM, FREE), status::INVALID_REQUEST);
    vm.model.store(FREE, 7).unwrap();
    assert_eq!(
        (vm.call(call::WITHDRAW_MEM, FREE), vm.model.load(FREE)),
        (0, Ok(0))
    );
    for (number, rcx) in [
        (call::CONFIGURE_VTOM, 3),
        (call::CONFIGURE_VTOM, 0x20),
        (call::WITHDRAW_MEM, FREE + 0xff8),
    ] {
        assert_eq!(vm.call(number, rcx), status::INVALID_PARAMETER);
    }
    assert_eq!(vm.call(8, 0), status::UNSUPPORTED_CALL);
}

#[test]
fn a_reserved_value_of_call_pending_is_answered_and_runs_no_call() {
    for value in [2, 0x81, 0xff] {
        let vm = Vm::new();
        vm.prepare_call(0, 0, [0; 3]);
        vm.model.write(GUEST_CALLING_AREA, &[value, 7]).unwrap();
        assert!(!resume(&vm));
        assert_eq!(
            vm.field(GUEST_VMSA, offset_of!(Vmsa, rax)),
            status::INVALID_FORMAT.into()
        );
        assert_eq!(vm.model.load(GUEST_CALLING_AREA), Ok(0x700));
    }
}

#[test]
fn the_levels_above_the_guests_get_and_lose_each_page_with_it() {
    use Access::{Full, None};
    let mut vm = Vm::new();
    vm.guest.vmpl = 2;
    assert_eq!(vm.pvalidate(&[entry(FREE, PageSize::Small, true)]), 0);
    assert_eq!(vm.frame(FREE).access[1..], [Full, Full, None]);
    assert_eq!(vm.pvalidate(&[entry(FREE, PageSize::Small, false)]), 0);
    assert_eq!(vm.frame(FREE).access[1..], [None; 3]);
}

#[test]
fn an_error_that_the_architecture_does_not_define_has_its_own_status() {
    let statuses = [0xf, 0x10, u32::MAX].map(|code| Failure::Code(code).status());
    assert_eq!(statuses, [0x8000_100f, 0x8000_1011, 0x8000_1011]);
}
