//! The source loses power at each step of a move in the default mode.
//!
//! The destination then either has the whole program, or has not committed and never runs it.

use super::relay::Relay;
use super::service::{KNOWN_VALUE, Server, Service, assert_refused, launch, unfinished_at};
use super::stepper::Stepper;
use nestedsgx_rig::{Cases, Credentials, Launch, Pair, Suite, cases, wait_until};
use std::time::Duration;

/// An enclave with a thread that keeps writing a little.
const SERVER: Server = Server("medium.enclave", "--watch");

/// The steps that the source logs before its token leaves, and the destination's step at each.
const BEFORE_THE_TOKEN: [(&str, &str); 5] = [
    ("checking", "preparing"),
    ("copying", "preparing"),
    ("pausing", "preparing"),
    ("restoring", "paused"),
    ("committed", "paused"),
];

pub fn suite() -> Box<dyn Cases> {
    let mut suite = Suite::new("migrate::power_cuts", boot).machines(2).slow();
    for (step, there) in BEFORE_THE_TOKEN {
        let name = format!("the_destination_has_not_committed_at_{step}");
        suite = suite.case(&name, move |service| {
            has_not_committed(service, step, there)
        });
    }
    let suite = suite.cases(cases![
        the_destination_has_nothing_at_attesting,
        a_token_on_its_way_is_enough,
        a_program_that_runs_on_the_destination_is_whole,
    ]);
    suite.boxed()
}

fn under_policy(credentials: &Credentials) -> Launch {
    launch().option("--policy", credentials.path("both.policy"))
}

/// The second machine, which keeps its chip and its fleet across the cuts.
fn source(credentials: &Credentials) -> Launch {
    under_policy(credentials).option("--state", credentials.path("state"))
}

fn boot() -> Service {
    let credentials = Credentials::default();
    credentials.default_policy();
    let launches = [under_policy(&credentials), source(&credentials)];
    let mut service = Service::new(Pair::boot_with(credentials, launches));
    service.side = 1;
    service
}

fn restore_power(service: &mut Service) {
    service.restore_power(source(&service.pair.credentials));
}

fn cut_power_at(service: &mut Service, step: &str) {
    service.restart(SERVER);
    let _command = Stepper::stopped_at(service, &service.to_there("--close-tcp"), step);
    service.here().cut_power();
}

fn the_destination_has_nothing_at_attesting(service: &mut Service) {
    cut_power_at(service, "attesting");
    assert!(service.there().unfinished().is_empty());
    restore_power(service);
}

fn has_not_committed(service: &mut Service, step: &str, step_there: &str) {
    cut_power_at(service, step);
    let there = service.there();
    assert_eq!(there.ask_for("GET 1", Duration::from_secs(2)), None);
    let cancel = format!(
        "nestedsgx migrate --cancel {}",
        unfinished_at(there, step_there)
    );
    // A destination that has said that it is ready cannot know whether the source has committed.
    if step == "committed" {
        assert_refused(&there.sh(&cancel), &["--force"]);
        there.sh(&format!("{cancel} --force")).ok();
    } else {
        there.sh(&cancel).ok();
    }
    there.await_end(service.pid);
    assert!(there.unfinished().is_empty());
    restore_power(service);
}

/// Requires that the destination serves the source's data, and ends its half without the source.
fn is_whole_there(service: &mut Service) {
    let there = service.there();
    assert_eq!(there.await_answer(service.pid, "GET 1"), KNOWN_VALUE);
    let id = unfinished_at(there, "committed");
    let cancelled = there.sh(&format!("nestedsgx migrate --cancel {id}"));
    assert!(cancelled.says("wholly arrived"), "{cancelled}");
    assert!(there.unfinished().is_empty());
    assert_eq!(there.ask("SET 1 5").as_deref(), Some(KNOWN_VALUE));
    there.kill_daemon(service.pid);
    restore_power(service);
}

fn a_token_on_its_way_is_enough(service: &mut Service) {
    service.restart(SERVER);
    let (relay, _command) = Relay::holding(service, "start", "--close-tcp");
    service.here().cut_power();
    relay.pass_all();
    let has_committed = || service.there().unfinished()[0].step == "committed";
    wait_until("the destination commits", has_committed);
    is_whole_there(service);
}

fn a_program_that_runs_on_the_destination_is_whole(service: &mut Service) {
    cut_power_at(service, "running");
    is_whole_there(service);
}
