//! A second subnet on the cable, with the server's own addresses and a third host for its clients.

use super::service::Service;
use nestedsgx_rig::{GuestProcess, Machine, Status, built, quote, wait_until};

/// The addresses that move with the server.
pub const IPV4: &str = "10.0.5.50";
pub const IPV6: &str = "fd00:5::50";

/// The third host: a network namespace in the first machine, which this process keeps alive.
pub struct Subnet(GuestProcess);

/// Runs `ip` for each of these commands, by way of `prefix`.
#[track_caller]
fn ip(machine: &Machine, prefix: &str, commands: &[String]) {
    let ip = machine.spawn(&format!("exec {prefix} ip -batch -"));
    ip.write(&(commands.join("\n") + "\n"));
    ip.wait().ok();
}

/// The commands that make an interface host `number` of the subnet.
fn join(interface: &str, number: usize) -> [String; 3] {
    [
        format!("address add 10.0.5.{number}/24 dev {interface}"),
        format!("address add fd00:5::{number}/64 dev {interface} nodad"),
        format!("link set {interface} up"),
    ]
}

impl Subnet {
    fn open(service: &Service) -> Self {
        let add = "ip link add link eth1 mtu 1500";
        for (index, side) in service.pair.sides.iter().enumerate() {
            side.sh("/usr/sbin/modprobe macvlan").ok();
            (side.sh(&format!("{add} name service type macvlan mode bridge"))).ok();
            ip(side, "", &join("service", index + 1));
        }
        let first = &service.pair.sides[0];
        let host = first.start(["unshare", "--net", "cat"]);
        host.write("unshared\n");
        host.await_output("unshared");
        let cable = format!("{add} name cable netns {} type macvlan", host.pid());
        first.sh(&format!("{cable} mode bridge")).ok();
        let subnet = Self(host);
        ip(first, &subnet.enter(), &join("cable", 9));
        // It never asks again where an address is, so it finds a moved one only if it is told.
        let times = ["4", "6"].map(|it| format!("net.ipv{it}.neigh.cable.base_reachable_time_ms"));
        let times = times.map(|name| name + "=9000000").join(" ");
        (first.sh(&format!("{} /usr/sbin/sysctl {times}", subnet.enter()))).ok();
        subnet
    }

    /// The start of a command that runs on the third host.
    fn enter(&self) -> String {
        format!("nsenter --net --target {}", self.0.pid())
    }
}

/// Connections from the third host to the server, each with a `tests/migrate/counter.c`.
pub struct Counters(Vec<GuestProcess>);

impl Counters {
    /// Gives the server's side the two addresses, and connects once to each of `addresses`.
    #[track_caller]
    pub fn start(service: &mut Service, addresses: &[&str]) -> Self {
        if service.subnet.is_none() {
            service.subnet = Some(Subnet::open(service));
        }
        let take = [
            format!("address add {IPV4}/24 dev service"),
            format!("address add {IPV6}/64 dev service nodad preferred_lft 0"),
        ];
        ip(service.here(), "", &take);
        let (first, enter) = (
            &service.pair.sides[0],
            service.subnet.as_ref().unwrap().enter(),
        );
        // The last case may have left the addresses on the other side.
        ip(first, &enter, &["neighbour flush dev cable".into()]);
        let counter = quote(built("tests/migrate/counter"));
        let start =
            |(address, key)| first.spawn(&format!("exec {enter} {counter} {address} {key}"));
        let counters = Self(addresses.iter().zip(100..).map(start).collect());
        counters.are_connected(service);
        counters
    }

    /// Requires that each connection is answered, and that the server's side alone has the addresses.
    #[track_caller]
    pub fn are_connected(&self, service: &Service) {
        let count = |counter: &GuestProcess| {
            let output = counter.peek();
            assert!(output.status == Status::Running, "a counter is {output}");
            output.stdout.lines().count()
        };
        let before: Vec<usize> = self.0.iter().map(count).collect();
        // Of two more answers, at least one is to a request from now on.
        for (counter, before) in self.0.iter().zip(before) {
            wait_until("a connection is answered", || count(counter) >= before + 2);
        }
        for (side, has_them) in [(service.here(), true), (service.there(), false)] {
            let all = side.sh("ip -brief address").ok();
            assert_eq!([IPV4, IPV6].map(|it| all.contains(it)), [has_them; 2]);
        }
    }

    /// Closes the connections, and takes the addresses away.
    #[track_caller]
    pub fn stop(self, service: &Service) {
        drop(self);
        let open = "ss -tnH state connected exclude time-wait sport 7000";
        let are_closed = || service.here().sh(open).ok().is_empty();
        wait_until("the server has closed its connections", are_closed);
        let delete = |address| format!("address delete {address} dev service");
        let addresses = [format!("{IPV4}/24"), format!("{IPV6}/64")];
        ip(service.here(), "", &addresses.map(delete));
    }
}
