//! The checks of a machine's owner, and of what its policy lets happen to an enclave.

use alloc::format;
use alloc::vec::Vec;

use nestedsgx_attest_core::policy::{Permissions, Policy};
use nestedsgx_attest_core::quote::{Floors, Quote};
use nestedsgx_attest_core::verify::{Cause, Check, Link};

use crate::expectations::{mismatch, shortfall};
use crate::{Expectations, flag_names};

impl Expectations {
    /// An owner can sign a policy that exports enclaves at any time, so the one in force does not
    /// make an unknown owner harmless.
    pub(crate) fn check_quote_owner(&self, host_data: &[u8; 32], quote: &Quote<'_>) -> Vec<Check> {
        let (link, owner) = (Link::Owner, hex::encode(host_data));
        let policy = quote.policy().map(|bytes| Policy::verify(bytes, host_data));
        let policy = match policy.transpose() {
            Ok(policy) => policy,
            Err(error) => return [link.fail(Cause::BadPolicy, format!("{error}"))].into(),
        };
        let mut checks = Vec::from([if *host_data != [0; 32] && self.owner.is_empty() {
            let detail = format!(
                "this machine's owner can move enclaves to and from it; if you trust that owner, \
                 pass --owner {owner}"
            );
            link.fail(Cause::UntrustedOwner, detail)
        } else {
            self.check_owner(host_data, policy.map(|policy| policy.number()))
        }]);
        if let Some(policy) = policy {
            checks.extend(self.check_floors(quote.floors()));
            checks.extend(self.check_permissions(policy.permissions()));
        } else if *host_data != [0; 32] && !(self.allow_backup && self.allow_escrow) {
            let detail = "the machine has an owner and no policy in force, so it may yet load one that \
                          allows backups or escrow; load the policy before the enclave starts, or pass \
                          --allow-backup and --allow-escrow";
            checks.push(Link::Permissions.fail(Cause::PolicyAllowsBackup, detail));
        }
        checks
    }

    pub(crate) fn check_owner(&self, host_data: &[u8; 32], policy_number: Option<u64>) -> Check {
        let (link, owner) = (Link::Owner, hex::encode(host_data));
        if let Some(detail) = mismatch("the owner (HOST_DATA)", host_data, &self.owner) {
            return link.fail(Cause::UntrustedOwner, detail);
        }
        match policy_number {
            Some(number) => match shortfall("the policy's number", number, self.min_policy) {
                Some(detail) => link.fail(Cause::PolicyTooOld, detail),
                None => link.pass(format!("policy {number} of {owner}")),
            },
            None if self.min_policy.is_some() => {
                link.fail(Cause::PolicyTooOld, "the evidence holds no policy")
            }
            None if *host_data == [0; 32] => link.pass("no owner"),
            None => link.pass(format!("{owner}, with no policy")),
        }
    }

    /// A host can load the newest policy after it has taken secrets out under an older one, so the
    /// number in force proves nothing alone.
    fn check_floors(&self, floors: Floors) -> Vec<Check> {
        let root = shortfall(
            "the sealing root's floor",
            floors.root.get(),
            self.min_policy,
        )
        .map(|low| {
            format!(
                "{low}, so its keys may have left under an older policy; run `nestedsgx fleet \
                 rotate` under the new policy, and restart the enclave"
            )
        });
        let enclave =
            shortfall("the enclave's floor", floors.enclave.get(), self.min_policy).map(|low| {
                format!(
                    "{low}, so its memory may have left under an older policy; restart the enclave \
                 under the new policy"
                )
            });
        let details = root.into_iter().chain(enclave);
        details
            .map(|detail| Link::Owner.fail(Cause::PolicyTooOld, detail))
            .collect()
    }

    fn check_permissions(&self, permissions: Permissions) -> Vec<Check> {
        let link = Link::Permissions;
        let mut checks = Vec::new();
        if permissions.contains(Permissions::BACKUP) && !self.allow_backup {
            let detail = "the policy allows backups, from which this enclave could be rolled back \
                          or run twice; if you accept that, pass --allow-backup";
            checks.push(link.fail(Cause::PolicyAllowsBackup, detail));
        }
        if permissions.contains(Permissions::ESCROW) && !self.allow_escrow {
            let detail = "the policy allows escrow, with which the key service can give this \
                          enclave's sealing keys to another machine; if you accept that, pass \
                          --allow-escrow";
            checks.push(link.fail(Cause::PolicyAllowsEscrow, detail));
        }
        if checks.is_empty() {
            let names = flag_names(permissions).join(", ");
            let names = if names.is_empty() { "nothing" } else { &names };
            checks.push(link.pass(format!("the policy allows {names}")));
        }
        checks
    }
}
