//! The ports of loopback that lead to the servers of `--reach`.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nestedsgx_init::tunnel::Tunnel;
use nestedsgx_init::{Port, Reached};
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::open_port;

/// How long servers have to take the last bytes of a program that has ended.
const LINGER: Duration = Duration::from_secs(20);
const PAUSE: Duration = Duration::from_millis(5);

pub fn listen(servers: &[Reached]) -> Result<Arc<Tunnel>> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit)?;
    let port = open_port(Port::Reach)?;
    let tunnel = Tunnel::new(port.try_clone()?);
    let receiver = Arc::clone(&tunnel);
    thread::spawn(move || receiver.receive(port, |_| None));
    for (index, server) in servers.iter().enumerate() {
        for address in server.address.into_iter().chain([Ipv4Addr::LOCALHOST]) {
            let listener = TcpListener::bind((address, server.port))
                .with_context(|| format!("cannot listen on {address}:{}", server.port))?;
            rustix::net::listen(&listener, i32::MAX)?;
            let tunnel = Arc::clone(&tunnel);
            thread::spawn(move || {
                for client in listener.incoming() {
                    match client {
                        Ok(client) => tunnel.open(client, index),
                        // We are out of descriptors, until a connection ends.
                        Err(_) => thread::sleep(PAUSE),
                    }
                }
            });
        }
    }
    Ok(tunnel)
}

/// Waits until the host has passed on what the program sent.
pub fn finish(tunnel: &Tunnel) {
    let start = Instant::now();
    loop {
        // First, so that a connection of the program's last moment is accepted.
        thread::sleep(PAUSE);
        if !tunnel.is_sending() || start.elapsed() >= LINGER {
            return;
        }
    }
}
