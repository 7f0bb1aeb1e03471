//! The steps by which a session's enclaves pass from the source to the destination. None of them
//! looks at a page, so the pause does not grow with an enclave.

use super::commit::{Role, Stage};
use super::transit::{Inbound, Outbound, RunState};
use super::{Session, Transfer};
use crate::enclave::Enclave;
use crate::error::require;
use crate::keys::{History, quoting_target};
use crate::memory::shootdown::Shootdown;
use crate::memory::tree::Tree;
use crate::platform::{GuestAddress, Platform};
use crate::thread::pkey::ProtectionKeys;
use crate::{Machine, Refusal};
use nestedsgx_abi::protocol::migration::refusal::{
    MIGRATING, MISSING_FEATURE, NOT_AUTHENTIC, WRONG_STATE,
};
use nestedsgx_abi::protocol::migration::{Frozen, FrozenEnclave, Manifest, Token};
use nestedsgx_abi::sgx::{AttributeFlags, ErrorCode, PAGE_SIZE};
use zerocopy::{FromZeros, IntoBytes};

const ENCLAVE: &[u8; 8] = b"enclave ";
const MANIFEST: &[u8; 8] = b"manifest";
const FROZEN: &[u8; 8] = b"frozen  ";
const READY: &[u8; 8] = b"ready   ";
const GO: &[u8; 8] = b"go      ";

const OF_MEMORY: &[Transfer] = &[Transfer::Migration, Transfer::Backup];

/// Enclaves join a session, and roots leave by it, only between its verification and its freeze.
pub(super) fn check_unfrozen(session: &Session) -> Result<(), Refusal> {
    let open = session.commit.stage() == Stage::Verified;
    require(open, Refusal::Migration(WRONG_STATE))
}

impl<P: Platform> Machine<'_, P> {
    pub(super) fn offer(
        self,
        session: &mut Session,
        id: u64,
        output: GuestAddress,
    ) -> Result<(), Refusal> {
        let Machine { platform, monitor } = self;
        session.check_is(OF_MEMORY)?;
        session.commit.expect(Role::Source, Stage::Verified)?;
        let mut enclave = monitor.enclaves.slot(id).write(id)?;
        let position = |id| session.enclaves.iter().position(|&other| other == id);
        let index = match position(id) {
            Some(index) => index,
            None => {
                check_unfrozen(session)?;
                let index = position(0).ok_or(Refusal::NoMemory)?;
                require(
                    enclave.has(AttributeFlags::INIT),
                    Refusal::GeneralProtection,
                )?;
                let free =
                    enclave.outbound.is_none() && !enclave.is_held() && enclave.is_wholly_known();
                require(free, Refusal::Migration(MIGRATING))?;
                enclave.outbound = Some(self.outbound(session, index, &enclave)?);
                // Pages can leave from here on, also if the session is then called off.
                History::lower_floor(&mut enclave.identity, session.hello.policy_number);
                session.enclaves[index] = id;
                index
            }
        };
        let mut manifest = Manifest {
            index: index as u64,
            base: enclave.base,
            size: enclave.size,
            ssa_frame_bytes: enclave.ssa_frame_bytes,
            table_pages: enclave.epcm.tables(platform),
            identity: enclave.identity,
            xsave_layout: monitor.processor.layout(enclave.identity.attributes.xfrm),
            mxcsr_mask: monitor.processor.mxcsr_mask().into(),
            mac: [0; 32],
        };
        manifest.mac = session.secret()?.mac(MANIFEST, &manifest);
        Ok(platform.write_guest(output, manifest.as_bytes())?)
    }

    fn outbound(self, session: &Session, index: usize, of: &Enclave) -> Result<Outbound, Refusal> {
        Ok(Outbound {
            session: session.id,
            secret: session.secret()?.derive(ENCLAVE, index as u64),
            run_state: RunState::Running,
            skips_zero_pages: session.skips_zero_pages,
            last_version: 0,
            copies: Tree::new(
                self.monitor.metadata.take_zeroed(self.platform)?,
                of.size / PAGE_SIZE,
            ),
        })
    }

    pub(super) fn adopt(self, session: &mut Session, input: GuestAddress) -> Result<u64, Refusal> {
        let Machine { platform, monitor } = self;
        session.check_is(OF_MEMORY)?;
        session.commit.expect(Role::Destination, Stage::Verified)?;
        let manifest: Manifest = platform.guest_value(input)?;
        session.secret()?.check(MANIFEST, &manifest)?;
        let index = manifest.index as usize;
        // Even if that enclave is gone: a second one would be a second continuation.
        match *session
            .enclaves
            .get(index)
            .ok_or(Refusal::InvalidParameter)?
        {
            0 => check_unfrozen(session)?,
            adopted => return Ok(adopted),
        }

        let (identity, processor) = (&manifest.identity, &monitor.processor);
        // A key service can write any manifest. This identity's report key would forge every quote.
        let measurable = identity.mrenclave != quoting_target().measurement;
        require(measurable, Refusal::Migration(NOT_AUTHENTIC))?;
        let attributes = &identity.attributes;
        let offered = processor.attributes().flags | AttributeFlags::INIT.bits();
        let alike = processor.accepts_xfrm(attributes.xfrm)
            && processor.layout(attributes.xfrm) == manifest.xsave_layout
            && manifest.mxcsr_mask & !u64::from(processor.mxcsr_mask()) == 0
            && attributes.flags & !offered == 0;
        require(alike, Refusal::Migration(MISSING_FEATURE))?;
        // With the tree of known groups and a view.
        let room = manifest.table_pages.saturating_add(4) <= monitor.metadata.free_frames();
        require(room, Refusal::NoMemory)?;

        let secret = session.secret()?.derive(ENCLAVE, manifest.index);
        let known = monitor.metadata.take_zeroed(platform)?;
        let mut enclave = (self.create(manifest.base, manifest.size, manifest.ssa_frame_bytes))
            .inspect_err(|_| Shootdown::new(platform).retire(&monitor.metadata, known))?;
        enclave.identity = *identity;
        enclave.identity.attributes.flags |= AttributeFlags::INIT.bits();
        if session.transfer == Transfer::Backup {
            History::mark_restored(&mut enclave.identity);
        }
        // The source's word on the floor is worth no more than its policy. Version 1 kept no floor.
        let peer = session.peer;
        History::lower_floor(
            &mut enclave.identity,
            peer.policy_number * u64::from(peer.version != 1),
        );
        enclave.inbound = Some(Inbound {
            secret,
            started: false,
            known_below: 0,
            known: Tree::new(known, enclave.groups()),
        });
        session.enclaves[index] = enclave.id;
        Ok(enclave.id)
    }

    pub(super) fn freeze(self, session: &mut Session, output: GuestAddress) -> Result<(), Refusal> {
        session.check_is(OF_MEMORY)?;
        session.commit.expect(Role::Source, Stage::Verified)?;
        let mut frozen = Frozen::new_zeroed();
        let mut still = true;
        for (index, id) in session.enclaves() {
            let mut enclave = self.monitor.enclaves.slot(id).write(id)?;
            let running = enclave.is_running(self.platform);
            let outbound = enclave
                .outbound
                .as_mut()
                .ok_or(Refusal::Migration(WRONG_STATE))?;
            outbound.run_state = if running {
                RunState::Stopping
            } else {
                RunState::Frozen
            };
            still &= !running;
            let (protection_keys, key_generation) = enclave.keys.to_parts();
            frozen.enclaves[index] = FrozenEnclave {
                pages: enclave.pages,
                protection_keys: protection_keys.into(),
                key_generation,
            };
            frozen.count += 1;
        }
        require(still, ErrorCode::EnclaveAct)?;
        session.commit.freeze()?;
        frozen.mac = session.secret()?.mac(FROZEN, &frozen);
        Ok(self.platform.write_guest(output, frozen.as_bytes())?)
    }

    pub(super) fn prepare(self, session: &mut Session, input: GuestAddress) -> Result<(), Refusal> {
        session.check_is(OF_MEMORY)?;
        session.commit.expect(Role::Destination, Stage::Verified)?;
        let frozen: Frozen = self.platform.guest_value(input)?;
        session.secret()?.check(FROZEN, &frozen)?;
        // A repeat must not wind back enclaves that have run since.
        if session.commit.stage() == Stage::Verified {
            let all = session.enclaves().count() as u64 == frozen.count;
            require(all, Refusal::Migration(WRONG_STATE))?;
            for (index, id) in session.enclaves() {
                let mut enclave = self.monitor.enclaves.slot(id).write(id)?;
                let state = &frozen.enclaves[index];
                enclave.pages = state.pages.min(enclave.size / PAGE_SIZE);
                enclave.keys =
                    ProtectionKeys::from_parts(state.protection_keys as u16, state.key_generation);
            }
            self.check_has_roots(session)?;
        }
        session.commit.prepare()
    }

    pub(super) fn ready(self, session: &Session, output: GuestAddress) -> Result<(), Refusal> {
        session.check_is(&[Transfer::Migration])?;
        session.commit.ready()?;
        for (_, id) in session.enclaves() {
            self.monitor.enclaves.slot(id).read(id)?;
        }
        let token = session.secret()?.mac(READY, &Token::default());
        Ok(self.platform.write_guest(output, &token)?)
    }

    pub(super) fn commit(
        self,
        session: &mut Session,
        input: GuestAddress,
        output: GuestAddress,
    ) -> Result<(), Refusal> {
        session.check_is(&[Transfer::Migration])?;
        session
            .secret()?
            .check(READY, &self.platform.guest_value::<Token>(input)?)?;
        session.commit.commit()?;
        let token = session.secret()?.mac(GO, &Token::default());
        Ok(self.platform.write_guest(output, &token)?)
    }

    pub(super) fn start(self, session: &mut Session, input: GuestAddress) -> Result<(), Refusal> {
        // In a restore the service's share, which serves this session alone, takes the token's place.
        if session.transfer == Transfer::Migration {
            (session.secret()?).check(GO, &self.platform.guest_value::<Token>(input)?)?;
        }
        session.commit.start()?;
        self.each_remaining_enclave(session, |enclave| {
            if let Some(inbound) = &mut enclave.inbound {
                inbound.started = true;
            }
        });
        Ok(())
    }

    /// This is the only way in which a source's enclave runs again.
    pub(super) fn close(self, session: &Session) {
        if session.commit.role() == Role::Source && session.commit.owns_enclaves() {
            self.each_remaining_enclave(session, |enclave| {
                if let Some(Outbound { copies, .. }) = enclave.outbound.take() {
                    let mut shootdown = Shootdown::new(self.platform);
                    copies.free(self.platform, &self.monitor.metadata, &mut shootdown);
                }
            });
        }
    }

    fn each_remaining_enclave(self, session: &Session, action: impl Fn(&mut Enclave)) {
        for (_, id) in session.enclaves() {
            if let Ok(mut enclave) = self.monitor.enclaves.slot(id).write(id) {
                action(&mut enclave);
            }
        }
    }
}
