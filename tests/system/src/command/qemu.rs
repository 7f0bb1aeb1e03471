//! A real QEMU of today reads the command that `launch` prints, as far as it can without SEV-SNP.
//!
//! It is that of Debian testing, and always runs under TCG. Debian builds it without IGVM, so
//! `IGVM_QEMU` names the one that reads our file.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use super::workdir::{HOSTILE, Workdir};
use nestedsgx_rig::{Cases, Output, Run, Suite, built, cases, needs};

const LAUNCH: &str = "--kernel kernel --initrd @ --disk @ --kernel-arg @ --publish 0:22 \
                      --policy policy --id-block id --write-igvm signed --igvm hardened.igvm";
/// Only COCONUT's QEMU has this property.
const PLANES: &str = ",device-plane=2";
const CONFIDENTIAL: &str = ",confidential-guest-support=snp";
const IGVM: &str = ",igvm-cfg=igvm";

pub fn suite() -> Box<dyn Cases> {
    let cases = cases![
        it_takes_each_option_that_it_was_built_with,
        it_reads_our_file_and_refuses_a_damaged_one,
    ];
    Suite::new("command::qemu", fetch)
        .slow()
        .cases(cases)
        .boxed()
}

/// The folder in which that QEMU is unpacked.
struct Unpacked(PathBuf);

fn fetch() -> Unpacked {
    let fetch = Command::new(built("xtask")).args(["fetch", "qemu"]).start();
    Unpacked(fetch.wait_for(Duration::from_secs(900)).ok().into())
}

/// A folder with the files of a launch, and QEMU's arguments for it.
fn launch() -> (Workdir, Vec<String>) {
    let workdir = Workdir::new();
    workdir.write(HOSTILE, [0; 512]);
    let hardened = std::fs::read(built("lib/nestedsgx/svsm-hardened.igvm")).unwrap();
    workdir.write("hardened.igvm", hardened);
    workdir.ok("measure hardened.igvm --id-block id --key key --guest-svn 1 --ciphertext-hiding");
    let port = format!("{}:22", nestedsgx_rig::free_port());
    let mut arguments = workdir.command(&LAUNCH.replace("0:22", &port)).split_off(1);
    let accelerator = arguments.iter_mut().find(|it| *it == "kvm").unwrap();
    *accelerator = "tcg".into();
    (workdir, arguments)
}

/// Starts QEMU without these properties of the machine, stopped, and gives its monitor `commands`.
fn run(mut qemu: Command, arguments: &[String], without: &[&str], commands: &str) -> Output {
    for argument in arguments {
        qemu.arg(
            without
                .iter()
                .fold(argument.clone(), |rest, it| rest.replace(it, "")),
        );
    }
    let qemu = qemu.arg("-S").start();
    // Ctrl-A c turns the console into the monitor. A QEMU that has failed reads nothing.
    let _ = qemu.write(&format!("\x01c{commands}quit\n"));
    qemu.wait()
}

fn find_roms(qemu: &mut Command, top: &Path) {
    for name in ["qemu", "seabios"] {
        qemu.arg("-L").arg(top.join("usr/share").join(name));
    }
}

fn unpacked_qemu(top: &Path) -> Command {
    let libraries = top.join("usr/lib/x86_64-linux-gnu");
    let mut qemu = Command::new(libraries.join("ld-linux-x86-64.so.2"));
    qemu.arg("--library-path").arg(&libraries);
    qemu.arg(top.join("usr/bin/qemu-system-x86_64"));
    find_roms(&mut qemu, top);
    qemu.env("QEMU_MODULE_DIR", libraries.join("qemu"));
    qemu
}

fn it_takes_each_option_that_it_was_built_with(Unpacked(top): &mut Unpacked) {
    let (_workdir, mut arguments) = launch();
    let file = arguments
        .iter()
        .position(|it| it.starts_with("igvm-cfg,"))
        .unwrap();
    arguments.drain(file - 1..=file);
    let run = |without: &[&str], commands| run(unpacked_qemu(top), &arguments, without, commands);

    run(&[IGVM], "").fails(1, "device-plane");
    run(&[IGVM, PLANES], "").fails(1, "sev-snp-guest: KVM required");
    let ask = "qom-get /objects/snp policy\nqom-get /objects/snp host-data\ninfo block\ninfo pci\n";
    let answers = run(&[IGVM, PLANES, CONFIDENTIAL], ask).ok();
    let owner = arguments
        .iter()
        .find_map(|it| it.split_once("host-data="))
        .unwrap()
        .1;
    for expected in [
        &0x103_0000.to_string(),
        owner,
        "disk0",
        "1af4:1042",
        "1af4:1041",
    ] {
        assert!(answers.contains(expected), "QEMU does not show {expected}");
    }
}

fn it_reads_our_file_and_refuses_a_damaged_one(Unpacked(top): &mut Unpacked) {
    let program = needs("IGVM_QEMU");
    let (workdir, arguments) = launch();
    let run = || {
        let mut qemu = Command::new(&program);
        find_roms(&mut qemu, top);
        run(qemu, &arguments, &[PLANES, CONFIDENTIAL], "")
    };
    // It has parsed the whole file by then, and found it to be for SEV-SNP only.
    assert!(run().says("does not describe a compatible supported platform"));
    let mut file = workdir.read("signed");
    file[100] ^= 1;
    workdir.write("signed", file);
    run().fails(1, "Unable to parse IGVM file");
}
