//! `EEXIT` and the asynchronous exit.

use super::pkey::Rights;
use super::xstate::VectorState;
use super::{Stop, Thread, rflags};
use crate::Machine;
use crate::enclave::{Count, Enclave};
use crate::error::Fault;
use crate::platform::Platform;
use nestedsgx_abi::protocol::{Context, Exit, cause, vector};
use nestedsgx_abi::sgx::{PAGE_SIZE, Registers, enclu};
use zerocopy::IntoBytes;

impl<P: Platform> Thread<'_, P> {
    /// Returns the registers that the guest may see, and leaves its vector state in `vectors`.
    pub(super) fn leave(mut self, stop: Stop, vectors: &mut VectorState) -> (Context, Exit) {
        let platform = self.machine.platform;
        let enclave = self.slot.share();
        let only = |cause| Exit {
            cause,
            ..Exit::default()
        };
        let (count, context, exit) = match stop {
            Stop::Eexit => (Count::Eexit, self.eexit(vectors), only(cause::EEXIT)),
            Stop::Interrupt => {
                let context = self.aex(&enclave, None, vectors);
                (Count::Interrupt, context, only(cause::INTERRUPT))
            }
            Stop::Exception(mut fault) => {
                let context = self.aex(&enclave, Some(fault), vectors);
                fault.address -= fault.address % PAGE_SIZE;
                let count = match fault.vector {
                    vector::PF => Count::PageFault,
                    _ => Count::Exception,
                };
                (count, context, fault.exit(cause::EXCEPTION))
            }
        };
        enclave.count(count);
        platform.write(self.tcs_page.frame, self.rights().as_bytes());
        self.ssa.release(platform);
        self.tcs_page.release(platform);
        self.view.count_thread(-1);
        (context, exit)
    }

    fn rights(&self) -> Rights {
        Rights {
            pkru: self.context.pkru,
            generation: self.key_generation,
        }
    }

    /// As on Intel, clearing the registers is the enclave's task.
    fn eexit(&self, vectors: &mut VectorState) -> Context {
        vectors.drop_stale_bytes();
        let (inside, outside) = (&self.context.registers, &self.outside.registers);
        let own_flags = rflags::USER & !rflags::RF | if self.opted_in { rflags::TF } else { 0 };
        Context {
            registers: Registers {
                rip: inside.rbx,
                rcx: outside.rcx,
                rflags: inside.rflags & own_flags | outside.rflags & !own_flags & !rflags::RF,
                ..*inside
            },
            pkru: match self.key_generation {
                0 => self.context.pkru,
                _ => self.outside.pkru,
            },
            ..self.outside
        }
    }

    /// What it returns is made of what came in and of the outside stack pointers, and so of
    /// nothing that was in the enclave's registers.
    fn aex(
        &mut self,
        enclave: &Enclave,
        fault: Option<Fault>,
        vectors: &mut VectorState,
    ) -> Context {
        let Machine { platform, monitor } = self.machine;
        self.context.registers.rflags &= !rflags::TF;
        self.ssa.save_registers(platform, &self.context);
        (self.ssa).save_vectors(
            platform,
            &monitor.processor,
            self.xfrm,
            vectors,
            self.rights(),
        );
        (self.ssa).save_cause(platform, enclave.identity.miscselect, fault);
        // Every way in leaves CSSA below some value of its type.
        self.set_cssa(self.tcs.cssa + 1);

        vectors.synthesize(fault.map(|fault| fault.vector));
        let outside = &self.outside.registers;
        let [rsp, rbp] = self.ssa.outside_stack(platform);
        Context {
            registers: Registers {
                rax: enclu::ERESUME.into(),
                rbx: outside.rbx,
                rcx: outside.rcx,
                rip: outside.rcx,
                rsp,
                rbp,
                rflags: outside.rflags & !(rflags::STATUS | rflags::RF),
                ..Registers::default()
            },
            ..self.outside
        }
    }
}
