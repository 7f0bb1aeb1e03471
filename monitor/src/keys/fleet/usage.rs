//! Whether a machine may still give its roots up.
//!
//! This is the whole decision, apart from keys, so that a model checker can drive it.

use nestedsgx_abi::protocol::fleet::refusal::LOSES_KEYS;

use crate::Refusal;
use crate::error::require;

/// The use that has been made of the roots in force since the VM started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Usage {
    /// No key or root has been given out.
    #[default]
    Unused,
    /// A record without them has been proposed, and the guest may have stored it in their place.
    Leaving,
    /// Something may depend on them.
    InUse,
}

impl Usage {
    /// Records that a key or a root is given out. Call it before a key or a root is given out. The
    /// refusal lasts until the guest loads a record.
    pub fn give(&mut self) -> Result<(), Refusal> {
        require(*self != Self::Leaving, Refusal::Unavailable)?;
        *self = Self::InUse;
        Ok(())
    }

    /// Records that a record is proposed. Call it before the guest gets a record, with whether that
    /// has all the roots in force.
    pub fn propose(&mut self, keeps_roots: bool) -> Result<(), Refusal> {
        if !keeps_roots {
            require(*self != Self::InUse, Refusal::Migration(LOSES_KEYS))?;
            *self = Self::Leaving;
        }
        Ok(())
    }

    /// Records that a record is loaded. Call it before a record comes into force.
    pub fn load(&mut self, keeps_roots: bool) -> Result<(), Refusal> {
        self.propose(keeps_roots)?;
        if *self == Self::Leaving {
            *self = Self::Unused;
        }
        Ok(())
    }
}
