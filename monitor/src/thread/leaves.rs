//! `ENCLU` inside an enclave: the choice of leaf, its operands, `EREPORT` and `EGETKEY`.

use super::{Stop, Thread, rflags};
use crate::Machine;
use crate::enclave::Enclave;
use crate::error::{Fault, is_zero, require};
use crate::keys::KeyError;
use crate::memory::access::{Access, Target};
use crate::memory::is_canonical;
use crate::platform::{Platform, PrivateAddress};
use nestedsgx_abi::protocol::vector;
use nestedsgx_abi::sgx::{ErrorCode, KeyRequest, Registers, TargetInfo, enclu, pkey, protection};
use zerocopy::IntoBytes;

/// What a leaf that did not fault reports in RAX and ZF.
pub(super) type Outcome = Result<(), ErrorCode>;

impl From<KeyError> for Stop {
    fn from(error: KeyError) -> Self {
        match error {
            // The leaf runs again after `ERESUME`.
            KeyError::Unavailable => Self::Interrupt,
            _ => Fault::GP.into(),
        }
    }
}

/// The first check of every operand.
pub(super) fn check_address(enclave: &Enclave, address: u64, alignment: u64) -> Result<(), Fault> {
    require(
        address % alignment == 0 && enclave.contains(address),
        Fault::GP,
    )
}

impl<P: Platform> Thread<'_, P> {
    #[inline(always)]
    pub(super) fn enclu(&mut self, length: u64) -> Result<(), Stop> {
        let Registers { rax, rbx, .. } = self.context.registers;
        match rax as u32 {
            enclu::EEXIT if is_canonical(rbx) => Err(Stop::Eexit),
            leaf => self.leaf_that_returns(leaf, length),
        }
    }

    #[inline(never)]
    fn leaf_that_returns(&mut self, leaf: u32, length: u64) -> Result<(), Stop> {
        let (platform, slot) = (self.machine.platform, self.slot);
        let outcome = match leaf {
            enclu::EREPORT => platform.with_secrets(|| self.ereport()).map(|()| None)?,
            enclu::EGETKEY => Some(platform.with_secrets(|| self.egetkey())?),
            enclu::EACCEPT => Some(self.eaccept(&mut slot.lock())?),
            enclu::EACCEPTCOPY => {
                Some(platform.with_secrets(|| self.eacceptcopy(&mut slot.lock()))?)
            }
            enclu::EMODPE => self.emodpe(&mut slot.lock()).map(|()| None)?,
            enclu::EDECCSSA => self.edeccssa(&slot.share()).map(|()| None)?,
            pkey::ENABLE..=pkey::MPROTECT | protection::SET => {
                let mut enclave = slot.lock();
                // These leaves may look at any page. After a migration they wait for the EPCM.
                require(enclave.is_wholly_known(), Stop::Interrupt)?;
                let result = match leaf {
                    protection::SET => self.set_protection(&mut enclave),
                    _ => self.protection_key(&mut enclave, leaf),
                };
                self.context.registers.rax = result.unwrap_or_else(|error| -error as u64);
                None
            }
            _ => return Err(Fault::GP.into()),
        };

        let registers = &mut self.context.registers;
        registers.rip += length;
        registers.rflags &= !rflags::RF;
        if let Some(outcome) = outcome {
            registers.rax = outcome.err().map_or(0, |code| code as u64);
            registers.rflags &= !rflags::STATUS;
            registers.rflags |= outcome.map_or(rflags::ZF, |()| 0);
        }
        let stepped = self.opted_in && self.is_stepping();
        require(!stepped, Fault::plain(vector::DB).into())
    }

    /// An operand that must be aligned and inside the enclave. The EPCM has yet to judge it.
    pub(super) fn target(
        &self,
        enclave: &Enclave,
        address: u64,
        alignment: u64,
        access: Access,
    ) -> Result<Target, Fault> {
        check_address(enclave, address, alignment)?;
        Target::mapped(
            self.machine.platform,
            enclave,
            Some(self.view),
            address,
            access,
        )
    }

    /// An operand that the thread could read or write itself. None is larger than its alignment,
    /// so none crosses a page.
    pub(super) fn operand(
        &self,
        enclave: &Enclave,
        address: u64,
        alignment: u64,
        access: Access,
    ) -> Result<PrivateAddress, Fault> {
        let target = self.target(enclave, address, alignment, access)?;
        target.unlocked(self.context.pkru)?.permitted()?.resident()
    }

    // Keys may need the AMD-SP, so these two leaves let go of the enclave while they derive, and
    // look their output up again afterwards.

    fn ereport(&self) -> Result<(), Stop> {
        let Machine { platform, monitor } = self.machine;
        let Registers { rbx, rcx, rdx, .. } = self.context.registers;
        let output = |enclave: &Enclave| self.operand(enclave, rdx, 512, Access::Write);
        let enclave = self.slot.share();
        let target: TargetInfo = platform.value(self.operand(&enclave, rbx, 512, Access::Read)?);
        let reserved: [&[u8]; 3] = [&target.reserved1, &target.reserved2, &target.reserved3];
        require(reserved.into_iter().all(is_zero), Fault::GP)?;
        let data: [u8; 64] = platform.value(self.operand(&enclave, rcx, 128, Access::Read)?);
        output(&enclave)?;
        let identity = monitor.keys.identity_now(enclave.identity);
        drop(enclave);

        let report = monitor.keys.ereport(platform, &identity, &target, &data)?;
        let enclave = self.slot.share();
        platform.write(output(&enclave)?, report.as_bytes());
        Ok(())
    }

    fn egetkey(&self) -> Result<Outcome, Stop> {
        let Machine { platform, monitor } = self.machine;
        let Registers { rbx, rcx, .. } = self.context.registers;
        let output = |enclave: &Enclave| self.operand(enclave, rcx, 16, Access::Write);
        let enclave = self.slot.share();
        let request: KeyRequest = platform.value(self.operand(&enclave, rbx, 512, Access::Read)?);
        output(&enclave)?;
        let identity = enclave.identity;
        drop(enclave);

        let key = match monitor.keys.egetkey(platform, &identity, &request) {
            Err(KeyError::Sgx(code)) => return Ok(Err(code)),
            other => other?,
        };
        let enclave = self.slot.share();
        platform.write(output(&enclave)?, key.as_slice());
        Ok(Ok(()))
    }
}
