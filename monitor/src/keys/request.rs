//! `EGETKEY`'s checks, and what each key depends on (SDM volume 3D, "EGETKEY").

use nestedsgx_abi::sgx::{
    AttributeFlags, Attributes, ErrorCode, KeyPolicy, KeyRequest, ReportBody, key_name,
};
use zerocopy::FromZeros;

use super::KeyError;
use super::seal::{Details, Scope};
use crate::error::require;

#[expect(clippy::large_enum_variant, reason = "it lives for one call")]
pub(super) enum KeyKind {
    Report,
    /// A key that outlives the VM.
    Persistent(Scope, Details),
}

const NEEDS_KSS: KeyPolicy = KeyPolicy::NOISVPRODID
    .union(KeyPolicy::CONFIGID)
    .union(KeyPolicy::ISVFAMILYID)
    .union(KeyPolicy::ISVEXTPRODID);
const ALWAYS_SEALED: AttributeFlags = AttributeFlags::INIT.union(AttributeFlags::DEBUG);

/// Makes the checks that come before those of the versions.
pub(super) fn check(enclave: &ReportBody, request: &KeyRequest) -> Result<KeyKind, KeyError> {
    let policy = KeyPolicy::from_bits(request.keypolicy).ok_or(KeyError::GeneralProtection)?;
    let reserved_clear = request.reserved1 == [0; 2] && request.reserved2 == [0; 434];
    require(reserved_clear, KeyError::GeneralProtection)?;
    let uses_kss = policy.intersects(NEEDS_KSS) || request.configsvn > 0;
    let has_kss = enclave.attributes.has(AttributeFlags::KSS);
    require(has_kss || !uses_kss, KeyError::GeneralProtection)?;

    let (needed, follows_policy) = match request.keyname {
        key_name::REPORT => return Ok(KeyKind::Report),
        key_name::SEAL => (AttributeFlags::empty(), true),
        key_name::EINITTOKEN => (AttributeFlags::EINITTOKEN_KEY, false),
        key_name::PROVISION => (AttributeFlags::PROVISIONKEY, false),
        key_name::PROVISION_SEAL => (AttributeFlags::PROVISIONKEY, true),
        _ => return Err(KeyError::Sgx(ErrorCode::InvalidKeyName)),
    };
    require(
        enclave.attributes.has(needed),
        KeyError::Sgx(ErrorCode::InvalidAttribute),
    )?;

    let policy = only_if(follows_policy, policy.bits());
    let has = |bit| KeyPolicy::from_bits_retain(policy).contains(bit);
    let seal = request.keyname == key_name::SEAL;
    let token = request.keyname == key_name::EINITTOKEN;
    let scope = Scope {
        cpusvn: request.cpusvn,
        keyname: request.keyname,
        keypolicy: policy,
        debug: enclave.attributes.has(AttributeFlags::DEBUG).into(),
        isvprodid: only_if(!has(KeyPolicy::NOISVPRODID), enclave.isvprodid),
        mrenclave: only_if(seal && has(KeyPolicy::MRENCLAVE), enclave.mrenclave),
        mrsigner: only_if(!seal || has(KeyPolicy::MRSIGNER), enclave.mrsigner),
        isvfamilyid: only_if(has(KeyPolicy::ISVFAMILYID), enclave.isvfamilyid),
        isvextprodid: only_if(has(KeyPolicy::ISVEXTPRODID), enclave.isvextprodid),
        configid: only_if(has(KeyPolicy::CONFIGID), enclave.configid),
    };
    let details = Details {
        attributes: enclave.attributes.masked(&Attributes {
            flags: request.attributemask.flags | ALWAYS_SEALED.bits(),
            xfrm: request.attributemask.xfrm,
        }),
        attributemask: only_if(!token, request.attributemask),
        keyid: only_if(seal || token, request.keyid),
        miscselect: enclave.miscselect & request.miscmask,
        miscmask: only_if(!token, !request.miscmask),
        isvsvn: request.isvsvn,
        configsvn: only_if(has(KeyPolicy::CONFIGID), request.configsvn),
        reserved: 0,
    };
    Ok(KeyKind::Persistent(scope, details))
}

/// The checks that follow that of the CPUSVN.
pub(super) fn check_svns(enclave: &ReportBody, request: &KeyRequest) -> Result<(), KeyError> {
    // The SDM's pseudo-code checks CONFIGSVN for the seal key only. Without it the provisioning seal
    // key of a later configuration would be open to an earlier one.
    let has_configsvn = matches!(request.keyname, key_name::SEAL | key_name::PROVISION_SEAL);
    let allowed = request.isvsvn <= enclave.isvsvn
        && (!has_configsvn || request.configsvn <= enclave.configsvn);
    require(allowed, KeyError::Sgx(ErrorCode::InvalidIsvSvn))
}

fn only_if<T: FromZeros>(included: bool, value: T) -> T {
    if included { value } else { T::new_zeroed() }
}
