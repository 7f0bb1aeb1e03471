//! The demos of `examples/`, each of which checks its own result.

use nestedsgx_demos::{hsm, migrate, pkey, provision, secret, split};
use nestedsgx_rig::{Cases, Suite};

/// An eighth of the size in `make demo-split`, which takes as long as all other demos together.
const SPLIT_MIB: u64 = 64;

pub fn suites() -> Vec<Box<dyn Cases>> {
    let alone = Suite::new("demos", || ()).case("secret", |()| secret());
    let alone = alone.slow().case("pkey", |()| pkey());
    let alone = alone.case("provision", |()| provision());
    let pairs = Suite::new("demos", || ()).machines(2).slow();
    let pairs = pairs.case("migrate", |()| migrate());
    let pairs = pairs.case("split", |()| split(SPLIT_MIB));
    vec![pairs.case("hsm", |()| hsm()).boxed(), alone.boxed()]
}
