//! The ports on which a program listens, which must be free on the destination.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Protocol, Socket, Type};

/// A listening TCP socket or a bound UDP one, with the options that decide what it conflicts with.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Port {
    address: SocketAddr,
    is_tcp: bool,
    only_v6: bool,
    reuse_address: bool,
    reuse_port: bool,
}

impl Port {
    pub fn of(socket: &Socket) -> Option<Self> {
        let (address, protocol) = (
            socket.local_addr().ok()?.as_socket()?,
            socket.protocol().ok()??,
        );
        let is_tcp = socket.is_listener().ok()?;
        let port = Self {
            address,
            is_tcp,
            only_v6: address.is_ipv6() && socket.only_v6().ok()?,
            // CRIU binds a listener past the connections that an earlier one has left.
            reuse_address: is_tcp || socket.reuse_address().ok()?,
            reuse_port: socket.reuse_port().ok()?,
        };
        (address.port() != 0 && (is_tcp || protocol == Protocol::UDP)).then_some(port)
    }

    fn bind(&self) -> io::Result<()> {
        let kind = if self.is_tcp {
            Type::STREAM
        } else {
            Type::DGRAM
        };
        let socket = Socket::new(Domain::for_address(self.address), kind, None)?;
        if self.address.is_ipv6() {
            socket.set_only_v6(self.only_v6)?;
        }
        socket.set_reuse_address(self.reuse_address)?;
        socket.set_reuse_port(self.reuse_port)?;
        socket.bind(&self.address.into())
    }

    /// An address that is missing is not its concern: it may be about to move here.
    pub fn check_free(&self) -> Result<()> {
        match self.bind() {
            Err(error) if error.kind() == ErrorKind::AddrInUse => bail!(
                "the program listens on {} port {}, which is in use here: stop the program that has it",
                if self.is_tcp { "TCP" } else { "UDP" },
                self.address.port()
            ),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::{TcpListener, UdpSocket};

    #[test]
    fn a_port_that_is_in_use_is_named() {
        let tcp = Socket::from(TcpListener::bind("127.0.0.1:0").unwrap());
        let udp = Socket::from(UdpSocket::bind("127.0.0.1:0").unwrap());
        for (socket, name) in [(tcp, "TCP"), (udp, "UDP")] {
            let mut port = Port::of(&socket).unwrap();
            let error = port.check_free().unwrap_err().to_string();
            assert!(error.contains(&format!("{name} port {}", port.address.port())));
            port.address.set_ip([127, 0, 0, 9].into());
            port.check_free().unwrap();
        }
    }
}
