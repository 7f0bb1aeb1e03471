//! The step in which the seal keys of a session's enclaves go to the destination.

use super::Session;
use super::commit::{Role, Stage};
use crate::error::require;
use crate::keys::Bequest;
use crate::platform::{GuestAddress, Platform};
use crate::{Machine, Refusal};
use nestedsgx_abi::protocol::keys::EarlierVersions;
use nestedsgx_abi::protocol::migration::refusal::WRONG_STATE;

const SEAL_KEYS: &[u8; 8] = b"sealkeys";

impl<P: Platform> Machine<'_, P> {
    pub(super) fn bequeath(
        self,
        session: &Session,
        input: GuestAddress,
        output: GuestAddress,
    ) -> Result<u64, Refusal> {
        let Machine { platform, monitor } = self;
        session.commit.expect(Role::Source, Stage::Verified)?;
        let earlier: EarlierVersions = platform.guest_value(input)?;
        let earlier = (earlier.cpusvns.get(..earlier.count as usize))
            .filter(|_| earlier.reserved == 0)
            .ok_or(Refusal::InvalidParameter)?;
        let mut bequest = Bequest::new()?;
        for (_, id) in session.enclaves() {
            let identity = monitor.enclaves.slot(id).read(id)?.identity;
            (monitor.keys).bequeath(platform, &identity, earlier, &mut bequest)?;
        }
        let key = session.secret()?.derive(SEAL_KEYS, 0);
        bequest.send(platform, key.bytes(), output)
    }

    pub(super) fn inherit(
        self,
        session: &Session,
        input: GuestAddress,
        size: u64,
    ) -> Result<(), Refusal> {
        session.commit.expect(Role::Destination, Stage::Verified)?;
        // A running enclave's keys must not change under it.
        let in_time = session.commit.stage() < Stage::Committed;
        require(in_time, Refusal::Migration(WRONG_STATE))?;
        let key = session.secret()?.derive(SEAL_KEYS, 0);
        (self.monitor.keys).inherit(self.platform, session.id, key.bytes(), (input, size))
    }
}
