//! A machine that does what the instructions do. Like hardware, it lets VMPL0 reach everything.

use crate::Vcpu;
use crate::guest::{Call, Guest};
use crate::launch::{FIRMWARE, GUEST_BOOT, GUEST_CALLING_AREA, GUEST_VMSA};
use crate::machine::{Access, Failure, Fault, Machine, NoSuchVcpu};
use crate::memory_map::MemoryMap;
use crate::record::Record;
use core::mem::offset_of;
use core::ops::Range;
use nestedsgx_abi::snp::ghcb::exit;
use nestedsgx_abi::snp::svsm::{PvalidateEntry, call};
use nestedsgx_abi::snp::vmsa::{Vmsa, feature};
use nestedsgx_abi::snp::{LARGE_PAGE, PAGE, PageSize};
use std::collections::HashMap;
use std::sync::atomic::AtomicU16;
use std::sync::{Mutex, MutexGuard};
use zerocopy::IntoBytes;

pub const RAM_END: u64 = crate::launch::FIXED.end;
/// It is not aligned to 2 MiB, so that a large page can straddle its start.
pub const EPC: Range<u64> = (48 << 20) + PAGE..56 << 20;
/// Guest RAM that is not validated yet, at a multiple of 2 MiB.
pub const FREE: u64 = 32 << 20;
pub const LIST: u64 = GUEST_CALLING_AREA + 8;
/// What a page holds when the host puts it at an address.
pub const SECRET: u8 = 0x5e;
pub const APIC_IDS: [u32; 4] = [0, 4, 5, 70_000];

#[derive(Clone)]
pub struct Frame {
    pub validated: bool,
    pub access: [Access; 4],
    pub bytes: Vec<u8>,
}

impl Default for Frame {
    fn default() -> Self {
        Self {
            validated: false,
            access: [Access::None; 4],
            bytes: vec![SECRET; PAGE as usize],
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Pvalidate(u64, bool),
    Rmpadjust(u64, u8, Access),
    Load(u64),
    Zero(u64),
    Flush,
    Withdraw(Range<u64>),
    Start(usize, u32),
}

type Hook = Box<dyn FnMut(&Step, &mut State) + Send>;

#[derive(Default)]
pub struct State {
    pub frames: HashMap<u64, Frame>,
    /// The host backs everything with 4 KiB pages.
    pub small_pages: bool,
    pub steps: Vec<Step>,
    /// What the host, or the guest on another vCPU, does just before each step.
    pub hook: Option<Hook>,
}

impl State {
    pub fn frame(&mut self, address: u64) -> &mut Frame {
        self.frames.entry(address / PAGE).or_default()
    }

    /// The host puts a fresh page at the address, and keeps the one that was there.
    pub fn swap(&mut self, address: u64) -> Frame {
        std::mem::take(self.frame(address))
    }

    fn bytes(&mut self, address: u64, length: usize) -> Result<&mut [u8], Fault> {
        let frame = self.frame(address);
        let bytes = &mut frame.bytes[(address % PAGE) as usize..][..length];
        frame.validated.then_some(bytes).ok_or(Fault)
    }

    fn span(
        &self,
        page: u64,
        size: PageSize,
    ) -> Result<impl Iterator<Item = u64> + Clone + use<>, Failure> {
        if size == PageSize::Large && self.small_pages {
            return Err(Failure::SIZE_MISMATCH);
        }
        Ok((page..page + size.bytes()).step_by(PAGE as usize))
    }
}

#[derive(Default)]
pub struct Model(Mutex<State>);

impl Model {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    fn step(&self, step: Step) -> MutexGuard<'_, State> {
        let mut state = self.state();
        if let Some(mut hook) = state.hook.take() {
            hook(&step, &mut state);
            state.hook = Some(hook);
        }
        state.steps.push(step);
        state
    }
}

impl Machine for Model {
    fn pvalidate(&self, page: u64, size: PageSize, validate: bool) -> Result<(), Failure> {
        let mut state = self.step(Step::Pvalidate(page, validate));
        let pages = state.span(page, size)?;
        if state.frame(page).validated == validate {
            return Err(Failure::Unchanged);
        }
        pages.for_each(|page| state.frame(page).validated = validate);
        Ok(())
    }

    fn rmpadjust(
        &self,
        page: u64,
        size: PageSize,
        vmpl: u8,
        access: Access,
    ) -> Result<(), Failure> {
        let mut state = self.step(Step::Rmpadjust(page, vmpl, access));
        for page in state.span(page, size)? {
            let frame = Some(state.frame(page)).filter(|frame| frame.validated);
            frame.ok_or(Failure::Fault)?.access[usize::from(vmpl)] = access;
        }
        Ok(())
    }

    fn read(&self, from: u64, to: &mut [u8]) -> Result<(), Fault> {
        self.state()
            .bytes(from, to.len())
            .map(|bytes| to.copy_from_slice(bytes))
    }

    fn write(&self, to: u64, from: &[u8]) -> Result<(), Fault> {
        self.state()
            .bytes(to, from.len())
            .map(|bytes| bytes.copy_from_slice(from))
    }

    fn zero(&self, page: u64, size: PageSize) -> Result<(), Fault> {
        let mut state = self.step(Step::Zero(page));
        (page..page + size.bytes())
            .step_by(PAGE as usize)
            .try_for_each(|page| state.bytes(page, PAGE as usize).map(|bytes| bytes.fill(0)))
    }

    fn load(&self, at: u64) -> Result<u64, Fault> {
        let mut word = 0u64;
        word.as_mut_bytes()
            .copy_from_slice(self.step(Step::Load(at)).bytes(at, 8)?);
        Ok(word)
    }

    fn store(&self, at: u64, value: u64) -> Result<(), Fault> {
        self.write(at, value.as_bytes())
    }

    fn compare_exchange(&self, at: u64, old: u64, new: u64) -> Result<u64, Fault> {
        let seen = self.load(at)?;
        self.store(at, if seen == old { new } else { seen })
            .map(|()| seen)
    }

    fn flush_tlbs(&self) {
        drop(self.step(Step::Flush));
    }

    fn withdraw_from_enclaves(&self, pages: Range<u64>) {
        drop(self.step(Step::Withdraw(pages)));
    }

    fn start_vcpu(&self, index: usize, apic_id: u32) -> Result<(), NoSuchVcpu> {
        drop(self.step(Step::Start(index, apic_id)));
        APIC_IDS.contains(&apic_id).then_some(()).ok_or(NoSuchVcpu)
    }
}

/// A launched guest at VMPL1, with room for three vCPUs.
pub struct Vm<'a> {
    pub model: Model,
    pub guest: Guest<'a>,
}

pub fn entry(address: u64, size: PageSize, validate: bool) -> u64 {
    PvalidateEntry {
        address,
        size,
        validate,
        ignore_unchanged: false,
    }
    .encode()
}

pub fn blank_record() -> Vec<AtomicU16> {
    (0..RAM_END / PAGE).map(|_| AtomicU16::new(0)).collect()
}

pub fn guest_vmsa() -> Vmsa {
    Vmsa::protected_mode(1, feature::SNP, 0)
}

impl Default for Vm<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a> Vm<'a> {
    pub fn new() -> Self {
        let words = blank_record().leak();
        let vcpus = (0..3).map(|_| Vcpu::default()).collect::<Vec<_>>().leak();
        Self::launch(words, vcpus)
    }

    pub fn launch(words: &'a [AtomicU16], vcpus: &'a [Vcpu]) -> Self {
        let model = Model::default();
        for page in GUEST_BOOT.step_by(PAGE as usize) {
            *model.state().frame(page) = Frame {
                validated: true,
                bytes: vec![0; PAGE as usize],
                ..Frame::default()
            };
        }
        for page in [FIRMWARE.start, EPC.start] {
            model.state().frame(page).validated = true;
        }
        model.write(GUEST_VMSA, guest_vmsa().as_bytes()).unwrap();

        let mut ram = MemoryMap::default();
        ram.push(0..RAM_END);
        let ram = ram.without(&FIRMWARE).without(&EPC);
        let guest =
            Guest::launch(&model, Record::new(words), &ram, vcpus, 0, 1, feature::SNP).unwrap();
        Self { model, guest }
    }

    /// The same, with the 2 MiB at [`FREE`] validated.
    pub fn with_memory() -> Self {
        let vm = Self::new();
        assert_eq!(vm.pvalidate(&[entry(FREE, PageSize::Large, true)]), 0);
        assert!(vm.guest.owns(FREE + LARGE_PAGE - 1));
        vm.take_steps();
        vm
    }

    pub fn take_steps(&self) -> Vec<Step> {
        std::mem::take(&mut self.model.state().steps)
    }

    pub fn before_each_step(&self, hook: impl FnMut(&Step, &mut State) + Send + 'static) {
        self.model.state().hook = Some(Box::new(hook));
    }

    pub fn frame(&self, address: u64) -> Frame {
        self.model.state().frame(address).clone()
    }

    pub fn field(&self, vmsa: u64, offset: usize) -> u64 {
        self.model.load(vmsa + offset as u64).unwrap()
    }

    pub fn set_field(&self, vmsa: u64, offset: usize, value: u64) {
        self.model.store(vmsa + offset as u64, value).unwrap();
    }

    /// Does what the guest does for a call, up to the switch to VMPL0.
    pub fn prepare_call(&self, vcpu: usize, rax: u64, [rcx, rdx, r8]: [u64; 3]) -> u64 {
        let (vmsa, calling_area) = self.guest.vcpu(vcpu).binding().unwrap();
        self.set_field(vmsa, offset_of!(Vmsa, rax), rax);
        self.set_field(vmsa, offset_of!(Vmsa, rcx), rcx);
        self.set_field(vmsa, offset_of!(Vmsa, rdx), rdx);
        self.set_field(vmsa, offset_of!(Vmsa, r8), r8);
        self.set_field(vmsa, offset_of!(Vmsa, guest_exit_code), exit::VMGEXIT);
        self.model.write(calling_area, &[1]).unwrap();
        vmsa
    }

    /// Gives the status and RCX of a core call.
    pub fn call_on(&self, vcpu: usize, number: u32, arguments: [u64; 3]) -> (u32, u64) {
        let vmsa = self.prepare_call(vcpu, number.into(), arguments);
        let answer = |call: &mut Call| self.guest.core_call(&self.model, vcpu, &[(77, 3)], call);
        self.guest.serve(&self.model, vcpu, answer);
        (
            self.field(vmsa, offset_of!(Vmsa, rax)) as u32,
            self.field(vmsa, offset_of!(Vmsa, rcx)),
        )
    }

    pub fn call(&self, number: u32, rcx: u64) -> u32 {
        self.call_on(0, number, [rcx, 0, 0]).0
    }

    pub fn pvalidate(&self, entries: &[u64]) -> u32 {
        self.model.store(LIST, entries.len() as u64).unwrap();
        self.model.write(LIST + 8, entries.as_bytes()).unwrap();
        self.call(call::PVALIDATE, LIST)
    }

    pub fn create(&self, vmsa: u64, calling_area: u64, apic_id: u32) -> u32 {
        self.call_on(0, call::CREATE_VCPU, [vmsa, calling_area, apic_id.into()])
            .0
    }

    /// Creates a vCPU from a good VMSA.
    pub fn create_good(&self, vmsa: u64, calling_area: u64, apic_id: u32) -> u32 {
        self.guest
            .write(&self.model, vmsa, guest_vmsa().as_bytes())
            .unwrap();
        self.create(vmsa, calling_area, apic_id)
    }
}
