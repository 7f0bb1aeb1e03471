//! The requests and their answers.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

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

/// A monitor's petition or enrolment, with its chip's certificate table.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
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
#[non_exhaustive]
pub enum Request {
    /// One petition, or a source's and then its destination's. Answered with [`Granted`].
    Share(Vec<Evidence>),
    /// The owner's signed policy.
    Policy(Hex),
    /// An order to enrol comes with the enrolment.
    Order(SignedOrder, Option<Evidence>),
    /// Answered with [`Status`].
    Status,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Granted {
    pub key: Hex,
    /// One for each petition.
    pub grants: Vec<Hex>,
}

/// What only the officer can ask for.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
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
#[non_exhaustive]
pub struct Release {
    pub key: Hex,
    /// The only machine that may use it.
    pub to: Option<String>,
    /// In Unix seconds.
    pub until: u64,
}

impl Release {
    pub fn new(key: Hex, to: Option<String>, until: u64) -> Self {
        Self { key, to, until }
    }
}

/// The log and the number make an order good only once.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Order {
    pub log: Hex,
    pub number: u64,
    pub action: Action,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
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
#[non_exhaustive]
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
