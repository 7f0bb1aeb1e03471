//! How the end that has connected takes a session as far as its verification, for both machines.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use nestedsgx_abi::protocol::migration::{Hello, feature, role};
use nestedsgx_keyd_protocol::{Client, Evidence};
use zerocopy::FromBytes;

use crate::link::Link;
use crate::message::Request;
use nestedsgx_migrate_core::driver::{Driver, Session, Step};
use nestedsgx_migrate_core::key_service;
use nestedsgx_net::Credentials;

/// Our end of a session that has just been opened.
pub struct Handshake<'a> {
    pub driver: &'a dyn Driver,
    pub session: &'a dyn Session,
    pub hello: &'a [u8],
    pub credentials: &'a Credentials,
    /// The chip's certificates, as [`Driver::certificates`] takes them.
    pub certificates: Option<&'a Path>,
    /// The `HOST:PORT` of the key service. We ask it for both ends, so the other needs no way to it.
    pub key_service: Option<&'a str>,
    /// Is told each step.
    pub show: &'a dyn Fn(&str),
}

impl Handshake<'_> {
    /// Gives whether the two machines have the same roots. Our own session goes last, so its state says
    /// whether this is done.
    pub fn run(&self, link: &mut Link) -> Result<bool> {
        let ours = Hello::read_from_bytes(self.hello)
            .ok()
            .context("the driver gives no hello")?;
        let service = match (
            ours.features() & feature::NEEDS_SHARE != 0,
            self.key_service,
        ) {
            (false, None) => None,
            (true, Some(address)) => Some(Client::new(address, self.credentials)?),
            (true, None) => bail!("the policy names a key service: give --key-service HOST:PORT"),
            (false, Some(_)) => bail!("the policy names no key service, so none would take part"),
        };
        let is_source = ours.role == role::SOURCE;
        let (opening, peer) = match is_source {
            true => (Request::Open, "destination"),
            false => (Request::Join, "member"),
        };

        (self.show)("attesting");
        let ((), answer) = link.ask(&opening, self.hello)?;
        let parts = Hello::read_from_prefix(&answer).ok();
        let (theirs, evidence) =
            parts.with_context(|| format!("the {peer}'s answer is cut short"))?;
        let report = self
            .session
            .step(Step::Attest, &answer[..size_of::<Hello>()])?;
        let table = self.driver.certificates(&report, self.certificates)?;
        link.tell(&Request::Verify, &[report, table].concat())?;
        (self.session.step(Step::Verify, evidence))
            .with_context(|| format!("this machine refuses the {peer}"))?;
        if let Some(service) = service {
            self.get_share(&service, is_source, link)?;
        }
        Ok(theirs.fleet == ours.fleet)
    }

    fn get_share(&self, service: &Client, is_source: bool, link: &mut Link) -> Result<()> {
        (self.show)("asking the key service");
        let (theirs, _): (Evidence, _) = link.ask(&Request::AskShare, &[])?;
        let mut requests = vec![
            key_service::share_request(self.session, self.certificates)?,
            theirs,
        ];
        // The service takes the source's first.
        let ours = usize::from(!is_source);
        requests.swap(0, ours);
        let asked = Instant::now();
        let granted = service.share(requests, None)?;
        let took = asked.elapsed().as_millis();
        (self.show)(&format!("granted key {:.16} in {took} ms", granted.key));
        link.tell(&Request::Unlock(granted.grants[1 - ours].clone()), &[])?;
        key_service::unlock(self.session, &granted.grants[ours])
    }
}
