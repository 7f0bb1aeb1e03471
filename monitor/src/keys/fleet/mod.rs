//! The fleet's roots in force, and the keys that they give. [`calls`] has the ways in which they change.

mod calls;
mod roots;
mod usage;
mod v1;
mod wrapped;

use nestedsgx_abi::protocol::fleet::RootInfo;
use nestedsgx_abi::protocol::fleet::refusal::NO_RECORD;
use nestedsgx_abi::sgx::{ErrorCode, KeyRequest, ReportBody};

use super::request::check_svns;
use super::seal::{Details, Scope, SvnSecrets};
use super::{CpuSvn, KeyError, Keys, cache};
use crate::error::require;
use crate::{Platform, Refusal};
pub(crate) use calls::Incoming;
pub(super) use roots::Fleet;
use roots::NO_LABEL;
pub(crate) use roots::is_as_strong;
pub use usage::Usage;

const NO_KEY: KeyError = KeyError::Sgx(ErrorCode::InvalidCpuSvn);

/// The record that the guest loaded last.
pub(super) struct InForce {
    fleet: Fleet,
    digest: [u8; 12],
}

impl Keys {
    /// Runs `action` on the fleet in force, which cannot change meanwhile.
    pub(super) fn with_fleet<T>(
        &self,
        action: impl FnOnce(&Fleet) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let in_force = self.fleet.read();
        action(
            &in_force
                .as_ref()
                .ok_or(Refusal::Migration(NO_RECORD))?
                .fleet,
        )
    }

    /// The current root, and the digest of all the roots.
    pub(crate) fn roots(&self) -> Result<(RootInfo, [u8; 12]), Refusal> {
        let summary = self
            .fleet
            .read()
            .as_ref()
            .map(|it| (it.fleet.current(), it.digest));
        summary.ok_or(Refusal::Migration(NO_RECORD))
    }

    /// The current root, on which something depends from now on.
    pub(crate) fn use_roots(&self) -> Result<RootInfo, Refusal> {
        self.with_fleet(|fleet| self.usage.lock().give().map(|()| fleet.current()))
    }

    /// The CPUSVN that `enclave` seals to, and the floor and mitigations of the keys behind it.
    pub(super) fn seals_to(&self, enclave: &ReportBody) -> (CpuSvn, u64, u64) {
        let found = self.with_fleet(|fleet| {
            let root = fleet.current();
            let current = (CpuSvn(root.cpusvn), root.floor, root.mitigations);
            Ok((fleet.brought_by(enclave)).map_or(current, |name| (name, 0, 0)))
        });
        found.unwrap_or_default()
    }

    pub(super) fn svn_secrets<P: Platform>(
        &self,
        platform: &P,
        (identity, request): (&ReportBody, &KeyRequest),
        scope: Scope,
        details: &Details,
    ) -> Result<SvnSecrets, KeyError> {
        let in_force = self.fleet.read();
        let InForce { fleet, digest } = in_force.as_ref().ok_or(NO_KEY)?;
        let asked = CpuSvn(scope.cpusvn);
        require(!asked.is_beyond(CpuSvn(fleet.current().cpusvn)), NO_KEY)?;
        check_svns(identity, request)?;
        self.usage.lock().give().or(Err(KeyError::Unavailable))?;

        // No key of version 1 may stand for a root that has a floor.
        let is_named =
            asked.label() != NO_LABEL && fleet.root_for(asked).is_some_and(|root| !root.is_v1());
        let name = if is_named {
            asked
        } else {
            fleet.stand_in(identity, asked)
        };
        let path = cache::Path {
            fleet: *digest,
            scope,
            root: name.0,
            isvsvn: details.isvsvn,
            configsvn: details.configsvn,
        };
        if let Some(secrets) = self.cache.get(&path) {
            return Ok(secrets);
        }
        let under = |root: &[u8; 32]| {
            Scope {
                cpusvn: name.0,
                ..scope
            }
            .svn_secrets(root, details)
        };
        let inherited = fleet
            .inherited_secrets(&scope, details)
            .filter(|_| !is_named);
        let secrets = match (inherited, fleet.root_for(name)) {
            (Some(secrets), _) => secrets,
            (None, Some(root)) => under(&root.secret),
            (None, None) if fleet.member.has_v1_roots != 0 => {
                under(&*self.chip.v1_root(platform, name)?)
            }
            // Any other key would change once this machine had the root.
            (None, None) => return Err(NO_KEY),
        };
        self.cache.put(path, secrets.clone());
        Ok(secrets)
    }
}
