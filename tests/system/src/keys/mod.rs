//! Keys and evidence, end to end. The C programs are in `tests/keys`.

mod holder;
mod sealing;

use crate::sgx::Owned;
use nestedsgx_rig::{Cases, Credentials, Machine, Suite};

pub fn suites() -> Vec<Box<dyn Cases>> {
    let guest = Suite::new("keys", boot)
        .in_guest("tests/keys/enclaves.app")
        .in_guest("tests/keys/kernel.app");
    let mut suites = sealing::suites();
    suites.push(guest.boxed());
    suites
}

/// A folder with the owner's `1.policy` to `3.policy`, and `other.policy`, which is number 9 of
/// another owner.
fn policies() -> Credentials {
    let credentials = Credentials::default();
    for number in ["1", "2", "3"] {
        credentials.sign_policy(number, "owner", &format!("number = {number}"));
    }
    credentials.sign_policy("other", "other", "number = 9");
    credentials
}

fn boot() -> Owned {
    let policies = policies();
    let launch = Machine::launch()
        .args(["--cpus", "2"])
        .option("--policy", policies.path("2.policy"))
        .env("POLICIES", policies.path(""))
        .env("OWNER", policies.owner());
    Owned::boot(launch, policies)
}
