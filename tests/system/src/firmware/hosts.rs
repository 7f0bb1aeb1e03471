//! The cases of `tests/firmware/guest.c`, on three honest hosts.

use super::with;
use nestedsgx_rig::{Cases, Launch, Machine, Suite};

/// The cases that need the host with mixed pages.
const OF_MEMORY: [&str; 4] = [
    "a_tick_that_the_host_holds_back_does_not_let_an_enclave_keep_its_vcpu",
    "the_boot_makes_no_switch_for_each_page",
    "high_memory_is_validated_on_first_use",
    "cpuid_gives_the_tsc_frequency",
];
const OF_THE_STORM: &str = "the_storm_";

pub fn suites() -> Vec<Box<dyn Cases>> {
    let suite = |name: &str, launch: fn() -> Launch| {
        Suite::new(name, move || launch().boot()).in_guest("tests/sgx/firmware.app")
    };
    let storm = suite("firmware::hv_storm", hv_storm).retain(|case| {
        ["every_vcpu", "no_call", OF_THE_STORM]
            .iter()
            .any(|start| case.starts_with(start))
    });
    let memory = suite("firmware::memory", mixed_pages)
        .retain(|case| OF_MEMORY.contains(&case) || case.starts_with("core_calls"));
    let vcpus = suite("firmware::vcpus", sparse_vcpus)
        .retain(|case| !OF_MEMORY.contains(&case) && !case.starts_with(OF_THE_STORM));
    vec![storm.boxed(), memory.boxed(), vcpus.boxed()]
}

/// APIC IDs 0, 1, 2 and 4, a timer that resumes VMPL0 without a call, and COCONUT's level and
/// features.
pub fn sparse_vcpus() -> Launch {
    with(
        Machine::launch().env("GUEST_VMPL", "2"),
        "--cpus 4 --memory 512M --sim wake-vmpl0=on --sim ghcb-features=0x37
         --qemu-arg=-smp --qemu-arg=sockets=2,cores=3,maxcpus=6
         --qemu-arg=-fw_cfg --qemu-arg=opt/org.nestedsgx/guest-vmpl,string=2",
    )
}

/// Both sizes of host page, most RAM above 4 GiB, a BIOS that gives PCI devices no addresses, and
/// ticks that come late. The bounce buffers must fit below 4 GiB, and with QEMU 10 the serial ports
/// alone hold 12,288 of them.
fn mixed_pages() -> Launch {
    with(
        Machine::launch(),
        "--epc 8M --sim host-pages=mixed --sim hold-ticks=on --kernel-arg swiotlb=16384 --watchdog 300
         --qemu-arg=-machine --qemu-arg=max-ram-below-4g=192M
         --qemu-arg=-bios --qemu-arg=qboot.rom",
    )
}

fn hv_storm() -> Launch {
    let options = "--memory 512M --sim hv-storm=1000 --watchdog 300";
    with(Machine::launch(), options)
}
