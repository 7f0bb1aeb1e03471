//! Every write reaches the host, is saved there, or fails with its cause.

use super::{shell, start};
use crate::command::assert_fails;
use nestedsgx_rig::{Cases, Run, Signal, Status, Suite, built, cases, skip};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

pub fn suite() -> Box<dyn Cases> {
    let cases = cases![
        the_users_places_are_the_hosts_and_the_rest_is_saved_even_after_a_kill,
        a_full_disk_fails_the_write_and_is_named,
    ];
    Suite::new("run::writes", || ()).cases(cases).boxed()
}

/// The folder that `run` names for what it has saved.
pub fn saved_folder(stderr: &str) -> PathBuf {
    let mut lines = stderr.lines();
    let named = lines.find_map(|line| line.split_once("saved in "));
    named.expect(stderr).1.trim_end().into()
}

fn the_users_places_are_the_hosts_and_the_rest_is_saved_even_after_a_kill(_: &mut ()) {
    // Not under /tmp, which would be shared with all that is in it.
    let top = tempfile::tempdir_in(built("tests")).unwrap();
    let at = |name| top.path().join(name);
    for name in ["work", "home", "temporary", "named", "doomed"] {
        fs::create_dir(at(name)).unwrap();
    }
    let in_tmp = tempfile::NamedTempFile::new_in("/tmp").unwrap();
    let passwd = fs::read_to_string("/etc/passwd").unwrap();
    let script = r#"set -e; trap '' TERM
        for file in here ~/file $TMPDIR/file ../named/file "$0"; do echo kept >$file; done
        echo added >>/etc/passwd; rm /etc/group; touch /run/volatile
        mkdir -p /opt/left/empty; ln -s passwd /etc/link; truncate -s 1T /opt/left/sparse
        echo ready; read line
        if echo lost >../doomed/file; then exit 1; fi
        echo refused; sleep 1000"#;
    let mut command = shell(&["--share", "../named", "--share", "../doomed"], script);
    command.arg(in_tmp.path()).current_dir(at("work"));
    command.env("HOME", at("home")).env_remove("XDG_STATE_HOME");
    command.env("XDG_CACHE_HOME", dirs::cache_dir().unwrap());
    let run = start(command.env("TMPDIR", at("temporary")));
    for file in ["work/here", "home/file", "temporary/file", "named/file"] {
        assert_eq!(fs::read(at(file)).unwrap(), b"kept\n", "{file}");
    }
    assert_eq!(fs::read(&in_tmp).unwrap(), b"kept\n");
    fs::remove_dir(at("doomed")).unwrap();
    run.write("\n").unwrap();
    run.await_output("refused");
    run.signal(Signal::TERM);
    let output = run.wait();

    let stderr = output.stderr;
    assert_eq!(output.status, Status::Signalled(Signal::TERM.as_raw()));
    assert!(stderr.contains("doomed\" disappeared"), "{stderr}");
    assert!(stderr.contains("\"/etc/link\" and 3 more"), "{stderr}");
    let saved = saved_folder(&stderr);
    assert!(saved.starts_with(at("home/.local/state/nestedsgx/saved")));
    assert_eq!(fs::read_to_string("/etc/passwd").unwrap(), passwd);
    assert!(Path::new("/etc/group").exists() && !Path::new("/opt/left").exists());
    let kept = fs::read_to_string(saved.join("etc/link")).unwrap();
    assert_eq!(kept, passwd + "added\n");
    assert!(saved.join("opt/left/empty").is_dir());
    let sparse = fs::metadata(saved.join("opt/left/sparse")).unwrap();
    assert_eq!(sparse.len(), 1 << 40);
}

fn a_full_disk_fails_the_write_and_is_named(_: &mut ()) {
    let top = tempfile::tempdir().unwrap();
    let on_a_small_disk = || {
        let script = r#"mount -t tmpfs -o size=64K small "$0"; cd "$0"; exec "$@""#;
        let mut command = Command::new("unshare");
        command.args(["--mount", "--map-root-user", "sh", "-ec", script]);
        command.arg(top.path());
        command
    };
    if !on_a_small_disk().arg("true").run().succeeded() {
        skip("a small disk needs user namespaces");
    }
    // Perl makes a shared mapping of a file with a hole, and reads into it.
    let script = r#"truncate -s 4096 mapped; head -c 1M /dev/zero >large; echo "status $?"
        perl -e 'open F, "+<mapped"; open R, "/dev/urandom";
            syscall 0, fileno R, syscall(9, 0, 4096, 3, 1, fileno F, 0), 4096'"#;
    let run = shell(&[], script);
    let mut command = on_a_small_disk();
    let output = command.arg(run.get_program()).args(run.get_args()).run();
    assert_eq!(output.stdout, "status 1\n");
    assert!(output.stderr.contains("large\": No space left on device"));
    assert_fails(&output, 125, "mapped\": No space left on device");
}
