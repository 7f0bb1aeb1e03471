//! The SVSM core protocol: a guest makes any call on any vCPU, while the host swaps pages under it.

use crate::Target;
use crate::model::{self, APIC_IDS, EPC, FREE, LIST, RAM_END, SECRET, State, Vm};
use crate::script::{self, Step, choice, pick};
use nestedsgx_abi::snp::svsm::{PvalidateEntry, call, status};
use nestedsgx_abi::snp::vmsa::Vmsa;
use nestedsgx_abi::snp::{LARGE_PAGE, PAGE, PageSize};
use nestedsgx_svsm_core::Vcpu;
use nestedsgx_svsm_core::launch::{FIRMWARE, GUEST_CALLING_AREA, GUEST_VMSA};
use nestedsgx_svsm_core::machine::Access;
use std::sync::atomic::AtomicU16;
use std::sync::{Arc, Mutex};
use zerocopy::{FromBytes, IntoBytes};

pub const TARGET: Target = Target { run, seeds };

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Pvalidate,
    Create,
    Call,
    /// The host swaps a page, after some steps of the firmware's.
    Swap,
    /// The host resumes VMPL0 unasked.
    Resume,
}
use Action::*;

const ACTIONS: [Action; 5] = [Pvalidate, Create, Call, Swap, Resume];
const NUMBERS: [u32; 9] = [0, 1, 2, 3, 4, 5, 6, 7, 8];
const PAGES: [u64; 14] = [
    FREE,
    FREE + PAGE,
    FREE + 2 * PAGE,
    FREE + 3 * PAGE,
    FREE + LARGE_PAGE - PAGE,
    FREE + LARGE_PAGE,
    GUEST_CALLING_AREA,
    GUEST_VMSA,
    FIRMWARE.start,
    EPC.start,
    EPC.start - PAGE,
    RAM_END - PAGE,
    RAM_END,
    PAGE.wrapping_neg(),
];

// The bits of `Step::flags` for `Pvalidate`. The top two are the number of further entries.
const VALIDATE: u8 = 1;
const IGNORE_UNCHANGED: u8 = 2;
/// All three, since a large page is slow.
const LARGE: u8 = 0b11100;

struct Play<'a> {
    vm: Vm<'a>,
    /// Addresses whose validated page the host has taken away, and could put back.
    withheld: Arc<Mutex<Vec<u64>>>,
}

impl Play<'_> {
    fn step(&self, step: &Step) -> bool {
        let (vm, page) = (&self.vm, pick(&PAGES, step.page));
        let write = |at: u64, bytes: &[u8]| vm.guest.write(&vm.model, at, bytes).is_ok();
        match pick(&ACTIONS, step.action) {
            Pvalidate => {
                let large = step.flags & LARGE == LARGE;
                let count = 1 + step.flags / 64;
                let entries = (0..count).map(|index| PvalidateEntry {
                    address: pick(&PAGES, step.page.wrapping_add(index)),
                    size: pick(&[PageSize::Small, PageSize::Large], large.into()),
                    validate: step.flags & VALIDATE != 0,
                    ignore_unchanged: step.flags & IGNORE_UNCHANGED != 0,
                });
                let mut list = vec![count.into()];
                list.extend(entries.map(PvalidateEntry::encode));
                step.patch(list.as_mut_bytes());
                let at = pick(&[LIST, FREE + 8, FREE + PAGE - 16], step.kind);
                write(at, list.as_bytes()) && self.call(step, call::PVALIDATE, [at, 0, 0])
            }
            Create => {
                write(page, step.patched(model::guest_vmsa()).as_bytes());
                let (area, apic_id) = (pick(&PAGES, step.flags), pick(&APIC_IDS, step.kind));
                self.call(step, call::CREATE_VCPU, [page, area, apic_id.into()])
            }
            Call => {
                let arguments = step.patched([page, pick(&PAGES, step.flags), 0]);
                self.call(step, pick(&NUMBERS, step.kind), arguments)
            }
            Swap => {
                let (withheld, mut steps) = (self.withheld.clone(), 0..=step.flags % 32);
                vm.before_each_step(move |_, state| {
                    if steps.next().is_some() && steps.is_empty() {
                        state.small_pages = true;
                        if state.swap(page).validated {
                            withheld.lock().unwrap().push(page);
                        }
                    }
                });
                true
            }
            Resume => {
                let vcpu = usize::from(step.whose % 3);
                vm.guest.serve(&vm.model, vcpu, |_| status::BUSY);
                true
            }
        }
    }

    fn call(&self, step: &Step, number: u32, arguments: [u64; 3]) -> bool {
        let (vm, vcpu) = (&self.vm, usize::from(step.whose % 3));
        let is_there = |page: u64| vm.model.state().frame(page).validated;
        let binding = vm.guest.vcpu(vcpu).binding();
        if !binding.is_some_and(|(vmsa, area)| is_there(vmsa) && is_there(area)) {
            return false;
        }
        vm.prepare_call(vcpu, number.into(), arguments);
        let mut answer = None;
        vm.guest.serve(&vm.model, vcpu, |call| {
            *answer.insert(vm.guest.core_call(&vm.model, vcpu, &[(77, 3)], call))
        });
        answer == Some(status::SUCCESS)
    }

    fn check(&self, state: &mut State) {
        for &page in self.withheld.lock().unwrap().iter() {
            assert!(!state.frame(page).validated, "{page:#x} is valid twice");
        }
        for (number, frame) in &state.frames {
            let page = number * PAGE;
            let untouched = frame.bytes.ends_with(&[SECRET; 64]);
            if FIRMWARE.contains(&page) || EPC.contains(&page) || page >= RAM_END {
                let closed = frame.access == [Access::None; 4] && !self.vm.guest.owns(page);
                assert!(closed && frame.bytes == [SECRET; 4096], "{page:#x} is ours");
            }
            if frame.validated && frame.access.contains(&Access::Full) {
                assert!(!untouched, "the guest got {page:#x} as it was");
            }
            if frame.validated && frame.access.contains(&Access::Vmsa) {
                let vmsa = Vmsa::read_from_prefix(&frame.bytes).unwrap().0;
                let good = model::guest_vmsa();
                assert_eq!((vmsa.vmpl, vmsa.sev_features), (1, good.sev_features));
                assert!(!frame.access.contains(&Access::Full) && !self.vm.guest.owns(page));
            }
        }
    }
}

fn run(input: &[u8]) -> bool {
    let words = [const { AtomicU16::new(0) }; (RAM_END / PAGE) as usize];
    let vcpus: [Vcpu; 3] = Default::default();
    let play = Play {
        vm: Vm::launch(&words, &vcpus),
        withheld: Arc::default(),
    };
    let accepted = script::play(input, |step| play.step(step));
    play.check(&mut play.vm.model.state());
    accepted
}

fn seeds() -> Vec<Vec<u8>> {
    let step = |action, kind: u32, page, flags| Step {
        page: choice(&PAGES, page),
        flags,
        ..Step::of(&ACTIONS, action, &NUMBERS, kind)
    };
    let vcpus = [
        step(Pvalidate, 0, FREE, VALIDATE | 3 << 6),
        step(Create, 1, FREE + PAGE, choice(&PAGES, FREE + 2 * PAGE)),
        step(Call, call::REMAP_CA, FREE + 3 * PAGE, 0).whose(1),
        step(Resume, 0, FREE, 0),
        step(Call, call::WITHDRAW_MEM, FREE, 0).whose(1),
        step(Call, call::DELETE_VCPU, FREE + PAGE, 0),
        step(Pvalidate, 0, FREE, 3 << 6),
    ];
    let pages = [
        step(Pvalidate, 0, FREE, VALIDATE | LARGE),
        step(Pvalidate, 0, FREE, LARGE),
        step(Swap, 0, FREE + PAGE, 0),
        step(Pvalidate, 0, FREE, VALIDATE | 1 << 6),
        step(Call, call::QUERY_PROTOCOL, FREE, 0),
    ];
    vec![vcpus.as_bytes().into(), pages.as_bytes().into()]
}
