use super::model::{EPC, FREE, Step, Vm, entry, guest_vmsa};
use crate::launch::{FIRMWARE, GUEST_CALLING_AREA, GUEST_VMSA};
use crate::machine::{Access, Machine};
use core::mem::offset_of;
use nestedsgx_abi::snp::svsm::{call, status};
use nestedsgx_abi::snp::vmsa::{EFER_SVME, Vmsa, feature};
use nestedsgx_abi::snp::{PAGE, PageSize};
use zerocopy::IntoBytes;

const VMSA: u64 = FREE + PAGE;
const AREA: u64 = FREE + 2 * PAGE;

fn starts(vm: &Vm) -> Vec<Step> {
    vm.take_steps()
        .into_iter()
        .filter(|step| matches!(step, Step::Start(..)))
        .collect()
}

#[test]
fn the_guest_cannot_create_a_vcpu_with_another_level_or_other_features() {
    let vm = Vm::with_memory();
    let faults: [fn(&mut Vmsa); 5] = [
        |vmsa| vmsa.vmpl = 0,
        |vmsa| vmsa.vmpl = 2,
        |vmsa| vmsa.efer = 0,
        |vmsa| vmsa.sev_features |= feature::RESTRICTED_INJECTION,
        |vmsa| vmsa.sev_features = 0,
    ];
    for fault in faults {
        let mut vmsa = guest_vmsa();
        fault(&mut vmsa);
        vm.guest.write(&vm.model, VMSA, vmsa.as_bytes()).unwrap();
        assert_eq!(vm.create(VMSA, AREA, 4), status::INVALID_PARAMETER);
        assert_eq!(vm.frame(VMSA).access[1], Access::Full);
    }
    assert!(
        !vm.take_steps()
            .contains(&Step::Rmpadjust(VMSA, 1, Access::Vmsa))
    );
}

/// An enclave can write the page until it is withdrawn, and the guest until the TLBs are flushed.
#[test]
fn a_vmsa_is_checked_only_when_nobody_can_write_it() {
    for last_chance in [
        Step::Withdraw(VMSA..VMSA + PAGE),
        Step::Rmpadjust(VMSA, 3, Access::None),
        Step::Flush,
    ] {
        let vm = Vm::with_memory();
        vm.before_each_step(move |step, state| {
            if *step == last_chance {
                assert!(*step != Step::Flush || state.frame(VMSA).access == [Access::None; 4]);
                state.frame(VMSA).bytes[offset_of!(Vmsa, vmpl)] = 0;
            }
        });
        assert_eq!(vm.create_good(VMSA, AREA, 4), status::INVALID_PARAMETER);
    }
}

#[test]
fn a_vmsa_is_not_guest_memory() {
    let vm = Vm::with_memory();
    assert_eq!(vm.create_good(VMSA, AREA, 4), 0);
    assert!(!vm.guest.owns(VMSA) && vm.guest.write(&vm.model, VMSA, &[0]).is_err());
    for size in [PageSize::Small, PageSize::Large] {
        let page = VMSA / size.bytes() * size.bytes();
        assert_eq!(
            vm.pvalidate(&[entry(page, size, false)]),
            status::INVALID_ADDRESS
        );
    }
    for number in [call::REMAP_CA, call::PVALIDATE, call::WITHDRAW_MEM] {
        assert_eq!(vm.call(number, VMSA), status::INVALID_ADDRESS);
    }
    assert_eq!(vm.create(VMSA, AREA + PAGE, 5), status::INVALID_ADDRESS);
    assert_eq!(
        vm.create_good(VMSA + 8 * PAGE, VMSA, 5),
        status::INVALID_ADDRESS
    );
}

#[test]
fn vmsas_and_calling_areas_must_be_free_pages_of_the_guest() {
    let vm = Vm::with_memory();
    for taken in [
        FIRMWARE.start,
        EPC.start,
        GUEST_VMSA,
        GUEST_CALLING_AREA,
        FREE - PAGE,
        u64::MAX - 0xfff,
    ] {
        assert_eq!(
            vm.create(taken, AREA, 4),
            status::INVALID_ADDRESS,
            "{taken:#x}"
        );
        assert_eq!(
            vm.create_good(VMSA, taken, 4),
            status::INVALID_ADDRESS,
            "{taken:#x}"
        );
    }
    assert_eq!(vm.create(VMSA, VMSA, 4), status::INVALID_ADDRESS);
    assert_eq!(vm.create(VMSA + 8, AREA, 4), status::INVALID_PARAMETER);
    assert_eq!(vm.create(VMSA, AREA + 8, 4), status::INVALID_PARAMETER);
    assert_eq!(starts(&vm), []);
}

#[test]
fn apic_ids_may_be_sparse_and_wrong_ones_cost_nothing() {
    let vm = Vm::with_memory();
    assert_eq!(vm.create_good(VMSA, AREA, 1), status::INVALID_PARAMETER);
    assert_eq!(vm.create_good(VMSA, AREA, 70_000), 0);
    assert_eq!(vm.create_good(VMSA + 2 * PAGE, AREA + 2 * PAGE, 4), 0);
    assert_eq!(
        vm.create_good(VMSA + 4 * PAGE, AREA + 4 * PAGE, 5),
        status::INVALID_PARAMETER,
        "a fourth vCPU"
    );
    assert_eq!(
        starts(&vm),
        [Step::Start(1, 1), Step::Start(1, 70_000), Step::Start(2, 4)]
    );
    for vcpu in 0..3 {
        assert_eq!(
            vm.call_on(vcpu, call::QUERY_PROTOCOL, [1, 0, 0]),
            (0, (1 << 32) | 1)
        );
    }
}

/// KVM resets a vCPU's APIC when it is created again.
#[test]
fn hot_plug_replaces_the_vmsa_without_creating_vmpl0_again() {
    let vm = Vm::with_memory();
    assert_eq!(vm.create_good(VMSA, AREA, 4), 0);
    let generation = vm.guest.vcpu(1).generation();
    assert_eq!(vm.create_good(VMSA + 2 * PAGE, AREA, 4), 0);
    assert_eq!(vm.call(call::DELETE_VCPU, VMSA), 0);
    assert_eq!(starts(&vm), [Step::Start(1, 4)]);
    assert_ne!(vm.guest.vcpu(1).generation(), generation);
    assert_eq!(vm.guest.vcpu(1).binding(), Some((VMSA + 2 * PAGE, AREA)));
}

#[test]
fn a_deleted_vmsa_cannot_run_and_is_the_guests_again() {
    let vm = Vm::with_memory();
    assert_eq!(vm.create_good(VMSA, AREA, 4), 0);
    assert_eq!(
        vm.call_on(1, call::DELETE_VCPU, [VMSA, 0, 0]).0,
        status::FAIL_INUSE
    );
    assert_eq!(vm.call(call::DELETE_VCPU, VMSA), 0);
    assert_eq!(vm.field(VMSA, offset_of!(Vmsa, efer)) & EFER_SVME, 0);
    assert!(vm.guest.owns(VMSA) && vm.frame(VMSA).access[1] == Access::Full);
    assert_eq!(vm.guest.vcpu(1).binding(), None);
}

#[test]
fn only_a_vmsa_that_the_guest_created_can_be_deleted() {
    let vm = Vm::with_memory();
    for page in [
        FIRMWARE.start,
        EPC.start,
        GUEST_VMSA,
        FREE,
        FREE + 1,
        u64::MAX - 0xfff,
    ] {
        assert_eq!(vm.call(call::DELETE_VCPU, page), status::INVALID_PARAMETER);
    }
    assert!(
        vm.take_steps()
            .iter()
            .all(|step| matches!(step, Step::Load(_)))
    );
}

#[test]
fn a_calling_area_can_move_to_a_free_page_of_the_guest() {
    let vm = Vm::with_memory();
    assert_eq!(vm.create_good(VMSA, AREA, 4), 0);
    assert_eq!(vm.call(call::REMAP_CA, FREE + 8), status::INVALID_PARAMETER);
    for taken in [EPC.start, AREA] {
        assert_eq!(vm.call(call::REMAP_CA, taken), status::INVALID_ADDRESS);
    }
    vm.model.write(FREE, &[1]).unwrap();
    assert_eq!(vm.call(call::REMAP_CA, FREE), 0);
    assert_eq!(vm.guest.vcpu(0).binding(), Some((GUEST_VMSA, FREE)));
    assert!(!vm.guest.may_have_call(&vm.model, FREE));
}

/// VMPL0 halts until then. Afterwards it must go back to the guest even if it finds no call.
#[test]
fn a_new_vmsa_has_run_only_once_the_processor_has_recorded_an_exit() {
    const INTERRUPT: u64 = 0x60;
    let vm = Vm::with_memory();
    let mut vmsa = guest_vmsa();
    vmsa.guest_exit_code = INTERRUPT;
    vm.guest.write(&vm.model, VMSA, vmsa.as_bytes()).unwrap();
    assert_eq!(vm.create(VMSA, AREA, 4), 0);
    assert!(!vm.guest.has_run(&vm.model, 1));
    vm.set_field(VMSA, offset_of!(Vmsa, guest_exit_code), INTERRUPT);
    assert!(vm.guest.has_run(&vm.model, 1));
}

#[test]
fn the_guest_cannot_choose_the_tlb_tag_of_a_vmsa() {
    let vm = Vm::with_memory();
    let mut vmsa = guest_vmsa();
    (vmsa.tlb_id, vmsa.pcpu_id) = (7, 8);
    vm.guest.write(&vm.model, VMSA, vmsa.as_bytes()).unwrap();
    assert_eq!(vm.create(VMSA, AREA, 4), 0);
    assert_eq!([0x3d0, 0x3d8].map(|offset| vm.field(VMSA, offset)), [0, 0]);
}
