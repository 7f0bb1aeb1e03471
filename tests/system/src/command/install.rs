//! `make install` gives a command that stands alone.

use crate::run::shell_with;
use nestedsgx_rig::{Cases, Run, Suite, cases, root};
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::Command;

pub fn suite() -> Box<dyn Cases> {
    let cases = cases![an_installation_works_moved_and_without_root_or_a_home,];
    Suite::new("command::install", || ()).cases(cases).boxed()
}

const NOBODY: u32 = 65534;

fn an_installation_works_moved_and_without_root_or_a_home(_: &mut ()) {
    let top = tempfile::tempdir().unwrap();
    fs::set_permissions(&top, Permissions::from_mode(0o777)).unwrap();
    let (prefix, moved) = (top.path().join("pre fix"), top.path().join("moved,here"));
    let mut install = Command::new("sh");
    install
        .args([
            "-c",
            r#"umask 077; make --assume-old=all install HOME="$0" PREFIX='~/pre fix'"#,
        ])
        .arg(top.path());
    install.current_dir(root()).run().ok();
    fs::rename(&prefix, &moved).unwrap();
    let links = Command::new("find").arg(&moved).args(["-type", "l"]).run();
    assert_eq!(links.ok(), "");

    let script = r#"set -e; nestedsgx doctor >/dev/null; mkdir made; id -u >made/here
        cp -p /etc/passwd copy; git init -q repository; git -C repository status -s
        tar c --owner 7 --group 8 copy | tar x -C made; test "$(stat -c %u:%g made/copy)" = 7:8
        setpriv --reuid 9 --regid 9 --clear-groups sh -ec 'touch own; chmod 600 own; echo >own'
        test "$(stat -c %u own)" = 9; ln own link; if cat /etc/shadow; then exit 1; fi"#;
    let mut command = shell_with(
        &moved.join("bin/nestedsgx"),
        &["--cpus", "2", "--state", "state"],
        script,
    );
    command.env_clear().current_dir(&top);
    let mut user = rustix::process::geteuid().as_raw();
    if user == 0 {
        user = NOBODY;
        command.uid(user).gid(user);
    }
    command.run().ok();
    let made = top.path().join("made/here");
    assert_eq!(fs::read_to_string(&made).unwrap(), "0\n");
    assert_eq!(fs::metadata(&made).unwrap().uid(), user);
}
