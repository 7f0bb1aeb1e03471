//! A shared folder keeps POSIX's promises, within the guest and towards the host.

use std::fs::{self, File};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;
use std::process::Command;

use super::shell;
use nestedsgx_rig::{Cases, Machine, Run, Suite, built, cases};
use rustix::fs::FlockOperation::{LockExclusive, NonBlockingLockExclusive};
use rustix::fs::{fcntl_lock, flock};
use rustix::io::Errno;

pub fn suite() -> Box<dyn Cases> {
    let cases = cases![
        a_shared_folder_keeps_posixs_promises,
        a_folder_that_the_host_replaces_is_seen_at_once
    ];
    Suite::new("run::posix", || ()).cases(cases).boxed()
}

/// What `bin/posix-guest.rs` appends for each of its writers.
const LINES: usize = 200;

fn open(path: PathBuf) -> File {
    let mut options = File::options();
    options.append(true).create(true).open(path).unwrap()
}

fn a_shared_folder_keeps_posixs_promises(_: &mut ()) {
    let top = tempfile::tempdir().unwrap();
    let at = |name| top.path().join(name);
    let (whole, record) = (open(at("flock")), open(at("fcntl")));
    flock(&whole, LockExclusive).unwrap();
    fcntl_lock(&record, LockExclusive).unwrap();
    fs::write(at("changing"), "old").unwrap();

    let program = built("tests/posix-guest");
    let mut command = Machine::launch().command();
    let run = command.arg(&program).current_dir(&top).start();
    run.await_output("appending");
    let mut writer = Command::new(program);
    writer.arg("append").current_dir(&top).run().ok();
    fs::write(at("changing"), "new").unwrap();
    fs::write(at("late"), "").unwrap();
    drop((whole, record));
    let try_both = || {
        let whole = flock(open(at("flock")), NonBlockingLockExclusive);
        [
            whole,
            fcntl_lock(open(at("fcntl")), NonBlockingLockExclusive),
        ]
    };
    run.await_output("holding");
    assert_eq!(try_both(), [Err(Errno::AGAIN); 2]);
    run.write("\n").unwrap();
    run.await_output("released");
    assert_eq!(try_both(), [Ok(()); 2]);
    run.wait().ok();

    let log = fs::read_to_string(at("log")).unwrap();
    let distinct: std::collections::HashSet<_> = log.lines().collect();
    assert_eq!((distinct.len(), log.len()), (4 * LINES, 4 * LINES * 102));
    assert_eq!(fs::read(at("linked")).unwrap(), b"named later");
    assert_eq!(fs::read(at("mapped")).unwrap(), b"a..z");
    assert!(fs::metadata(at("allocated")).unwrap().blocks() >= 2048);
    assert!(fs::metadata(at("fifo")).unwrap().file_type().is_fifo());
}

fn a_folder_that_the_host_replaces_is_seen_at_once(_: &mut ()) {
    const ROUNDS: usize = 5;
    let top = tempfile::tempdir().unwrap();
    let at = |name: &str| top.path().join(name);
    let put = |round: usize| {
        fs::create_dir_all(at("folder/inner")).unwrap();
        fs::write(at("folder/inner/file"), format!("{round}\n")).unwrap();
    };
    put(0);
    // It uses the name until the host's word comes, and works in the folder that is moved away.
    let script = r#"set -e; top=$PWD; path=$top/folder/inner
        for round in $(seq "$0"); do
            cd $path; echo ready $round
            until [ -e $top/go$round ]; do [ -d $path ] || true; done
            read new <$path/file; read old <file
            [ "$old $new" = "$((round - 1)) $round" ]
        done"#;
    let mut command = shell(&[], script);
    let run = command.arg(ROUNDS.to_string()).current_dir(&top).start();
    for round in 1..=ROUNDS {
        run.await_output(&format!("ready {round}"));
        fs::rename(at("folder"), at(&format!("moved{round}"))).unwrap();
        put(round);
        fs::write(at(&format!("go{round}")), "").unwrap();
    }
    run.wait().ok();
}
