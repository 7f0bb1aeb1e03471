//! The servers that the program may call.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::str::FromStr;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use nestedsgx_init::Reached;
use nestedsgx_init::tunnel::Tunnel;

use crate::Machine;
use crate::machine::parse_port;

/// A server that the host can call, and the port of the guest's loopback that leads to it.
#[derive(Clone, Debug, PartialEq)]
pub struct Reach {
    pub guest_port: u16,
    /// A name or an address.
    pub host: String,
    pub port: u16,
}

impl FromStr for Reach {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        const FORM: &str = "give HOST:PORT or GUEST_PORT:HOST:PORT, with an IPv6 address in [ ]";
        let (rest, port) = text.rsplit_once(':').context(FORM)?;
        let first = rest.split_once(':').filter(|_| !rest.starts_with('['));
        let (guest_port, host) = first.unwrap_or((port, rest));
        let bracketed = host.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        let is_valid = match bracketed {
            Some(address) => address.parse::<Ipv6Addr>().is_ok(),
            None => !host.is_empty() && host.bytes().all(is_plain),
        };
        ensure!(is_valid, FORM);
        Ok(Self {
            guest_port: parse_port(guest_port)?,
            host: bracketed.unwrap_or(host).into(),
            port: parse_port(port)?,
        })
    }
}

impl Reach {
    pub(crate) fn in_guest(&self) -> Reached {
        let is_name = self.host.parse::<IpAddr>().is_err() && self.host != "localhost";
        let is_other = |it: &Ipv4Addr| *it != Ipv4Addr::LOCALHOST && !it.is_unspecified();
        Reached {
            port: self.guest_port,
            name: is_name.then(|| self.host.clone()),
            address: self.host.parse().ok().filter(is_other),
        }
    }
}

pub fn check(machine: &Machine) -> Result<()> {
    let mut taken: HashSet<_> = machine.published.iter().map(|it| it.guest_port).collect();
    for Reach {
        guest_port,
        host,
        port,
    } in &machine.reached
    {
        ensure!(
            taken.insert(*guest_port),
            "the guest's port {guest_port} is named twice: give --reach GUEST_PORT:{host}:{port} \
             with another"
        );
    }
    Ok(())
}

/// Calls the servers for the guest, and tells the user once of each way in which a call fails.
pub fn serve(servers: &[Reach], port: UnixStream, notify: fn(&str)) -> Result<()> {
    let tunnel = Tunnel::new(OwnedFd::from(port.try_clone()?).into());
    let servers = servers.to_vec();
    let told = Arc::new(Mutex::new(HashSet::new()));
    let failed = move |cause: String| {
        if told.lock().expect("no holder panics").insert(cause.clone()) {
            notify(&cause);
        }
    };
    let connect = move |index: usize| {
        let Reach { host, port, .. } = servers.get(index)?;
        TcpStream::connect((&host[..], *port))
            .map_err(|error| failed(format!("cannot reach {host}:{port}: {error}")))
            .ok()
    };
    std::thread::spawn(move || tunnel.receive(port, connect));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guests_port_is_the_servers_unless_it_is_given() {
        for (text, guest_port, host, port) in [
            ("db.example:5432", 5432, "db.example", 5432),
            ("1:127.0.0.2:2", 1, "127.0.0.2", 2),
            ("[::1]:2", 2, "::1", 2),
            ("1:[::1]:2", 1, "::1", 2),
        ] {
            let reach: Reach = text.parse().unwrap();
            assert_eq!(
                (reach.guest_port, &reach.host[..], reach.port),
                (guest_port, host, port)
            );
        }
        for text in [
            "", "80", ":80", "a:0", "a b:1", "a\nb:1", "::1:2", "x:a:1", "[a]:1",
        ] {
            assert!(text.parse::<Reach>().is_err(), "{text}");
        }
    }
}
