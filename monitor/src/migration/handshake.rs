//! Two monitors attest each other, with fresh SNP reports that bind an exchange of keys.

use super::commit::{Commit, Role};
use super::secret::Secret;
use super::{Exchange, Session};
use crate::error::require;
use crate::keys::CpuSvn;
use crate::platform::{GuestAddress, Platform};
use crate::{Machine, Refusal};
use nestedsgx_abi::protocol::migration::refusal::{
    NOT_AUTHENTIC, NOT_PERMITTED, OLDER_POLICY, OTHER_VERSION, PEER_CPUSVN, WRONG_STATE,
};
use nestedsgx_abi::protocol::migration::{Hello, MAX_CERTIFICATES, MAX_ENCLAVES, VERSION, role};
use nestedsgx_abi::snp_report::AttestationReport;
use nestedsgx_attest_core::policy::{Permissions, Policy, Rule};
use nestedsgx_attest_core::report_data::Purpose;
use nestedsgx_attest_core::verify::admit_peer;
use p384::elliptic_curve::sec1::ToEncodedPoint;
use p384::{PublicKey, SecretKey};
use zerocopy::{FromZeros, IntoBytes};
use zeroize::Zeroizing;

const fn code(role: Role) -> u32 {
    match role {
        Role::Source => role::SOURCE,
        Role::Destination => role::DESTINATION,
    }
}

/// The source's hello, then the destination's.
fn transcript(own: &Hello, peer: &Hello) -> [Hello; 2] {
    match own.role {
        role::SOURCE => [*own, *peer],
        _ => [*peer, *own],
    }
}

/// The `REPORT_DATA` of the side that sent `speaker`. It has its own hello first, so one side's
/// report cannot stand for the other's.
fn binding(speaker: &Hello, other: &Hello) -> [u8; 64] {
    Purpose::Migration.report_data([*speaker, *other].as_bytes())
}

impl<P: Platform> Machine<'_, P> {
    /// Runs `action` on the policy in force, if that lets this machine take the role.
    fn permitted<T>(
        self,
        role: Role,
        action: impl FnOnce(&Policy) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let needed = match role {
            Role::Source => Permissions::EXPORT,
            Role::Destination => Permissions::IMPORT,
        };
        self.monitor.keys.with_policy(|policy| {
            let policy = policy.filter(|policy| {
                // This monitor cannot get a key service's share, and must not go on without it.
                policy.permissions().contains(needed)
                    && !policy
                        .rules()
                        .any(|rule| matches!(rule, Rule::KeyService(_)))
            });
            action(&policy.ok_or(Refusal::Migration(NOT_PERMITTED))?)
        })
    }

    pub(super) fn open(self, role: u64, output: GuestAddress) -> Result<u64, Refusal> {
        let role = [Role::Source, Role::Destination]
            .into_iter()
            .find(|&known| role == code(known).into())
            .ok_or(Refusal::InvalidParameter)?;
        let _admission = self.monitor.sessions.admission.lock();
        let policy_number = self.permitted(role, |policy| Ok(policy.number()))?;
        let mut scalar = Zeroizing::new([0; 48]);
        self.platform.random(&mut *scalar)?;
        let key = SecretKey::from_slice(&*scalar).or(Err(Refusal::Unavailable))?;
        let point = key.public_key().to_encoded_point(false);
        let hello = Hello {
            version: VERSION,
            role: code(role),
            policy_number,
            key: point.as_bytes().try_into().or(Err(Refusal::Unavailable))?,
            seals_to: self.platform.cpusvn().versions(),
            reserved: [0; 3],
        };
        self.platform.write_guest(output, hello.as_bytes())?;
        self.monitor.sessions.insert(Session {
            id: 0,
            commit: Commit::new(role),
            hello,
            exchange: Exchange::Begun(key),
            skips_zero_pages: false,
            enclaves: [0; MAX_ENCLAVES],
        })
    }

    pub(super) fn attest(
        self,
        session: &mut Session,
        input: GuestAddress,
        output: GuestAddress,
    ) -> Result<(), Refusal> {
        let (own, peer): (Hello, Hello) = (session.hello, self.platform.guest_value(input)?);
        match &session.exchange {
            // One key serves one peer, so a stream cannot go to two destinations.
            Exchange::Done { peer: first, .. } => {
                require(*first == peer, Refusal::Migration(WRONG_STATE))?;
            }
            Exchange::Begun(key) => {
                require(peer.version == VERSION, Refusal::Migration(OTHER_VERSION))?;
                let hellos @ [source, destination] = transcript(&own, &peer);
                let opposite = (source.role, destination.role) == (role::SOURCE, role::DESTINATION);
                require(opposite, Refusal::Migration(WRONG_STATE))?;
                // Else an enclave could reach, in two hops, where the newer policy forbids.
                let current = destination.policy_number >= source.policy_number;
                require(current, Refusal::Migration(OLDER_POLICY))?;
                let public = PublicKey::from_sec1_bytes(&peer.key)
                    .or(Err(Refusal::Migration(NOT_AUTHENTIC)))?;
                let shared =
                    p384::ecdh::diffie_hellman(key.to_nonzero_scalar(), public.as_affine());
                let secret = Secret::new(hellos.as_bytes(), shared.raw_secret_bytes());
                session.exchange = Exchange::Done { peer, secret };
            }
        }
        let report = self.platform.report(&binding(&own, &peer), None);
        let report = report.or(Err(Refusal::Unavailable))?;
        Ok(self.platform.write_guest(output, report.as_bytes())?)
    }

    pub(super) fn verify(
        self,
        session: &mut Session,
        input: GuestAddress,
        bytes: u64,
    ) -> Result<(), Refusal> {
        let Exchange::Done { peer, .. } = &session.exchange else {
            return Err(Refusal::Migration(WRONG_STATE));
        };
        require(bytes <= MAX_CERTIFICATES as u64, Refusal::InvalidParameter)?;
        let report: AttestationReport = self.platform.guest_value(input)?;
        let table = <[u8]>::new_box_zeroed_with_elems(bytes as usize);
        let mut table = table.or(Err(Refusal::NoMemory))?;
        let at = GuestAddress(input.0.saturating_add(AttestationReport::SIZE as u64));
        self.platform.read_guest(at, &mut table)?;

        // The policy's lock also means that only one vCPU at a time parses certificates, which
        // bounds what that takes of the heap.
        let expected = binding(peer, &session.hello);
        session.skips_zero_pages = self.permitted(session.commit.role(), |policy| {
            admit_peer(policy, &report, &table, &expected).map_err(Refusal::Migration)?;
            Ok(policy.permissions().contains(Permissions::SKIP_ZERO_PAGES))
        })?;
        // Each host picks its machine's CPUSVN. Were they to differ, keys could come to rest under a
        // weaker root, or an enclave be made to seal to less than its quote said.
        let alike = peer.seals_to == session.hello.seals_to;
        // That is only the peer's claim. Its report says what its platform reaches.
        let reached = !self.platform.cpusvn().is_beyond(CpuSvn::latest(&report));
        require(alike && reached, Refusal::Migration(PEER_CPUSVN))?;
        session.commit.verified();
        Ok(())
    }
}
