//! The guest's VMSAs and calling areas, and the calls that assign them.

use crate::guest::{Guest, NEVER_RAN, set_runnable};
use crate::launch::GUEST_VMSA;
use crate::machine::{Access, Failure, Fault, Machine};
use crate::record::Role;
use core::mem::offset_of;
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use nestedsgx_abi::snp::svsm::status;
use nestedsgx_abi::snp::vmsa::{EFER_SVME, Vmsa};
use nestedsgx_abi::snp::{PAGE, PageSize};

const UNBOUND: u64 = u64::MAX;

/// The guest's side of one of the firmware's vCPUs.
#[repr(align(64))]
pub struct Vcpu {
    apic_id: AtomicU32,
    generation: AtomicU32,
    vmsa: AtomicU64,
    calling_area: AtomicU64,
}

impl Default for Vcpu {
    fn default() -> Self {
        Self {
            apic_id: 0.into(),
            generation: 0.into(),
            vmsa: UNBOUND.into(),
            calling_area: UNBOUND.into(),
        }
    }
}

impl Vcpu {
    /// The addresses of its VMSA and its calling area.
    pub fn binding(&self) -> Option<(u64, u64)> {
        let vmsa = self.vmsa.load(SeqCst);
        (vmsa != UNBOUND).then(|| (vmsa, self.calling_area.load(SeqCst)))
    }

    /// Counts the VMSAs that it has had.
    pub fn generation(&self) -> u32 {
        self.generation.load(SeqCst)
    }

    pub(crate) fn bind(&self, apic_id: u32, vmsa: u64, calling_area: u64) {
        self.apic_id.store(apic_id, SeqCst);
        self.generation.fetch_add(1, SeqCst);
        self.calling_area.store(calling_area, SeqCst);
        self.vmsa.store(vmsa, SeqCst);
    }
}

impl Guest<'_> {
    /// Whether a vCPU other than `except` has its calling area in `page`.
    fn is_calling_area(&self, page: u64, except: Option<usize>) -> bool {
        self.vcpus.iter().enumerate().any(|(index, vcpu)| {
            Some(index) != except && vcpu.binding().is_some_and(|(_, area)| area == page)
        })
    }

    pub(crate) fn remap_calling_area(
        &self,
        machine: &impl Machine,
        index: usize,
        page: u64,
    ) -> Result<(), u32> {
        if page % PAGE != 0 {
            return Err(status::INVALID_PARAMETER);
        }
        let _lock = self.started.lock();
        if self.is_calling_area(page, Some(index)) || self.write(machine, page, &[0; 8]).is_err() {
            return Err(status::INVALID_ADDRESS);
        }
        self.vcpus[index].calling_area.store(page, SeqCst);
        Ok(())
    }

    pub(crate) fn create_vcpu(
        &self,
        machine: &impl Machine,
        vmsa: u64,
        calling_area: u64,
        apic_id: u32,
    ) -> Result<(), u32> {
        if vmsa % PAGE != 0 || calling_area % PAGE != 0 {
            return Err(status::INVALID_PARAMETER);
        }
        let mut started = self.started.lock();
        let mut running = self.vcpus[..*started].iter();
        let known = running.position(|vcpu| vcpu.apic_id.load(SeqCst) == apic_id);
        let index = known.unwrap_or(*started);
        let vcpu = self.vcpus.get(index).ok_or(status::INVALID_PARAMETER)?;
        if vmsa == calling_area
            || !self.owns(calling_area)
            || self.is_calling_area(calling_area, Some(index))
            || self.is_calling_area(vmsa, None)
        {
            return Err(status::INVALID_ADDRESS);
        }
        let mut hold = self
            .record
            .hold(vmsa, PAGE, Role::Guest)
            .or(Err(status::INVALID_ADDRESS))?;

        let result = self.seize_and_check(machine, vmsa).and_then(|()| {
            forget_history(machine, vmsa).or(Err(status::INVALID_ADDRESS))?;
            if known.is_none() {
                machine
                    .start_vcpu(index, apic_id)
                    .or(Err(status::INVALID_PARAMETER))?;
                vcpu.apic_id.store(apic_id, SeqCst);
                *started += 1;
            }
            let runnable = machine.rmpadjust(vmsa, PageSize::Small, self.vmpl, Access::Vmsa);
            runnable.map_err(Failure::status)
        });
        if result.is_ok() {
            hold.role = Role::Vmsa;
            vcpu.bind(apic_id, vmsa, calling_area);
        } else {
            hold.role = self.open_to_guest(machine, vmsa, PageSize::Small);
        }
        result
    }

    /// Ends everyone else's access to a would-be VMSA, and only then looks at it.
    fn seize_and_check(&self, machine: &impl Machine, vmsa: u64) -> Result<(), u32> {
        machine.withdraw_from_enclaves(vmsa..vmsa + PAGE);
        self.revoke(machine, vmsa, PageSize::Small)
            .map_err(Failure::status)?;
        machine.flush_tlbs();

        let field = |offset: usize| {
            machine
                .load(vmsa + offset as u64)
                .or(Err(status::INVALID_ADDRESS))
        };
        let acceptable = field(offset_of!(Vmsa, vmpl))? as u8 == self.vmpl
            && field(offset_of!(Vmsa, efer))? & EFER_SVME != 0
            && field(offset_of!(Vmsa, sev_features))? == self.features;
        acceptable.then_some(()).ok_or(status::INVALID_PARAMETER)
    }

    pub(crate) fn delete_vcpu(&self, machine: &impl Machine, vmsa: u64) -> Result<(), u32> {
        if vmsa % PAGE != 0 || vmsa == GUEST_VMSA {
            return Err(status::INVALID_PARAMETER);
        }
        let _lock = self.started.lock();
        let mut hold = self
            .record
            .hold(vmsa, PAGE, Role::Vmsa)
            .map_err(|role| match role {
                Role::Held => status::FAIL_INUSE,
                _ => status::INVALID_PARAMETER,
            })?;
        set_runnable(machine, vmsa, false).or(Err(status::INVALID_ADDRESS))?;
        // It stops being a VMSA before the guest can write it.
        if let Err(failure) = machine.rmpadjust(vmsa, PageSize::Small, self.vmpl, Access::None) {
            let _ = set_runnable(machine, vmsa, true);
            return Err(failure.status());
        }
        for vcpu in self.vcpus {
            let _ = vcpu.vmsa.compare_exchange(vmsa, UNBOUND, SeqCst, SeqCst);
        }
        hold.role = self.open_to_guest(machine, vmsa, PageSize::Small);
        machine.flush_tlbs();
        Ok(())
    }
}

/// Resets the fields that only the processor should write. With a chosen TLB tag, a VMSA could be
/// entered without a flush, and use the translations of VMPL0.
fn forget_history(machine: &impl Machine, vmsa: u64) -> Result<(), Fault> {
    machine.store(vmsa + offset_of!(Vmsa, guest_exit_code) as u64, NEVER_RAN)?;
    machine.store(vmsa + offset_of!(Vmsa, tlb_id) as u64, 0)?;
    machine.store(vmsa + offset_of!(Vmsa, pcpu_id) as u64, 0)
}
