//! The PKCS#11 token: a signing key and a secret that never leave it, and the head of the log.

mod failure;
mod head;
mod keys;
mod module;

use std::sync::{Condvar, Mutex, RwLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use cryptoki::mechanism::Mechanism;
use cryptoki::session::Session;
use nestedsgx_attest_core::key_service::Share;
use p384::ecdsa::signature::Verifier;
use p384::ecdsa::{Signature, VerifyingKey};
use sha2::{Digest, Sha384};
use zeroize::Zeroizing;

use crate::{Pin, lock};
use failure::Failure;
pub(crate) use head::Anchor;
use keys::Keys;
pub use module::Module;

/// The most requests that the token works on at once.
const SESSIONS: usize = 16;
/// How long a token may be out of reach. A client waits twice as long for its answer.
const RECONNECT_FOR: Duration = Duration::from_secs(30);

/// The sessions of one login, and the handles of the keys, which may last no longer.
struct Login {
    idle: Mutex<Vec<Session>>,
    returned: Condvar,
    keys: Keys,
    /// How many logins came before.
    number: u64,
}

impl Login {
    fn new(module: &Module, label: &str, pin: &Pin, make_keys: bool) -> Result<Self> {
        let (slot, session) = module.log_in(label, pin)?;
        if make_keys {
            keys::make_missing(&session).context("cannot make the service's keys")?;
        }
        let keys = Keys::find(&session)?;
        // A small token allows fewer.
        let more = (1..SESSIONS).map_while(|_| module.open_session(slot).ok());
        Ok(Self {
            idle: Mutex::new(more.chain([session]).collect()),
            returned: Condvar::new(),
            keys,
            number: 0,
        })
    }

    fn with_session<T>(&self, work: impl FnOnce(&Session, &Keys) -> Result<T>) -> Result<T> {
        let idle = (self.returned).wait_while(lock(&self.idle)?, |idle| idle.is_empty());
        let session = idle.ok().and_then(|mut idle| idle.pop());
        let session = session.context(LOST)?;
        let result = work(&session, &self.keys);
        lock(&self.idle)?.push(session);
        self.returned.notify_one();
        result
    }
}

const LOST: &str = "the token's sessions are lost";

/// A token with the service's keys, logged in. Any number of threads can use it.
pub struct Token {
    /// The cause, once a new login has failed. No other is tried, since that could lock the PIN.
    login: RwLock<Result<Login, String>>,
    module: Module,
    label: String,
    pin: Pin,
    public: VerifyingKey,
}

impl Token {
    /// Opens a token that has the service's keys.
    pub fn open(module: Module, label: &str, pin: Pin) -> Result<Self> {
        Self::new(module, label, pin, false)
    }

    /// Opens a token, and first makes those of the keys that it lacks.
    pub fn open_or_make(module: Module, label: &str, pin: Pin) -> Result<Self> {
        Self::new(module, label, pin, true)
    }

    fn new(module: Module, label: &str, pin: Pin, make_keys: bool) -> Result<Self> {
        let login = Login::new(&module, label, &pin, make_keys)?;
        Ok(Self {
            public: login.keys.public,
            login: RwLock::new(Ok(login)),
            module,
            label: label.into(),
            pin,
        })
    }

    /// The key that a policy names.
    pub fn public_key(&self) -> &VerifyingKey {
        &self.public
    }

    /// Runs `work`, and once more after a new login if a call of the token fails. Tokens tell of a
    /// lost session by many codes, such as that of an invalid key, so any code counts.
    fn run<T>(&self, mut work: impl FnMut(&Session, &Keys) -> Result<T>) -> Result<T> {
        let mut attempt = || {
            let login = self.login.read().ok().context(LOST)?;
            let login = login.as_ref().map_err(|cause| anyhow!("{cause}"))?;
            anyhow::Ok((login.number, login.with_session(&mut work)))
        };
        match attempt()? {
            (number, Err(error)) if error.is::<Failure>() => {
                self.log_in_again(number, &error)?;
                attempt()?.1
            }
            (_, outcome) => outcome,
        }
    }

    /// Replaces the login with this number, unless another thread has done so.
    fn log_in_again(&self, number: u64, cause: &anyhow::Error) -> Result<()> {
        let mut login = self.login.write().ok().context(LOST)?;
        if login.as_ref().is_ok_and(|login| login.number == number) {
            // A token takes no new login until all the sessions of the last are closed.
            *login = Err(LOST.into());
            let number = number + 1;
            *login = (self.reconnect().map(|new| Login { number, ..new }))
                .map_err(|error| format!("{cause:#}, and then: {error:#}"));
        }
        Ok(())
    }

    fn reconnect(&self) -> Result<Login> {
        let began = Instant::now();
        loop {
            let connected = (self.module.restart())
                .and_then(|()| Login::new(&self.module, &self.label, &self.pin, false));
            match connected {
                Ok(login) => {
                    ensure!(
                        login.keys.public == self.public,
                        "another token has taken its place"
                    );
                    return Ok(login);
                }
                Err(error)
                    if error
                        .downcast_ref()
                        .is_some_and(Failure::counts_against_pin)
                        || began.elapsed() > RECONNECT_FOR =>
                {
                    return Err(error);
                }
                Err(_) => std::thread::sleep(Duration::from_millis(500)),
            }
        }
    }

    /// Signs by ECDSA with SHA-384.
    pub(crate) fn sign(&self, message: &[u8]) -> Result<[u8; 96]> {
        let digest = Sha384::digest(message);
        let bytes = self.run(|session, keys| {
            Ok((session.sign(&Mechanism::Ecdsa, keys.signing, &digest)).map_err(Failure)?)
        })?;
        // A wrong one in the log would stop the service for good.
        let checked =
            Signature::from_slice(&bytes).and_then(|its| self.public.verify(message, &its));
        (checked.ok().and(bytes.try_into().ok()))
            .context("the token's signature does not fit its public key")
    }

    /// The HMAC-SHA-256 of `name` under the token's secret.
    pub(crate) fn share(&self, name: &[u8]) -> Result<Share> {
        let bytes = Zeroizing::new(self.run(|session, keys| {
            Ok((session.sign(&Mechanism::Sha256Hmac, keys.shares, name)).map_err(Failure)?)
        })?);
        let share = bytes[..].try_into().map(Zeroizing::new);
        share.context("the token's HMAC has the wrong size")
    }
}
