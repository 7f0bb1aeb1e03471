//! Moving enclaves between two machines. A new case usually takes a [`Service`].

mod connections;
pub mod firmware;
mod interference;
mod moving;
mod peers;
mod power_cuts;
pub mod relay;
mod runtimes;
pub mod service;
mod split;
pub mod stepper;
mod subnet;

use nestedsgx_rig::{Cases, Suite};
use service::Service;

/// A named case on a [`Service`], as `cases!` lists them.
type Case = (&'static str, fn(&mut Service));

/// Adds a module's cases to the suite whose machines they share. It boots them when they are wanted.
fn add(suite: Suite<Option<Service>>, module: &str, cases: &[Case]) -> Suite<Option<Service>> {
    cases.iter().fold(suite, |suite, &(name, case)| {
        suite.case(&format!("{module}::{name}"), move |service| {
            case(service.get_or_insert_with(Service::on_two_releases));
        })
    })
}

pub fn suites() -> Vec<Box<dyn Cases>> {
    let mut shared = Suite::new("migrate", || None).machines(2);
    shared = add(shared, "moving", moving::MODES);
    shared = add(shared, "moving", moving::CASES);
    shared = add(shared, "interference", interference::CASES);
    shared = add(shared, "connections", connections::CASES);
    // It shuts the machines down, so it comes late.
    let rotation = "moving::a_rotation_reaches_the_other_member_and_outlives_the_first";
    shared = shared.case(rotation, |service| {
        let service = service.take().unwrap_or_else(Service::on_two_releases);
        moving::a_rotation_reaches_the_other_member_and_outlives_the_first(service);
    });

    let mut round_trips = Suite::new("migrate::round_trips", Service::on_two_releases);
    round_trips = round_trips.machines(2).slow();
    for &(name, case) in moving::MODES {
        round_trips = round_trips.case(name, move |service| {
            case(service);
            case(service);
        });
    }

    let native = Suite::new("migrate", || ()).machines(0);
    let unit = "the_unit_is_well_formed";
    let native = native.case(unit, |()| moving::the_unit_is_well_formed());
    vec![
        shared.boxed(),
        peers::suite(),
        power_cuts::suite(),
        split::suite(),
        round_trips.boxed(),
        runtimes::suite(),
        native.boxed(),
    ]
}
