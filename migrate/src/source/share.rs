//! The key service's part in a migration. The source asks for both ends, so the destination's agent
//! needs no way to the service.

use std::time::Instant;

use anyhow::{Result, bail};
use nestedsgx_abi::protocol::migration::{Hello, feature};
use nestedsgx_keyd_protocol::{Client, Evidence};
use zerocopy::FromBytes;

use super::Migration;
use crate::driver::Session;
use crate::key_service;
use crate::link::Link;
use crate::message::{self, Request};

impl Migration<'_> {
    /// The service, if the policy names one.
    pub(super) fn key_service(&self, link: &Link) -> Result<Option<Client>> {
        let hello = Hello::read_from_bytes(&self.journal.record()?.hello).ok();
        let is_needed = hello.is_some_and(|hello| hello.features() & feature::NEEDS_SHARE != 0);
        match (is_needed, &self.task.options.key_service) {
            (false, None) => Ok(None),
            (true, Some(address)) => {
                link.require(message::feature::KEY_SERVICE, "--key-service")?;
                key_service::client(address, &self.here.credentials).map(Some)
            }
            (true, None) => bail!("the policy names a key service: give --key-service HOST:PORT"),
            (false, Some(_)) => bail!("the policy names no key service, so none would take part"),
        }
    }

    /// Our own session goes last, so its state says whether this is done.
    pub(super) fn get_share(
        &self,
        service: &Client,
        session: &Session,
        link: &mut Link,
    ) -> Result<()> {
        self.step("asking the key service");
        let (theirs, _): (Evidence, _) = link.ask(&Request::Petition, &[])?;
        let certificates = self.task.options.certificates.as_deref();
        let petitions = vec![key_service::petition(session, certificates)?, theirs];
        let asked = Instant::now();
        let granted = service.share(petitions, None)?;
        let took = asked.elapsed().as_millis();
        self.step(&format!("granted key {:.16} in {took} ms", granted.key));
        link.tell(&Request::Unlock(granted.grants[1].clone()), &[])?;
        key_service::unlock(session, &granted.grants[0])
    }
}
