//! The PKCS#11 token: a signing key and a secret that never leave it, and the head of the log.

use std::path::Path;
use std::sync::{Condvar, Mutex};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use cryptoki::context::{CInitializeArgs, CInitializeFlags, Pkcs11};
use cryptoki::error::{Error as Failure, RvError};
use cryptoki::mechanism::Mechanism;
use cryptoki::object::{Attribute, AttributeType, KeyType, ObjectClass, ObjectHandle};
use cryptoki::session::{Session, UserType};
use cryptoki::slot::Slot;
use nestedsgx_attest_core::key_service::Share;
use p384::NistP384;
use p384::ecdsa::signature::Verifier;
use p384::ecdsa::{Signature, VerifyingKey};
use p384::pkcs8::AssociatedOid;
use p384::pkcs8::der::Encode;
use sha2::{Digest, Sha384};
use zeroize::Zeroizing;

use crate::{Head, Pin, lock};

const SIGNING: &str = "nestedsgx-keyd signing";
const SHARES: &str = "nestedsgx-keyd shares";
const HEAD: &str = "nestedsgx-keyd head";
/// The most requests that the token works on at once.
const SESSIONS: usize = 16;

/// The crate's own text for an error is a paragraph of the standard.
fn explain(failure: Failure) -> Error {
    match failure {
        Failure::Pkcs11(RvError::PinIncorrect, _) => anyhow!("the PIN is wrong"),
        Failure::Pkcs11(RvError::PinLocked, _) => anyhow!("the PIN is locked"),
        Failure::Pkcs11(RvError::PinLenRange, _) => anyhow!("the PIN is too short or too long"),
        Failure::Pkcs11(code, function) => anyhow!("the token's C_{function:?} gives {code:?}"),
        other => anyhow!("{other}"),
    }
}

/// A vendor's PKCS#11 library.
pub struct Module(Pkcs11);

impl Module {
    pub fn load(path: &Path) -> Result<Self> {
        let loaded = Pkcs11::new(path).and_then(|library| {
            library.initialize(CInitializeArgs::new(CInitializeFlags::OS_LOCKING_OK))?;
            Ok(Self(library))
        });
        let loaded = loaded.map_err(explain);
        loaded.with_context(|| format!("cannot start the PKCS#11 module {}", path.display()))
    }

    /// Each token's slot, and its label unless it is blank.
    fn tokens(&self) -> Result<Vec<(Slot, Option<String>)>> {
        let describe = |slot| {
            let token = self.0.get_token_info(slot).map_err(explain)?;
            let label = token.token_initialized().then(|| token.label().into());
            Ok((slot, label))
        };
        let slots = self.0.get_slots_with_token().map_err(explain)?;
        slots.into_iter().map(describe).collect()
    }

    fn slots(&self, label: Option<&str>) -> Result<Vec<Slot>> {
        let mut tokens = self.tokens()?;
        tokens.retain(|(_, its)| its.as_deref() == label);
        Ok(tokens.into_iter().map(|(slot, _)| slot).collect())
    }

    /// Gives the one blank token a label and its PINs, unless a token has that label already.
    pub fn prepare_token(&self, label: &str, so_pin: &Pin, pin: &Pin) -> Result<()> {
        ensure!(
            (1..=32).contains(&label.len()),
            "a token's label has 1 to 32 bytes"
        );
        let slot = match (&self.slots(Some(label))?[..], &self.slots(None)?[..]) {
            ([slot, ..], _) => *slot,
            ([], [blank]) => {
                self.0
                    .init_token(*blank, &so_pin.0, label)
                    .map_err(explain)?;
                *blank
            }
            ([], blank) => bail!(
                "the module has {} blank tokens: prepare one with its vendor's tool",
                blank.len()
            ),
        };
        let set_pin = || {
            if self.0.get_token_info(slot)?.user_pin_initialized() {
                return Ok(());
            }
            let session = self.0.open_rw_session(slot)?;
            session.login(UserType::So, Some(&so_pin.0))?;
            session.init_pin(&pin.0)?;
            session.logout()
        };
        set_pin().map_err(explain)
    }

    fn log_in(&self, label: &str, pin: &Pin) -> Result<(Slot, Session)> {
        let slot = match self.slots(Some(label))?[..] {
            [slot] => slot,
            [] => {
                let labels: Vec<String> = self.tokens()?.into_iter().flat_map(|t| t.1).collect();
                bail!(
                    "the module has no token {label:?}, only {labels:?}; \
                     `nestedsgx keyd init --so-pin-file` prepares a blank one"
                )
            }
            _ => bail!("the module has several tokens with the label {label:?}"),
        };
        let session = self.0.open_rw_session(slot).map_err(explain)?;
        let login = session.login(UserType::User, Some(&pin.0));
        login
            .map_err(explain)
            .context("cannot log in to the token")?;
        Ok((slot, session))
    }

    /// Opens a token that has the service's keys.
    pub fn open(&self, label: &str, pin: &Pin) -> Result<Token> {
        let (slot, session) = self.log_in(label, pin)?;
        self.with_keys(slot, session)
    }

    /// Opens a token, and first makes those of the keys that it lacks.
    pub fn open_or_make(&self, label: &str, pin: &Pin) -> Result<Token> {
        let (slot, session) = self.log_in(label, pin)?;
        make_keys(&session).context("cannot make the service's keys")?;
        self.with_keys(slot, session)
    }

    fn with_keys(&self, slot: Slot, session: Session) -> Result<Token> {
        let key = |template: Vec<Attribute>| match find(&session, &template)?[..] {
            [key] => Ok(key),
            [] => bail!("the token lacks the service's keys: run `nestedsgx keyd init`"),
            _ => bail!("the token has a key of the service's twice"),
        };
        let signing = key(guarded(ObjectClass::PRIVATE_KEY, SIGNING))?;
        let shares = key(guarded(ObjectClass::SECRET_KEY, SHARES))?;
        let public = key(object(ObjectClass::PUBLIC_KEY, SIGNING))?;
        let attributes = session.get_attributes(public, &[AttributeType::EcPoint]);
        // The standard wraps the point in an octet string, and some tokens do not.
        let public = match &attributes.map_err(explain)?[..] {
            [Attribute::EcPoint(bytes)] => (bytes.last_chunk::<97>())
                .and_then(|point| VerifyingKey::from_sec1_bytes(point).ok()),
            _ => None,
        };
        // A small token allows fewer.
        let more = (1..SESSIONS).map_while(|_| self.0.open_rw_session(slot).ok());
        Ok(Token {
            public: public.context("the token's public key is not a P-384 key")?,
            idle: Mutex::new(more.chain([session]).collect()),
            returned: Condvar::new(),
            signing,
            shares,
        })
    }
}

fn object(class: ObjectClass, label: &str) -> Vec<Attribute> {
    vec![
        Attribute::Class(class),
        Attribute::Token(true),
        Attribute::Label(label.into()),
        Attribute::Private(class != ObjectClass::PUBLIC_KEY),
    ]
}

/// A key that can sign, and cannot be read. No other is made, or used.
fn guarded(class: ObjectClass, label: &str) -> Vec<Attribute> {
    let mut template = object(class, label);
    template.extend([
        Attribute::Sensitive(true),
        Attribute::Extractable(false),
        Attribute::Sign(true),
        Attribute::Decrypt(false),
        Attribute::Unwrap(false),
        Attribute::Derive(false),
    ]);
    template
}

fn find(session: &Session, template: &[Attribute]) -> Result<Vec<ObjectHandle>> {
    session.find_objects(template).map_err(explain)
}

fn make_keys(session: &Session) -> Result<()> {
    let mut private = guarded(ObjectClass::PRIVATE_KEY, SIGNING);
    if find(session, &private)?.is_empty() {
        let mut public = object(ObjectClass::PUBLIC_KEY, SIGNING);
        let (curve, id) = (NistP384::OID.to_der()?, Attribute::Id(SIGNING.into()));
        public.extend([
            Attribute::EcParams(curve),
            Attribute::Verify(true),
            id.clone(),
        ]);
        private.push(id);
        let made = session.generate_key_pair(&Mechanism::EccKeyPairGen, &public, &private);
        made.map_err(explain)?;
    }
    let mut secret = guarded(ObjectClass::SECRET_KEY, SHARES);
    if find(session, &secret)?.is_empty() {
        secret.extend([
            Attribute::KeyType(KeyType::GENERIC_SECRET),
            Attribute::ValueLen(32.into()),
            Attribute::Encrypt(false),
            Attribute::Wrap(false),
        ]);
        let made = session.generate_key(&Mechanism::GenericSecretKeyGen, &secret);
        made.map_err(explain)?;
    }
    Ok(())
}

/// A token with the service's keys, logged in. Any number of threads can use it.
pub struct Token {
    idle: Mutex<Vec<Session>>,
    returned: Condvar,
    signing: ObjectHandle,
    shares: ObjectHandle,
    public: VerifyingKey,
}

/// The head that the token holds, and the objects that its successor replaces.
#[derive(Default)]
pub(crate) struct Anchor {
    pub head: Option<Head>,
    objects: Vec<ObjectHandle>,
}

impl Token {
    /// The key that a policy names.
    pub fn public_key(&self) -> &VerifyingKey {
        &self.public
    }

    fn with_session<T>(&self, work: impl FnOnce(&Session) -> Result<T>) -> Result<T> {
        let idle = (self.returned).wait_while(lock(&self.idle)?, |idle| idle.is_empty());
        let session = idle.ok().and_then(|mut idle| idle.pop());
        let session = session.context("the token's sessions are lost")?;
        let result = work(&session);
        lock(&self.idle)?.push(session);
        self.returned.notify_one();
        result
    }

    /// ECDSA with SHA-384.
    pub(crate) fn sign(&self, message: &[u8]) -> Result<[u8; 96]> {
        let digest = Sha384::digest(message);
        let bytes = self.with_session(|session| {
            (session.sign(&Mechanism::Ecdsa, self.signing, &digest)).map_err(explain)
        })?;
        // A wrong one in the log would stop the service for good.
        let checked =
            Signature::from_slice(&bytes).and_then(|its| self.public.verify(message, &its));
        (checked.ok().and(bytes.try_into().ok()))
            .context("the token's signature does not fit its public key")
    }

    /// The HMAC-SHA-256 of `name` under the token's secret.
    pub(crate) fn share(&self, name: &[u8]) -> Result<Share> {
        let bytes = Zeroizing::new(self.with_session(|session| {
            (session.sign(&Mechanism::Sha256Hmac, self.shares, name)).map_err(explain)
        })?);
        let share = bytes[..].try_into().map(Zeroizing::new);
        share.context("the token's HMAC has the wrong size")
    }

    /// The latest head. A crash can leave the one before it too, or half an object.
    pub(crate) fn anchor(&self) -> Result<Anchor> {
        let read = |session: &Session| {
            let objects = find(session, &object(ObjectClass::DATA, HEAD))?;
            let mut head = None;
            for &object in &objects {
                let value = session.get_attributes(object, &[AttributeType::Value]);
                if let [Attribute::Value(bytes)] = &value.map_err(explain)?[..] {
                    head = head.max(Head::from_bytes(bytes));
                }
            }
            Ok(Anchor { head, objects })
        };
        // A running service may replace an object between our two calls.
        let mut attempts = std::iter::repeat_with(|| self.with_session(read));
        let found =
            (attempts.by_ref().take(10)).find(|it| it.as_ref().is_ok_and(|it| it.head.is_some()));
        found.unwrap_or_else(|| self.with_session(read))
    }

    /// Many tokens cannot change an object's value, and none promises to do so whole. So the new
    /// head is made before the old is destroyed.
    ///
    /// Of two services that do this at once, with copies of one log, at least one sees the other's.
    pub(crate) fn advance(&self, anchor: &mut Anchor, head: &Head) -> Result<()> {
        self.with_session(|session| {
            let heads = object(ObjectClass::DATA, HEAD);
            let template = [&heads[..], &[Attribute::Value(head.to_bytes())]].concat();
            let new = session.create_object(&template).map_err(explain)?;
            let mut others = find(session, &heads)?;
            others.retain(|&object| object != new);
            let is_ours = |object| anchor.objects.contains(object);
            if others.len() != anchor.objects.len() || !others.iter().all(is_ours) {
                session.destroy_object(new).map_err(explain)?;
                bail!("another service is using this token");
            }
            for old in others {
                session.destroy_object(old).map_err(explain)?;
            }
            *anchor = Anchor {
                head: Some(head.clone()),
                objects: vec![new],
            };
            Ok(())
        })
    }
}
