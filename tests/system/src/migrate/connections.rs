//! TCP connections that stay open, and the addresses that move with them.

use super::Case;
use super::moving::move_with_a_second_restore;
use super::relay::Relay;
use super::service::{QUICK, SMALL, Server, Service, assert_refused};
use super::subnet::{Counters, IPV4, IPV6};
use nestedsgx_rig::{Signal, cases};

pub const CASES: &[Case] = &cases![
    an_open_connection_is_refused_and_moves_with_its_address,
    addresses_are_checked_before_anything_stops,
    connections_move_there_and_back_also_through_a_second_restore,
    connections_outlive_a_cancelled_migration,
];

const DUAL_STACK: Server = Server("small.enclave", "--ipv6");

fn both_addresses() -> String {
    format!("--move-address {IPV4} --move-address {IPV6}")
}

fn move_two_connections(service: &mut Service, counters: &Counters) {
    let output = service.migrate(&service.to_there(&format!("{QUICK} {}", both_addresses())));
    assert_eq!(service.has_moved(&output).connections, 2);
    counters.are_connected(service);
}

fn an_open_connection_is_refused_and_moves_with_its_address(service: &mut Service) {
    service.serve(DUAL_STACK);
    let counters = Counters::start(service, &[IPV4, IPV6]);
    service.refuses("", &["connection is open", "--close-tcp"]);
    move_two_connections(service, &counters);
    counters.stop(service);
}

fn connections_move_there_and_back_also_through_a_second_restore(service: &mut Service) {
    service.serve(SMALL);
    let counters = Counters::start(service, &[IPV4, IPV4]);
    move_two_connections(service, &counters);
    // Back on the first machine, they meet the firewall rules that it had left.
    let (report, _) = move_with_a_second_restore(service, &both_addresses());
    assert_eq!(report.connections, 2);
    counters.are_connected(service);
    counters.stop(service);
}

/// The destination restores the connections, and then kills them.
fn connections_outlive_a_cancelled_migration(service: &mut Service) {
    service.serve(SMALL);
    let counters = Counters::start(service, &[IPV4, IPV4]);
    let options = format!("{QUICK} {}", both_addresses());
    let (relay, command) = Relay::holding(service, "restore", &options);
    command.0.signal(Signal::TERM);
    relay.pass_all();
    assert_refused(&command.finish(), &["cancelled", "not moved"]);
    service.is_settled();
    counters.are_connected(service);
    counters.stop(service);
}

fn addresses_are_checked_before_anything_stops(service: &mut Service) {
    service.serve(DUAL_STACK);
    let counters = Counters::start(service, &[IPV6]);
    let own = format!("--move-address {}", service.here().address);
    service.refuses_before_the_pause(&own, &["itself uses it"]);

    let there = |command: &str| service.there().sh(command).ok();
    let refuses = |cause: &str| service.refuses_before_the_pause("--keep-tcp", &[cause]);
    refuses(&format!(
        "uses the address {IPV6}, which this machine lacks"
    ));
    there(&format!("ip address add {IPV6}/128 dev service"));
    refuses("another machine on its link has it");
    there(&format!("ip address delete {IPV6}/128 dev service"));

    // On an interface with no cable, the address stays tentative until that comes up.
    there("/usr/sbin/modprobe veth");
    there("ip link add near up type veth peer name far");
    there(&format!("ip address add {IPV6}/128 dev near"));
    refuses(&format!("{IPV6} on near is still tentative"));
    let (relay, command) = Relay::holding(service, "check", "--keep-tcp --check");
    there("ip link set far up");
    relay.pass_all();
    command.finish().ok();
    there("ip link delete near");
    service.is_settled();
    counters.are_connected(service);
    counters.stop(service);
}
