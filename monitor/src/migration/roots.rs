//! The steps in which a session's destination gets the roots that it lacks.

use super::Session;
use super::commit::{Role, Stage};
use super::handover::check_unfrozen;
use crate::error::require;
use crate::keys::{Incoming, is_as_strong};
use crate::platform::{GuestAddress, Platform};
use crate::{Machine, Refusal};
use nestedsgx_abi::protocol::fleet::refusal::OTHER_ROOTS;

const SEAL_KEYS: &[u8; 8] = b"sealkeys";

impl<P: Platform> Machine<'_, P> {
    pub(super) fn give_roots(self, session: &Session, to: GuestAddress) -> Result<u64, Refusal> {
        session.commit.expect(Role::Source, Stage::Verified)?;
        check_unfrozen(session)?;
        let key = session.secret()?.derive(SEAL_KEYS, 0);
        self.monitor.keys.give_roots(self.platform, key.bytes(), to)
    }

    pub(super) fn take_roots(
        self,
        session: &mut Session,
        buffer: (GuestAddress, u64),
        join: u64,
    ) -> Result<u64, Refusal> {
        session.commit.expect(Role::Destination, Stage::Verified)?;
        let key = session.secret()?.derive(SEAL_KEYS, 0);
        let incoming = Incoming {
            buffer,
            key: key.bytes(),
            is_v1: session.peer.version == 1,
            policy: session.peer.policy_number,
            limit: session.peer_reaches,
            join,
        };
        let (size, current) = self
            .monitor
            .keys
            .take_roots(self.platform, &incoming, &|| self.is_idle())?;
        if size == 0 {
            (session.root, session.has_roots) = (current, true);
        }
        Ok(size)
    }

    /// Refuses to take in enclaves that would find other keys here, or seal under a weaker root. Once
    /// they exist and the roots are in use, no record can undo this.
    pub(super) fn check_has_roots(self, session: &Session) -> Result<(), Refusal> {
        require(session.has_roots, Refusal::Migration(OTHER_ROOTS))?;
        let current = self.monitor.keys.use_roots()?;
        let still = current.fleet == session.root.fleet && is_as_strong(&current, &session.root);
        require(still, Refusal::Migration(OTHER_ROOTS))
    }
}
