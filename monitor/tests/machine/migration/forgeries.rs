//! Messages that are authentic and wrong, as a key service could make them.

use super::forger::Forger;
use super::*;

/// A destination, and the test as its source, with what a true source said of the usual image.
struct Forged {
    side: Side,
    forger: Forger,
    manifest: Manifest,
}

impl Forged {
    fn new() -> Self {
        let rig = Host::new(1).boot();
        let [(source, _), (side, forger)] = [role::SOURCE, role::DESTINATION].map(|role| {
            let side = Side::open(&rig, role).unwrap();
            let forger = Forger::meet(&side, |_| ()).unwrap();
            (side, forger)
        });
        let manifest = source.offer(rig.load(&Image::new())).unwrap();
        Self {
            side,
            forger,
            manifest,
        }
    }

    fn adopt(&self, change: impl FnOnce(&mut Manifest)) -> Result<u64, u32> {
        let mut manifest = self.manifest;
        change(&mut manifest);
        self.side.adopt(&self.forger.sign(b"manifest", manifest))
    }

    fn learn(&self, id: u64, from: u64, group: u64, first_word: u64) -> Result<u64, u32> {
        let mut description = Description {
            from,
            group,
            ..Description::new_zeroed()
        };
        description.pages[0] = first_word;
        let forger = self.forger.of_enclave(0);
        self.side.learn(id, &forger.sign(b"describe", description))
    }
}

#[test]
fn a_description_cannot_give_a_page_a_frame() {
    const RESIDENT: u64 = 1 << 6;
    let forged = Forged::new();
    let (rig, id) = (&forged.side.rig, forged.adopt(|_| ()).unwrap());
    let frame = (EPC / PAGE_SIZE) << form::VERSION_SHIFT;
    assert_eq!(forged.learn(id, 0, 0, PT_REG | R | RESIDENT | frame), Ok(1));
    assert_eq!(rig.evict(id, 0, 0).result, status::NOT_RESIDENT);

    let op = PageOp {
        address: rig.page(),
        flags: frame,
        ..PageOp::default()
    };
    let copy = forged.forger.of_enclave(0).seal(op, [7; 4096]);
    rig.put(op.address, &copy.bytes);
    assert_eq!(rig.reload(id, copy.op), OK);
}
