//! A stand-in for COCONUT's QEMU under `nestedsgx launch --qemu`. It gives the SEV-SNP options to
//! the simulator, and all others to Debian's QEMU as they are.

use base64::prelude::{BASE64_STANDARD, Engine};
use nestedsgx_rig::built;
use std::os::unix::process::CommandExt;
use std::process::Command;

const LOG: &str = "file,path=/dev/stderr,append=on";

/// What takes the place of an option that needs SEV-SNP.
fn translate(option: &str, value: &str) -> Option<Vec<String>> {
    let after = |key| Some(value.split_once(key)?.1);
    let [option, value] = match (option, value.split(',').next()?) {
        ("-accel", "kvm") => ["-accel", "tcg,thread=single"],
        ("-machine", "q35") => ["-machine", "q35,memory-backend=ram"],
        ("-cpu", _) => ["-cpu", "max,phys-bits=48,la57=off"],
        ("-object", "igvm-cfg") => ["-initrd", after(",file=")?],
        ("-object", "sev-snp-guest") => {
            let Some(owner) = after(",host-data=") else {
                return Some(Vec::new());
            };
            let owner = hex::encode(BASE64_STANDARD.decode(owner).expect("it is Base64"));
            let item = format!("opt/snp-sim/host-data,string={owner}");
            return Some(vec!["-fw_cfg".into(), item]);
        }
        _ => return None,
    };
    Some(vec![option.into(), value.into()])
}

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if arguments == ["-object", "help"] || arguments == ["-help"] {
        return println!("sev-snp-guest igvm-cfg device-plane");
    }
    // Only one device can have stdio, and the rig's port needs it more than the console does.
    let stdio_is_taken = arguments.iter().any(|it| it.starts_with("stdio,"));
    let mut qemu = Command::new("qemu-system-x86_64");
    let mut arguments = arguments.iter().peekable();
    while let Some(option) = arguments.next() {
        let value = arguments.peek().map_or("", |it| it.as_str());
        if let Some(translated) = translate(option, value) {
            qemu.args(translated);
            arguments.next();
        } else if option == "mon:stdio" && stdio_is_taken {
            qemu.args(["chardev:console", "-chardev", &format!("{LOG},id=console")]);
        } else {
            qemu.arg(option);
        }
    }
    qemu.arg("-kernel").arg(built("lib/nestedsgx/snp-sim"));
    qemu.args(["-fw_cfg", &format!("opt/snp-sim/chip,string={:032}", 0)]);
    qemu.args(["-chardev", &format!("{LOG},id=simulator")]);
    qemu.args(["-device", "isa-debugcon,chardev=simulator"]);
    qemu.args(["-device", "isa-debug-exit,iobase=0xf4,iosize=4"]);
    panic!("cannot start QEMU: {}", qemu.exec());
}
