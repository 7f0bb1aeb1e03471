//! An operator's folder, for the tests of commands that boot nothing.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;

use nestedsgx_rig::{Output, Run, built};
use serde_json::Value;
use tempfile::TempDir;

/// Means something to a shell, and to QEMU.
pub const HOSTILE: &str = "a b,file=c'd\"$(touch e)`f`;\n*";

/// A folder with a kernel, two builds of the firmware, an owner's key and a policy, and the command
/// to run there.
pub struct Workdir(pub TempDir, pub PathBuf);

impl Workdir {
    pub fn new() -> Self {
        let workdir = Self(tempfile::tempdir().unwrap(), built("bin/nestedsgx"));
        let kernel = built("lib/nestedsgx/vmlinuz");
        symlink(kernel, workdir.0.path().join("kernel")).unwrap();
        let mut firmware = fs::read(built("lib/nestedsgx/svsm.igvm")).unwrap();
        workdir.write("first.igvm", &firmware);
        let message = b"must be a decimal number";
        let at = firmware.windows(message.len()).position(|it| it == message);
        firmware[at.unwrap()] = b'M';
        workdir.write("next.igvm", firmware);
        workdir.write("owner", workdir.ok("policy keygen key") + "\n");
        workdir.write("policy.toml", workdir.ok("policy new"));
        workdir.ok("policy sign policy.toml --key key -o policy");
        workdir
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    /// `@` in `words` stands for [`HOSTILE`].
    pub fn run(&self, words: &str) -> Output {
        let words = words.split(' ').map(|word| word.replace('@', HOSTILE));
        let mut command = Command::new(&self.1);
        command.env("XDG_STATE_HOME", self.0.path().join("home"));
        command.args(words).current_dir(&self.0).run()
    }

    #[track_caller]
    pub fn ok(&self, words: &str) -> String {
        self.run(words).ok()
    }

    #[track_caller]
    pub fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{words} --json"))).unwrap()
    }

    #[track_caller]
    pub fn command(&self, options: &str) -> Vec<String> {
        let report = self.json(&format!("launch {options}"));
        serde_json::from_value(report["command"].clone()).unwrap()
    }

    /// Writes `./qemu`, which says that it has `features` and otherwise runs `script`.
    pub fn mock_qemu(&self, features: &str, script: &str) {
        let answer = format!("case $* in '-object help'|-help) echo {features}; exit; esac");
        self.write("qemu.txt", format!("#!/bin/sh\n{answer}\n{script}\n"));
        // A file that this process wrote could be open in another test's fork, and too busy to run.
        let mut copy = Command::new("cp");
        copy.args(["qemu.txt", "qemu"]).current_dir(&self.0);
        copy.run().ok();
        let executable = fs::Permissions::from_mode(0o755);
        fs::set_permissions(self.0.path().join("qemu"), executable).unwrap();
    }
}
