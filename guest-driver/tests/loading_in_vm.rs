//! Loading the module into Debian's kernel. `make` must have run.

use std::process::{Command, Stdio};

/// What a shell script prints in a guest, where `$1` is the module.
fn guest_prints(options: &[&str], script: &str) -> String {
    let build = crate::driver_folder().parent().unwrap().join("build");
    let output = Command::new(build.join("bin/nestedsgx"))
        .args(["run", "--new-chip", "--timeout", "300"])
        .args(options)
        .args(["--", "/bin/sh", "-c", script, "sh"])
        .arg(build.join("lib/nestedsgx/nestedsgx.ko"))
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .env("LC_ALL", "C")
        .stdin(Stdio::null())
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn without_snp_it_refuses_to_load_and_says_why() {
    let script =
        r#"insmod "$1" 2>&1; dmesg | grep nestedsgx:; test -e /dev/sgx_enclave || echo no node"#;
    let printed = guest_prints(&["--no-firmware"], script);
    for expected in ["No such device", "not an SEV-SNP guest", "no node"] {
        assert!(printed.contains(expected), "{printed}");
    }
}
