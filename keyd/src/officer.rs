//! The officer's side. The officer's private key never reaches the service.

use std::time::Duration;

use anyhow::{Context, Result};
use nestedsgx_keyd_protocol::{Action, Client, Evidence, Hex, Release, Request, Status};
use p384::ecdsa::signature::Signer;
use p384::ecdsa::{Signature, SigningKey, VerifyingKey};

use crate::{enrolment, now, service::der};

pub struct Officer {
    service: Client,
    key: SigningKey,
}

impl Officer {
    pub fn new(service: Client, key: SigningKey) -> Self {
        Self { service, key }
    }

    fn order(&self, action: Action, evidence: Option<Evidence>) -> Result<()> {
        let order = (self.service.ask::<Status>(&Request::Status)?).next_order(action);
        let signature: Signature = self.key.try_sign(&order.signed_bytes())?;
        (self.service).ask(&Request::Order(
            order.signed(&signature.to_bytes()),
            evidence,
        ))
    }

    /// Gives the machine's fingerprint.
    pub fn enrol(&self, name: &str, evidence: Evidence) -> Result<Hex> {
        let machine = enrolment::machine(&evidence)?;
        let action = Action::Enrol {
            name: name.into(),
            machine: machine.clone(),
        };
        self.order(action, Some(evidence)).map(|()| machine)
    }

    pub fn revoke(&self, name: &str) -> Result<()> {
        self.order(Action::Revoke { name: name.into() }, None)
    }

    /// Lets the machine that is now enrolled as `to` open a backup or an escrow once.
    pub fn release(&self, key: &[u8; 48], to: &str, span: Duration) -> Result<()> {
        let mut status: Status = self.service.ask(&Request::Status)?;
        let machine = status.machines.remove(to);
        let machine = machine.with_context(|| {
            format!("no machine is enrolled as {to}: `nestedsgx keyd status` lists them")
        })?;
        let until = now().saturating_add(span.as_secs());
        let release = Release::new(Hex::of(key), to.into(), machine, until);
        self.order(Action::Release(release), None)
    }

    pub fn withdraw(&self, key: &[u8; 48]) -> Result<()> {
        self.order(Action::Withdraw { key: Hex::of(key) }, None)
    }

    pub fn appoint(&self, successor: &VerifyingKey) -> Result<()> {
        let officer = der(successor)?;
        self.order(Action::Appoint { officer }, None)
    }
}
