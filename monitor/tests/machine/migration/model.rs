//! A model check of the monitor's own commit, under a network that loses, repeats and reorders
//! messages, and agents that crash at any step.
//!
//! The network is the set of messages that were ever made: any of them may arrive at any time, or
//! never. An agent keeps nothing, so one that has crashed is one that makes any call at all.

use nestedsgx_monitor::migration::commit::{Commit, Role, Stage};
use stateright::{Checker, Model, Property};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Side {
    Open(Commit),
    Closed {
        runs: bool,
    },
    /// The VM is gone.
    Dead,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct World {
    sides: [Side; 2],
    frozen: bool,
    ready: bool,
    token: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Verify(usize),
    Freeze,
    Prepare,
    Ready,
    Commit,
    Start,
    Close(usize),
    Die(usize),
}

const SOURCE: usize = 0;
const DESTINATION: usize = 1;

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    /// The source releases the token and does not give up.
    TokenBeforeGivingUp,
    /// The destination's agent drops its copy while it cannot know whether the source gave up.
    ImpatientDestination,
}

struct Migration {
    /// Whether the kernels may close a session at will, and VMs may die.
    hostile: bool,
    flaw: Flaw,
}

impl World {
    fn runs(&self, side: usize) -> bool {
        match self.sides[side] {
            Side::Open(commit) => commit.owns_enclaves() && commit.stage() != Stage::Frozen,
            Side::Closed { runs } => runs,
            Side::Dead => false,
        }
    }

    fn running(&self) -> usize {
        [SOURCE, DESTINATION]
            .into_iter()
            .filter(|&side| self.runs(side))
            .count()
    }

    fn open(&mut self, side: usize) -> Option<&mut Commit> {
        match &mut self.sides[side] {
            Side::Open(commit) => Some(commit),
            _ => None,
        }
    }
}

impl Migration {
    /// An honest source calls it off before the commit, or closes once the destination runs. An
    /// honest destination closes once it runs, has heard that the source does, or was never ready.
    fn may_close(&self, world: &World, side: usize, commit: Commit) -> bool {
        let honest = match side {
            SOURCE => commit.stage() != Stage::Committed || world.runs(DESTINATION),
            _ => {
                world.runs(DESTINATION)
                    || !world.ready
                    || world.sides[SOURCE] == Side::Closed { runs: true }
            }
        };
        honest || self.hostile || (side, self.flaw) == (DESTINATION, Flaw::ImpatientDestination)
    }

    /// Whether one copy runs once messages arrive: by going on, or else by calling it off.
    fn recovers(&self, world: &World) -> bool {
        let steps = [Step::Commit, Step::Start, Step::Close(SOURCE)];
        let end = steps.into_iter().fold(*world, |world, step| {
            self.next_state(&world, step).unwrap_or(world)
        });
        end.running() == 1
    }
}

impl Model for Migration {
    type State = World;
    type Action = Step;

    fn init_states(&self) -> Vec<World> {
        let sides = [Role::Source, Role::Destination].map(|role| Side::Open(Commit::new(role)));
        vec![World {
            sides,
            frozen: false,
            ready: false,
            token: false,
        }]
    }

    fn actions(&self, _: &World, actions: &mut Vec<Step>) {
        actions.extend([
            Step::Freeze,
            Step::Prepare,
            Step::Ready,
            Step::Commit,
            Step::Start,
        ]);
        for side in [SOURCE, DESTINATION] {
            actions.extend([Step::Verify(side), Step::Close(side)]);
            actions.extend(self.hostile.then_some(Step::Die(side)));
        }
    }

    fn next_state(&self, before: &World, step: Step) -> Option<World> {
        let mut world = *before;
        match step {
            Step::Verify(side) => world.open(side)?.verified(),
            Step::Freeze => world.frozen |= world.open(SOURCE)?.freeze().is_ok(),
            Step::Prepare if world.frozen => world.open(DESTINATION)?.prepare().ok()?,
            Step::Ready => world.ready |= world.open(DESTINATION)?.ready().is_ok(),
            Step::Commit if world.ready => {
                world.token |= world.open(SOURCE)?.commit().is_ok();
                if self.flaw == Flaw::TokenBeforeGivingUp {
                    world.sides = before.sides;
                }
            }
            Step::Start if world.token => world.open(DESTINATION)?.start().ok()?,
            Step::Close(side) => {
                let commit = *world.open(side)?;
                self.may_close(before, side, commit).then_some(())?;
                world.sides[side] = Side::Closed {
                    runs: commit.owns_enclaves(),
                };
            }
            Step::Die(side) => world.sides[side] = Side::Dead,
            Step::Prepare | Step::Commit | Step::Start => return None,
        }
        Some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("one instance", |_, world: &World| {
                world.running() <= 1 && !(world.token && world.runs(SOURCE))
            }),
            Property::always("not lost", |model: &Self, world| {
                model.hostile || model.recovers(world)
            }),
            Property::sometimes("moved", |_, world: &World| world.runs(DESTINATION)),
            Property::sometimes("called off", |_, world: &World| {
                world.ready && world.runs(SOURCE)
            }),
        ]
    }
}

fn check(hostile: bool, flaw: Flaw) -> impl Checker<Migration> {
    Migration { hostile, flaw }.checker().spawn_bfs().join()
}

#[test]
fn no_schedule_gives_two_instances_or_loses_the_enclave() {
    for hostile in [false, true] {
        check(hostile, Flaw::None).assert_properties();
    }
}

#[test]
fn the_check_finds_a_broken_rule() {
    check(true, Flaw::TokenBeforeGivingUp).assert_any_discovery("one instance");
    check(false, Flaw::ImpatientDestination).assert_any_discovery("not lost");
}
