//! From a request to its record and its answer.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use nestedsgx_attest_core::policy::Policy;
use nestedsgx_keyd_protocol::{Action, Evidence, Hex, Request, SignedOrder};
use p384::ecdsa::VerifyingKey;
use p384::pkcs8::EncodePublicKey;
use serde_json::{Value, json};

use crate::log_writer::LogWriter;
use crate::record::{Asked, Client, Event, Record, VERSION};
use crate::share_request::ShareRequest;
use crate::{Token, enrolment, now};

/// The most bytes of JSON in an order. It bounds what a refused one puts in the log.
const MAX_ORDER: usize = 1024;

pub(crate) fn der(key: &VerifyingKey) -> Result<Hex> {
    Ok(Hex::of(key.to_public_key_der()?))
}

/// The keys that a new service answers to.
pub struct Setup {
    owner: VerifyingKey,
    officer: VerifyingKey,
    after_loss: bool,
}

impl Setup {
    /// With `after_loss`, the token may have had a log before.
    pub fn new(owner: VerifyingKey, officer: VerifyingKey, after_loss: bool) -> Self {
        Self {
            owner,
            officer,
            after_loss,
        }
    }

    pub fn begin_log(&self, log: &Path, token: &Token) -> Result<()> {
        LogWriter::create(log, token, |follows| {
            if let (Some(head), false) = (&follows, self.after_loss) {
                bail!(
                    "the token has a log already, of {} records: name it with --log, \
                     or give --after-loss if no copy of it is left",
                    head.number
                );
            }
            Ok(Event::Founded {
                service: der(token.public_key())?,
                owner: der(&self.owner)?,
                officer: der(&self.officer)?,
                follows,
                after_loss: self.after_loss,
            })
        })
    }
}

/// A running key service: its token and its log.
pub struct Service {
    token: Token,
    log_writer: LogWriter,
}

/// What the client gets: a value, or the cause of a refusal.
type Answer = Result<Value, String>;

impl Service {
    /// Opens the audit log, and checks it against the token.
    pub fn start(log: &Path, token: Token) -> Result<Self> {
        Ok(Self {
            log_writer: LogWriter::open(log, &token)?,
            token,
        })
    }

    /// Answers one request. An error is the token's or the disk's, and the service must end.
    pub(crate) fn answer(
        &self,
        client: &Client,
        request: Result<Request, String>,
    ) -> Result<Answer> {
        match request {
            Ok(Request::Status) => Ok(Ok(json!(
                self.log_writer.read_ledger(|it| it.status(now()))?
            ))),
            Ok(Request::Share(evidence, made_under)) => {
                self.share(client, &evidence, made_under.as_ref())
            }
            Ok(Request::Policy(policy)) => {
                let number = Policy::of_any_owner(&policy.0).map(|policy| policy.number());
                let event = number.map(|number| Event::Policy { number, policy });
                self.apply_and_record(client, Asked::Policy, event.map_err(Into::into))
            }
            Ok(Request::Order(order, evidence)) => self.order(client, order, evidence),
            Err(cause) => self.unreadable(client, cause),
        }
    }

    fn unreadable(&self, client: &Client, cause: String) -> Result<Answer> {
        self.apply_and_record(client, Asked::Unreadable, Err(anyhow!(cause)))
    }

    /// Records `event` if the ledger takes it, and else a refusal.
    fn apply_and_record(
        &self,
        client: &Client,
        asked: Asked,
        event: Result<Event>,
    ) -> Result<Answer> {
        let record = (self.log_writer).record(&self.token, Some(client), |ledger, time| {
            let applied =
                event.and_then(|event| ledger.apply(&event, time, VERSION).map(|()| event));
            applied.unwrap_or_else(|error| Event::Refused {
                asked,
                cause: format!("{error:#}"),
            })
        })?;
        log::info!("{}", record.to_string().trim_start());
        Ok(match record {
            Record {
                event: Event::Refused { cause, .. },
                ..
            } => Err(cause),
            _ => Ok(Value::Null),
        })
    }

    fn policy(&self) -> Result<Option<(u64, Hex)>> {
        self.log_writer
            .read_ledger(|ledger| ledger.policy().cloned())
    }

    fn order(
        &self,
        client: &Client,
        signed: SignedOrder,
        evidence: Option<Evidence>,
    ) -> Result<Answer> {
        if signed.order.signed_bytes().len() > MAX_ORDER {
            return self.unreadable(client, "the order is too long".into());
        }
        let action = signed.order.action.clone();
        let admitted = match &action {
            Action::Enrol { machine, .. } => check_by_policy(self.policy()?.as_ref(), |policy| {
                enrolment::admit(policy, evidence.as_ref(), machine)
            }),
            _ => Ok(()),
        };
        let event = admitted.map(|()| Event::Ordered(signed));
        self.apply_and_record(client, Asked::Order(action), event)
    }

    /// Evidence is checked outside the ledger's lock, and the ledger then sees whether the policy
    /// and the names still hold.
    fn share(
        &self,
        client: &Client,
        evidence: &[Evidence],
        made_under: Option<&Hex>,
    ) -> Result<Answer> {
        let log = self.log_writer.read_ledger(|ledger| ledger.log().clone())?;
        let request = match ShareRequest::read(evidence, log, made_under) {
            Ok(request) => request,
            Err(error) => return self.unreadable(client, error.to_string()),
        };
        let policy = self.policy()?;
        let admitted = check_by_policy(policy.as_ref(), |policy| request.admit(policy));
        let mut claim = request.claim(policy.map(|(number, _)| number));
        self.log_writer.read_ledger(|ledger| {
            for party in &mut claim.parties {
                party.name = ledger.name_of(&party.machine);
            }
        })?;
        let event = admitted.map(|()| Event::Granted(claim.clone()));
        Ok(
            match self.apply_and_record(client, Asked::Share(claim), event)? {
                Ok(_) => Ok(json!(request.grant(&self.token)?)),
                refusal => refusal,
            },
        )
    }
}

fn check_by_policy(
    policy: Option<&(u64, Hex)>,
    check: impl FnOnce(&Policy) -> Result<()>,
) -> Result<()> {
    let (_, bytes) = policy.context("the service has no policy: run `nestedsgx keyd policy`")?;
    check(&Policy::of_any_owner(&bytes.0)?)
}
