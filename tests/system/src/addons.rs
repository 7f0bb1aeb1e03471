//! The add-ons for SGX runtimes and the verifier's C API, whose cases are in C beside them.

use crate::sgx::with_boot_log;
use nestedsgx_rig::{Cases, Machine, Suite, built, measurement};

pub fn suites() -> Vec<Box<dyn Cases>> {
    let guest = Suite::new("addons", boot)
        .in_guest("sdk-patches/tests/hotcalls/hotcalls.app")
        .in_guest("sdk-patches/tests/hotcalls/hostile.app")
        .in_guest("sdk-patches/tests/quotes/quotes.app")
        .in_guest("sdk-patches/tests/runtimes/runtimes.app")
        .in_guest("sdk-patches/tests/xsavec/xsavec.app")
        .in_guest("tests/sqlite/sqlite.app");
    let native = Suite::new("addons::native", || ())
        .machines(0)
        .on_host("sdk-patches/tests/hotcalls/steps")
        .on_host("sdk-patches/tests/hotcalls/corners")
        .on_host("sdk-patches/tests/quotes/symbols.app")
        .on_host("attest/c/tests/api");
    let guest = with_boot_log(guest, 2);
    vec![guest.boxed(), native.boxed()]
}

fn boot() -> Machine {
    let enclave = built("sdk-patches/tests/hotcalls/enclave.enclave");
    let launch = Machine::launch().args(["--cpus", "2"]);
    let launch = launch.env("HOTCALLS_ENCLAVE", enclave);
    let firmware = measurement(&built("lib/nestedsgx/svsm.igvm"));
    launch.env("FIRMWARE_MEASUREMENT", firmware).boot()
}
