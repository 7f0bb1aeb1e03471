//! `EEXIT` and the asynchronous exit.

use super::pkey::Rights;
use super::xstate::VectorState;
use super::{Stop, Thread, rflags};
use crate::Machine;
use crate::enclave::{Count, Enclave};
use crate::error::Fault;
use crate::lease::Leased;
use crate::platform::Platform;
use nestedsgx_abi::protocol::{Context, Exit, cause, vector};
use nestedsgx_abi::sgx::{PAGE_SIZE, Registers, enclu};
use zerocopy::IntoBytes;

impl<P: Platform> Thread<'_, P> {
    /// Leaves in the context and in `vectors` what the guest may see.
    #[inline(always)]
    pub(super) fn leave(
        mut self,
        mut lease: Leased,
        stop: Stop,
        vectors: &mut VectorState,
    ) -> Exit {
        let platform = self.machine.platform;
        let (enclave, state) = lease.parts();
        platform.write(self.tcs_page.frame, self.rights().as_bytes());
        let only = |cause| Exit {
            cause,
            ..Exit::default()
        };
        let exit = match stop {
            Stop::Eexit => {
                self.eexit(vectors);
                state.count(Count::Eexit);
                only(cause::EEXIT)
            }
            Stop::Interrupt => {
                self.aex(enclave, None, vectors);
                state.count(Count::Interrupt);
                only(cause::INTERRUPT)
            }
            Stop::Exception(mut fault) => {
                self.aex(enclave, Some(fault), vectors);
                fault.address -= fault.address % PAGE_SIZE;
                state.count(match fault.vector {
                    vector::PF => Count::PageFault,
                    _ => Count::Exception,
                });
                fault.exit(cause::EXCEPTION)
            }
        };
        self.ssa.release(platform);
        self.tcs_page.release(platform);
        self.counted.release(platform);
        exit
    }

    fn rights(&self) -> Rights {
        Rights {
            pkru: self.context.pkru,
            generation: self.key_generation,
        }
    }

    /// As on Intel, clearing the registers is the enclave's task.
    #[inline(always)]
    fn eexit(&mut self, vectors: &mut VectorState) {
        vectors.drop_stale_bytes();
        let (context, outside) = (&mut *self.context, &self.outside);
        let own_flags = rflags::USER & !rflags::RF | if self.opted_in { rflags::TF } else { 0 };
        let registers = &mut context.registers;
        registers.rip = registers.rbx;
        registers.rcx = outside.aep;
        registers.rflags = registers.rflags & own_flags | outside.rflags & !own_flags & !rflags::RF;
        (context.fs_base, context.gs_base) = (outside.fs_base, outside.gs_base);
        if self.key_generation != 0 {
            context.pkru = outside.pkru;
        }
    }

    /// The context that it leaves is made of what came in and of the outside stack pointers, and
    /// so of nothing that was in the enclave's registers.
    #[inline(never)]
    fn aex(&mut self, enclave: &Enclave, fault: Option<Fault>, vectors: &mut VectorState) {
        let Machine { platform, monitor } = self.machine;
        self.context.registers.rflags &= !rflags::TF;
        self.ssa.save_registers(platform, self.context);
        (self.ssa).save_vectors(
            platform,
            &monitor.processor,
            self.xfrm,
            vectors,
            self.rights(),
        );
        (self.ssa).save_cause(platform, enclave.identity.miscselect, fault);
        // Every way in leaves CSSA below some value of its type.
        self.set_cssa(self.cssa + 1);

        vectors.synthesize(fault.map(|fault| fault.vector));
        let outside = &self.outside;
        let [rsp, rbp] = self.ssa.outside_stack(platform);
        *self.context = Context {
            registers: Registers {
                rax: enclu::ERESUME.into(),
                rbx: outside.tcs,
                rcx: outside.aep,
                rip: outside.aep,
                rsp,
                rbp,
                rflags: outside.rflags & !(rflags::STATUS | rflags::RF),
                ..Registers::default()
            },
            fs_base: outside.fs_base,
            gs_base: outside.gs_base,
            pkru: outside.pkru,
            reserved: self.context.reserved,
        };
    }
}
