//! The errors of a token's calls.

use std::fmt;

use cryptoki::context::Function;
use cryptoki::error::{Error, RvError};

/// A call of the token that failed.
#[derive(Debug)]
pub struct Failure(pub Error);

impl Failure {
    /// Whether the token, or the way to it, failed. Otherwise it has judged the call and refused it.
    pub fn is_disconnection(&self) -> bool {
        use RvError::*;
        matches!(
            self.0,
            Error::Pkcs11(
                DeviceError
                    | DeviceRemoved
                    | TokenNotPresent
                    | SessionClosed
                    | SessionCount
                    | SessionHandleInvalid
                    | UserNotLoggedIn,
                _
            )
        )
    }

    /// Whether this is a login that the token may have counted towards locking the PIN.
    pub fn counts_against_pin(&self) -> bool {
        matches!(self.0, Error::Pkcs11(_, Function::Login)) && !self.is_disconnection()
    }
}

/// The crate's own text for an error is a paragraph of the standard.
impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Error::Pkcs11(RvError::PinIncorrect, _) => out.write_str("the PIN is wrong"),
            Error::Pkcs11(RvError::PinLocked, _) => out.write_str("the PIN is locked"),
            Error::Pkcs11(RvError::PinLenRange, _) => {
                out.write_str("the PIN is too short or too long")
            }
            Error::Pkcs11(code, function) => {
                write!(out, "the token's C_{function:?} gives {code:?}")
            }
            other => other.fmt(out),
        }
    }
}

impl std::error::Error for Failure {}

/// The result of a call that only some tokens take: `None` if this one refuses it.
pub fn unless_refused<T>(result: Result<T, Error>) -> Result<Option<T>, Failure> {
    match result.map_err(Failure) {
        Err(failure) if failure.is_disconnection() => Err(failure),
        result => Ok(result.ok()),
    }
}
