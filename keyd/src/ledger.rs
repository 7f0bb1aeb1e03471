//! The rules of the service, and the state that they need. The service applies each event before
//! it records it, and whoever reads the log applies them all again.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use nestedsgx_attest_core::key_service::named_by;
use nestedsgx_attest_core::policy::{Policy, key_digest};
use nestedsgx_keyd_protocol::{Action, Hex, Release, SignedOrder, Status};
use p384::ecdsa::signature::Verifier;
use p384::ecdsa::{Signature, VerifyingKey};
use p384::pkcs8::DecodePublicKey;

use crate::record::{Claim, Event, Purpose, date};

const MAX_NAME: usize = 64;

/// The service's state, as the records so far leave it.
pub struct Ledger {
    /// The hash of the first record.
    log: Hex,
    service: Hex,
    owner: [u8; 32],
    officer: VerifyingKey,
    /// Whether a log was lost, so that there are backups that this one has never seen.
    follows_a_loss: bool,
    orders: u64,
    policy: Option<(u64, Hex)>,
    /// Each enrolled machine's name, by its fingerprint.
    machines: HashMap<Hex, String>,
    /// For each key, why it was first granted, and to which sessions.
    spent: HashMap<Hex, (Purpose, Vec<Hex>)>,
    releases: BTreeMap<Hex, Release>,
    /// The sessions that have used up a release, each with its key.
    released_to: HashSet<(Hex, Hex)>,
}

fn public_key(der: &Hex) -> Result<VerifyingKey> {
    let key = VerifyingKey::from_public_key_der(&der.0).ok();
    key.context("the officer's key is not a P-384 key")
}

impl Ledger {
    /// The state after a log's first record, whose hash is `log`.
    pub fn new(first: &Event, log: Hex) -> Result<Self> {
        let Event::Founded {
            service,
            owner,
            officer,
            follows,
            after_loss,
        } = first
        else {
            bail!("it does not found a log");
        };
        Ok(Self {
            log,
            service: service.clone(),
            owner: key_digest(&owner.0),
            officer: public_key(officer)?,
            follows_a_loss: follows.is_some() || *after_loss,
            orders: 0,
            policy: None,
            machines: HashMap::new(),
            spent: HashMap::new(),
            releases: BTreeMap::new(),
            released_to: HashSet::new(),
        })
    }

    pub fn log(&self) -> &Hex {
        &self.log
    }

    pub fn policy(&self) -> Option<&(u64, Hex)> {
        self.policy.as_ref()
    }

    pub fn name_of(&self, machine: &Hex) -> Option<String> {
        self.machines.get(machine).cloned()
    }

    fn named(&self, name: &str) -> Result<Hex> {
        let found = self.machines.iter().find(|(_, its)| *its == name);
        let (machine, _) = found.with_context(|| format!("no machine is enrolled as {name}"))?;
        Ok(machine.clone())
    }

    pub fn status(&self, time: u64) -> Status {
        let by_name = |(machine, name): (&Hex, &String)| (name.clone(), machine.clone());
        let open = self.releases.values().filter(|it| time <= it.until);
        Status {
            log: self.log.clone(),
            orders: self.orders,
            policy: self.policy().map(|(number, _)| *number),
            machines: self.machines.iter().map(by_name).collect(),
            releases: open.cloned().collect(),
        }
    }

    /// Changes nothing if the rules forbid the event. `version` is its record's.
    pub fn apply(&mut self, event: &Event, time: u64, version: u32) -> Result<()> {
        match event {
            Event::Founded { .. } => bail!("the log is founded already"),
            Event::Started { .. } | Event::Refused { .. } => Ok(()),
            Event::Policy { number, policy } => self.apply_policy(*number, policy),
            Event::Ordered(order) => self.apply_order(order, time, version),
            Event::Granted(claim) => self.grant(claim, time, version),
        }
    }

    fn apply_policy(&mut self, number: u64, bytes: &Hex) -> Result<()> {
        let policy = Policy::of_any_owner(&bytes.0)?;
        ensure!(
            policy.owner() == self.owner && policy.number() == number,
            "the policy is not signed by the owner that this service was set up for"
        );
        ensure!(
            named_by(&policy).is_some_and(|key| key[..] == self.service.0),
            "the policy does not name this service's key as its key-service"
        );
        if let Some((current, same)) = &self.policy {
            ensure!(
                number > *current || same == bytes,
                "policy {current} is in force: sign this one with a higher number"
            );
        }
        self.policy = Some((number, bytes.clone()));
        Ok(())
    }

    fn apply_order(&mut self, signed: &SignedOrder, time: u64, version: u32) -> Result<()> {
        let order = &signed.order;
        let checked = Signature::from_slice(&signed.signature.0)
            .and_then(|signature| self.officer.verify(&order.signed_bytes(), &signature));
        ensure!(checked.is_ok(), "the order is not signed by the officer");
        ensure!(
            order.log == self.log && order.number == self.orders + 1,
            "the order is a repeat, or another came before it"
        );
        match &order.action {
            Action::Enrol { name, machine } => self.enrol(name, machine)?,
            Action::Revoke { name } => drop(self.machines.remove(&self.named(name)?)),
            Action::Release(release) => self.release(release, time, version)?,
            Action::Withdraw { key } => {
                let unused = self.releases.remove(key);
                unused.context("that key has no unused release")?;
            }
            Action::Appoint { officer } => {
                self.officer = public_key(officer)?;
                // The old key may have been stolen.
                self.releases.clear();
            }
        }
        self.orders += 1;
        Ok(())
    }

    fn enrol(&mut self, name: &str, machine: &Hex) -> Result<()> {
        let is_plain = |symbol: char| symbol.is_ascii_alphanumeric() || "._-".contains(symbol);
        ensure!(
            (1..=MAX_NAME).contains(&name.len()) && name.chars().all(is_plain),
            "a machine's name is 1 to {MAX_NAME} letters, digits, dots, dashes and underscores"
        );
        if let Some(other) = self.machines.get(machine) {
            bail!("that machine is enrolled already, as {other}");
        }
        ensure!(
            self.named(name).is_err(),
            "another machine is enrolled as {name}: revoke it first"
        );
        self.machines.insert(machine.clone(), name.into());
        Ok(())
    }

    fn release(&mut self, release: &Release, time: u64, version: u32) -> Result<()> {
        match self.spent.get(&release.key) {
            Some((Purpose::Backup | Purpose::Escrow, _)) => {}
            Some(_) => bail!("that is a migration's key, which is never given out again"),
            None if self.follows_a_loss => {}
            None => bail!("no backup or escrow was made with that key"),
        }
        let named = release
            .to
            .as_deref()
            .map(|name| self.named(name))
            .transpose()?;
        ensure!(
            version == 1 || (named.is_some() && named == release.machine),
            "a release must give the name and the fingerprint of one enrolled machine"
        );
        ensure!(
            time <= release.until,
            "the release has expired already: the service's clock says {}",
            date(time)
        );
        self.releases.insert(release.key.clone(), release.clone());
        Ok(())
    }

    fn grant(&mut self, claim: &Claim, time: u64, version: u32) -> Result<()> {
        ensure!(
            claim.policy == self.policy().map(|(number, _)| *number),
            "the policy has just changed: try again"
        );
        for (index, party) in claim.parties.iter().enumerate() {
            ensure!(
                party.name.is_some() && party.name == self.name_of(&party.machine),
                "{} attests, but is not enrolled (machine {})",
                claim.purpose.party(index),
                party.machine
            );
        }
        if matches!(claim.purpose, Purpose::Restore | Purpose::Recover) {
            return self.use_release(claim, time, version);
        }
        let sessions = claim.parties.iter().map(|party| party.session.clone());
        let asking = (claim.purpose, sessions.collect::<Vec<_>>());
        let first = (self.spent.entry(claim.key.clone())).or_insert_with(|| asking.clone());
        ensure!(*first == asking, "the key was given to another session");
        Ok(())
    }

    fn use_release(&mut self, claim: &Claim, time: u64, version: u32) -> Result<()> {
        let [party] = &claim.parties[..] else {
            bail!("a release serves one session");
        };
        let asking = (party.session.clone(), claim.key.clone());
        if self.released_to.contains(&asking) {
            return Ok(());
        }
        let cure = format!(
            "the officer must run `nestedsgx keyd release {} --to {party}`",
            claim.key
        );
        let Some(release) = self.releases.get(&claim.key) else {
            bail!("the key has no unused release: {cure}");
        };
        ensure!(
            time <= release.until,
            "the release expired at {}: {cure}",
            date(release.until)
        );
        match &release.to {
            Some(name) if release.to != party.name => bail!("the key is released only to {name}"),
            Some(name) => ensure!(
                release
                    .machine
                    .as_ref()
                    .is_none_or(|it| *it == party.machine),
                "the key was released to an earlier machine called {name}: {cure}"
            ),
            None => ensure!(version == 1, "the release names no machine: {cure}"),
        }
        self.releases.remove(&claim.key);
        self.released_to.insert(asking);
        Ok(())
    }
}

impl Purpose {
    /// What a message calls the monitor at `index` in a request.
    pub fn party(self, index: usize) -> &'static str {
        match (self, index) {
            (Self::Migration, 0) => "the source",
            (Self::Migration, _) => "the destination",
            _ => "the machine",
        }
    }
}
