//! Counts of VMPL0's barriers against speculation. TCG does not speculate, so they change nothing.

use crate::machine::COUNTERS;
use crate::vcpu::Vcpu;
use nestedsgx_snp_model::counters::Speculation::{
    EnclaveRegisters, Ibpbs, ReturnStackEntries, UnrestrictedExits, Verws,
};
use nestedsgx_snp_model::counters::Total;
use nestedsgx_snp_model::vmsa;

pub const MSR_SPEC_CTRL: u32 = 0x48;
pub const MSR_PRED_CMD: u32 = 0x49;
const IBRS_STIBP_SSBD: u64 = 0b111;
const IBPB: u64 = 1;

#[derive(Default)]
pub struct Controls {
    spec_ctrl: u64,
    /// Ring 3's general registers at its last exit, and its RSP, until ring 0 next returns.
    enclave_registers: Option<([u64; 16], u64)>,
}

impl Vcpu {
    /// VMPL0 writes one of the two MSRs. KVM does not intercept them, so there is no #VC.
    pub fn write_speculation_msr(&mut self, msr: u32) {
        let value = self.vmcb.get(vmsa::RAX);
        if msr == MSR_SPEC_CTRL {
            self.controls.spec_ctrl = value;
        } else if value & IBPB != 0 {
            COUNTERS.add_speculation(Ibpbs, 1);
        }
    }

    /// Runs at each exit from VMPL0's ring 3.
    pub fn observe_enclave_exit(&mut self) {
        let is_unrestricted = !self.controls.spec_ctrl & IBRS_STIBP_SSBD != 0;
        COUNTERS.add_speculation(UnrestrictedExits, is_unrestricted.into());
        let rsp = self.vmcb.get(vmsa::RSP);
        self.controls.enclave_registers = Some((self.registers.general, rsp));
    }

    /// Runs before each instruction that `hv-storm` steps. No intercept shows these.
    pub fn observe_step(&mut self) {
        match [0, 1, 2, 3, 4, 5].map(|offset| self.code(offset).unwrap_or(0)) {
            // With an operand in memory: no other form clears the buffers.
            [0x0f, 0x00, modrm @ ..0xc0, ..] if modrm >> 3 & 7 == 5 => {
                COUNTERS.add_speculation(Verws, 1);
            }
            [0x0f, 0xae, 0xe8, ..] => COUNTERS.add(Total::Lfences),
            // A call over an INT3.
            [0xe8, 1, 0, 0, 0, 0xcc] => COUNTERS.add_speculation(ReturnStackEntries, 1),
            [0xc3, ..] => {
                let Some((before, rsp)) = self.controls.enclave_registers.take() else {
                    return;
                };
                // A small number can be the firmware's own.
                let is_left =
                    |&(&now, old): &(&u64, u64)| now >> 32 != 0 && [old, rsp].contains(&now);
                // RAX is in the VMCB, and not among these.
                let left = self
                    .registers
                    .general
                    .iter()
                    .zip(before)
                    .skip(1)
                    .filter(is_left);
                COUNTERS.add_speculation(EnclaveRegisters, left.count() as u64);
            }
            _ => {}
        }
    }
}
