//! A #GP at VMPL0, which is real unless it is TCG's answer to a compacted `XRSTOR` in an enclave.

use crate::svm::{Exception, RDX};
use crate::vcpu::Vcpu;
use nestedsgx_snp_model::counters::Exit;
use nestedsgx_snp_model::vmsa::{self, BASE};
use nestedsgx_snp_model::xrstor::{self, Fault};

const FS_PREFIX: u8 = 0x64;
const PRESENT: u32 = 1;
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

    fn compacted_xrstor(&mut self) -> Result<(), Fault<Exception>> {
        if self.vmcb.cpl() != 3 || !self.vmcb.is_64_bit() {
            return Err(Fault::Invalid);
        }
        let register = |number| match number {
            0 => self.vmcb.get(vmsa::RAX),
            4 => self.vmcb.get(vmsa::RSP),
            _ => self.registers.general[number],
        };
        let decoded = xrstor::decode(|at| self.code(at), register, self.vmcb.get(vmsa::RIP));
        let (offset, prefix, length) = decoded.ok_or(Fault::Invalid)?;
        let segment = prefix.map(|prefix| {
            if prefix == FS_PREFIX {
                vmsa::FS
            } else {
                vmsa::GS
            }
        });
        let operand =
            offset.wrapping_add(segment.map_or(0, |segment| self.vmcb.get(segment + BASE)));
        if operand % 64 != 0 || operand >> 47 != 0 {
            return Err(Fault::Invalid);
        }
        let wanted = register(RDX) << 32 | register(0) & 0xffff_ffff;
        let read = |at, part: &mut [u8]| {
            (operand + at..).zip(part).try_for_each(|(address, byte)| {
                *byte = self.read_as_user(address)?;
                Ok(())
            })
        };
        self.registers.xsave =
            xrstor::restore(&self.registers.xsave, self.registers.xcr0, wanted, read)?;
        self.vmcb.skip(length);
        Ok(())
    }

    fn read_as_user(&self, address: u64) -> Result<u8, Exception> {
        let fault = |code| Exception::PageFault { address, code };
        let page = self.translate(address).ok_or(fault(USER))?;
        let byte = page.user.then(|| self.read_linear(address)).flatten();
        byte.map(|[byte]| byte).ok_or(fault(PRESENT | USER))
    }
}
