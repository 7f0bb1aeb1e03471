//! The owner's policy. Its number is the floor of the roots that are made under it.

use alloc::boxed::Box;

use nestedsgx_abi::protocol::keys::policy_refusal;
use nestedsgx_attest_core::key_service;
use nestedsgx_attest_core::policy::{Error, OwnedPolicy, Permissions, PublicKey};

/// A policy that the owner named by `HOST_DATA` signed.
pub(super) struct InForce {
    pub signed: OwnedPolicy,
    pub summary: PolicySummary,
}

/// By default, those of no policy.
#[derive(Clone, Copy, Default)]
pub(crate) struct PolicySummary {
    pub number: u64,
    pub permissions: Permissions,
    pub key_service: Option<PublicKey>,
}

/// Puts `bytes` in force, or gives a [`policy_refusal`].
pub(super) fn replace(
    in_force: &mut Option<InForce>,
    bytes: Box<[u8]>,
    host_data: &[u8; 32],
) -> Result<PolicySummary, u64> {
    let signed = OwnedPolicy::verify(bytes, host_data).map_err(|error| match error {
        Error::Signature => policy_refusal::BAD_SIGNATURE,
        Error::OtherOwner => policy_refusal::OTHER_OWNER,
        _ => policy_refusal::UNREADABLE,
    })?;
    let policy = signed.policy();
    let summary = PolicySummary {
        number: policy.number(),
        permissions: policy.permissions(),
        key_service: key_service::named_by(&policy),
    };
    if (in_force.as_ref()).is_some_and(|old| {
        summary.number <= old.summary.number && signed.bytes() != old.signed.bytes()
    }) {
        return Err(policy_refusal::SUPERSEDED);
    }
    *in_force = Some(InForce { signed, summary });
    Ok(summary)
}
