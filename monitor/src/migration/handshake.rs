//! Two monitors attest each other, with fresh SNP reports that bind an exchange of keys. For a backup
//! or an escrow there is no exchange, and the key service's share is the whole secret.

use super::commit::{Commit, Role};
use super::secret::Secret;
use super::share::Service;
use super::{Session, Transfer};
use crate::error::require;
use crate::keys::{CpuSvn, KeyVersion, random_key};
use crate::platform::{GuestAddress, Platform};
use crate::{Machine, Refusal};
use nestedsgx_abi::protocol::migration::feature::NEEDS_SHARE;
use nestedsgx_abi::protocol::migration::refusal::{
    NOT_AUTHENTIC, NOT_PERMITTED, OLDER_POLICY, OTHER_VERSION, PEER_CPUSVN, PEER_ROOT,
    SHARE_ON_ONE_SIDE, WRONG_STATE,
};
use nestedsgx_abi::protocol::migration::{Hello, MAX_CERTIFICATES, MAX_ENCLAVES, VERSION, role};
use nestedsgx_abi::snp_report::AttestationReport;
use nestedsgx_attest_core::key_service::{permission_for, point, sender_for};
use nestedsgx_attest_core::policy::Permissions;
use nestedsgx_attest_core::product::Product;
use nestedsgx_attest_core::report_data::Purpose;
use nestedsgx_attest_core::verify::admit_peer;
use p384::PublicKey;
use zerocopy::{FromZeros, IntoBytes};

fn meaning(role: u32) -> Option<(Transfer, Role)> {
    Some(match role {
        role::SOURCE => (Transfer::Migration, Role::Source),
        role::DESTINATION => (Transfer::Migration, Role::Destination),
        role::BACKUP => (Transfer::Backup, Role::Source),
        role::RESTORE => (Transfer::Backup, Role::Destination),
        role::ESCROW => (Transfer::Escrow, Role::Source),
        role::RECOVER => (Transfer::Escrow, Role::Destination),
        _ => return None,
    })
}

/// The `REPORT_DATA` of the side that sent `speaker`. It has its own hello first, so one side's
/// report cannot stand for the other's.
fn binding(speaker: &Hello, other: &Hello) -> [u8; 64] {
    Purpose::Migration.report_data([*speaker, *other].as_bytes())
}

/// Holds no secret until the share is in it. A changed hello gives other keys.
fn stored_under(sender: &Hello) -> Secret {
    Secret::new(sender.as_bytes(), &[])
}

fn exchange(session: &Session, peer: &Hello) -> Result<Secret, Refusal> {
    let is_stored_v1 = peer.version == 1 && session.transfer != Transfer::Migration;
    require(
        peer.version == VERSION || is_stored_v1,
        Refusal::Migration(OTHER_VERSION),
    )?;
    let hellos @ [source, destination] = match session.commit.role() {
        Role::Source => [session.hello, *peer],
        Role::Destination => [*peer, session.hello],
    };
    let opposite = sender_for(destination.role) == Some(source.role);
    require(opposite, Refusal::Migration(WRONG_STATE))?;
    // Else an enclave could reach, in two hops, where the newer policy forbids.
    let current = destination.policy_number >= source.policy_number;
    require(current, Refusal::Migration(OLDER_POLICY))?;
    let agreed = (source.features() ^ destination.features()) & NEEDS_SHARE == 0;
    require(agreed, Refusal::Migration(SHARE_ON_ONE_SIDE))?;
    if session.transfer != Transfer::Migration {
        // Its keys must not rest under a weaker root. This says so before the release is used.
        let too_new = is_stored_v1
            && CpuSvn::new(&source.fleet, [0; 4]).is_beyond(CpuSvn(session.root.cpusvn));
        return require(!too_new, Refusal::Migration(PEER_CPUSVN)).map(|()| stored_under(&source));
    }
    let public =
        PublicKey::from_sec1_bytes(&peer.key).or(Err(Refusal::Migration(NOT_AUTHENTIC)))?;
    let shared = p384::ecdh::diffie_hellman(session.key.to_nonzero_scalar(), public.as_affine());
    Ok(Secret::new(hellos.as_bytes(), shared.raw_secret_bytes()))
}

impl<P: Platform> Machine<'_, P> {
    pub(super) fn open(self, role: u64, output: GuestAddress) -> Result<u64, Refusal> {
        let role = u32::try_from(role).or(Err(Refusal::InvalidParameter))?;
        let ((transfer, direction), needed) =
            (meaning(role).zip(permission_for(role))).ok_or(Refusal::InvalidParameter)?;
        // The policy cannot change from here until the session ends.
        let _admission = self.monitor.sessions.admission.lock();
        let summary = self.monitor.keys.policy_summary();
        let has_peer = transfer == Transfer::Migration;
        let permitted =
            summary.permissions.contains(needed) && (has_peer || summary.key_service.is_some());
        require(permitted, Refusal::Migration(NOT_PERMITTED))?;

        let (key, (root, fleet)) = (random_key(self.platform)?, self.monitor.keys.roots()?);
        let peer_reaches = self.monitor.keys.launch(self.platform)?.latest;
        let hello = Hello {
            version: VERSION,
            role,
            policy_number: summary.number,
            key: point(&key.public_key()),
            fleet,
            reserved: [summary.key_service.map_or(0, |_| NEEDS_SHARE), 0, 0],
        };
        self.platform.write_guest(output, hello.as_bytes())?;
        let is_stored = !has_peer && direction == Role::Source;
        self.monitor.sessions.insert(Session {
            id: 0,
            transfer,
            commit: Commit::new(direction),
            hello,
            key,
            peer: Hello::new_zeroed(),
            secret: is_stored.then(|| stored_under(&hello)),
            admitted: !has_peer,
            service: summary.key_service.map(|key| Service {
                key,
                has_share: false,
            }),
            skips_zero_pages: summary.permissions.contains(Permissions::SKIP_ZERO_PAGES),
            root,
            has_roots: false,
            peer_reaches,
            enclaves: [0; MAX_ENCLAVES],
        })
    }

    pub(super) fn attest(
        self,
        session: &mut Session,
        input: GuestAddress,
        output: GuestAddress,
    ) -> Result<(), Refusal> {
        let peer: Hello = self.platform.guest_value(input)?;
        if session.secret.is_none() {
            (session.secret, session.peer) = (Some(exchange(session, &peer)?), peer);
            // A backup of version 1 has no roots, and no floor to keep.
            session.has_roots = peer.version == 1 || peer.fleet == session.hello.fleet;
        }
        // One key serves one peer, so a stream cannot go to two destinations.
        require(session.peer == peer, Refusal::Migration(WRONG_STATE))?;
        let report = match session.transfer {
            Transfer::Migration => (self.platform.report(&binding(&session.hello, &peer), None))
                .or(Err(Refusal::Unavailable))?,
            _ => AttestationReport::new_zeroed(),
        };
        Ok(self.platform.write_guest(output, report.as_bytes())?)
    }

    pub(super) fn verify(
        self,
        session: &mut Session,
        input: GuestAddress,
        bytes: u64,
    ) -> Result<(), Refusal> {
        session.check_is(&[Transfer::Migration])?;
        require(session.secret.is_some(), Refusal::Migration(WRONG_STATE))?;
        require(bytes <= MAX_CERTIFICATES as u64, Refusal::InvalidParameter)?;
        let report: AttestationReport = self.platform.guest_value(input)?;
        let table = <[u8]>::new_box_zeroed_with_elems(bytes as usize);
        let mut table = table.or(Err(Refusal::NoMemory))?;
        let at = GuestAddress(input.0.saturating_add(AttestationReport::SIZE as u64));
        self.platform.read_guest(at, &mut table)?;

        // The policy's lock also means that only one vCPU at a time parses certificates, which
        // bounds what that takes of the heap.
        let expected = binding(&session.peer, &session.hello);
        let admitted = (self.monitor.keys).with_policy(|policy| {
            admit_peer(&policy.ok_or(NOT_PERMITTED)?, &report, &table, &expected)
        });
        // Anyone can sign as a simulated chip, so only its like admits one, whatever the policy says.
        let is_real = admitted.map_err(Refusal::Migration)? != Product::Simulated;
        let alike = is_real || self.monitor.keys.launch(self.platform)?.is_simulated;
        require(alike, Refusal::Migration(PEER_ROOT))?;
        // No root, and no enclave that has keys from it, goes to a platform below its versions, or
        // to a launch that lacks its mitigations.
        session.peer_reaches = KeyVersion::latest(&report);
        let downgrades =
            session.commit.role() == Role::Source && !session.peer_reaches.reaches(&session.root);
        require(!downgrades, Refusal::Migration(PEER_CPUSVN))?;
        session.admitted = true;
        session.advance_if_admitted();
        Ok(())
    }
}
