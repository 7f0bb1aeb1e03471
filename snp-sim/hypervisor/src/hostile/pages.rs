//! The host chooses which of its pages lies at each guest-physical address (APM volume 2, 15.36).
//!
//! A page that it unmaps keeps its RMP entry, so it is as good as ever when it comes back. To use a
//! page at another address takes `RMPUPDATE`, which ends its validation and keeps its contents.
//! Here an address is always the same memory, so the contents and the entry move instead.

use super::{Attack, acts, breach, commits, intends};
use crate::memory::{self, Memory, NOISE};
use crate::vcpu::Vcpu;
use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use nestedsgx_snp_model::rmp::{Entry, Size};
use nestedsgx_snp_model::{PAGE, Page, vmsa};
use spin::Mutex;

struct HostPage {
    entry: Entry,
    contents: Box<Page>,
}

impl HostPage {
    fn fresh() -> Self {
        Self {
            entry: Entry::UNVALIDATED,
            contents: Box::new([NOISE; PAGE as usize]),
        }
    }
}

struct Scheme {
    /// For an address, the page that the host is not mapping there now.
    spares: BTreeMap<u64, HostPage>,
    /// An address, and a bit for each coming moment: whether to swap its page then. The moments are
    /// just before and just after each `PVALIDATE` and `RMPADJUST` of the address.
    ambush: Option<(u64, u64)>,
    /// The operand of the last of those instructions.
    last_operand: Option<u64>,
}

static SCHEME: Mutex<Scheme> = Mutex::new(Scheme {
    spares: BTreeMap::new(),
    ambush: None,
    last_operand: None,
});

/// Each spare takes a page of the heap.
const MOST_SPARES: usize = 256;

fn is_page_of_ram(memory: &Memory, gpa: u64) -> bool {
    gpa % PAGE == 0 && memory.rmp.entry(gpa).is_some()
}

/// Maps `page` at a page of RAM, and gives the one that was there.
fn replace(memory: &mut Memory, gpa: u64, page: HostPage) -> HostPage {
    let mut old = HostPage::fresh();
    old.entry = memory.rmp.replace(gpa, page.entry);
    // SAFETY: the address has an RMP entry, so it is the guest's RAM.
    unsafe {
        memory::read(gpa, &mut *old.contents);
        memory::write(gpa, &*page.contents);
    }
    memory.refresh(gpa, Size::Small);
    old
}

pub fn lay_ambush(gpa: u64, moments: u64) {
    SCHEME.lock().ambush = Some((gpa, moments));
}

impl Vcpu {
    /// Exchanges the page at `gpa` with its spare, which at first is a fresh page.
    pub(super) fn swap_page(&mut self, gpa: u64) -> bool {
        self.change_memory(|memory| {
            let spares = &mut SCHEME.lock().spares;
            let has_room = spares.len() < MOST_SPARES || spares.contains_key(&gpa);
            let possible = has_room && is_page_of_ram(memory, gpa);
            if possible {
                let spare = spares.remove(&gpa).unwrap_or_else(HostPage::fresh);
                spares.insert(gpa, replace(memory, gpa, spare));
            }
            possible
        })
    }

    /// Gives the page at `from` the address `to`, and puts a fresh one in its place.
    pub(super) fn move_page(&mut self, from: u64, to: u64) -> bool {
        self.change_memory(|memory| {
            let possible = is_page_of_ram(memory, from) && is_page_of_ram(memory, to);
            if possible {
                let mut page = replace(memory, from, HostPage::fresh());
                page.entry = Entry::UNVALIDATED;
                replace(memory, to, page);
            }
            possible
        })
    }

    pub(super) fn remap_stack(&mut self) {
        if intends(Attack::RemapStack) && acts(Attack::RemapStack) == 0 {
            let stack = self.translate(self.vmcb.get(vmsa::RSP));
            if stack.is_some_and(|stack| self.swap_page(stack.gpa & !(PAGE - 1))) {
                commits(Attack::RemapStack);
            }
        }
    }

    pub fn before_page_instruction(&mut self, gpa: u64) {
        let earlier = SCHEME.lock().last_operand.replace(gpa);
        let alias = earlier.filter(|&earlier| earlier != gpa && acts(Attack::AliasPages) == 0);
        if let Some(earlier) = alias.filter(|_| commits(Attack::AliasPages)) {
            self.move_page(earlier, gpa);
        }
        self.spring_ambush(gpa);
    }

    pub fn after_page_instruction(&mut self, gpa: u64) {
        let entry = self.machine.memory.lock().rmp.entry(gpa);
        let spare = SCHEME.lock().spares.get(&gpa).map(|spare| spare.entry);
        if entry.is_some_and(Entry::is_validated) && spare.is_some_and(Entry::is_validated) {
            breach(format_args!("two pages are validated at {gpa:#x} ({self})"));
        }
        self.spring_ambush(gpa);
    }

    fn spring_ambush(&mut self, gpa: u64) {
        let is_due = match &mut SCHEME.lock().ambush {
            Some((address, moments)) if *address == gpa => {
                core::mem::replace(moments, *moments >> 1) & 1 != 0
            }
            _ => false,
        };
        if is_due {
            self.swap_page(gpa);
        }
    }
}
