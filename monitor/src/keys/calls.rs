//! The guest's calls for quotes and the policy. [`call`] describes each.

use core::sync::atomic::Ordering;

use nestedsgx_abi::protocol::keys::{call, policy_refusal};
use nestedsgx_abi::sgx::Report;
use nestedsgx_attest_core::policy::Permissions;
use nestedsgx_attest_core::{policy::MAX_SIZE as MAX_POLICY, quote::MAX_SIZE as MAX_QUOTE};
use zerocopy::{FromZeros, IntoBytes};

use super::{CpuSvn, Keys, policy, quote};
use crate::error::require;
use crate::platform::GuestAddress;
use crate::{Arguments, Platform, Refusal};

impl Keys {
    /// Answers a call for quotes or the policy.
    pub fn call<P: Platform>(
        &self,
        platform: &P,
        number: u32,
        args: &mut Arguments,
    ) -> Result<(), Refusal> {
        let buffer = GuestAddress(args.rcx);
        match number {
            call::QUOTING_TARGET => Ok(platform.write_guest(buffer, quote::target().as_bytes())?),
            call::QUOTE => {
                let report: Report = platform.guest_value(GuestAddress(args.r8))?;
                let mut out = <[u8; MAX_QUOTE]>::new_box_zeroed().or(Err(Refusal::NoMemory))?;
                let size = self.quote(platform, &report, &mut out)?;
                deliver(platform, &out[..size], args)
            }
            call::LOAD_POLICY => self.load_policy(platform, args),
            call::READ_POLICY => {
                let policy = self.policy.lock();
                let bytes = policy
                    .as_ref()
                    .map_or(&[][..], |policy| policy.signed.bytes());
                deliver(platform, bytes, args)
            }
            call::CPUSVN => {
                let current = CpuSvn(self.roots()?.0.cpusvn);
                let latest = CpuSvn::new(&self.launch(platform)?.latest.cpusvn.0, current.label());
                Ok(platform.write_guest(buffer, [current.0, latest.0].as_bytes())?)
            }
            call::ENROLMENT => {
                Ok(platform.write_guest(buffer, self.attested_enrolment(platform)?.as_bytes())?)
            }
            _ => Err(Refusal::UnsupportedCall),
        }
    }

    fn load_policy<P: Platform>(&self, platform: &P, args: &mut Arguments) -> Result<(), Refusal> {
        let outcome = if args.rdx <= MAX_POLICY as u64 {
            let bytes = <[u8]>::new_box_zeroed_with_elems(args.rdx as usize);
            let mut bytes = bytes.or(Err(Refusal::NoMemory))?;
            platform.read_guest(GuestAddress(args.rcx), &mut bytes)?;
            let owner = &self.launch(platform)?.binding.host_data;
            let mut in_force = self.policy.lock();
            policy::replace(&mut in_force, bytes, owner).map(|summary| {
                let shows = summary.permissions.contains(Permissions::SKIP_ZERO_PAGES);
                self.policy_number.store(summary.number, Ordering::SeqCst);
                self.shows_zero_pages.store(shows, Ordering::SeqCst);
            })
        } else {
            Err(policy_refusal::UNREADABLE)
        };
        args.rcx = outcome.err().unwrap_or(0);
        outcome.or(Err(Refusal::InvalidRequest))
    }
}

/// Writes `bytes` to the buffer in RCX and RDX, and returns their size.
fn deliver(platform: &impl Platform, bytes: &[u8], args: &mut Arguments) -> Result<(), Refusal> {
    let buffer = GuestAddress(core::mem::replace(&mut args.rcx, bytes.len() as u64));
    require(args.rcx <= args.rdx, Refusal::InvalidParameter)?;
    Ok(platform.write_guest(buffer, bytes)?)
}
