//! `PVALIDATE`, `RMPADJUST`, `INVLPGB` and `TLBSYNC` (APM volume 3).

use crate::hostile;
use crate::memory::VC_NOT_VALIDATED;
use crate::svm::{self, Exception, RCX, RDX};
use crate::vcpu::Vcpu;
use nestedsgx_snp_model::counters::Exit;
use nestedsgx_snp_model::cpuid::INVLPGB_MAX;
use nestedsgx_snp_model::instruction::{self, Instruction};
use nestedsgx_snp_model::rmp::{Access, Failure, Size};
use nestedsgx_snp_model::{PAGE, vmsa};

const CARRY: u64 = 1 << 0;
const PARITY: u64 = 1 << 2;
const ZERO: u64 = 1 << 6;
/// OF, SF, ZF, AF and PF.
const RESULT_FLAGS: u64 = 0x8d4;

enum Fault {
    Exception(Exception),
    NotValidated,
}

impl From<Exception> for Fault {
    fn from(exception: Exception) -> Self {
        Self::Exception(exception)
    }
}

impl Vcpu {
    pub fn unknown_instruction(&mut self) {
        let start = self.code_on_this_page::<4>();
        let fetch = |at: u64| {
            let known = start.and_then(|start| start.get(at as usize).copied());
            known.or_else(|| self.code(at))
        };
        let decoded = instruction::decode(fetch, self.vmcb.is_64_bit());
        let Some((instruction, length)) = decoded else {
            self.count(Exit::Internal);
            if !(self.machine.options.xsavec && self.xsavec()) {
                self.vmcb.inject(Exception::InvalidOpcode);
            }
            return;
        };
        let outcome = match instruction {
            // Any ring may run these two.
            Instruction::Vmgexit => {
                self.vmcb.skip(length);
                return self.vmgexit();
            }
            Instruction::Vmmcall => return self.raise_vc(svm::EXIT_VMMCALL.into()),
            _ if self.vmcb.cpl() != 0 => Err(Exception::GeneralProtection.into()),
            Instruction::Pvalidate => self.pvalidate(),
            Instruction::Rmpadjust => self.rmpadjust(),
            Instruction::Invlpgb => self.invlpgb(),
            Instruction::Tlbsync => {
                self.count(Exit::Internal);
                if core::mem::take(&mut self.flush_requested) {
                    self.flush_all_tlbs();
                }
                Ok(())
            }
        };
        match outcome {
            Ok(()) => self.vmcb.skip(length),
            Err(Fault::Exception(exception)) => self.vmcb.inject(exception),
            Err(Fault::NotValidated) => self.raise_vc(VC_NOT_VALIDATED),
        }
    }

    /// The page that rAX and ECX name, made private if it was not. `None` is FAIL_INPUT.
    fn page_operand(&mut self) -> Result<Option<(u64, Size)>, Fault> {
        let mut address = self.vmcb.get(vmsa::RAX);
        if !self.vmcb.is_64_bit() {
            address &= 0xffff_ffff;
        } else if !matches!(address as i64 >> 47, 0 | -1) {
            return Err(Exception::GeneralProtection.into());
        }
        let size_operand = self.registers.general[RCX] as u32;
        let size = Size::from_bit(size_operand.into());
        if size_operand > 1 || (size == Size::Large && address & (size.bytes() - 1) != 0) {
            return Ok(None);
        }
        let page = self.translate(address);
        let page = page.ok_or(Exception::PageFault { address, code: 0 })?;
        if !page.private {
            // Present, with a reserved bit set.
            return Err(Exception::PageFault { address, code: 9 }.into());
        }
        let gpa = page.gpa & !(PAGE - 1);
        if hostile::is_active() {
            self.before_page_instruction(gpa);
        }
        let is_ram = self.change_memory(|memory| {
            let entry = memory.rmp.entry(gpa);
            if entry.is_some_and(|entry| !entry.is_private()) {
                memory.convert_implicitly(gpa, true);
            }
            entry.is_some()
        });
        if !is_ram {
            self.violation(
                gpa,
                Access::Write,
                "the guest has no memory there to validate",
            );
        }
        Ok(Some((gpa, size)))
    }

    fn end_page_instruction(&mut self, operand: Option<(u64, Size)>) {
        if let Some((gpa, _)) = operand.filter(|_| hostile::is_active()) {
            self.after_page_instruction(gpa);
        }
    }

    fn set_result(&mut self, result: Result<(), Failure>) {
        let code = result.map_or_else(|failure| failure as u64, |()| 0);
        let zero = if code == 0 { ZERO } else { 0 };
        let parity = if code.count_ones() & 1 == 0 {
            PARITY
        } else {
            0
        };
        let flags = self.vmcb.get(vmsa::RFLAGS) & !RESULT_FLAGS;
        self.vmcb.set(vmsa::RFLAGS, flags | zero | parity);
        self.vmcb.set(vmsa::RAX, code);
    }

    fn pvalidate(&mut self) -> Result<(), Fault> {
        self.count(Exit::Pvalidate);
        if self.vmpl != 0 {
            return Err(Exception::GeneralProtection.into());
        }
        let state = self.registers.general[RDX] as u32;
        let operand = self.page_operand()?;
        let changed = match operand {
            Some((gpa, size)) if state <= 1 => self.change_memory(|memory| {
                let changed = memory.rmp.pvalidate(gpa, size, state == 1)?;
                memory.refresh_for_guest(gpa, size);
                if changed && state == 1 {
                    memory.note_validated(gpa, size);
                }
                Ok(changed)
            }),
            _ => Err(Failure::Input),
        };
        self.end_page_instruction(operand);
        self.set_result(changed.map(drop));
        let carry = if changed == Ok(false) { CARRY } else { 0 };
        self.vmcb
            .set(vmsa::RFLAGS, self.vmcb.get(vmsa::RFLAGS) & !CARRY | carry);
        Ok(())
    }

    fn rmpadjust(&mut self) -> Result<(), Fault> {
        self.count(Exit::Rmpadjust);
        let (machine, vmpl, attributes) = (self.machine, self.vmpl, self.registers.general[RDX]);
        let operand = self.page_operand()?;
        let result = match operand {
            Some((gpa, size)) => self.change_memory(|memory| {
                if !memory
                    .rmp
                    .entry(gpa)
                    .is_some_and(|entry| entry.is_validated())
                {
                    return Err(Fault::NotValidated);
                }
                let running = machine.mailboxes().any(|other| other.is_running(gpa));
                let result = memory.rmp.rmpadjust(gpa, size, vmpl, attributes, running);
                Ok(result.map(|()| memory.refresh_for_guest(gpa, size)))
            })?,
            None => Err(Failure::Input),
        };
        self.end_page_instruction(operand);
        self.set_result(result);
        Ok(())
    }

    /// The exit itself flushes this vCPU. The others keep their entries until `TLBSYNC`.
    fn invlpgb(&mut self) -> Result<(), Fault> {
        self.count(Exit::Invlpgb);
        let rax = self.vmcb.get(vmsa::RAX);
        let (ecx, edx) = (
            self.registers.general[RCX] as u32,
            self.registers.general[RDX] as u32,
        );
        if rax & 0xfc0 != 0 || ecx & !(1 << 31) > INVLPGB_MAX || edx >> 28 != 0 {
            return Err(Exception::GeneralProtection.into());
        }
        self.flush_requested = true;
        Ok(())
    }
}
