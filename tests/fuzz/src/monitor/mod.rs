//! The monitor, with the fuzzer as the guest's kernel, the enclaves' code and a migration's peer.
//!
//! One machine serves input after input. After each, every page must be free again, and a secret that
//! no enclave gave away must be nowhere in the guest's buffers.

mod kernel;
mod peer;
mod seeds;
mod threads;

use crate::rig::moving::{Host, step};
use crate::rig::*;
use crate::script::{self, Step, pick};
use crate::{Target, service};
use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::LazyLock;

pub const CALLS: Target = Target {
    run: |input| run(input, &ACTIONS[..LOCAL_ACTIONS], false),
    seeds: seeds::calls,
};

/// The first byte says whether the policy names a key service.
pub const MIGRATION: Target = Target {
    run: |input| {
        (input.split_first()).is_some_and(|(first, script)| run(script, &ACTIONS, first % 2 == 1))
    },
    seeds: seeds::migration,
};

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Create,
    Fill,
    Init,
    Batch,
    Call,
    Attest,
    Map,
    Enter,
    Touch,
    Leaf,
    Raise,
    // These are the peer's.
    Meet,
    Send,
    Import,
}

const LOCAL_ACTIONS: usize = 11;
const ACTIONS: [Action; 14] = {
    use Action::*;
    [
        Create, Fill, Init, Batch, Call, Attest, Map, Enter, Touch, Leaf, Raise, Meet, Send, Import,
    ]
};

const OFFSETS: [u64; 14] = [
    VAULT,
    TCS,
    SSA,
    SSA + PAGE_SIZE,
    SECOND_TCS,
    SECOND_TCS + PAGE_SIZE,
    CODE,
    DATA,
    READ_ONLY,
    FREE,
    FREE + PAGE_SIZE,
    SIZE / 2,
    SIZE - PAGE_SIZE,
    SIZE,
];

/// Only the first image has it, and that one's code is never the fuzzer's.
const KEPT_SECRET: u64 = 0x6b65_7074_5ec2_e701;

struct Signed {
    image: Image,
    sigstruct: SigStruct,
}

static IMAGES: LazyLock<[Signed; 4]> = LazyLock::new(|| {
    let keeper = Image::with(|image| {
        let vault = image.pages.iter_mut().find(|page| page.0 == VAULT);
        vault.unwrap().2 = KEPT_SECRET.as_bytes().into();
    });
    let mut rich = Image::having(AttributeFlags::KSS | AttributeFlags::PROVISIONKEY);
    rich.secs.attributes.flags |= AttributeFlags::AEXNOTIFY.bits();
    rich.tcs.flags = TcsFlags::AEXNOTIFY.bits();
    (rich.secs.attributes.xfrm, rich.secs.miscselect) = (0x2e7, MISC_EXINFO);
    (rich.secs.configsvn, rich.secs.ssa_frame_size) = (3, 2);
    let debug = Image::having(AttributeFlags::DEBUG);
    [keeper, Image::new(), debug, rich].map(|image| Signed {
        sigstruct: image.sigstruct(|_| ()),
        image,
    })
});

/// What lasts from one input to the next.
struct Machine {
    rig: Rig,
    /// Where calls read, and where they write.
    input: u64,
    output: u64,
    /// A page of the process's, and where its entries are at levels 0 to 2.
    frame: u64,
    entries: [u64; 3],
    /// The guest's memory and the monitor's accounts, as each input finds them.
    memory: Vec<u8>,
    info: MachineInfo,
}

/// Where the process has `Machine::frame`.
const OUTSIDE: u64 = 0x7000_0000;

impl Machine {
    fn boot(has_service: bool) -> Self {
        let host = match has_service {
            true => service::host(1),
            false => Host::new(1),
        };
        // So small that a few steps exhaust each pool.
        let rig = (host.with(|host| (host.epc_pages, host.table_pages) = (32, 40))).boot();
        let [upper, middle] = [2, 1].map(|level| rig.set_entry(OUTSIDE, level, 0));
        let frame = rig.page();
        let entries = [rig.set_entry(OUTSIDE, 0, frame | USER_RW), middle, upper];
        let (input, output) = (rig.pages(4), rig.pages(12));
        let info = rig.info();
        let memory = (rig.hardware).with(0, rig.pages(0) as usize, |bytes| bytes.to_vec());
        Self {
            rig,
            input,
            output,
            frame,
            entries,
            memory,
            info,
        }
    }
}

#[derive(Clone, Copy)]
struct Enclave {
    id: u64,
    /// Its place in [`IMAGES`].
    image: u8,
}

/// What one input has made.
struct Play<'a> {
    machine: &'a Machine,
    rig: &'a Rig,
    enclaves: Vec<Enclave>,
    sessions: Vec<u64>,
    cpus: [Option<Cpu>; 2],
    /// The last entry that sealed each page of each enclave.
    sealed: HashMap<(u64, u64), PageOp>,
    /// What the last call returned in RCX.
    size: u64,
    has_changed_fleet: bool,
    peer: peer::Peer,
}

impl Play<'_> {
    fn enclave(&self, step: &Step) -> Enclave {
        match &self.enclaves[..] {
            [] => Enclave { id: 0, image: 0 },
            all => pick(all, step.whose),
        }
    }

    fn step(&mut self, action: Action, step: &Step) -> bool {
        match action {
            Action::Create => self.create(step),
            Action::Fill => self.fill(step),
            Action::Init => self.init(step),
            Action::Batch => self.batch(step),
            Action::Call => self.call(step),
            Action::Attest => self.attest(step),
            Action::Map => self.map(step),
            Action::Enter => self.enter(step),
            Action::Touch => self.on_thread(step, Self::touch),
            Action::Leaf => self.on_thread(step, Self::leaf),
            Action::Raise => self.on_thread(step, Self::raise),
            Action::Meet => self.meet(step),
            Action::Send => self.send(step),
            Action::Import => self.import(step),
        }
    }

    fn end(self) {
        let (rig, memory) = (self.rig, &self.machine.memory);
        for mut cpu in self.cpus.into_iter().flatten() {
            cpu.tick();
        }
        for session in self.sessions {
            rig.call(step::CLOSE, [session, 0, 0, 0]);
        }
        for enclave in self.enclaves {
            assert!(matches!(rig.destroy(enclave.id), OK | status::NO_ENCLAVE));
        }
        let search = |guest: &mut [u8]| memchr::memmem::find(guest, KEPT_SECRET.as_bytes());
        assert_eq!(rig.hardware.with(0, rig.pages(0) as usize, search), None);
        assert_eq!(rig.info(), self.machine.info);
        rig.hardware.taken_from_guest.write().unwrap().clear();
        rig.rewind(memory);
    }
}

fn run(input: &[u8], actions: &[Action], has_service: bool) -> bool {
    thread_local! {
        static MACHINES: [RefCell<Option<Machine>>; 2] = Default::default();
    }
    MACHINES.with(|machines| {
        let mut kept = machines[usize::from(has_service)].borrow_mut();
        let machine = kept.get_or_insert_with(|| Machine::boot(has_service));
        let mut play = Play {
            machine,
            rig: &machine.rig,
            enclaves: Vec::new(),
            sessions: Vec::new(),
            cpus: [None, None],
            sealed: HashMap::new(),
            size: 0,
            has_changed_fleet: false,
            peer: peer::Peer::default(),
        };
        let accepted = script::play(input, |step| play.step(pick(actions, step.action), step));
        let has_changed_fleet = play.has_changed_fleet;
        play.end();
        // Nothing takes a root back.
        if has_changed_fleet {
            *kept = None;
        }
        accepted
    })
}
