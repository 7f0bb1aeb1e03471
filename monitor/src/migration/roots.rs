//! The steps in which a session's destination gets the roots that it lacks.

use super::commit::{Role, Stage};
use super::{Exchange, Session};
use crate::error::require;
use crate::keys::{Incoming, is_as_strong};
use crate::platform::{GuestAddress, Platform};
use crate::{Machine, Refusal};
use nestedsgx_abi::protocol::fleet::refusal::OTHER_ROOTS;

const SEAL_KEYS: &[u8; 8] = b"sealkeys";

impl Session {
    /// Whether it reads a backup or an escrow of format version 1.
    pub(super) fn is_v1(&self) -> bool {
        matches!(self.exchange, Exchange::Done { peer, .. } if peer.version == 1)
    }
}

impl<P: Platform> Machine<'_, P> {
    pub(super) fn give_roots(self, session: &Session, to: GuestAddress) -> Result<u64, Refusal> {
        session.commit.expect(Role::Source, Stage::Verified)?;
        let key = session.secret()?.derive(SEAL_KEYS, 0);
        self.monitor
            .keys
            .give_roots(self.platform, key.bytes(), session.hello.fleet, to)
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
            is_v1: session.is_v1(),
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

    /// Refuses to freeze enclaves that may have keys from a root which the hello did not announce.
    pub(super) fn check_roots_unchanged(self, session: &Session) -> Result<(), Refusal> {
        let unchanged = self.monitor.keys.roots()?.1 == session.hello.fleet;
        require(unchanged, Refusal::Migration(OTHER_ROOTS))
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
