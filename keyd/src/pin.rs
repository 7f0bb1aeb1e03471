//! A token's PIN. It comes from a file or the terminal, and is in no message.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use cryptoki::types::AuthPin;
use nestedsgx_attest::input;
use zeroize::Zeroizing;

pub struct Pin(pub(crate) AuthPin);

impl Pin {
    /// Reads the one line of `file`, or else asks. `option` is what names the file.
    pub fn read(file: Option<&Path>, option: &str) -> Result<Self> {
        let text = Zeroizing::new(match file {
            Some(path) => {
                // The path is left out, since it may be a PIN that was given by mistake.
                let bytes = input::read(path)
                    .with_context(|| format!("cannot read the file that {option} names"))?;
                input::text(&Zeroizing::new(bytes)).into_owned()
            }
            None => rpassword::prompt_password("The token's PIN: ")
                .with_context(|| format!("cannot ask for the PIN: give {option}"))?,
        });
        let pin = text.trim_matches(['\r', '\n']);
        ensure!(
            !pin.is_empty() && !pin.contains(['\r', '\n']),
            "a PIN must be one line ({option})"
        );
        Ok(Self(pin.into()))
    }
}
