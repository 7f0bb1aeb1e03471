//! An enclave keeps a secret from root, and from the kernel.

use nestedsgx_rig::{Machine, built, say};

/// The status of `nestedsgx run` when the machine, and not the program, has failed.
const MACHINE_FAILED: i32 = 125;

/// Runs `examples/secret`, which must end with the RMP's refusal of the kernel's read.
pub fn secret() {
    say("Booting svsm.bin on the simulator, and Linux above it at VMPL1...\n");
    let files = ["demo.app", "vault.enclave", "peek/peek.ko"];
    let output = Machine::launch().run(files.map(|it| built(&format!("examples/secret/{it}"))));
    output.stdout.lines().for_each(say);
    output.fails(MACHINE_FAILED, "rmp_violation");
    let refusal = output.stderr.lines().last().unwrap_or_default();
    assert!(refusal.contains("no such permission"), "{output}");
    say(refusal);
    say(
        "\nThe RMP stopped that read, and the simulator ended the VM. \
         Nothing in the guest saw the secret.\n\
         (The simulator encrypts nothing: only SEV-SNP hardware also keeps it from the host.)",
    );
}
