//! Messages to and from a key service that are well signed, and not what this release reads.

use super::*;
use crate::rig::service::{SERVICE, SHARE, host, key, request_share, wrapped_by};
use nestedsgx_abi::protocol::key_service::{AttestedEnrolment, AttestedRequest, Request};
use nestedsgx_attest_core::key_service as service;
use nestedsgx_attest_core::policy::Policy;
use nestedsgx_attest_core::report_data::Purpose;
use p384::ecdsa::Signature;
use p384::ecdsa::signature::Signer;

/// Only a later monitor would attest such a message, or one under another policy.
#[test]
fn a_service_and_a_monitor_refuse_other_formats_and_a_role_that_the_policy_forbids() {
    let rig = (host(1).with(|host| host.permissions -= Permissions::BACKUP)).boot();
    let (at, mut table) = (rig.page(), [0; MAX_CERTIFICATES]);
    let size = rig.call(keys::call::READ_POLICY, [at, PAGE_SIZE, 0, 0]).1;
    let signed: [u8; 4096] = rig.get(at);
    let policy = Policy::of_any_owner(&signed[..size as usize]).unwrap();
    rig.vcpu().report(&[0; 64], Some(&mut table)).unwrap();
    let vouch = |body: &[u8]| {
        let data = Purpose::KeyService.report_data(body);
        zerocopy::transmute!(rig.vcpu().report(&data, None).unwrap())
    };
    let side = Side::open(&rig, role::ESCROW).unwrap();
    let asked = request_share(&side);
    let admit = |change: fn(&mut Request)| {
        let mut request = asked.request;
        request.enrolment.signing = service::point(&key(3).verifying_key().into());
        change(&mut request);
        let signature: Signature = key(3).sign(request.as_bytes());
        let attested = AttestedRequest {
            request,
            signature: signature.to_bytes()[..].try_into().unwrap(),
            report: vouch(request.as_bytes()),
        };
        service::admit_request(&policy, &attested, &table)
    };
    assert_eq!(admit(|_| ()), Ok(()));
    assert_eq!(admit(|it| it.own.role = role::BACKUP), Err(NOT_PERMITTED));
    assert_eq!(admit(|it| it.magic[7] += 1), Err(OTHER_VERSION));
    assert_eq!(admit(|it| it.enrolment.magic[7] += 1), Err(OTHER_VERSION));
    assert_eq!(admit(|it| it.own.version += 1), Err(OTHER_VERSION));

    let mut enrolment = asked.request.enrolment;
    enrolment.magic[7] += 1;
    let report = vouch(enrolment.as_bytes());
    let admitted =
        service::admit_enrolment(&policy, &AttestedEnrolment { enrolment, report }, &table);
    assert_eq!(admitted, Err(OTHER_VERSION));
    let mut grant = wrapped_by(SERVICE, &asked, SHARE);
    grant.magic[7] += 1;
    assert_eq!(side.status(step::UNLOCK, &grant), OTHER_VERSION);
}
