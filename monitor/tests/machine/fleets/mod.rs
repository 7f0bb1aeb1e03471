//! Fleets: the monitor's rules, and the guest's store above them.

mod floors;
mod histories;
mod joining;
mod mitigations;
mod model;
mod records;

use crate::rig::moving::*;
use crate::rig::*;
use nestedsgx_abi::protocol::fleet::call::{FOUND, INFO, LOAD, ROTATE};
use nestedsgx_abi::protocol::fleet::refusal::*;
use nestedsgx_abi::protocol::fleet::{RootInfo, join};
use nestedsgx_fleet::{Join, Monitor, Refused, Store};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

pub fn current(rig: &Rig) -> RootInfo {
    *rig.status().unwrap().current().unwrap()
}

/// What `EGETKEY` gives the enclave for its signer and `cpusvn`.
pub fn seal_key(rig: &Rig, id: u64, cpusvn: [u8; 16]) -> Result<u128, u64> {
    let request = KeyRequest {
        keyname: key_name::SEAL,
        keypolicy: KeyPolicy::MRSIGNER.bits(),
        cpusvn,
        ..KeyRequest::new_zeroed()
    };
    let (input, output) = (BASE + DATA, BASE + DATA + 0x400);
    let mut cpu = rig.eenter(id).unwrap();
    cpu.write(input, request).unwrap();
    let code = cpu.enclu(enclu::EGETKEY, [input, output, 0]).unwrap();
    let key = cpu.read(output).unwrap();
    cpu.eexit();
    (code == 0).then_some(key).ok_or(code)
}

/// The same, for an enclave that ends at once.
fn key(rig: &Rig, cpusvn: [u8; 16]) -> Result<u128, u64> {
    let id = rig.load(&Image::new());
    let key = seal_key(rig, id, cpusvn);
    assert_eq!(rig.destroy(id), OK);
    key
}

fn at_snp(host: Host, snp: u8) -> Host {
    host.with(|it| (it.settings.tcb.snp, it.settings.committed_tcb.snp) = (snp, snp))
}

fn close(sides: [&Side; 2]) {
    for side in sides {
        assert_eq!(side.status(step::CLOSE, &()), OK);
    }
}

/// Has `rig` take in the roots of `member`.
fn fetch(rig: &Rig, member: &Rig, mode: u64) -> Result<(), u32> {
    let (source, destination) = connect(member, rig)?;
    let outcome = destination.join(&source, mode);
    close([&source, &destination]);
    outcome
}

/// The store of a new boot, which has not loaded its record.
fn store(rig: Rig, folder: &Path) -> Store<Rig> {
    static BOOTS: AtomicU64 = AtomicU64::new(0);
    Store::new(
        rig,
        folder,
        folder,
        &BOOTS.fetch_add(1, Ordering::Relaxed).to_string(),
    )
}

fn boot(host: &Host, folder: &Path) -> anyhow::Result<Store<Rig>> {
    let store = store(host.launch(), folder);
    store.load().map(|()| store)
}

/// As the agent takes in the roots that a session brings.
fn take(
    store: &Store<Rig>,
    [source, destination]: [&Side; 2],
    join: Join,
    only_check: bool,
) -> anyhow::Result<bool> {
    let roots = source.give_roots().map_err(Refused)?;
    store.take(
        |mode| Ok(destination.take_roots(&roots, mode).map_err(Refused)?),
        join,
        only_check,
    )
}

fn join_fleet(
    store: &Store<Rig>,
    member: &Rig,
    join: Join,
    only_check: bool,
) -> anyhow::Result<bool> {
    let (source, destination) = connect(member, store.monitor()).map_err(Refused)?;
    let outcome = take(store, [&source, &destination], join, only_check);
    close([&source, &destination]);
    outcome
}
