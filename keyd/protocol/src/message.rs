//! The requests and their answers.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha384};

/// Bytes, which JSON holds in hex.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Hex(pub Vec<u8>);

impl Hex {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(bytes.as_ref().into())
    }
}

impl TryFrom<String> for Hex {
    type Error = hex::FromHexError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        hex::decode(text).map(Self)
    }
}

impl From<Hex> for String {
    fn from(bytes: Hex) -> Self {
        hex::encode(bytes.0)
    }
}

/// A precision gives only that many digits.
impl fmt::Display for Hex {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&hex::encode(&self.0))
    }
}

/// The name of a key, by which the officer releases it and from which the token derives its share.
///
/// `sender` is the digest of the hello of the session that sends, and `log` is the log under which
/// the key was made. A hello is public and can be shown again, but a log that has forgotten it gives
/// it another name. A backup whose header names no log has the digest alone as its key's name.
pub fn key_name(sender: &[u8; 48], log: Option<&Hex>) -> Hex {
    match log {
        Some(log) => Hex::of(Sha384::digest(
            [b"NestedSGX/key/v2", &sender[..], &log.0].concat(),
        )),
        None => Hex::of(sender),
    }
}

/// A monitor's attested request or enrolment, with its chip's certificate table.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Evidence {
    pub attested: Hex,
    pub certificates: Hex,
}

impl Evidence {
    pub fn new(attested: &[u8], certificates: &[u8]) -> Self {
        Self {
            attested: Hex::of(attested),
            certificates: Hex::of(certificates),
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// One monitor's request, or a source's and then its destination's. Answered with [`Granted`].
    /// A restore or a recovery adds the [`Granted::log`] that its file has kept.
    Share(Vec<Evidence>, Option<Hex>),
    /// The owner's signed policy.
    Policy(Hex),
    /// An order to enrol comes with the enrolment.
    Order(SignedOrder, Option<Evidence>),
    /// Answered with [`Status`].
    Status,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Granted {
    pub key: Hex,
    /// The hash of the log's first record. A backup must keep it, since [`key_name`] needs it.
    pub log: Hex,
    /// The encrypted share, once for each monitor that asked.
    pub grants: Vec<Hex>,
}

/// What only the officer can ask for.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Enrol {
        name: String,
        machine: Hex,
    },
    Revoke {
        name: String,
    },
    /// Lets one session open a backup or an escrow. It replaces an unused release of that key.
    Release(Release),
    Withdraw {
        key: Hex,
    },
    /// Hands the office to this public key.
    Appoint {
        officer: Hex,
    },
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Release {
    pub key: Hex,
    /// The name of the only machine that may use it. Only records of version 1 lack it.
    pub to: Option<String>,
    /// That machine's fingerprint, since a name can pass to another. Records of version 1 lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine: Option<Hex>,
    /// In Unix seconds.
    pub until: u64,
}

impl Release {
    pub fn new(key: Hex, to: String, machine: Hex, until: u64) -> Self {
        Self {
            key,
            to: Some(to),
            machine: Some(machine),
            until,
        }
    }
}

/// The log and the number make an order good only once.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Order {
    pub log: Hex,
    pub number: u64,
    pub action: Action,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SignedOrder {
    pub order: Order,
    pub signature: Hex,
}

impl Order {
    /// What the officer signs. Logs hold such signatures, so an action's JSON must never change.
    pub fn signed_bytes(&self) -> Vec<u8> {
        let json = serde_json::to_vec(self).expect("an order has no map");
        [b"NestedSGX/ord/v1", &json[..]].concat()
    }

    pub fn signed(self, signature: &[u8]) -> SignedOrder {
        SignedOrder {
            order: self,
            signature: Hex::of(signature),
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Status {
    /// The hash of the log's first record.
    pub log: Hex,
    /// How many orders have been carried out.
    pub orders: u64,
    /// The number of the policy in force.
    pub policy: Option<u64>,
    /// Each name with its fingerprint.
    pub machines: BTreeMap<String, Hex>,
    /// Those that can still be used.
    pub releases: Vec<Release>,
}

impl Status {
    pub fn next_order(&self, action: Action) -> Order {
        Order {
            log: self.log.clone(),
            number: self.orders.saturating_add(1),
            action,
        }
    }
}
