//! A migration's peer, or a key service, that patches its messages before it authenticates them. If
//! a step has [`IN_TRANSIT`], the patch comes afterwards, and the message must then be refused.

use super::{Enclave, IMAGES, OFFSETS, Play};
use crate::forger::{Forger, ROOTS_HEADER};
use crate::rig::moving::{self, Description, Frozen, Host, Manifest, Side, Token, form, role};
use crate::rig::*;
use crate::script::{Step, pick};
use moving::step::{ADOPT, COMMIT, FREEZE, LEARN, PREPARE, START, TAKE_ROOTS};
use nestedsgx_abi::protocol::split::WITH_PAGER;
use std::collections::HashMap;
use std::sync::LazyLock;
use zerocopy::Immutable;

pub const ROLES: [u32; 6] = [1, 2, 3, 4, 5, 6];
pub const MESSAGES: [u32; 6] = [ADOPT, TAKE_ROOTS, PREPARE, LEARN, COMMIT, START];
pub const FORMS: [u64; 5] = [
    form::FINAL,
    1 << form::VERSION_SHIFT,
    form::FINAL | form::ZERO,
    form::FINAL | form::CLEAR,
    0,
];
/// A bit of `Step::page` for a message, and of `Step::flags` for a page.
const IN_TRANSIT: u8 = 0x80;

#[derive(Default)]
pub struct Peer {
    session: Option<(Side, Forger)>,
    meetings: u32,
    /// The secret of each enclave that was adopted.
    adopted: HashMap<u64, Forger>,
}

/// What a true source said of the second image, with `VAULT` copied before the freeze.
struct Genuine {
    manifest: Manifest,
    keys: Vec<u8>,
    frozen: Frozen,
    description: Description,
}

static GENUINE: LazyLock<Genuine> = LazyLock::new(|| {
    let rig = Host::new(2).boot();
    let id = rig.load(&IMAGES[1].image);
    let side = Side::open(&rig, role::SOURCE).unwrap();
    let forger = Forger::meet(&side, |_| ()).unwrap();
    let manifest = side.offer(id).unwrap();
    let (mut keys, output) = (side.give_roots().unwrap(), rig.page());
    forger.open_keys(&mut keys);
    let op = PageOp {
        offset: VAULT,
        address: output,
        ..PageOp::default()
    };
    assert_eq!(rig.batch(moving::step::EXPORT, id, &mut [op]), (OK, 1));
    Genuine {
        manifest,
        keys,
        frozen: side.step(FREEZE, &()).unwrap(),
        description: side.describe(id, 0).unwrap(),
    }
});

/// Gives the bytes to send, and whether they are authentic.
fn message<T: FromBytes + IntoBytes + Immutable>(
    step: &Step,
    forger: &Forger,
    purpose: &[u8; 8],
    message: T,
) -> (Vec<u8>, bool) {
    if step.page & IN_TRANSIT == 0 {
        let signed = forger.sign(purpose, step.patched(message));
        return (signed.as_bytes().into(), true);
    }
    in_transit(step, forger.sign(purpose, message).as_bytes())
}

fn in_transit(step: &Step, sent: &[u8]) -> (Vec<u8>, bool) {
    let mut bytes = sent.to_vec();
    step.patch(&mut bytes);
    let intact = bytes == sent;
    (bytes, intact)
}

impl Play<'_> {
    pub fn meet(&mut self, step: &Step) -> bool {
        // A handshake takes as long as a hundred other steps.
        self.peer.meetings += 1;
        if self.peer.meetings > 2 {
            return false;
        }
        let role = pick(&ROLES, step.kind);
        let Ok(side) = Side::open(self.rig, role) else {
            return false;
        };
        self.sessions.push(side.session);
        let forger = Forger::meet(&side, |hello| step.patch(hello.as_mut_bytes()));
        self.peer.session = forger.ok().map(|forger| (side, forger));
        self.peer.session.is_some()
    }

    pub fn send(&mut self, step: &Step) -> bool {
        let Some((side, forger)) = &self.peer.session else {
            return false;
        };
        let (number, choice) = (pick(&MESSAGES, step.kind), u64::from(step.flags));
        let mut subject = side.session;
        let (bytes, authentic) = match number {
            ADOPT => {
                let mut manifest = GENUINE.manifest;
                (manifest.index, manifest.size) = (choice % 4, SIZE << (choice / 16));
                message(step, forger, b"manifest", manifest)
            }
            PREPARE => {
                let mut frozen = GENUINE.frozen;
                frozen.count += choice % 4;
                message(step, forger, b"frozen  ", frozen)
            }
            LEARN => {
                subject = self.enclave(step).id;
                let mut description = GENUINE.description;
                (description.from, description.group) = (choice / 4 % 4, choice % 4);
                let forger = self.peer.adopted.get(&subject).unwrap_or(forger);
                message(step, forger, b"describe", description)
            }
            COMMIT => message(step, forger, b"ready   ", Token::default()),
            START => message(step, forger, b"go      ", Token::default()),
            _ => {
                let mut keys = GENUINE.keys.clone();
                if step.page & IN_TRANSIT == 0 {
                    step.patch(&mut keys[ROOTS_HEADER / 4..]);
                    forger.seal_keys(&mut keys);
                    (keys, true)
                } else {
                    forger.seal_keys(&mut keys);
                    in_transit(step, &keys)
                }
            }
        };
        let size = pick(
            &[self.machine.output, bytes.len() as u64],
            (number == TAKE_ROOTS).into(),
        );
        let input = self.rig.argument(&bytes[..]);
        let (status, value) = self.rig.call(number, [subject, input, size, choice % 4]);
        let reads_none = number == START && side.hello.role != role::DESTINATION;
        assert!(authentic || reads_none || status != OK, "call {number:#x}");

        if (status, number) == (OK, ADOPT) {
            let index = Manifest::read_from_bytes(&bytes).unwrap().index;
            self.peer.adopted.insert(value, forger.of_enclave(index));
            self.enclaves.push(Enclave {
                id: value,
                image: 1,
            });
            self.rig.grant(value, 0, 1 << 47, R | W | X);
        }
        if (status, number) == (OK, TAKE_ROOTS) && value != 0 {
            self.has_changed_fleet = true;
            return self.rig.call(fleet::call::LOAD, [input, value, 0, 0]).0 == OK;
        }
        status == OK
    }

    /// The bits of `flags` below [`IN_TRANSIT`] add the pages that follow, and choose the call.
    pub fn import(&mut self, step: &Step) -> bool {
        let id = self.enclave(step).id;
        let Some(forger) = self.peer.adopted.get(&id) else {
            return false;
        };
        let pager = pick(&[0, WITH_PAGER], step.flags / 16);
        (0..=step.flags % 16).all(|index| {
            let op = PageOp {
                offset: pick(&OFFSETS, step.page.wrapping_add(index)),
                address: self.machine.input,
                flags: pick(&FORMS, step.kind),
                ..PageOp::default()
            };
            let found = IMAGES[1].image.all_pages().find(|page| page.0 == op.offset);
            let mut bytes = found.map_or([0; 4096], |page| page.2.try_into().unwrap());
            if step.flags & IN_TRANSIT == 0 && index == 0 {
                step.patch(&mut bytes);
            }
            let copy = forger.seal(op, bytes);
            let (bytes, authentic) = match step.flags & IN_TRANSIT {
                0 => (copy.bytes.into(), true),
                _ => in_transit(step, &copy.bytes),
            };
            self.rig.put(op.address, &bytes[..]);
            let (status, _) = self.rig.batch(
                call::ELDU,
                id,
                &mut [PageOp {
                    flags: copy.op.flags | pager,
                    ..copy.op
                }],
            );
            assert!(authentic || op.flags & form::ZERO != 0 || status != OK);
            status == OK
        })
    }
}
