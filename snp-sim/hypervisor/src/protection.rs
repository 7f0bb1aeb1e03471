//! The compacted XSAVE format for ring 3: TCG answers `XRSTOR` with #GP and `XSAVEC` with #UD.

use crate::svm::{Exception, RDX};
use crate::vcpu::Vcpu;
use nestedsgx_snp_model::PAGE;
use nestedsgx_snp_model::counters::Exit;
use nestedsgx_snp_model::vmsa::{self, BASE};
use nestedsgx_snp_model::xrstor::{self, Fault, Opcode};

const FS_PREFIX: u8 = 0x64;
const PRESENT: u32 = 1;
const WRITE: u32 = 2;
const USER: u32 = 4;

impl Vcpu {
    pub fn protection_exit(&mut self, code: u32) {
        self.count(Exit::Internal);
        const EXCEPTION: u64 = 3;
        let delivering = self.vmcb.interrupted_event();
        let fault = match delivering.map(|event| ((event >> 8) & 7, event as u8)) {
            Some((EXCEPTION, 8)) => crate::events::stop!(TripleFault, "triple fault ({self})"),
            Some((EXCEPTION, 0 | 10..=14)) => Exception::DoubleFault,
            Some(_) => Exception::Protection { code },
            None => match self.compacted_xrstor() {
                Ok(()) => return,
                Err(Fault::Invalid) => Exception::Protection { code },
                Err(Fault::Memory(fault)) => fault,
            },
        };
        self.vmcb.inject(fault);
    }

    fn register(&self, number: usize) -> u64 {
        match number {
            0 => self.vmcb.get(vmsa::RAX),
            4 => self.vmcb.get(vmsa::RSP),
            _ => self.registers.general[number],
        }
    }

    /// If ring 3 is at this instruction: its operand, its components and its length.
    fn state_instruction(&self, opcode: Opcode) -> Option<(u64, u64, u64)> {
        if self.vmcb.cpl() != 3 || !self.vmcb.is_64_bit() {
            return None;
        }
        let rip = self.vmcb.get(vmsa::RIP);
        let (offset, prefix, length) =
            xrstor::decode(opcode, |at| self.code(at), |n| self.register(n), rip)?;
        let segment = prefix.map(|prefix| {
            if prefix == FS_PREFIX {
                vmsa::FS
            } else {
                vmsa::GS
            }
        });
        let operand =
            offset.wrapping_add(segment.map_or(0, |segment| self.vmcb.get(segment + BASE)));
        let wanted = self.register(RDX) << 32 | self.register(0) & 0xffff_ffff;
        Some((operand, wanted & self.registers.xcr0, length))
    }

    fn compacted_xrstor(&mut self) -> Result<(), Fault<Exception>> {
        let decoded = self.state_instruction(xrstor::XRSTOR);
        let (operand, wanted, length) = decoded
            .filter(|&(operand, ..)| is_usable(operand))
            .ok_or(Fault::Invalid)?;
        let read = |at, part: &mut [u8]| {
            self.check_user_access(operand + at, part.len(), USER)?;
            self.read_linear_into(operand + at, part)
                .ok_or(Exception::GeneralProtection)
        };
        self.registers.xsave =
            xrstor::restore(&self.registers.xsave, self.registers.xcr0, wanted, read)?;
        self.vmcb.skip(length);
        Ok(())
    }

    /// Runs ring 3's `XSAVEC`, or raises its fault. Returns false for any other instruction.
    pub fn xsavec(&mut self) -> bool {
        let Some((operand, wanted, length)) = self.state_instruction(xrstor::XSAVEC) else {
            return false;
        };
        let write = |at, part: &[u8]| {
            if !is_usable(operand) {
                return Err(Exception::GeneralProtection);
            }
            self.check_user_access(operand + at, part.len(), USER | WRITE)?;
            self.write_linear(operand + at, part)
                .ok_or(Exception::GeneralProtection)
        };
        match xrstor::save(&self.registers.xsave, wanted, write) {
            Ok(()) => self.vmcb.skip(length),
            Err(fault) => self.vmcb.inject(fault),
        }
        true
    }

    /// The range is shorter than a page.
    fn check_user_access(&self, start: u64, size: usize, access: u32) -> Result<(), Exception> {
        for address in [start, start.max((start + size as u64 - 1) & !(PAGE - 1))] {
            let fault = |code| Exception::PageFault { address, code };
            let page = self.translate(address).ok_or(fault(access))?;
            if !page.user || (access & WRITE != 0 && !page.writable) {
                return Err(fault(PRESENT | access));
            }
        }
        Ok(())
    }
}

fn is_usable(operand: u64) -> bool {
    operand % 64 == 0 && operand >> 47 == 0
}
