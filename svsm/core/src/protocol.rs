//! The SVSM core protocol.

use crate::guest::{Call, Guest};
use crate::machine::Machine;
use nestedsgx_abi::snp::PAGE;
use nestedsgx_abi::snp::svsm::{CORE_PROTOCOL, CORE_VERSION, call, status};

/// The bits that must be zero in a request to configure vTOM. A query has bit 0 alone.
const VTOM_RESERVED: u64 = 0xfe1;

impl Guest<'_> {
    /// Answers a call of the core protocol from vCPU `index`. `others` lists the firmware's other
    /// protocols, each with its latest version.
    pub fn core_call(
        &self,
        machine: &impl Machine,
        index: usize,
        others: &[(u32, u32)],
        call: &mut Call,
    ) -> u32 {
        let result = match call.number {
            call::REMAP_CA => self.remap_calling_area(machine, index, call.rcx),
            call::PVALIDATE => self.pvalidate(machine, call.rcx),
            call::CREATE_VCPU => self.create_vcpu(machine, call.rcx, call.rdx, call.r8 as u32),
            call::DELETE_VCPU => self.delete_vcpu(machine, call.rcx),
            // All the firmware's memory is reserved at launch: it takes none and returns none.
            call::DEPOSIT_MEM => Err(status::INVALID_REQUEST),
            call::WITHDRAW_MEM => self.return_no_memory(machine, call.rcx),
            call::QUERY_PROTOCOL => {
                call.rcx = versions(others, (call.rcx >> 32) as u32, call.rcx as u32);
                Ok(())
            }
            // A query learns that vTOM cannot be configured.
            call::CONFIGURE_VTOM if call.rcx == 1 => {
                call.rcx = 0;
                Ok(())
            }
            call::CONFIGURE_VTOM if call.rcx & VTOM_RESERVED != 0 => Err(status::INVALID_PARAMETER),
            call::CONFIGURE_VTOM => Err(status::INVALID_REQUEST),
            _ => Err(status::UNSUPPORTED_CALL),
        };
        result.err().unwrap_or(status::SUCCESS)
    }

    fn return_no_memory(&self, machine: &impl Machine, list: u64) -> Result<(), u32> {
        // The list must have room for one entry.
        if list % 8 != 0 || list % PAGE == PAGE - 8 {
            return Err(status::INVALID_PARAMETER);
        }
        self.write(machine, list, &0u16.to_le_bytes())
            .or(Err(status::INVALID_ADDRESS))
    }
}

/// The latest version above the earliest, or 0 if `wanted` is not among them. Each protocol is served
/// in one version, so that a driver of another release is refused at once.
fn versions(others: &[(u32, u32)], protocol: u32, wanted: u32) -> u64 {
    let mut all = others.iter().chain(&[(CORE_PROTOCOL, CORE_VERSION)]);
    match all.any(|&served| served == (protocol, wanted)) {
        true => (u64::from(wanted) << 32) | u64::from(wanted),
        false => 0,
    }
}
