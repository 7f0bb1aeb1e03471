//! Joining a fleet, or fetching its new roots, from a member's agent. It is the destination's half of a
//! migration with no enclave. It keeps no journal: a join that is cut is simply run again.

use std::path::Path;

use anyhow::Result;
use nestedsgx_fleet::{Join, Store};

use crate::handshake::Handshake;
use crate::link::Route;
use crate::message::Request;
use nestedsgx_abi::protocol::migration::role;
use nestedsgx_migrate_core::Machine;
use nestedsgx_migrate_core::journal::Id;
use nestedsgx_net::Credentials;

/// The way to a member.
pub struct Member<'a> {
    /// The `HOST:PORT` of its agent.
    pub address: &'a str,
    pub credentials: &'a Credentials,
    /// This chip's certificates, as [`nestedsgx_migrate_core::certificates::table`] takes them.
    pub certificates: Option<&'a Path>,
    /// The `HOST:PORT` of the key service, if the policy names one.
    pub key_service: Option<&'a str>,
}

/// Takes in the member's roots, and gives whether any were new. `show` is told each step.
pub fn join(
    machine: &Machine,
    member: &Member,
    store: &Store,
    join: Join,
    show: &dyn Fn(&str),
) -> Result<bool> {
    let mut route = Route::new(member.address, member.credentials.client()?, Id::random()?)?;
    route.peer = "member";
    let (session, hello) = machine.driver.open(role::DESTINATION)?;
    let mut link = route.connect()?;
    let handshake = Handshake {
        driver: &*machine.driver,
        session: &*session,
        hello: &hello,
        credentials: member.credentials,
        certificates: member.certificates,
        key_service: member.key_service,
        show,
    };
    if handshake.run(&mut link)? {
        return Ok(false);
    }
    let ((), roots) = link.ask(&Request::GiveRoots, &[])?;
    session.take_roots(store, &roots, join, false)
}
