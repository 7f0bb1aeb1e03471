//! Random sequences of leaves, against a model of the EPCM that shares no code with the monitor.
//! `EPCM_SEEDS=N` runs more of them.

use crate::rig::migration::form::KEPT;
use crate::rig::split::{HAS_COPY, WITH_PAGER};
use crate::rig::*;
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Copy, Default)]
struct Page {
    trimmed: bool,
    permissions: u64,
    /// `PENDING` or `MODIFIED`.
    unaccepted: u64,
    value: u64,
    is_out: bool,
}

impl Page {
    fn allows(self, access: u64) -> bool {
        self.unaccepted == 0 && self.permissions & access != 0 && !self.is_out
    }
}

struct Run {
    rig: Rig,
    id: u64,
    cpu: Cpu,
    random: ChaCha8Rng,
    pages: BTreeMap<u64, Page>,
    /// Each copy that was ever made at an offset, the latest last.
    copies: BTreeMap<u64, Vec<PageOp>>,
}

impl Run {
    fn pick<T: Copy>(&mut self, values: &[T]) -> T {
        values[self.random.next_u32() as usize % values.len()]
    }

    /// `None` if the enclave takes a fault.
    fn inside<T>(&mut self, action: impl FnOnce(&mut Cpu) -> Result<T, Left>) -> Option<T> {
        let result = action(&mut self.cpu).ok();
        if result.is_none() {
            self.cpu = self.rig.eresume(self.id).unwrap();
        }
        result
    }

    fn kernel_leaf(&mut self, leaf: u32, offset: u64) -> bool {
        let flags = match leaf {
            call::EMODPR => self.pick(&[0, R, R | W, R | W, R | X]),
            call::EMODT => PT_TRIM,
            _ => 0,
        };
        let not_modifiable = sgx(ErrorCode::PageNotModifiable);
        let expected = match (leaf, self.pages.get(&offset).copied()) {
            (call::EAUG, None) => Ok(Some(Page {
                permissions: R | W,
                unaccepted: PENDING,
                ..Page::default()
            })),
            (call::EAUG, _) | (_, None) => Err(status::WRONG_PAGE),
            (call::EREMOVE, Some(page)) if page.trimmed && page.unaccepted == 0 => Ok(None),
            (call::EREMOVE, _) => Err(sgx(ErrorCode::EnclaveAct)),
            (call::EMODT, Some(page)) if page.trimmed => Err(status::WRONG_PAGE),
            (_, Some(page)) if page.unaccepted != 0 => Err(not_modifiable),
            (_, Some(page)) if page.trimmed => Err(status::WRONG_PAGE),
            (call::EMODT, Some(page)) => Ok(Some(Page {
                trimmed: true,
                permissions: 0,
                unaccepted: MODIFIED,
                ..page
            })),
            (_, Some(page)) => Ok(Some(Page {
                permissions: page.permissions & flags,
                ..page
            })),
        };
        let status = self.rig.op(leaf, self.id, offset, flags);
        assert_eq!(status, expected.err().unwrap_or(OK), "leaf {leaf}");
        match expected {
            Ok(Some(page)) => _ = self.pages.insert(offset, page),
            Ok(None) => _ = self.pages.remove(&offset),
            Err(_) => {}
        }
        status == OK
    }

    fn accept(&mut self, offset: u64) -> bool {
        let claim = self.pick(&[
            PT_REG | R | W | PENDING,
            PT_TRIM | MODIFIED,
            PT_REG | R | PR,
        ]);
        let outcome = self.inside(|cpu| cpu.with_secinfo(enclu::EACCEPT, claim, BASE + offset, 0));
        let expected = self.pages.get_mut(&offset).map(|page| {
            let kind = if page.trimmed { PT_TRIM } else { PT_REG };
            if claim & !PR != kind | page.permissions | page.unaccepted {
                return ErrorCode::PageAttributesMismatch as u64;
            }
            page.unaccepted = 0;
            0
        });
        assert_eq!(outcome, expected);
        outcome == Some(0)
    }

    fn extend(&mut self, offset: u64) -> bool {
        let more = self.pick(&[R, R | W, R | W, R | X]);
        let outcome = self.inside(|cpu| cpu.with_secinfo(enclu::EMODPE, more, BASE + offset, 0));
        let page =
            (self.pages.get_mut(&offset)).filter(|page| !page.trimmed && page.unaccepted == 0);
        assert_eq!(outcome.is_some(), page.is_some());
        page.map(|page| page.permissions |= more).is_some()
    }

    fn read(&mut self, offset: u64) -> bool {
        let outcome = self.inside(|cpu| cpu.word(BASE + offset));
        let page = self.pages.get(&offset).filter(|page| page.allows(R));
        assert_eq!(outcome, page.map(|page| page.value));
        outcome.is_some()
    }

    fn write(&mut self, offset: u64) -> bool {
        let value = self.random.next_u64();
        let outcome = self.inside(|cpu| cpu.write(BASE + offset, value));
        let page = self.pages.get_mut(&offset).filter(|page| page.allows(W));
        assert_eq!(outcome.is_some(), page.is_some());
        page.map(|page| page.value = value).is_some()
    }

    fn evict(&mut self, offset: u64) -> bool {
        let flags = self.pick(&[0, WITH_PAGER, WITH_PAGER | HAS_COPY]);
        let mut ops = [PageOp {
            offset,
            flags,
            address: self.rig.page(),
            ..PageOp::default()
        }];
        self.rig.batch(call::EWB, self.id, &mut ops);
        let expected = match self.pages.get_mut(&offset) {
            None => status::WRONG_PAGE,
            Some(page) if page.is_out => status::NOT_RESIDENT,
            Some(page) => {
                page.is_out = true;
                OK
            }
        };
        assert_eq!(ops[0].result, expected);
        if expected == OK && ops[0].flags != KEPT {
            self.copies.entry(offset).or_default().push(ops[0]);
        }
        expected == OK
    }

    fn load(&mut self, offset: u64) -> bool {
        let (pager, age) = (self.pick(&[0, WITH_PAGER]), self.pick(&[0, 0, 0, 1, 2]));
        let copies = self.copies.entry(offset).or_default();
        let Some(&copy) = copies.iter().rev().nth(age) else {
            return false;
        };
        let expected = match self.pages.get_mut(&offset).filter(|page| page.is_out) {
            None => status::WRONG_PAGE,
            Some(_) if age != 0 => sgx(ErrorCode::MacCompareFail),
            Some(page) => {
                page.is_out = false;
                OK
            }
        };
        let flags = copy.flags | pager;
        assert_eq!(self.rig.reload(self.id, PageOp { flags, ..copy }), expected);
        expected == OK
    }
}

#[test]
fn random_leaves_do_what_the_model_says_and_leak_no_page() {
    let steps: [fn(&mut Run, u64) -> bool; 13] = [
        |run, offset| run.kernel_leaf(call::EAUG, offset),
        |run, offset| run.kernel_leaf(call::EMODPR, offset),
        // Rare, so that a page lives for a while.
        |run, offset| {
            run.pick(&[true, false, false, false]) && run.kernel_leaf(call::EMODT, offset)
        },
        |run, offset| run.kernel_leaf(call::EREMOVE, offset),
        Run::accept,
        Run::accept,
        Run::extend,
        Run::read,
        Run::read,
        Run::write,
        Run::evict,
        Run::load,
        Run::load,
    ];
    let seeds = std::env::var("EPCM_SEEDS").map_or(4, |seeds| seeds.parse().unwrap());
    let mut outcomes = BTreeSet::new();
    for seed in 0..seeds {
        let rig = Rig::new();
        let before = rig.info();
        let id = rig.load(&Image::new());
        let fixed = rig.enclave_info(id).pages;
        let mut run = Run {
            cpu: rig.eenter(id).unwrap(),
            rig,
            id,
            random: ChaCha8Rng::seed_from_u64(seed),
            pages: BTreeMap::new(),
            copies: BTreeMap::new(),
        };
        println!("seed {seed}");
        for _ in 0..1500 {
            let step = run.random.next_u32() as usize % steps.len();
            let offset = run.pick(&[FREE, FREE + PAGE_SIZE, SIZE - PAGE_SIZE]);
            outcomes.insert((step, steps[step](&mut run, offset)));
            let resident = run.pages.values().filter(|page| !page.is_out).count() as u64;
            let info = run.rig.enclave_info(id);
            assert_eq!(info.pages, fixed + run.pages.len() as u64);
            assert_eq!(run.rig.info().epc_free, before.epc_free - fixed - resident);
        }
        run.cpu.eexit();
        assert_eq!((run.rig.destroy(id), run.rig.info()), (OK, before));
    }
    assert_eq!(
        outcomes.len(),
        2 * steps.len(),
        "each step must pass and fail"
    );
}
