//! The commit: which of two copies of an enclave may run.
//!
//! This is the whole decision, apart from keys and memory, so that a model checker can drive it.
//! A method that takes a message is called only once the message has proved authentic.

use crate::Refusal;
use crate::error::require;
use nestedsgx_abi::protocol::migration::refusal::WRONG_STATE;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Source,
    Destination,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Stage {
    Opened,
    Verified,
    Frozen,
    Committed,
}

/// One side's progress. The stage never goes back, and every step may be repeated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Commit {
    role: Role,
    stage: Stage,
}

impl Commit {
    pub const fn new(role: Role) -> Self {
        Self {
            role,
            stage: Stage::Opened,
        }
    }

    pub const fn role(self) -> Role {
        self.role
    }

    pub const fn stage(self) -> Stage {
        self.stage
    }

    /// Refuses unless this side has the role and has come as far as `stage`.
    pub fn expect(self, role: Role, stage: Stage) -> Result<(), Refusal> {
        let fits = self.role == role && self.stage >= stage;
        require(fits, Refusal::Migration(WRONG_STATE))
    }

    fn advance(&mut self, role: Role, from: Stage, to: Stage) -> Result<(), Refusal> {
        self.expect(role, from)?;
        self.stage = self.stage.max(to);
        Ok(())
    }

    pub fn verified(&mut self) {
        self.stage = self.stage.max(Stage::Verified);
    }

    /// The source's threads have all left. It may now send `Frozen`.
    pub fn freeze(&mut self) -> Result<(), Refusal> {
        self.advance(Role::Source, Stage::Verified, Stage::Frozen)
    }

    /// The destination has `Frozen`.
    pub fn prepare(&mut self) -> Result<(), Refusal> {
        self.advance(Role::Destination, Stage::Verified, Stage::Frozen)
    }

    /// Whether the destination may say that it is ready.
    pub fn ready(self) -> Result<(), Refusal> {
        self.expect(Role::Destination, Stage::Frozen)
    }

    /// The source has heard that. Only after this may it release the token.
    pub fn commit(&mut self) -> Result<(), Refusal> {
        self.advance(Role::Source, Stage::Frozen, Stage::Committed)
    }

    /// The destination has the token.
    pub fn start(&mut self) -> Result<(), Refusal> {
        self.advance(Role::Destination, Stage::Frozen, Stage::Committed)
    }

    /// Whether this side's copy is the one that lives on if the session ends now.
    pub fn owns_enclaves(self) -> bool {
        (self.stage == Stage::Committed) == (self.role == Role::Destination)
    }
}
