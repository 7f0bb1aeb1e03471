//! Founding, rotating and joining a fleet, each of which proposes a record, and loading one.
//! [`call`] describes each.

use core::sync::atomic::Ordering;

use nestedsgx_abi::protocol::fleet::refusal::{BELOW_FLOOR, CHANGES_KEYS, ENCLAVES_RUN};
use nestedsgx_abi::protocol::fleet::{FleetInfo, MAX_ROOTS, RootInfo, call, join};
use nestedsgx_abi::protocol::migration::refusal::{MIGRATING, NOT_AUTHENTIC, PEER_CPUSVN};
use nestedsgx_abi::sgx::ErrorCode;
use zerocopy::IntoBytes;
use zeroize::Zeroizing;

use super::roots::{Fleet, Member, Root, is_as_strong};
use super::{InForce, Usage, v1, wrapped};
use crate::error::require;
use crate::keys::{CpuSvn, KeyVersion, Keys, expand};
use crate::platform::GuestAddress;
use crate::{Platform, Refusal};

/// The guest's buffer, and the size of the input in it.
type Buffer = (GuestAddress, u64);
/// Says whether the machine has no enclave. The answer holds only while the fleet is locked.
type IsIdle<'a> = &'a dyn Fn() -> bool;

/// Roots that a session has brought.
pub(crate) struct Incoming<'a> {
    pub buffer: Buffer,
    pub key: &'a [u8; 32],
    /// Whether they are the keys in a backup or an escrow of format version 1.
    pub is_v1: bool,
    /// The latest versions and mitigations that the sender's launch reaches.
    pub limit: KeyVersion,
    /// The number of the sender's policy.
    pub policy: u64,
    /// One of [`join`].
    pub join: u64,
}

impl Keys {
    /// `is_sending` says that a session may still send to a peer that was judged by the roots in force.
    pub(crate) fn fleet_call<P: Platform>(
        &self,
        platform: &P,
        number: u32,
        buffer: Buffer,
        is_idle: IsIdle,
        is_sending: bool,
    ) -> Result<u64, Refusal> {
        let _change = self.change.lock();
        let proposal = match number {
            call::INFO => return self.info(platform, buffer.0),
            call::LOAD => return self.load(platform, buffer, is_idle, is_sending).map(|()| 0),
            call::FOUND if buffer.1 == 0 => self.found(platform)?,
            call::FOUND => self.found_v1(platform, buffer)?,
            call::ROTATE => self.rotate(platform, buffer)?,
            call::IMPORT_KEYRING => self.import_keyring(platform, buffer)?,
            _ => return Err(Refusal::UnsupportedCall),
        };
        self.propose(platform, &proposal, buffer.0, is_idle)
    }

    fn policy_number(&self) -> u64 {
        self.policy_number.load(Ordering::SeqCst)
    }

    fn info<P: Platform>(&self, platform: &P, to: GuestAddress) -> Result<u64, Refusal> {
        let (launch, in_force) = (self.launch(platform)?, self.fleet.read());
        let fleet = in_force.as_ref().map(|it| &it.fleet);
        let info = FleetInfo {
            binding: launch.binding,
            latest: launch.latest.cpusvn.0,
            mitigations: launch.latest.mitigations,
            launch_cpusvn: platform.launch_cpusvn().unwrap_or_default().0,
            has_launch_cpusvn: platform.launch_cpusvn().is_some().into(),
            is_in_use: (*self.usage.lock() == Usage::InUse).into(),
            policy_number: self.policy_number(),
            inherited_keys: fleet.map_or(0, |fleet| fleet.inherited.len() as u64),
        };
        let roots = fleet.into_iter().flat_map(|fleet| &fleet.roots);
        let mut parts = [info.as_bytes()]
            .into_iter()
            .chain(roots.map(|root| root.info.as_bytes()));
        parts.try_fold(0, |size, part| {
            platform.write_guest(GuestAddress(to.0.saturating_add(size)), part)?;
            Ok(size + part.len() as u64)
        })
    }

    fn record_key<P: Platform>(
        &self,
        platform: &P,
        version: KeyVersion,
    ) -> Result<Zeroizing<[u8; 32]>, Refusal> {
        Ok(expand(
            &*self
                .chip
                .secret(platform, version.cpusvn, version.mitigations)?,
            &[b"NestedSGX record"],
        ))
    }

    /// The checks on any record that is to follow the one in force. Gives whether it keeps the roots.
    fn check_successor(
        &self,
        old: Option<&InForce>,
        new: &Fleet,
        is_idle: IsIdle,
    ) -> Result<bool, Refusal> {
        // The policy's number only rises, so no root is ever in force, or leaves, under a lower one.
        let above_floor = new
            .roots
            .iter()
            .all(|root| root.info.floor <= self.policy_number());
        require(above_floor, Refusal::Migration(BELOW_FLOOR))?;
        let Some(InForce { fleet: old, .. }) = old else {
            return Ok(true);
        };
        let is_fresh = new.inherited.is_empty() && *self.usage.lock() != Usage::InUse;
        let same_keys = is_fresh || new.answers_as(old);
        let harmless = same_keys && is_as_strong(&new.current(), &old.current()) || is_idle();
        require(harmless, Refusal::Migration(ENCLAVES_RUN))?;
        Ok(new.keeps(old))
    }

    /// Writes `new` as a record, and gives its size, or 0 if it has nothing that is not in force.
    fn propose<P: Platform>(
        &self,
        platform: &P,
        new: &Fleet,
        to: GuestAddress,
        is_idle: IsIdle,
    ) -> Result<u64, Refusal> {
        let in_force = self.fleet.read();
        if in_force
            .as_ref()
            .is_some_and(|old| old.digest == new.digest())
        {
            return Ok(0);
        }
        let version = self.launch(platform)?.latest;
        let (current, mut member) = (new.current(), new.member);
        require(version.reaches(&current), ErrorCode::InvalidCpuSvn)?;
        // The enrolment keys guard the roots on the day that attestation fails, so they are no weaker.
        if CpuSvn(current.cpusvn).is_beyond(CpuSvn(member.enrolled_at)) {
            member.enrolled_at = version.cpusvn.0;
        }
        if current.mitigations & !member.enrolled_under != 0 {
            member.enrolled_under = version.mitigations;
        }
        let key = self.record_key(platform, version)?;
        let keeps_roots = self.check_successor(in_force.as_ref(), new, is_idle)?;
        self.usage.lock().propose(keeps_roots)?;
        new.wrap(platform, &key, version, member, to)
    }

    fn load<P: Platform>(
        &self,
        platform: &P,
        buffer: Buffer,
        is_idle: IsIdle,
        is_sending: bool,
    ) -> Result<(), Refusal> {
        let key = |version| self.record_key(platform, version);
        let (fleet, version) = Fleet::unwrap(platform, buffer, wrapped::MAGIC, key)?;
        // Whoever has broken an old version can write its records, but not speak for a later one.
        let sound = fleet.roots.iter().all(|root| version.reaches(&root.info))
            && fleet.member.enrolled_under & !version.mitigations == 0;
        require(sound, Refusal::Migration(NOT_AUTHENTIC))?;
        fleet
            .inherited
            .iter()
            .try_for_each(|key| fleet.check(key))?;
        let mut in_force = self.fleet.write();
        let is_ahead = |old: &InForce| {
            old.fleet.current().fleet == fleet.current().fleet && old.fleet.keeps(&fleet)
        };
        if in_force.as_ref().is_some_and(is_ahead) {
            return self.usage.lock().load(true);
        }
        require(!is_sending, Refusal::Migration(MIGRATING))?;
        let keeps_roots = self.check_successor(in_force.as_ref(), &fleet, is_idle)?;
        self.usage.lock().load(keeps_roots)?;
        let digest = fleet.digest();
        *in_force = Some(InForce { fleet, digest });
        Ok(())
    }

    /// A root at `version`, under today's policy and mitigations. Those are among its inputs, so a boot
    /// under an earlier policy, or with fewer mitigations, cannot make it again.
    fn new_root<P: Platform>(
        &self,
        platform: &P,
        version: CpuSvn,
        salt: &[u8],
    ) -> Result<Root, Refusal> {
        let floor = self.policy_number();
        let mitigations = self.launch(platform)?.latest.mitigations;
        // A record of version 2 gives its roots no vector, so none of those may be made again with one.
        let vector = if mitigations == 0 {
            &[]
        } else {
            mitigations.as_bytes()
        };
        let secret = *expand(
            &*self.chip.secret(platform, version, mitigations)?,
            &[b"NestedSGX root", floor.as_bytes(), vector, salt],
        );
        let mut label = *expand::<4>(&secret, &[b"NestedSGX label"]);
        label[3] |= 1;
        let info = RootInfo {
            cpusvn: CpuSvn::new(&version.0, label).0,
            fleet: *expand(&secret, &[b"NestedSGX fleet"]),
            floor,
            generation: 0,
            is_v1: 0,
            mitigations,
        };
        Ok(Root { info, secret })
    }

    /// It draws nothing at random, so a machine that cannot store its record founds the same fleet again.
    fn found<P: Platform>(&self, platform: &P) -> Result<Fleet, Refusal> {
        let latest = self.launch(platform)?.latest.cpusvn;
        let first = Member {
            enrolled_at: latest.0,
            ..Member::default()
        };
        let mut fleet = Fleet::empty(self.with_fleet(|old| Ok(old.member)).unwrap_or(first))?;
        fleet.add(&self.new_root(platform, latest, &[])?)?;
        Ok(fleet)
    }

    fn v1_root<P: Platform>(
        &self,
        platform: &P,
        cpusvn: [u8; 16],
        fleet: [u8; 16],
        generation: u64,
    ) -> Result<Root, Refusal> {
        // Format version 1 let its keys leave under any policy, so the floor is 0.
        let info = RootInfo {
            cpusvn,
            fleet,
            floor: 0,
            generation,
            is_v1: 1,
            mitigations: 0,
        };
        let secret = *self.chip.v1_root(platform, CpuSvn(cpusvn))?;
        Ok(Root { info, secret })
    }

    fn found_v1<P: Platform>(&self, platform: &P, (from, size): Buffer) -> Result<Fleet, Refusal> {
        let mut names = [[0; 16]; MAX_ROOTS / 8];
        let names = names
            .get_mut(..size as usize / 16)
            .filter(|_| size % 16 == 0);
        let names = names.ok_or(Refusal::InvalidParameter)?;
        platform.read_guest(from, names.as_flattened_mut())?;
        let current = names[names.len() - 1];
        let id = *expand(
            &*self.chip.secret(platform, CpuSvn(current), 0)?,
            &[b"NestedSGX fleet", &current],
        );
        let mut fleet = Fleet::empty(Member {
            enrolled_at: current,
            has_v1_roots: 1,
            enrolled_under: 0,
        })?;
        fleet.add(&self.v1_root(platform, current, id, 1)?)?;
        for &name in names.iter().chain([&[0; 16]]) {
            require(
                !CpuSvn(name).is_beyond(CpuSvn(current)),
                Refusal::InvalidParameter,
            )?;
            fleet.add(&self.v1_root(platform, name, id, 0)?)?;
        }
        fleet.elect(id).map(|()| fleet)
    }

    fn rotate<P: Platform>(&self, platform: &P, (from, size): Buffer) -> Result<Fleet, Refusal> {
        let version = match size {
            0 => self.launch(platform)?.latest.cpusvn,
            _ => CpuSvn(platform.guest_value(from)?),
        };
        // So that a former member, or an earlier boot, cannot make it too.
        let mut salt = Zeroizing::new([0; 32]);
        platform.random(&mut *salt)?;
        let (mut root, mut fleet) = (
            self.new_root(platform, version, &*salt)?,
            self.with_fleet(|old| old.copy(false))?,
        );
        let old = fleet.current();
        (root.info.fleet, root.info.generation) = (old.fleet, old.generation.saturating_add(1));
        require(is_as_strong(&root.info, &old), ErrorCode::InvalidCpuSvn)?;
        fleet.add(&root)?;
        fleet.elect(old.fleet).map(|()| fleet)
    }

    fn import_keyring<P: Platform>(&self, platform: &P, buffer: Buffer) -> Result<Fleet, Refusal> {
        let key = |KeyVersion { cpusvn, .. }| {
            Ok(expand(
                &*self.chip.v1_root(platform, cpusvn)?,
                &[b"NestedSGX keyring", &cpusvn.0],
            ))
        };
        let (keyring, version) = Fleet::unwrap(platform, buffer, v1::MAGIC, key)?;
        let mut fleet = self.with_fleet(|old| old.copy(false))?;
        let id = fleet.current().fleet;
        for key in &keyring.inherited {
            // As for a record. `add` then refuses the name of any root that has a floor.
            require(
                !CpuSvn(key.arrived_at).is_beyond(version.cpusvn),
                Refusal::Migration(NOT_AUTHENTIC),
            )?;
            // It is of no fleet, so that it never becomes current.
            fleet.add(&self.v1_root(platform, key.arrived_at, [0; 16], 0)?)?;
            fleet.inherit(key)?;
        }
        fleet.elect(id).map(|()| fleet)
    }

    /// Encrypts the roots under a session's key into the guest's buffer, and gives their size.
    pub(crate) fn give_roots<P: Platform>(
        &self,
        platform: &P,
        key: &[u8; 32],
        to: GuestAddress,
    ) -> Result<u64, Refusal> {
        let _change = self.change.lock();
        self.use_roots()?;
        self.with_fleet(|fleet| {
            fleet.wrap(platform, key, KeyVersion::default(), Member::default(), to)
        })
    }

    /// Proposes a record with a peer's roots, and gives its size, or 0 if they are all in force. With
    /// that comes the record's current root.
    pub(crate) fn take_roots<P: Platform>(
        &self,
        platform: &P,
        incoming: &Incoming,
        is_idle: IsIdle,
    ) -> Result<(u64, RootInfo), Refusal> {
        let _change = self.change.lock();
        let magic = if incoming.is_v1 {
            v1::MAGIC
        } else {
            wrapped::MAGIC
        };
        let key = |_| Ok(Zeroizing::new(*incoming.key));
        let (mut theirs, _) = Fleet::unwrap(platform, incoming.buffer, magic, key)?;
        let (own, _) = self.roots()?;
        if incoming.is_v1 {
            theirs
                .inherited
                .iter_mut()
                .for_each(|key| key.arrived_at = own.cpusvn);
        } else {
            // A peer may attach keys only to a root whose secret it has.
            (theirs.inherited.iter()).try_for_each(|key| theirs.check(key))?;
        }
        let id = theirs
            .roots
            .first()
            .map_or(own.fleet, |root| root.info.fleet);
        let mut fleet = self.with_fleet(|old| match incoming.join {
            _ if id == own.fleet => old.copy(false),
            join::REPLACE => Fleet::empty(old.member),
            join::KEEP => old.copy(true),
            _ => Err(Refusal::Migration(CHANGES_KEYS)),
        })?;
        for root in &theirs.roots {
            require(
                incoming.limit.reaches(&root.info),
                Refusal::Migration(PEER_CPUSVN),
            )?;
            require(
                root.info.floor <= incoming.policy,
                Refusal::Migration(BELOW_FLOOR),
            )?;
            fleet.add(root)?;
        }
        theirs
            .inherited
            .iter()
            .try_for_each(|key| fleet.inherit(key))?;
        fleet.elect(id)?;
        let is_wanted =
            incoming.join != join::NEVER || self.with_fleet(|old| Ok(fleet.answers_as(old)))?;
        require(is_wanted, Refusal::Migration(CHANGES_KEYS))?;
        Ok((
            self.propose(platform, &fleet, incoming.buffer.0, is_idle)?,
            fleet.current(),
        ))
    }
}
