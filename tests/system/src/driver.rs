//! Loading the driver where it cannot work.

use nestedsgx_rig::{Cases, Machine, Suite, built, cases, quote};

pub fn suites() -> Vec<Box<dyn Cases>> {
    let ordinary = || Machine::launch().args(["--no-firmware"]).boot();
    let suite = Suite::new("driver", ordinary);
    let suite = suite.cases(cases![without_snp_it_refuses_to_load_and_says_why]);
    vec![suite.boxed()]
}

fn without_snp_it_refuses_to_load_and_says_why(machine: &mut Machine) {
    let module = quote(built("lib/nestedsgx/nestedsgx.ko"));
    let insmod = machine.sh(&format!("LC_ALL=C /sbin/insmod {module}"));
    insmod.fails(1, "No such device");
    let log = machine.sh("dmesg | grep nestedsgx:").ok();
    assert!(log.contains("not an SEV-SNP guest"));
    machine.sh("test ! -e /dev/sgx_enclave").ok();
}
