//! A machine fits its host, takes only what it uses, and says when it is too small.

use super::{memory_of, shell, start};
use nestedsgx_rig::{Cases, Run, Suite, built, cases, nestedsgx};
use std::os::unix::fs::MetadataExt;

pub fn suite() -> Box<dyn Cases> {
    let cases = cases![
        without_options_a_machine_has_the_hosts_cores_and_pays_for_no_unused_memory,
        running_out_of_memory_names_the_option,
    ];
    Suite::new("run::size", || ()).cases(cases).boxed()
}

fn without_options_a_machine_has_the_hosts_cores_and_pays_for_no_unused_memory(_: &mut ()) {
    let cores = std::thread::available_parallelism().unwrap().get();
    for options in [&[][..], &["--cold-boot"]] {
        let mut command = nestedsgx();
        command.args(["run", "--new-chip", "--timeout", "300"]);
        let script = "nproc; nestedsgx list --json; echo ready >&2; cat";
        let run = start(command.args(options).args(["sh", "-c", script]));
        let memory = memory_of(&run).metadata().unwrap();
        let (size, used) = (memory.len() >> 20, memory.blocks() >> 11);
        assert!(used < 500 + size / 10, "{used} of {size} MiB are in use");

        let output = run.wait().ok();
        let (cpus, list) = output.split_once('\n').unwrap();
        assert_eq!(cpus, cores.min(4).to_string());
        let list: serde_json::Value = serde_json::from_str(list).unwrap();
        assert_eq!(list["epc"]["pages"], ((size - 1024) / 2).max(64) << 8);
    }
}

fn running_out_of_memory_names_the_option(_: &mut ()) {
    let small = ["--memory", "400M", "--epc", "8M"];
    let advice = "ran out of memory: raise --memory, which is 400M";
    let killed = shell(&small, "tail /dev/zero; exit 3").run();
    killed.fails(3, advice);

    let script = r#"mount -o remount,size=1G /dev/shm
        fallocate -l $(($(awk '/MemAvailable/ { print $2 }' /proc/meminfo) - 10000))K /dev/shm/ballast
        exec "$0" "$1" quote"#;
    let mut command = shell(&small, script);
    command.args(["tests/fixtures/witness.app", "tests/enclaves/large.enclave"].map(built));
    let refused = command.run();
    refused.fails(1, "Cannot allocate memory");
    refused.fails(1, advice);
}
