//! The host's side of `VMGEXIT` (GHCB specification, sections 2.3 and 4), as KVM behaves.

use crate::events::{self, stop};
use crate::hostile::{self, Attack};
use crate::mailbox::VmsaChange;
use crate::memory::{self, Memory};
use crate::vcpu::Vcpu;
use crate::{cpu, devices, host_timer, svm};
use alloc::vec::Vec;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use nestedsgx_snp_model::counters::Exit;
use nestedsgx_snp_model::ghcb::{self, Field, Ghcb, MsrRequest, PortAccess, Refusal};
use nestedsgx_snp_model::layout::Place;
use nestedsgx_snp_model::rmp::Size;
use nestedsgx_snp_model::{C_BIT_POSITION, LARGE_PAGE, PAGE, Page, VMPLS, apic, cpuid, vmsa};

/// SW_EXITINFO2, or why not.
type Outcome = Result<u64, Refusal>;

/// An address that the host only keeps for the guest.
static AP_JUMP_TABLE: AtomicU64 = AtomicU64::new(0);

/// What becomes of the vCPU once the reply is in place.
enum Then {
    Resume,
    Run(usize),
    Park,
}

fn change_page_state(memory: &mut Memory, gpa: u64, size: Size, operation: u8) -> bool {
    match operation {
        _ if hostile::commits(Attack::SkipPageStates) => {}
        // KVM ignores a request for what is not RAM.
        ghcb::PSC_PRIVATE..=ghcb::PSC_UNSMASH if !memory.rmp.covers(gpa, size) => {
            for page in (gpa..gpa + size.bytes()).step_by(PAGE as usize) {
                if memory.rmp.covers(page, Size::Small) {
                    change_page_state(memory, page, Size::Small, operation);
                }
            }
        }
        ghcb::PSC_PRIVATE => memory.convert(gpa, size, true),
        ghcb::PSC_SHARED => memory.convert(gpa, size, false),
        ghcb::PSC_SMASH => memory.rmp.smash(gpa),
        ghcb::PSC_UNSMASH => {}
        _ => return false,
    }
    true
}

fn cause_of(exit_code: u64, ghcb: &Ghcb<'_>) -> Exit {
    match exit_code {
        ghcb::EXIT_RUN_VMPL => Exit::RunVmpl,
        ghcb::EXIT_IO => Exit::Io,
        ghcb::EXIT_MMIO_READ | ghcb::EXIT_MMIO_WRITE => Exit::Mmio,
        ghcb::EXIT_MSR if matches!(ghcb.get(Field::Rcx), Ok(0x800..0x900)) => Exit::Apic,
        ghcb::EXIT_MSR => Exit::Msr,
        ghcb::EXIT_CPUID => Exit::Cpuid,
        ghcb::EXIT_PAGE_STATE => Exit::PageState,
        ghcb::EXIT_GUEST_REQUEST | ghcb::EXIT_EXTENDED_GUEST_REQUEST => Exit::GuestRequest,
        ghcb::EXIT_AP_CREATION => Exit::ApCreation,
        ghcb::EXIT_DOORBELL | ghcb::EXIT_IPI | ghcb::EXIT_TIMER => Exit::Apic,
        ghcb::EXIT_AP_RESET_HOLD => Exit::Halt,
        _ => Exit::OtherRequest,
    }
}

impl Vcpu {
    pub fn vmgexit(&mut self) {
        self.tick_is_held = false;
        let then = match MsrRequest::decode(self.level().ghcb_msr) {
            MsrRequest::Page { gpa } => self.page_request(gpa),
            request => self.msr_request(request),
        };
        match then {
            Then::Resume => {}
            Then::Run(_) if self.withholds_guest() => {}
            Then::Run(vmpl) => self.switch_to(vmpl, svm::EXIT_VMGEXIT),
            Then::Park => self.leave(svm::EXIT_VMGEXIT),
        }
    }

    fn terminate(&self, set: u8, code: u8) -> ! {
        stop!(
            Terminated,
            "the guest asked for termination with reason {set}:{code} ({self})"
        )
    }

    fn has_feature(&self, feature: u64) -> bool {
        self.machine.options.ghcb_features & feature == feature
    }

    fn msr_request(&mut self, request: MsrRequest) -> Then {
        let (mut then, mut cause) = (Then::Resume, Exit::OtherRequest);
        let reply = match request {
            // Versions 1 to 2.
            MsrRequest::Information => 0x0002_0001_0000_0001 | u64::from(C_BIT_POSITION) << 24,
            MsrRequest::Cpuid { leaf, register } => {
                cause = Exit::Cpuid;
                let value = cpuid::query(cpu::cpuid, leaf, 0, 1)[register];
                u64::from(value) << 32 | (register as u64) << 30 | 0x005
            }
            MsrRequest::ResetHold => {
                (then, cause) = (Then::Park, Exit::Halt);
                0x007
            }
            MsrRequest::PreferredPage => !0xfff | 0x011,
            MsrRequest::Register { gpa } => {
                self.level().ghcb = Some(gpa);
                gpa | 0x013
            }
            MsrRequest::PageState { gpa, operation } => {
                cause = Exit::PageState;
                let done = operation <= ghcb::PSC_SHARED
                    && self.change_memory(|m| change_page_state(m, gpa, Size::Small, operation));
                u64::from(!done) << 63 | 0x015
            }
            MsrRequest::RunVmpl { vmpl } => {
                cause = Exit::RunVmpl;
                let possible = self.has_feature(ghcb::FEATURE_MULTI_VMPL) && self.can_run(vmpl);
                if possible {
                    then = Then::Run(vmpl);
                }
                u64::from(!possible) << 32 | 0x017
            }
            MsrRequest::Features => self.machine.options.ghcb_features << 12 | 0x081,
            MsrRequest::Terminate { set, code } => self.terminate(set, code),
            MsrRequest::Page { .. } | MsrRequest::Unknown => self.level().ghcb_msr,
        };
        self.count(cause);
        self.level().ghcb_msr = reply;
        then
    }

    fn shared_page(&self, gpa: u64) -> Result<&'static mut Page, Refusal> {
        if gpa == 0 || gpa & (PAGE - 1) != 0 || !self.is_shared(gpa, PAGE) {
            return Err(Refusal::InvalidInput);
        }
        // SAFETY: it is the guest's RAM. A guest that changes it meanwhile confuses only itself.
        Ok(unsafe { &mut *(gpa as *mut Page) })
    }

    fn page_request(&mut self, gpa: u64) -> Then {
        let Ok(page) = self.shared_page(gpa) else {
            stop!(
                Terminated,
                "VMGEXIT with a GHCB at {gpa:#x}, which is not shared ({self})"
            )
        };
        if self.level().ghcb != Some(gpa) {
            stop!(
                Terminated,
                "VMGEXIT with a GHCB at {gpa:#x}, which is not registered ({self})"
            )
        }
        let mut ghcb = Ghcb::open(page);
        let mut then = Then::Resume;
        let request = ghcb.request();
        let outcome = request.and_then(|request| self.serve(&mut ghcb, request, &mut then));
        if let Err(refusal) = outcome {
            events::log(format_args!(
                "GHCB request {request:x?}: {refusal:?} ({self})"
            ));
        }
        ghcb.reply(outcome);
        self.scramble_reply(page);
        then
    }

    fn serve(
        &mut self,
        ghcb: &mut Ghcb<'_>,
        (code, info1, info2): (u64, u64, u64),
        then: &mut Then,
    ) -> Outcome {
        self.count(cause_of(code, ghcb));
        if !self.has_feature(ghcb::feature_for(code)) || self.refuses_request(code) {
            return Err(Refusal::InvalidEvent);
        }
        match code {
            ghcb::EXIT_RUN_VMPL if self.can_run(info1 as usize) => {
                *then = Then::Run(info1 as usize)
            }
            ghcb::EXIT_RUN_VMPL => return Err(Refusal::InvalidInput),
            ghcb::EXIT_IO => self.port_request(ghcb, info1, info2)?,
            ghcb::EXIT_MMIO_READ => self.mmio_request(ghcb, info1, info2, false)?,
            ghcb::EXIT_MMIO_WRITE => self.mmio_request(ghcb, info1, info2, true)?,
            ghcb::EXIT_MSR => self.msr_access(ghcb, info1 != 0)?,
            ghcb::EXIT_CPUID => {
                let (leaf, subleaf) = (ghcb.get(Field::Rax)? as u32, ghcb.get(Field::Rcx)? as u32);
                let xcr0 = if leaf == 0xd {
                    ghcb.get(Field::Xcr0)?
                } else {
                    1
                };
                let values = cpuid::query(cpu::cpuid, leaf, subleaf, xcr0);
                let fields = [Field::Rax, Field::Rbx, Field::Rcx, Field::Rdx];
                for (field, value) in fields.into_iter().zip(values) {
                    ghcb.set(field, value.into());
                }
            }
            // KVM's answer to a hypercall that it does not know.
            ghcb::EXIT_VMMCALL => ghcb.set(Field::Rax, -1000i64 as u64),
            ghcb::EXIT_DR7_READ | ghcb::EXIT_DR7_WRITE | ghcb::EXIT_WBINVD => {}
            ghcb::EXIT_NMI_COMPLETE => self.nmi_masked = false,
            ghcb::EXIT_AP_RESET_HOLD => *then = Then::Park,
            ghcb::EXIT_AP_JUMP_TABLE => match info1 {
                0 => AP_JUMP_TABLE.store(info2, Relaxed),
                1 => return Ok(AP_JUMP_TABLE.load(Relaxed)),
                _ => return Err(Refusal::InvalidInput),
            },
            ghcb::EXIT_PAGE_STATE => {
                let list = self.scratch(ghcb)?;
                return Ok(self.change_memory(|memory| {
                    ghcb::change_page_states(list, |gpa, size, operation| {
                        change_page_state(memory, gpa, size, operation)
                    })
                }));
            }
            ghcb::EXIT_GUEST_REQUEST => return self.guest_request(None, info1, info2),
            ghcb::EXIT_EXTENDED_GUEST_REQUEST => {
                return self.guest_request(Some(ghcb), info1, info2);
            }
            ghcb::EXIT_AP_CREATION => self.ap_creation(ghcb, info1, info2)?,
            ghcb::EXIT_DOORBELL | ghcb::EXIT_IPI | ghcb::EXIT_TIMER
                if self.vmpl != 0 || self.levels[0].features & vmsa::RESTRICTED_INJECTION == 0 =>
            {
                return Err(Refusal::InvalidEvent);
            }
            ghcb::EXIT_DOORBELL => return self.doorbell_request(info1, info2),
            ghcb::EXIT_IPI => self.send_ipi(info1).ok_or(Refusal::InvalidInput)?,
            ghcb::EXIT_TIMER => self.timer_request(ghcb, info1, info2)?,
            ghcb::EXIT_APIC_ID_LIST => self.list_apic_ids(ghcb, info1)?,
            ghcb::EXIT_FEATURES => return Ok(self.machine.options.ghcb_features),
            ghcb::EXIT_TERMINATE => self.terminate(info1 as u8 & 0xf, (info1 >> 4) as u8),
            _ => return Err(Refusal::InvalidEvent),
        }
        Ok(0)
    }

    /// Version 2 of the protocol wants the scratch area inside the GHCB's shared buffer.
    fn scratch<'a>(&self, ghcb: &'a mut Ghcb<'_>) -> Result<&'a mut [u8], Refusal> {
        let page = self.levels[self.vmpl].ghcb_msr;
        ghcb.buffer(ghcb.get(Field::Scratch)?.wrapping_sub(page))
    }

    fn port_request(&self, ghcb: &mut Ghcb<'_>, info: u64, count: u64) -> Result<(), Refusal> {
        let access = PortAccess::decode(info).ok_or(Refusal::InvalidInput)?;
        let PortAccess { port, bytes, .. } = access;
        if access.string {
            let data = self
                .scratch(ghcb)?
                .get_mut(..(count as usize).saturating_mul(bytes));
            for item in data.ok_or(Refusal::InvalidScratch)?.chunks_exact_mut(bytes) {
                if access.input {
                    item.copy_from_slice(&devices::read_port(port, bytes).to_le_bytes()[..bytes]);
                } else {
                    let value = item
                        .iter()
                        .rfold(0, |high, &byte| high << 8 | u32::from(byte));
                    devices::write_port(port, bytes, value);
                }
            }
        } else if access.input {
            ghcb.set(Field::Rax, devices::read_port(port, bytes).into());
        } else {
            devices::write_port(port, bytes, ghcb.get(Field::Rax)? as u32);
        }
        Ok(())
    }

    fn mmio_request(
        &self,
        ghcb: &mut Ghcb<'_>,
        gpa: u64,
        size: u64,
        write: bool,
    ) -> Result<(), Refusal> {
        let is_device = self.machine.layout.place(gpa) == Place::Device;
        // The APIC at this address is the guest's, not VMPL0's.
        let foreign = self.vmpl == 0 && gpa / PAGE == 0xfee00;
        if !is_device || foreign || !matches!(size, 1 | 2 | 4 | 8) || gpa & (size - 1) != 0 {
            return Err(Refusal::InvalidInput);
        }
        let data = self.scratch(ghcb)?.get_mut(..size as usize);
        // SAFETY: the address and its alignment were checked above.
        unsafe { devices::access_mmio(gpa, data.ok_or(Refusal::InvalidScratch)?, write) };
        Ok(())
    }

    fn msr_access(&mut self, ghcb: &mut Ghcb<'_>, write: bool) -> Result<(), Refusal> {
        let msr = ghcb.get(Field::Rcx)? as u32;
        let own_apic = self.vmpl == 0 && matches!(msr, apic::MSR_BASE | 0x800..0x900);
        let done = if write {
            let value = ghcb.get(Field::Rdx)? << 32 | ghcb.get(Field::Rax)? & 0xffff_ffff;
            if !own_apic {
                devices::write_msr(msr, value);
                Some(())
            } else if msr == apic::MSR_ICR {
                self.send_ipi(value)
            } else {
                let now = self.time_of_apic_write(msr);
                self.apic.write(msr, value, now)
            }
        } else {
            let value = if own_apic {
                self.apic.read(msr, host_timer::now())
            } else {
                Some(devices::read_msr(msr))
            };
            value.map(|value| {
                ghcb.set(Field::Rax, value & 0xffff_ffff);
                ghcb.set(Field::Rdx, value >> 32);
            })
        };
        done.ok_or(Refusal::GeneralProtection)
    }

    fn guest_request(&self, extended: Option<&mut Ghcb<'_>>, from: u64, to: u64) -> Outcome {
        let request = *self.shared_page(from)?;
        let response = self.shared_page(to)?;
        let mut secure_processor = self.machine.secure_processor.lock();
        let amd_sp = secure_processor.started();
        if let Some(status) = self.replay_message(amd_sp, &request, response) {
            return Ok(status);
        }
        let Some(ghcb) = extended else {
            return Ok(amd_sp.guest_request(&request, response));
        };
        let (buffer, pages) = (ghcb.get(Field::Rax)?, ghcb.get(Field::Rbx)?);
        if buffer & (PAGE - 1) != 0 || !self.is_shared(buffer, pages.saturating_mul(PAGE)) {
            return Err(Refusal::InvalidInput);
        }
        let reply = amd_sp.extended_guest_request(&request, response, pages);
        assert!(reply.certificates.len() as u64 <= pages * PAGE);
        // SAFETY: the buffer is shared RAM, and long enough.
        unsafe { memory::write(buffer, reply.certificates) };
        ghcb.set(Field::Rbx, reply.pages);
        Ok(reply.exit_info_2)
    }

    fn ap_creation(&mut self, ghcb: &Ghcb<'_>, info: u64, gpa: u64) -> Result<(), Refusal> {
        const CREATE_ON_INIT: u16 = 0;
        const CREATE: u16 = 1;
        const DESTROY: u16 = 2;
        let (request, vmpl, id) = (info as u16, usize::from((info >> 16) as u16), info >> 32);
        let target = self
            .machine
            .mailboxes()
            .find(|m| u64::from(m.apic_id()) == id);
        let target = target
            .filter(|_| vmpl < VMPLS)
            .ok_or(Refusal::InvalidInput)?;
        // KVM refuses a 2 MiB-aligned VMSA, because of a processor erratum.
        let usable = self.machine.layout.place(gpa) == Place::Ram
            && gpa & (PAGE - 1) == 0
            && gpa & (LARGE_PAGE - 1) != 0;
        let change = match request {
            CREATE_ON_INIT | CREATE if usable => VmsaChange::Create {
                gpa,
                features: ghcb.get(Field::Rax)?,
            },
            DESTROY => VmsaChange::Destroy,
            _ => return Err(Refusal::InvalidInput),
        };
        target.post(|mail| {
            mail.vmsas[vmpl] = Some(change);
            if request == CREATE {
                mail.run = Some(vmpl);
            }
        });
        // OVMF deletes the VMSA of a halted vCPU at once. Under KVM that vCPU is not running it.
        if request == DESTROY && target.apic_id() != self.mailbox.apic_id() {
            let deadline = host_timer::now() + 1_000_000_000;
            while target.is_running(gpa) && host_timer::now() < deadline {
                core::hint::spin_loop();
            }
        }
        Ok(())
    }

    fn doorbell_request(&mut self, request: u64, gpa: u64) -> Outcome {
        match request {
            // No address is preferred.
            0 => return Ok(u64::MAX),
            1 => self.doorbell = self.shared_page(gpa).map(|_| Some(gpa))?,
            2 => {}
            3 => self.doorbell = None,
            _ => return Err(Refusal::InvalidInput),
        }
        Ok(self.doorbell.unwrap_or(0))
    }

    fn timer_request(&mut self, ghcb: &mut Ghcb<'_>, get: u64, mask: u64) -> Result<(), Refusal> {
        let registers = [
            (Field::Rax, apic::MSR_TIMER),
            (Field::Rbx, apic::MSR_DIVIDE),
            (Field::Rcx, apic::MSR_INITIAL_COUNT),
            (Field::Rdx, apic::MSR_CURRENT_COUNT),
        ];
        if get > 1 || mask >> (3 + get) != 0 {
            return Err(Refusal::InvalidInput);
        }
        let now = host_timer::now();
        for (bit, (field, msr)) in registers.into_iter().enumerate() {
            if mask & (1 << bit) == 0 {
                continue;
            }
            let done = match get {
                0 => {
                    let now = self.time_of_apic_write(msr);
                    self.apic.write_register(msr, ghcb.get(field)?, now)
                }
                _ => self
                    .apic
                    .read_register(msr, now)
                    .map(|value| ghcb.set(field, value)),
            };
            done.ok_or(Refusal::InvalidInput)?;
        }
        Ok(())
    }

    fn list_apic_ids(&self, ghcb: &mut Ghcb<'_>, gpa: u64) -> Result<(), Refusal> {
        // OVMF takes the list only if the reply repeats the count of pages.
        let pages = ghcb.get(Field::Rax)?;
        ghcb.set(Field::Rax, pages.max(1));
        if pages == 0 {
            return Ok(());
        }
        let mut ids: Vec<u32> = self.machine.mailboxes().map(|m| m.apic_id()).collect();
        ids.sort_unstable();
        ids.insert(0, ids.len() as u32);
        for (slot, word) in self.shared_page(gpa)?.chunks_exact_mut(4).zip(ids) {
            slot.copy_from_slice(&word.to_le_bytes());
        }
        Ok(())
    }
}
