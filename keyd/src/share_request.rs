//! A request for a share: what it asks for, whether it is genuine, and the grants that answer it.

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use nestedsgx_abi::protocol::key_service::AttestedRequest;
use nestedsgx_abi::protocol::migration::refusal::*;
use nestedsgx_abi::protocol::migration::{Hello, MAX_CERTIFICATES, role};
use nestedsgx_attest_core::key_service::{self, admit_request, key_wanted, sender_for};
use nestedsgx_attest_core::policy::Policy;
use nestedsgx_keyd_protocol::{Evidence, Granted, Hex, key_name};
use p384::elliptic_curve::rand_core::OsRng;
use p384::{PublicKey, SecretKey};
use sha2::{Digest, Sha384};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::record::{Claim, Party, Purpose};
use crate::{Token, enrolment};

/// The error that says why `who` was not admitted.
pub fn explain(who: &str, status: u32) -> Error {
    let cause = match status {
        PEER_EVIDENCE => "has a report or certificates that are missing or wrongly signed",
        PEER_SESSION => "has a report that its firmware did not make for this message",
        PEER_ROOT => "is on a platform that the service's policy does not name",
        PEER_REVOKED => "has a certificate that the service's policy revokes",
        PEER_TCB => "has an outdated TCB, or one below the min-tcb of the service's policy",
        PEER_PLATFORM => "does not meet the chips or require-platform of the service's policy",
        PEER_DEBUG => "was launched with debugging or a migration agent allowed",
        PEER_FIRMWARE => "runs firmware that the service's policy does not name",
        PEER_OWNER => "was launched for another owner",
        OTHER_VERSION => "speaks another version of the protocol",
        NOT_AUTHENTIC => "has not signed with the key of its enrolment",
        NOT_PERMITTED => "asks for what the service's policy does not allow",
        _ => return anyhow!("{who} is refused with status {status:#x}"),
    };
    anyhow!("{who} {cause}")
}

/// A request for a share, from one monitor or two. Their parts fit each other, and may yet be forged.
pub struct ShareRequest<'a> {
    purpose: Purpose,
    monitors: Vec<(AttestedRequest, &'a [u8])>,
    key: Hex,
    log: Hex,
}

impl<'a> ShareRequest<'a> {
    /// `log` is the service's own, and `made_under` is the one that the client names.
    pub fn read(evidence: &'a [Evidence], log: Hex, made_under: Option<&Hex>) -> Result<Self> {
        let read = |one: &'a Evidence| {
            let attested = AttestedRequest::read_from_bytes(&one.attested.0).ok()?;
            let table = &one.certificates.0[..];
            (table.len() <= MAX_CERTIFICATES).then_some((attested, table))
        };
        let monitors: Option<Vec<_>> = evidence.iter().map(read).collect();
        let monitors =
            monitors.context("a monitor's request or its certificates have the wrong size")?;
        let requests: Vec<_> = monitors
            .iter()
            .map(|(attested, _)| attested.request)
            .collect();
        let purpose = match requests[..] {
            [source, destination] => {
                ensure!(
                    (source.own.role, destination.own.role) == (role::SOURCE, role::DESTINATION)
                        && (source.peer, destination.peer) == (destination.own, source.own),
                    "the requests are not of a source and a destination that name each other"
                );
                Purpose::Migration
            }
            [only] => {
                let fits = match sender_for(only.own.role) {
                    Some(sender) => only.peer.role == sender,
                    None => only.peer == Hello::new_zeroed(),
                };
                match only.own.role {
                    role::BACKUP if fits => Purpose::Backup,
                    role::RESTORE if fits => Purpose::Restore,
                    role::ESCROW if fits => Purpose::Escrow,
                    role::RECOVER if fits => Purpose::Recover,
                    role::SOURCE | role::DESTINATION => {
                        bail!("a migration needs the requests of both ends")
                    }
                    _ => bail!("the request asks for a key of another kind than its own"),
                }
            }
            _ => bail!("a share is for one monitor or two"),
        };
        // Only a request that needs a release can reach a key of another log.
        let made_under = match purpose {
            Purpose::Restore | Purpose::Recover => made_under,
            Purpose::Migration | Purpose::Backup | Purpose::Escrow => Some(&log),
        };
        let key = key_name(&key_wanted(&requests[0]), made_under);
        Ok(Self {
            purpose,
            monitors,
            key,
            log,
        })
    }

    /// The log's account of this request, with no names in it yet.
    pub fn claim(&self, policy: Option<u64>) -> Claim {
        let party = |(attested, _): &(AttestedRequest, _)| Party {
            name: None,
            machine: enrolment::fingerprint(&attested.request.enrolment),
            session: Hex::of(Sha384::digest(attested.request.as_bytes())),
        };
        Claim {
            purpose: self.purpose,
            key: self.key.clone(),
            policy,
            parties: self.monitors.iter().map(party).collect(),
        }
    }

    pub fn admit(&self, policy: &Policy) -> Result<()> {
        for (index, (attested, table)) in self.monitors.iter().enumerate() {
            let (who, request) = (self.purpose.party(index), &attested.request);
            admit_request(policy, attested, table).map_err(|status| explain(who, status))?;
            // A host can boot a machine with any of its owner's policies.
            ensure!(
                request.own.policy_number >= policy.number(),
                "{who} has policy {}, and the service has {}: give it the new one",
                request.own.policy_number,
                policy.number()
            );
            // A restore believes the floors in a file as far as this number, which a broken machine could raise.
            let is_stored = matches!(request.own.role, role::BACKUP | role::ESCROW);
            ensure!(
                !is_stored || request.own.policy_number == policy.number(),
                "{who} has policy {}, and the service has {}: run `nestedsgx keyd policy` with the new one",
                request.own.policy_number,
                policy.number()
            );
            ensure!(
                [request.enrolment.encryption, request.own.key]
                    .iter()
                    .all(|key| PublicKey::from_sec1_bytes(key).is_ok()),
                "{who} has no key to encrypt to"
            );
        }
        Ok(())
    }

    /// What the token derives the share from. Stored backups depend on it. A migration's names both
    /// ends too, so that no other pair could have that share even if the token were wound back.
    fn share_name(&self) -> Vec<u8> {
        let mut name = [b"NestedSGX/shr/v1", &self.key.0[..]].concat();
        if self.purpose == Purpose::Migration {
            for (attested, _) in &self.monitors {
                name.extend(attested.request.as_bytes());
            }
        }
        name
    }

    /// Derives the share, and encrypts it to each monitor. The grant must be on record already.
    pub fn grant(&self, token: &Token) -> Result<Granted> {
        let share = token.share(&self.share_name())?;
        let mut granted = Granted {
            key: self.key.clone(),
            log: self.log.clone(),
            grants: Vec::new(),
        };
        for (attested, _) in &self.monitors {
            let sealed =
                key_service::wrap(&attested.request, &share, &SecretKey::random(&mut OsRng));
            let mut grant = sealed.context("cannot encrypt a share")?;
            grant.signature = token.sign(key_service::signed_part(&grant))?;
            granted.grants.push(Hex::of(grant.as_bytes()));
        }
        Ok(granted)
    }
}
