//! A model check of a join, on the monitor's own [`Usage`]. The join is cut at each step, by the death of
//! the agent or of the machine, while an enclave may seal at any time.

use nestedsgx_monitor::keys::Usage;
use stateright::{Checker, Model, Property};

/// A record, by the roots in it.
type Roots = u8;
const OWN: Roots = 1;
const FLEET: Roots = 2;

/// Where the agent is in `Store::take`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Agent {
    Idle,
    Decided(Roots),
    Proposed(Roots),
    Stored(Roots),
    Loaded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct World {
    disk: Roots,
    /// Whether the folder says that an earlier boot, or a join, has made the machine used.
    is_noted: bool,
    in_force: Roots,
    usage: Usage,
    agent: Agent,
    /// The roots under which data has been sealed.
    sealed: Roots,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Seal,
    Decide {
        is_told: bool,
    },
    Advance,
    AgentDies,
    /// A new agent, or `fleet load`.
    Load,
    Crash,
    Shutdown,
}

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    /// Keys are given out between a proposal and its loading.
    KeysDuringProposal,
    /// The record is loaded before it is stored.
    LoadBeforeStore,
    /// A crash leaves no trace in the folder.
    CrashCountsAsUnused,
}

struct Joining(Flaw);

impl World {
    fn load(&mut self, roots: Roots) -> bool {
        let is_loaded = self.usage.load(self.in_force & !roots == 0).is_ok();
        if is_loaded {
            self.in_force = roots;
        }
        is_loaded
    }

    fn reboot(&mut self, is_noted: bool) {
        self.is_noted |= is_noted;
        (self.in_force, self.usage, self.agent) = (self.disk, Usage::default(), Agent::Idle);
    }
}

impl Joining {
    fn advance(&self, world: &mut World) -> Option<Agent> {
        Some(match (world.agent, self.0) {
            (Agent::Idle, _) => return None,
            (Agent::Decided(roots), _) => match world.usage.propose(roots & OWN != 0) {
                Ok(()) => Agent::Proposed(roots),
                Err(_) => Agent::Idle,
            },
            (Agent::Proposed(roots), Flaw::LoadBeforeStore) => {
                world.load(roots).then_some(Agent::Stored(roots))?
            }
            (Agent::Proposed(roots), _) => {
                world.disk = roots;
                Agent::Stored(roots)
            }
            (Agent::Stored(roots), _) if world.load(roots) => {
                world.disk = roots;
                Agent::Loaded
            }
            (Agent::Stored(_), _) => {
                world.disk = world.in_force;
                Agent::Idle
            }
            (Agent::Loaded, _) => {
                world.is_noted = true;
                Agent::Idle
            }
        })
    }

    /// Whether the operator gets a member that gives keys by running `fleet join --allow-key-change` again.
    fn recovers(&self, world: &World) -> bool {
        let start = [Step::AgentDies, Step::Load, Step::Decide { is_told: true }];
        let steps = start.into_iter().chain([Step::Advance; 4]);
        let end = steps.fold(*world, |world, step| {
            self.next_state(&world, step).unwrap_or(world)
        });
        end.disk & end.in_force & FLEET != 0 && self.next_state(&end, Step::Seal).is_some()
    }
}

impl Model for Joining {
    type State = World;
    type Action = Step;

    fn init_states(&self) -> Vec<World> {
        vec![World {
            disk: OWN,
            is_noted: false,
            in_force: OWN,
            usage: Usage::default(),
            agent: Agent::Idle,
            sealed: 0,
        }]
    }

    fn actions(&self, _: &World, actions: &mut Vec<Step>) {
        actions.extend([false, true].map(|is_told| Step::Decide { is_told }));
        actions.extend([
            Step::Seal,
            Step::Advance,
            Step::AgentDies,
            Step::Load,
            Step::Crash,
            Step::Shutdown,
        ]);
    }

    fn next_state(&self, before: &World, step: Step) -> Option<World> {
        let mut world = *before;
        let (is_idle, is_in_use) = (world.agent == Agent::Idle, world.usage == Usage::InUse);
        match step {
            Step::Seal => {
                (world.usage.give().is_ok() || self.0 == Flaw::KeysDuringProposal).then_some(())?;
                world.sealed |= if world.in_force & FLEET == 0 {
                    OWN
                } else {
                    FLEET
                };
            }
            Step::Decide { is_told } => {
                (is_idle && world.load(before.disk) && world.in_force == OWN).then_some(())?;
                let is_unused = !world.is_noted && !is_in_use;
                world.agent = Agent::Decided(if is_unused {
                    FLEET
                } else {
                    is_told.then_some(OWN | FLEET)?
                });
            }
            Step::Advance => world.agent = self.advance(&mut world)?,
            Step::AgentDies => world.agent = Agent::Idle,
            Step::Load => (is_idle && world.load(before.disk)).then_some(())?,
            Step::Crash => world.reboot(self.0 != Flaw::CrashCountsAsUnused),
            Step::Shutdown => world.reboot(is_in_use),
        }
        Some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("nothing sealed is lost", |_, world: &World| {
                world.sealed & !(world.disk & world.in_force) == 0
            }),
            Property::always("the join can be finished", |model: &Self, world| {
                model.recovers(world)
            }),
            Property::sometimes("joined by itself", |_, world: &World| {
                (world.disk, world.sealed) == (FLEET, FLEET)
            }),
            Property::sometimes("kept its root", |_, world: &World| {
                world.sealed == OWN | FLEET
            }),
        ]
    }
}

fn check(flaw: Flaw) -> impl Checker<Joining> {
    Joining(flaw).checker().spawn_bfs().join()
}

#[test]
fn no_cut_of_a_join_loses_sealed_data_or_leaves_the_machine_stuck() {
    check(Flaw::None).assert_properties();
}

#[test]
fn the_check_finds_a_broken_rule() {
    for flaw in [
        Flaw::KeysDuringProposal,
        Flaw::LoadBeforeStore,
        Flaw::CrashCountsAsUnused,
    ] {
        check(flaw).assert_any_discovery("nothing sealed is lost");
    }
}
