//! Machines under `nestedsgx launch`, which have a disk of their own in place of the host's files.

use crate::{Machine, built, machine, root};
use std::ffi::OsStr;
use std::process::Command;
use std::time::Duration;

/// A whole distribution boots far more slowly than the guest of `run`.
const BOOT_TIMEOUT: Duration = Duration::from_secs(900);

/// `nestedsgx launch` on the simulator, with no network. It is stopped after an hour.
#[track_caller]
pub fn simulated_launch() -> Command {
    let mut command = Command::new("timeout");
    command.args(["--foreground", "1h"]);
    command.arg(built("bin/nestedsgx"));
    command.args(["launch", "--no-network", "--qemu"]);
    command.arg(built("tests/simulated-qemu"));
    command.env("XDG_STATE_HOME", root().join("build/state"));
    command.current_dir(root());
    command
}

impl Machine {
    /// Boots a disk with these options of `nestedsgx launch`. Its system must start `rig-guest` on
    /// the virtio port named `rig`. The console is the stderr of [`Self::host_process`].
    #[track_caller]
    pub fn boot_disk(options: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        let port = [
            ["-chardev", "stdio,id=rig,signal=off"],
            [
                "-device",
                "virtio-serial,disable-legacy=on,iommu_platform=on",
            ],
            ["-device", "virtserialport,chardev=rig,name=rig"],
        ];
        let mut command = simulated_launch();
        command.args(options);
        command.args(port.iter().flatten().map(|it| format!("--qemu-arg={it}")));
        let (machine, ready) = machine::connect("guest", &mut command);
        machine.receive(&ready, BOOT_TIMEOUT);
        machine
    }
}
