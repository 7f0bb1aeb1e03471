//! This machine's IP addresses, through `ip`.

use std::net::{IpAddr, UdpSocket};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::announcement;

/// By default, IPv6 takes up to 2 s to find out that nobody else has an address.
const TENTATIVE_FOR: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
struct Interface {
    ifindex: i32,
    ifname: String,
    link_type: Option<String>,
    address: Option<String>,
    #[serde(default)]
    addr_info: Vec<Address>,
}

#[derive(Clone, Copy, Deserialize)]
struct Address {
    local: IpAddr,
    prefixlen: u8,
    #[serde(default)]
    secondary: bool,
    #[serde(default)]
    tentative: bool,
    #[serde(default)]
    dadfailed: bool,
}

impl Address {
    fn shares_subnet_with(&self, other: IpAddr) -> bool {
        let same_bits = match (self.local, other) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        same_bits >= self.prefixlen.into()
    }
}

fn ip(arguments: &[&str]) -> Result<Vec<u8>> {
    super::run("iproute2", "ip", arguments, "")
}

fn interfaces() -> Result<Vec<Interface>> {
    serde_json::from_slice(&ip(&["-json", "address", "show"])?)
        .context("cannot read the output of `ip -json address show`")
}

fn all(interfaces: &[Interface]) -> impl Iterator<Item = (&Interface, Address)> {
    (interfaces.iter()).flat_map(|on| on.addr_info.iter().map(move |&address| (on, address)))
}

fn find(interfaces: &[Interface], wanted: IpAddr) -> Option<(&Interface, Address)> {
    all(interfaces).find(|(_, address)| address.local == wanted)
}

/// Whether a socket can be bound to it.
pub fn is_usable(address: IpAddr) -> bool {
    UdpSocket::bind((address, 0)).is_ok()
}

/// CRIU would bind a socket to an IPv6 address that is missing or tentative, and leave it deaf.
pub fn await_usable(address: IpAddr) -> Result<()> {
    let began = Instant::now();
    while !is_usable(address) {
        match find(&interfaces()?, address) {
            None => bail!(
                "the program uses the address {address}, which this machine lacks: \
                 add it, or give --move-address {address}"
            ),
            Some((_, found)) if found.dadfailed => bail!(
                "the address {address} is unusable, because another machine on its link has it: \
                 remove it here, and give --move-address {address}"
            ),
            Some((on, found)) if began.elapsed() > TENTATIVE_FOR && !is_usable(address) => bail!(
                "the address {address} on {} is {}",
                on.ifname,
                match found.tentative {
                    true => "still tentative: wait for it, or add it with `nodad`",
                    false => "not usable",
                }
            ),
            Some(_) => sleep(Duration::from_millis(20)),
        }
    }
    Ok(())
}

/// An address as the source has it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Assignment {
    pub address: IpAddr,
    prefix: u8,
    interface: String,
}

impl Assignment {
    pub fn find(address: IpAddr) -> Result<Self> {
        Self::among(&interfaces()?, address.to_canonical())
    }

    fn among(interfaces: &[Interface], address: IpAddr) -> Result<Self> {
        let (on, found) = find(interfaces, address)
            .with_context(|| format!("{address} cannot move: this machine does not have it"))?;
        let is_link_local = matches!(address, IpAddr::V6(it) if it.is_unicast_link_local());
        ensure!(
            !address.is_loopback() && !is_link_local,
            "{address} cannot move: it is a loopback or link-local address"
        );
        let depends = |other: &&Address| {
            address.is_ipv4()
                && !found.secondary
                && other.secondary
                && found.shares_subnet_with(other.local)
        };
        if let Some(other) = on.addr_info.iter().find(depends) {
            bail!(
                "{address} cannot move: Linux would remove {} with it. Add it last, or as a /32",
                other.local
            );
        }
        Ok(Self {
            address,
            prefix: found.prefixlen,
            interface: on.ifname.clone(),
        })
    }

    /// The interface that is on the address's subnet or, if none is, that has the same name. An
    /// address on `lo` is one that is routed to the machine, and stays there.
    fn place<'a>(&self, interfaces: &'a [Interface]) -> Result<&'a Interface> {
        let near = all(interfaces)
            .filter(|(_, other)| self.interface != "lo" && other.shares_subnet_with(self.address))
            .max_by_key(|(_, other)| other.prefixlen);
        let namesake = interfaces.iter().find(|on| on.ifname == self.interface);
        near.map(|(on, _)| on).or(namesake).with_context(|| {
            format!(
                "no interface is on the subnet of {}, or is called {}",
                self.address, self.interface
            )
        })
    }

    pub fn check_room(&self) -> Result<()> {
        let interfaces = interfaces()?;
        ensure!(
            find(&interfaces, self.address).is_none(),
            "it has the address {} already: give --keep-tcp in place of --move-address",
            self.address
        );
        self.place(&interfaces).map(drop)
    }

    pub fn add(&self) -> Result<()> {
        let (interfaces, net) = (interfaces()?, format!("{}/{}", self.address, self.prefix));
        let on = &self.place(&interfaces)?.ifname;
        let mut arguments = vec!["address", "replace", &net, "dev", on];
        if self.address.is_ipv6() {
            // The source still has it, so detection would fail. And Linux would prefer the newest
            // address for every program's connections, a later migration's among them.
            arguments.extend(["nodad", "preferred_lft", "0"]);
        }
        ip(&arguments).map(drop)
    }

    pub fn remove(&self) -> Result<()> {
        if let Some((on, found)) = find(&interfaces()?, self.address) {
            let net = format!("{}/{}", self.address, found.prefixlen);
            ip(&["address", "delete", &net, "dev", &on.ifname])?;
        }
        Ok(())
    }

    pub fn announce(&self) -> Result<()> {
        let (interfaces, address) = (interfaces()?, self.address);
        let (on, _) = find(&interfaces, address).with_context(|| format!("{address} is gone"))?;
        let (Some("ether"), Some(hardware)) = (on.link_type.as_deref(), &on.address) else {
            return Ok(());
        };
        let hardware = nestedsgx_attest::input::hex_array(hardware).map_err(anyhow::Error::msg)?;
        announcement::send(address, on.ifindex, hardware)
            .with_context(|| format!("cannot announce {address} on {}", on.ifname))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine() -> Vec<Interface> {
        let text = r#"[
            {"ifindex": 1, "ifname": "lo", "addr_info": [{"local": "127.0.0.1", "prefixlen": 8}]},
            {"ifindex": 2, "ifname": "eth0", "addr_info": [
                {"local": "192.0.2.1", "prefixlen": 24},
                {"local": "192.0.2.9", "prefixlen": 24, "secondary": true},
                {"local": "fe80::1", "prefixlen": 64}]},
            {"ifindex": 3, "ifname": "eth1", "addr_info": [{"local": "2001:db8::1", "prefixlen": 64}]}]"#;
        serde_json::from_str(text).unwrap()
    }

    #[test]
    fn an_address_leaves_only_if_it_takes_nothing_along() {
        let judge = |address: &str| match Assignment::among(&machine(), address.parse().unwrap()) {
            Ok(found) => format!("/{} on {}", found.prefix, found.interface),
            Err(error) => error.to_string(),
        };
        assert_eq!(judge("192.0.2.9"), "/24 on eth0");
        assert_eq!(judge("2001:db8::1"), "/64 on eth1");
        assert!(judge("192.0.2.1").contains("would remove 192.0.2.9"));
        assert!(judge("192.0.2.2").contains("does not have it"));
        assert!(judge("127.0.0.1").contains("loopback"));
        assert!(judge("fe80::1").contains("link-local"));
    }

    #[test]
    fn an_address_arrives_on_its_subnet_or_else_by_name() {
        let place = |address: &str, interface: &str| {
            let assignment = Assignment {
                address: address.parse().unwrap(),
                prefix: 32,
                interface: interface.into(),
            };
            Some(assignment.place(&machine()).ok()?.ifindex)
        };
        assert_eq!(place("192.0.2.50", "eth1"), Some(2));
        assert_eq!(place("2001:db8::50", "ens3"), Some(3));
        assert_eq!(place("192.0.3.50", "eth1"), Some(3));
        assert_eq!(place("192.0.2.50", "lo"), Some(1));
        assert_eq!(place("192.0.3.50", "ens3"), None);
    }
}
