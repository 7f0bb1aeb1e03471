//! The two SGX toolchains for Rust.

use super::{Guest, run};
use nestedsgx_rig::{Cases, cases, needs, quote};

pub fn suite() -> Box<dyn Cases> {
    let suite = super::runtime_suite("rust");
    suite.cases(cases![teaclave_hello, fortanix_hello]).boxed()
}

fn teaclave_hello(guest: &mut Guest) {
    let [sample, libraries] = ["TEACLAVE_SAMPLE", "SGX_PSW"].map(|it| quote(needs(it)));
    let line = format!("cd {sample} && LD_LIBRARY_PATH={libraries} ./app");
    run(guest, &line).has(&[
        "This is a normal world string passed into Enclave",
        "This is a in-Enclave Rust string",
        "say_something success",
    ]);
}

fn fortanix_hello(guest: &mut Guest) {
    let [runner, enclave] = ["FORTANIX_RUNNER", "FORTANIX_ENCLAVE"].map(|it| quote(needs(it)));
    run(guest, &format!("{runner} {enclave}")).has(&["^Hello, world!"]);
}
