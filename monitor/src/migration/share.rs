//! The key service's share of a session's secret.

use super::secret::Secret;
use super::{Session, Transfer};
use crate::error::require;
use crate::keys::report_on;
use crate::platform::{GuestAddress, Platform};
use crate::{Machine, Refusal};
use nestedsgx_abi::protocol::key_service::{AttestedRequest, REQUEST_MAGIC, Request, WrappedShare};
use nestedsgx_abi::protocol::migration::refusal::{NOT_PERMITTED, WRONG_STATE};
use nestedsgx_attest_core::{key_service, policy};
use p384::ecdsa::signature::Signer;
use p384::ecdsa::{Signature, SigningKey};
use zerocopy::IntoBytes;

const ARCHIVE: &[u8; 8] = b"archive ";

/// The key service that the policy names.
#[derive(Clone, Copy)]
pub(super) struct Service {
    pub key: policy::PublicKey,
    pub has_share: bool,
}

impl<P: Platform> Machine<'_, P> {
    fn request(self, session: &Session) -> Result<(Service, Request), Refusal> {
        let service = session.service.ok_or(Refusal::Migration(NOT_PERMITTED))?;
        require(session.secret.is_some(), Refusal::Migration(WRONG_STATE))?;
        let request = Request {
            magic: REQUEST_MAGIC,
            own: session.hello,
            peer: session.peer,
            enrolment: self.monitor.keys.enrolled(self.platform)?.public,
        };
        Ok((service, request))
    }

    pub(super) fn request_share(
        self,
        session: &Session,
        output: GuestAddress,
    ) -> Result<(), Refusal> {
        let (_, request) = self.request(session)?;
        let key = SigningKey::from(&self.monitor.keys.enrolled(self.platform)?.signing);
        let signature: Signature =
            (key.try_sign(request.as_bytes())).or(Err(Refusal::InvalidRequest))?;
        let mut attested = AttestedRequest {
            request,
            signature: [0; 96],
            report: report_on(self.platform, &request)?,
        };
        attested.signature.copy_from_slice(&signature.to_bytes());
        Ok(self.platform.write_guest(output, attested.as_bytes())?)
    }

    pub(super) fn unlock(self, session: &mut Session, input: GuestAddress) -> Result<(), Refusal> {
        let (service, request) = self.request(session)?;
        let wrapped: WrappedShare = self.platform.guest_value(input)?;
        let key = &self.monitor.keys.enrolled(self.platform)?.encryption;
        let share = key_service::unwrap(&wrapped, &request, &service.key, [key, &session.key]);
        let share = share.map_err(Refusal::Migration)?;
        // A repeat must not change a secret that is in use.
        if let (false, Some(secret)) = (service.has_share, &mut session.secret) {
            *secret = Secret::new(secret.bytes(), &*share);
            session.service = Some(Service {
                has_share: true,
                ..service
            });
        }
        session.advance_if_admitted();
        Ok(())
    }

    pub(super) fn archive_key(self, session: &Session, to: GuestAddress) -> Result<(), Refusal> {
        session.check_is(&[Transfer::Backup, Transfer::Escrow])?;
        let key = session.secret()?.derive(ARCHIVE, 0);
        Ok(self.platform.write_guest(to, key.bytes())?)
    }
}
