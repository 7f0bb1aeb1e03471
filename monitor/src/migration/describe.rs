//! The frozen EPCM, which moves a group of pages at a time and after the pause.

use super::transit::RunState;
use crate::error::require;
use crate::memory::epcm::Page;
use crate::platform::{GuestAddress, Platform};
use crate::{Machine, Refusal};
use core::ops::ControlFlow;
use nestedsgx_abi::protocol::migration::refusal::WRONG_STATE;
use nestedsgx_abi::protocol::migration::{Description, GROUP};
use zerocopy::{FromZeros, IntoBytes};

const DESCRIPTION: &[u8; 8] = b"describe";

impl<P: Platform> Machine<'_, P> {
    pub(super) fn describe(self, id: u64, from: u64, output: GuestAddress) -> Result<(), Refusal> {
        let platform = self.platform;
        let enclave = self.monitor.enclaves.slot(id).read(id)?;
        let outbound = (enclave.outbound.as_ref())
            .filter(|outbound| outbound.run_state == RunState::Frozen)
            .ok_or(Refusal::Migration(WRONG_STATE))?;
        require(from < enclave.groups(), Refusal::InvalidParameter)?;

        let first = |number: u64, _, _| ControlFlow::Break(number / GROUP);
        let group = enclave.epcm.scan(platform, from * GROUP..u64::MAX, first);
        let group = group.unwrap_or(enclave.groups() - 1);
        let mut description = Description {
            from,
            group,
            ..Description::new_zeroed()
        };
        let pages = group * GROUP..(group + 1) * GROUP;
        enclave.epcm.for_each(platform, pages, |number, at, word| {
            description.pages[(number % GROUP) as usize] =
                Page::from_word(number, at, word).describe(enclave.copy_of(platform, number));
        });
        description.mac = outbound.secret.mac(DESCRIPTION, &description);
        Ok(platform.write_guest(output, description.as_bytes())?)
    }

    /// Returns whether the group was new. A known one is left alone, since the enclave may have
    /// changed it: learning it again would bring old pages back.
    pub(super) fn learn(self, id: u64, input: GuestAddress) -> Result<bool, Refusal> {
        let (platform, pool) = (self.platform, &self.monitor.metadata);
        let description: Description = platform.guest_value(input)?;
        let Description { from, group, .. } = description;
        let mut enclave = self.monitor.enclaves.slot(id).write(id)?;
        let (epcm, groups) = (enclave.epcm, enclave.groups());
        let inbound = enclave
            .inbound
            .as_mut()
            .ok_or(Refusal::Migration(WRONG_STATE))?;
        inbound.secret.check(DESCRIPTION, &description)?;
        require(from <= group && group < groups, Refusal::InvalidParameter)?;

        // `from` is the group that was asked for, and is empty unless it is `group`.
        let marks = [
            inbound.known.reach(platform, pool, from)?,
            inbound.known.reach(platform, pool, group)?,
        ];
        let new = !inbound.knows(platform, group);
        if new {
            // The group's words share one table, so only the first `reach` can run out.
            for (number, &word) in (group * GROUP..).zip(&description.pages) {
                if word != 0 {
                    let at = epcm.reach(platform, pool, number)?;
                    Page::described(number, at, word).store(platform);
                }
            }
        }
        for mark in marks {
            platform.store(mark, 1);
        }
        if from <= inbound.known_below {
            inbound.known_below = inbound.known_below.max(group);
        }
        while inbound.knows(platform, inbound.known_below) {
            inbound.known_below += 1;
        }
        Ok(new)
    }
}
