//! The commit: which of two copies of an enclave may run.
//!
//! This is the whole decision, apart from keys and memory, so that a model checker can drive it.
//! A method that takes a message is called only once the message has proved authentic.

use crate::Refusal;
use crate::error::require;
use nestedsgx_abi::protocol::migration::refusal::WRONG_STATE;

/// The direction of a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// The side that the enclaves leave.
    Source,
    /// The side at which they arrive.
    Destination,
}

/// The stages of a session, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Stage {
    /// The peer is not verified yet.
    Opened,
    /// The peer is verified.
    Verified,
    /// The source's enclaves have stopped.
    Frozen,
    /// The enclaves belong to the destination.
    Committed,
}

/// One side's progress. The stage never goes back, and every step may be repeated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Commit {
    role: Role,
    stage: Stage,
}

impl Commit {
    /// A side that has just been opened.
    pub const fn new(role: Role) -> Self {
        Self {
            role,
            stage: Stage::Opened,
        }
    }

    /// This side's direction.
    pub const fn role(self) -> Role {
        self.role
    }

    /// How far this side has come.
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

    /// Records that the peer is verified.
    pub fn verified(&mut self) {
        self.stage = self.stage.max(Stage::Verified);
    }

    /// Records that the source's threads have all left. It may now send `Frozen`.
    pub fn freeze(&mut self) -> Result<(), Refusal> {
        self.advance(Role::Source, Stage::Verified, Stage::Frozen)
    }

    /// Records that the destination has `Frozen`.
    pub fn prepare(&mut self) -> Result<(), Refusal> {
        self.advance(Role::Destination, Stage::Verified, Stage::Frozen)
    }

    /// Whether the destination may say that it is ready.
    pub fn ready(self) -> Result<(), Refusal> {
        self.expect(Role::Destination, Stage::Frozen)
    }

    /// Records that the source has heard that the destination is ready. Only then may it release
    /// the token.
    pub fn commit(&mut self) -> Result<(), Refusal> {
        self.advance(Role::Source, Stage::Frozen, Stage::Committed)
    }

    /// Records that the destination has the token.
    pub fn start(&mut self) -> Result<(), Refusal> {
        self.advance(Role::Destination, Stage::Frozen, Stage::Committed)
    }

    /// Whether this side's copy is the one that lives on if the session ends now.
    pub fn owns_enclaves(self) -> bool {
        (self.stage == Stage::Committed) == (self.role == Role::Destination)
    }
}
