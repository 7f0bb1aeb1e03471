//! A host that takes a page away for one instruction, and calls and launches that are nearly right.

use super::model::{FREE, Model, RAM_END, Step, Vm, blank_record, entry};
use crate::Vcpu;
use crate::guest::Guest;
use crate::launch::{self, FEATURES, FIXED, GUEST_CALLING_AREA, GUEST_VMSA};
use crate::layout::{Layout, LayoutError, Needs};
use crate::machine::{Access, Machine};
use crate::memory_map::MemoryMap;
use crate::record::Record;
use core::mem::offset_of;
use nestedsgx_abi::snp::svsm::{call, status};
use nestedsgx_abi::snp::vmsa::{Vmsa, feature};
use nestedsgx_abi::snp::{PAGE, PageSize};

fn withhold_during(vm: &Vm, page: u64, when: Step) {
    vm.before_each_step(move |step, state| state.frame(page).validated = *step != when);
}

#[test]
fn a_page_that_a_level_could_not_be_made_to_give_up_becomes_no_vmsa() {
    for vmpl in 1..=3 {
        let vm = Vm::with_memory();
        withhold_during(&vm, FREE, Step::Rmpadjust(FREE, vmpl, Access::None));
        assert_eq!(
            vm.create_good(FREE, FREE + PAGE, 4),
            status::INVALID_ADDRESS
        );
    }
}

#[test]
fn a_vmsa_that_could_not_be_stopped_is_not_given_back() {
    let efer = FREE + offset_of!(Vmsa, efer) as u64;
    for when in [Step::Load(efer), Step::Rmpadjust(FREE, 1, Access::None)] {
        let vm = Vm::with_memory();
        assert_eq!(vm.create_good(FREE, FREE + PAGE, 4), 0);
        withhold_during(&vm, FREE, when);
        assert_eq!(vm.call(call::DELETE_VCPU, FREE), status::INVALID_ADDRESS);
        assert!(!vm.guest.owns(FREE));
    }
}

#[test]
fn a_list_must_be_aligned_and_outlast_its_call() {
    let vm = Vm::with_memory();
    assert_eq!(
        vm.call(call::WITHDRAW_MEM, FREE + 4),
        status::INVALID_PARAMETER
    );
    vm.model.store(FREE, 1).unwrap();
    let own_page = entry(FREE, PageSize::Small, false);
    vm.model.store(FREE + 8, own_page).unwrap();
    assert_eq!(vm.call(call::PVALIDATE, FREE), status::INVALID_ADDRESS);
}

#[test]
fn it_does_not_start_without_snp() {
    assert!(launch::guest_features(FEATURES & !feature::SNP).is_err());
}

#[test]
fn a_vmsa_is_named_only_by_the_start_of_its_page() {
    let vm = Vm::with_memory();
    let (odd, area) = (FREE + 8, FREE + 2 * PAGE);
    assert_eq!(vm.create_good(odd, area, 4), status::INVALID_PARAMETER);
    assert_eq!(vm.create_good(FREE, area, 4), 0);
    assert_eq!(vm.call(call::DELETE_VCPU, odd), status::INVALID_PARAMETER);
}

#[test]
fn the_fixed_pages_are_ram_to_their_end_and_the_guest_keeps_enough() {
    let plan = |end: u64| {
        let mut ram = MemoryMap::default();
        ram.push(FIXED.start..end);
        let needs = Needs {
            vcpus: 0,
            heap: 0,
            tables: 0,
            epc: 64 << 20,
        };
        Layout::plan(&ram, needs).err()
    };
    assert_eq!(plan(FIXED.end - PAGE), Some(LayoutError::NoFixedMemory));
    assert!(plan(FIXED.end + (100 << 20)).is_some());
    assert_eq!(plan(FIXED.end + (200 << 20)), None);
}

#[test]
fn a_deleted_vmsa_leaves_every_tlb() {
    let vm = Vm::with_memory();
    assert_eq!(vm.create_good(FREE, FREE + PAGE, 4), 0);
    vm.take_steps();
    assert_eq!(vm.call(call::DELETE_VCPU, FREE), 0);
    assert!(vm.take_steps().contains(&Step::Flush));
}

#[test]
fn a_launch_whose_pages_are_not_validated_fails() {
    let (words, vcpus) = (blank_record(), [Vcpu::default()]);
    let (model, mut ram) = (Model::default(), MemoryMap::default());
    ram.push(0..RAM_END);
    assert!(
        Guest::launch(
            &model,
            Record::new(&words),
            &ram,
            &vcpus,
            0,
            1,
            feature::SNP
        )
        .is_err()
    );
}

#[test]
fn without_a_call_only_a_calling_area_that_is_the_guests_is_looked_at() {
    let (vm, area) = (Vm::with_memory(), FREE + PAGE);
    assert_eq!(vm.create_good(FREE, area, 4), 0);
    let steps = || {
        vm.take_steps();
        vm.guest.serve(&vm.model, 1, |_| panic!("it was served"));
        vm.take_steps()
    };
    assert_eq!(steps(), [Step::Load(area)]);
    assert_eq!(vm.pvalidate(&[entry(area, PageSize::Small, false)]), 0);
    assert_eq!(steps(), []);
}

#[test]
fn a_call_is_not_served_from_a_vmsa_that_its_vcpu_has_just_lost() {
    let (words, vcpus) = (blank_record(), &*vec![Vcpu::default()].leak());
    let vm = Vm::launch(&words, vcpus);
    vm.prepare_call(0, 0, [0; 3]);
    vm.before_each_step(|_, _| vcpus[0].bind(0, GUEST_VMSA + PAGE, GUEST_CALLING_AREA));
    vm.guest.serve(&vm.model, 0, |_| panic!("it was served"));
}
