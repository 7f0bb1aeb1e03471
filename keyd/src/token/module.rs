//! A vendor's library: finding a token in it, preparing a blank one, and logging in.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use cryptoki::context::{CInitializeArgs, CInitializeFlags, Pkcs11};
use cryptoki::session::{Session, UserType};
use cryptoki::slot::Slot;

use super::Failure;
use crate::Pin;

/// A vendor's PKCS#11 library.
pub struct Module(Pkcs11);

impl Module {
    pub fn load(path: &Path) -> Result<Self> {
        let load = || {
            let module = Self(Pkcs11::new(path).map_err(Failure)?);
            module.initialize().map(|()| module)
        };
        load().with_context(|| format!("cannot start the PKCS#11 module {}", path.display()))
    }

    fn initialize(&self) -> Result<(), Failure> {
        let arguments = CInitializeArgs::new(CInitializeFlags::OS_LOCKING_OK);
        self.0.initialize(arguments).map_err(Failure)
    }

    /// Makes the library connect to its tokens anew. No session may be open.
    pub(super) fn restart(&self) -> Result<()> {
        // This fails if the last restart got no further.
        let _ = self.0.clone().finalize();
        Ok(self.initialize()?)
    }

    /// Each token's slot, and its label unless it is blank.
    fn tokens(&self) -> Result<Vec<(Slot, Option<String>)>> {
        let describe = |slot| {
            let token = self.0.get_token_info(slot).map_err(Failure)?;
            let label = token.token_initialized().then(|| token.label().into());
            Ok((slot, label))
        };
        let slots = self.0.get_slots_with_token().map_err(Failure)?;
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
                    .map_err(Failure)?;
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
        Ok(set_pin().map_err(Failure)?)
    }

    pub(super) fn log_in(&self, label: &str, pin: &Pin) -> Result<(Slot, Session)> {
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
        let session = self.open_session(slot)?;
        let login = session.login(UserType::User, Some(&pin.0));
        login
            .map_err(Failure)
            .context("cannot log in to the token")?;
        Ok((slot, session))
    }

    /// Opens a session that can write, since AWS CloudHSM has no other kind.
    pub(super) fn open_session(&self, slot: Slot) -> Result<Session, Failure> {
        self.0.open_rw_session(slot).map_err(Failure)
    }
}
