//! The log's records. Each is one line: `{"record":RECORD,"signature":"HEX"}`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use nestedsgx_attest::input;
use nestedsgx_keyd_protocol::{Action, Hex, SignedOrder};
use p384::pkcs8::der::DateTime;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha384};

/// The version of new records. In those of version 1, a release need not name its machine.
pub const VERSION: u32 = 2;
const SIGNED_AS: &[u8] = b"NestedSGX/log/v1";
const HEAD_MAGIC: &[u8] = b"NSGXhed1";
const OPENING: &str = "{\"record\":";
const MIDDLE: &str = ",\"signature\":\"";
const CLOSING: &str = "\"}";

/// A record's number and the SHA-384 of its line, which stand for the whole log up to there.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Head {
    pub(crate) number: u64,
    pub(crate) hash: Hex,
}

impl Head {
    pub(crate) fn of(number: u64, line: &str) -> Self {
        let hash = Hex::of(Sha384::digest(line));
        Self { number, hash }
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        [HEAD_MAGIC, &self.number.to_le_bytes(), &self.hash.0].concat()
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (number, hash) = bytes.strip_prefix(HEAD_MAGIC)?.split_first_chunk()?;
        (hash.len() == 48).then(|| Self {
            number: u64::from_le_bytes(*number),
            hash: Hex::of(hash),
        })
    }
}

impl fmt::Display for Head {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.number, self.hash)
    }
}

impl FromStr for Head {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text.trim().split_once(':');
        let parts = parts.and_then(|(number, hash)| Some((number.parse().ok()?, hash)));
        match parts {
            Some((number @ 1.., hash)) => Ok(Self {
                number,
                hash: Hex::of(input::hex_array::<48>(hash)?),
            }),
            _ => Err("a head is NUMBER:HASH, as `nestedsgx audit` prints it".into()),
        }
    }
}

impl TryFrom<String> for Head {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Head> for String {
    fn from(head: Head) -> Self {
        head.to_string()
    }
}

#[derive(Deserialize, Serialize)]
pub struct Record {
    pub version: u32,
    /// From 1.
    pub number: u64,
    /// The hash of the record before, and empty in the first.
    pub previous: Hex,
    /// In Unix seconds, by the service's clock.
    pub time: u64,
    pub client: Option<Client>,
    pub event: Event,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Client {
    pub address: String,
    /// The SHA-256 of its TLS certificate.
    pub certificate: Hex,
}

#[derive(Deserialize, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Event {
    /// The three keys are DER. `follows` is what the token knew of a log that was lost. A token
    /// whose keys alone were replicated knows nothing, and then only `after_loss` tells of the loss.
    Founded {
        service: Hex,
        owner: Hex,
        officer: Hex,
        follows: Option<Head>,
        #[serde(default)]
        after_loss: bool,
    },
    /// `discarded_bytes` are those of a record that a crash left half written.
    Started {
        discarded_bytes: u64,
    },
    Policy {
        number: u64,
        policy: Hex,
    },
    Ordered(SignedOrder),
    Granted(Claim),
    /// What was asked for is only the client's word.
    Refused {
        asked: Asked,
        cause: String,
    },
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Asked {
    Share(Claim),
    Order(Action),
    Policy,
    Unreadable,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    Migration,
    Backup,
    Restore,
    Escrow,
    Recover,
}

/// A request for a share.
#[derive(Clone, Deserialize, Serialize)]
pub struct Claim {
    pub purpose: Purpose,
    pub key: Hex,
    /// The number of the policy by which it was judged.
    pub policy: Option<u64>,
    /// One, or a source and its destination.
    pub parties: Vec<Party>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Party {
    /// Under which the machine is enrolled.
    pub name: Option<String>,
    /// The SHA-256 of its enrolment.
    pub machine: Hex,
    /// The SHA-384 of the monitor's request.
    pub session: Hex,
}

/// What the token signs for a record's JSON.
pub fn signed_bytes(json: &str) -> Vec<u8> {
    [SIGNED_AS, json.as_bytes()].concat()
}

pub fn join(json: &str, signature: &[u8]) -> String {
    format!("{OPENING}{json}{MIDDLE}{}{CLOSING}", Hex::of(signature))
}

/// A line's JSON, as it was signed, and its signature.
pub fn split(line: &str) -> Option<(&str, Hex)> {
    let inner = line.strip_prefix(OPENING)?.strip_suffix(CLOSING)?;
    let (json, signature) = inner.rsplit_once(MIDDLE)?;
    Some((json, signature.to_owned().try_into().ok()?))
}

pub fn date(seconds: u64) -> String {
    let date = DateTime::from_unix_duration(Duration::from_secs(seconds));
    date.map_or(seconds.to_string(), |date| date.to_string())
}

impl fmt::Display for Purpose {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Migration => "migration",
            Self::Backup => "backup",
            Self::Restore => "restore",
            Self::Escrow => "escrow",
            Self::Recover => "recovery",
        })
    }
}

impl fmt::Display for Party {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name {
            Some(name) => out.write_str(name),
            None => write!(out, "machine {:.16}", self.machine),
        }
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.purpose)?;
        match &self.parties[..] {
            [source, destination] => write!(out, " from {source} to {destination}")?,
            [only] => write!(out, " on {only}")?,
            _ => {}
        }
        write!(out, ", key {:.16}", self.key)
    }
}

fn describe(action: &Action) -> String {
    match action {
        Action::Enrol { name, machine } => format!("enrol machine {machine:.16} as {name}"),
        Action::Revoke { name } => format!("revoke {name}"),
        Action::Release(release) => format!(
            "release key {:.16} to {} until {}",
            release.key,
            release.to.as_deref().unwrap_or("any enrolled machine"),
            date(release.until)
        ),
        Action::Withdraw { key } => format!("withdraw the release of key {key:.16}"),
        Action::Appoint { .. } => "appoint a new officer".into(),
    }
}

impl fmt::Display for Record {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (word, text) = match &self.event {
            Event::Founded {
                follows: Some(lost),
                ..
            } => ("founded", format!("AFTER THE LOSS of the log {lost}")),
            Event::Founded {
                after_loss: true, ..
            } => ("founded", "AFTER THE LOSS of a log and its head".into()),
            Event::Founded { .. } => ("founded", String::new()),
            Event::Started { discarded_bytes: 0 } => ("started", String::new()),
            Event::Started { discarded_bytes } => (
                "started",
                format!("without {discarded_bytes} bytes of an unfinished record"),
            ),
            Event::Policy { number, .. } => ("policy", format!("number {number}")),
            Event::Ordered(signed) => ("officer", describe(&signed.order.action)),
            Event::Granted(claim) => ("granted", claim.to_string()),
            Event::Refused { asked, cause } => {
                let asked = match asked {
                    Asked::Share(claim) => claim.to_string(),
                    Asked::Order(action) => describe(action),
                    Asked::Policy => "a policy".into(),
                    Asked::Unreadable => "a request".into(),
                };
                ("REFUSED", format!("{asked}: {cause}"))
            }
        };
        let line = format!("{:>5} {} {word:<7} {text}", self.number, date(self.time));
        // A client's text must not start a line of its own, or steer a terminal.
        out.write_str(&line.trim_end().replace(char::is_control, "?"))
    }
}
