//! Moving enclaves between machines. docs/design/migration-protocol.md gives the protocol and its
//! argument.

mod authenticate;
pub mod commit;
mod describe;
mod export;
mod handover;
mod handshake;
mod roots;
pub(crate) mod secret;
mod share;
pub(crate) mod transit;

use crate::error::require;
use crate::keys::KeyVersion;
use crate::platform::{Arguments, GuestAddress, Platform};
use crate::{Machine, Refusal};
use commit::{Commit, Role, Stage};
use core::sync::atomic::{AtomicU64, Ordering};
use nestedsgx_abi::protocol::fleet::RootInfo;
use nestedsgx_abi::protocol::migration::refusal::{MIGRATING, WRONG_STATE};
use nestedsgx_abi::protocol::migration::{Hello, MAX_ENCLAVES, MAX_SESSIONS, call};
use p384::SecretKey;
use secret::Secret;
use spin::Mutex;

/// Its lock is taken before any enclave's.
pub(crate) struct Session {
    id: u64,
    transfer: Transfer,
    commit: Commit,
    hello: Hello,
    /// The secret half of the hello's key.
    key: SecretKey,
    /// The hello that `ATTEST` read, or zeros.
    peer: Hello,
    /// It is there once the hellos are known. Nothing is made or believed with it until the peer is
    /// verified, and the service's share is in it.
    secret: Option<Secret>,
    /// Whether the peer has passed `VERIFY`, or the service stands in for it.
    admitted: bool,
    service: Option<share::Service>,
    /// Whether the source's policy lets zero pages be left out.
    skips_zero_pages: bool,
    /// The current root, as of the hello or of the last `TAKE_ROOTS` that found nothing new.
    root: RootInfo,
    /// Whether this machine then had all of the peer's roots.
    has_roots: bool,
    /// What the peer's report shows that it reaches, or what this launch does if there is none.
    peer_reaches: KeyVersion,
    /// By index, and 0 where there is none.
    enclaves: [u64; MAX_ENCLAVES],
}

/// What a session sends or takes in. [`Commit`] has the direction.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Transfer {
    Migration,
    Backup,
    /// The fleet's roots alone.
    Escrow,
}

impl Session {
    fn secret(&self) -> Result<&Secret, Refusal> {
        let secret = self
            .secret
            .as_ref()
            .filter(|_| self.commit.stage() > Stage::Opened);
        secret.ok_or(Refusal::Migration(WRONG_STATE))
    }

    /// The only way past `Stage::Opened`.
    fn advance_if_admitted(&mut self) {
        if self.admitted && self.service.is_none_or(|service| service.has_share) {
            self.commit.verified();
        }
    }

    /// Refuses a step that the kind of transfer does not have.
    fn check_is(&self, transfers: &[Transfer]) -> Result<(), Refusal> {
        require(
            transfers.contains(&self.transfer),
            Refusal::Migration(WRONG_STATE),
        )
    }

    /// Each one's index and number.
    fn enclaves(&self) -> impl Iterator<Item = (usize, u64)> {
        self.enclaves
            .into_iter()
            .enumerate()
            .filter(|&(_, id)| id != 0)
    }
}

#[derive(Default)]
pub(crate) struct Sessions {
    slots: [Mutex<Option<Session>>; MAX_SESSIONS],
    opened: AtomicU64,
    /// Held while a session is opened or the policy replaced, and taken before any other lock.
    admission: Mutex<()>,
}

impl Sessions {
    /// Runs `action` while there is no session. A peer that one policy admitted must not be served
    /// under the next, which quotes would then name.
    pub fn while_none<T>(&self, action: impl FnOnce() -> Result<T, Refusal>) -> Result<T, Refusal> {
        let _admission = self.admission.lock();
        let none = self.slots.iter().all(|slot| slot.lock().is_none());
        require(none, Refusal::Migration(MIGRATING))?;
        action()
    }

    /// Runs `action` while no session opens, and tells it whether a source has yet to freeze. Until then
    /// its enclaves could get keys from a later root, and send them to a peer that is below that.
    pub fn while_none_opens<T>(&self, action: impl FnOnce(bool) -> T) -> T {
        let _admission = self.admission.lock();
        let sends =
            |it: &Session| it.commit.role() == Role::Source && it.commit.stage() < Stage::Frozen;
        action((self.slots.iter()).any(|slot| slot.lock().as_ref().is_some_and(sends)))
    }

    fn insert(&self, session: Session) -> Result<u64, Refusal> {
        let (mut slot, index) = (self.slots.iter().map(Mutex::lock).zip(0..))
            .find(|(slot, _)| slot.is_none())
            .ok_or(Refusal::NoMemory)?;
        let serial = self.opened.fetch_add(1, Ordering::Relaxed) + 1;
        let session = slot.insert(session);
        session.id = serial * MAX_SESSIONS as u64 + index;
        Ok(session.id)
    }
}

impl<P: Platform> Machine<'_, P> {
    pub(crate) fn migration_call(
        self,
        number: u32,
        arguments: &mut Arguments,
    ) -> Result<(), Refusal> {
        let Arguments { rcx, rdx, r8, r9 } = *arguments;
        arguments.rcx = 0;
        arguments.rcx = match number {
            call::OPEN => self.open(rcx, GuestAddress(r8))?,
            call::EXPORT => return self.export(rcx, GuestAddress(rdx), r8, &mut arguments.rcx),
            call::AUTHENTICATE => self.authenticate(rcx, GuestAddress(rdx), r8).map(|()| 0)?,
            call::CHANGES => self.changes(rcx, rdx, GuestAddress(r8)).map(|()| 0)?,
            call::DESCRIBE => self.describe(rcx, rdx, GuestAddress(r8)).map(|()| 0)?,
            call::LEARN => self.learn(rcx, GuestAddress(rdx))?.into(),
            _ => self.session_call(number, rcx, [rdx, r8, r9])?,
        };
        Ok(())
    }

    fn session_call(self, number: u32, id: u64, [rdx, r8, r9]: [u64; 3]) -> Result<u64, Refusal> {
        let known = matches!(
            number,
            call::OPEN..=call::STATE | call::GIVE_ROOTS..=call::ARCHIVE_KEY
        );
        require(known, Refusal::UnsupportedCall)?;
        let mut slot = self.monitor.sessions.slots[id as usize % MAX_SESSIONS].lock();
        let session = (slot.as_mut().filter(|session| session.id == id))
            .ok_or(Refusal::Migration(WRONG_STATE))?;
        let (input, output) = (GuestAddress(rdx), GuestAddress(r8));
        match number {
            call::ATTEST => self.attest(session, input, output)?,
            call::VERIFY => self.verify(session, input, r8)?,
            call::REQUEST_SHARE => self.request_share(session, output)?,
            call::UNLOCK => self.unlock(session, input)?,
            call::ARCHIVE_KEY => self.archive_key(session, output)?,
            call::OFFER => self.offer(session, rdx, output)?,
            call::ADOPT => return self.adopt(session, input),
            call::GIVE_ROOTS => return self.give_roots(session, input),
            call::TAKE_ROOTS => return self.take_roots(session, (input, r8), r9),
            call::FREEZE => self.freeze(session, output)?,
            call::PREPARE => self.prepare(session, input)?,
            call::READY => self.ready(session, output)?,
            call::COMMIT => self.commit(session, input, output)?,
            call::START => self.start(session, input)?,
            call::CLOSE => {
                self.close(session);
                *slot = None;
            }
            _ => return Ok(session.commit.stage() as u64),
        }
        Ok(0)
    }
}
