//! A shared folder keeps POSIX's promises, within the guest and towards the host.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write, stdin};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;

use rustix::fs::FlockOperation::{LockExclusive, NonBlockingLockExclusive};
use rustix::fs::{AtFlags, CWD, FallocateFlags, Mode, OFlags, fcntl_lock, flock};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap};

use crate::{shell, stdout_of};

const LINES: usize = 200;
/// Is set for the copy of the test that runs in the guest.
const IN_GUEST: &str = "POSIX_TEST_IN_GUEST";

fn open(path: impl AsRef<Path>) -> File {
    let mut options = File::options();
    let options = options.read(true).write(true).create(true).truncate(false);
    options.open(path).unwrap()
}

fn append(folder: &Path, writer: usize) {
    let mut options = File::options();
    let log = options.append(true).create(true).open(folder.join("log"));
    let mut log = log.unwrap();
    for line in 0..LINES {
        // Lines cross the ends of pages.
        let line = format!("{writer} {line:99}\n");
        log.write_all(line.as_bytes()).unwrap();
        thread::sleep(std::time::Duration::from_millis(1));
    }
}

fn descriptors_outlive_names() {
    let old = open("data");
    fs::write("next", "precious").unwrap();
    fs::rename("next", "data").unwrap();
    old.set_len(3).unwrap();
    assert_eq!(fs::read("data").unwrap(), b"precious");
    let old = old.metadata().unwrap();
    assert_eq!((old.len(), old.nlink()), (3, 0));

    let flags = OFlags::TMPFILE | OFlags::RDWR;
    let mut nameless = File::from(rustix::fs::open(".", flags, Mode::RWXU).unwrap());
    nameless.write_all(b"named later").unwrap();
    let path = format!("/proc/self/fd/{}", nameless.as_raw_fd());
    rustix::fs::linkat(CWD, path, CWD, "linked", AtFlags::SYMLINK_FOLLOW).unwrap();
}

fn special_files_work() {
    rustix::fs::mkfifoat(CWD, "fifo", Mode::RWXU).unwrap();
    thread::spawn(|| fs::write("fifo", "through").unwrap());
    assert_eq!(fs::read("fifo").unwrap(), b"through");
    let listener = UnixListener::bind("socket").unwrap();
    UnixStream::connect("socket").unwrap();
    listener.accept().unwrap();
    rustix::fs::fallocate(open("allocated"), FallocateFlags::empty(), 0, 1 << 20).unwrap();
}

/// The mapping is never synced or removed, and its descriptor appends.
fn write_through_a_mapping() {
    fs::write("mapped", "....").unwrap();
    let file = File::options().read(true).append(true).open("mapped");
    let (file, both) = (file.unwrap(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the mapping is new, and the file has the bytes that are written.
    unsafe {
        let page = mmap(std::ptr::null_mut(), 4, both, MapFlags::SHARED, &file, 0);
        let page = page.unwrap().cast::<u8>();
        page.write_volatile(b'a');
        assert_eq!(fs::read("mapped").unwrap(), b"a...");
        page.add(3).write_volatile(b'z');
    }
}

fn guest() {
    descriptors_outlive_names();
    special_files_work();
    write_through_a_mapping();

    let (whole, record, mut changing) = (open("flock"), open("fcntl"), open("changing"));
    assert_eq!(flock(&whole, NonBlockingLockExclusive), Err(Errno::AGAIN));
    assert_eq!(
        fcntl_lock(&record, NonBlockingLockExclusive),
        Err(Errno::AGAIN)
    );
    // A signal ends a wait.
    let impatient = Command::new("flock")
        .args(["-w", "0.3", "-E", "9", "flock", "true"])
        .status();
    assert_eq!(impatient.unwrap().code(), Some(9));
    changing.read_exact_at(&mut [0; 3], 0).unwrap();
    assert!(!Path::new("late").exists());

    println!("\nappending");
    thread::scope(|scope| {
        for writer in 1..=3 {
            scope.spawn(move || append(".".as_ref(), writer));
        }
    });
    flock(&whole, LockExclusive).unwrap();
    fcntl_lock(&record, LockExclusive).unwrap();
    let mut content = String::new();
    changing.read_to_string(&mut content).unwrap();
    assert_eq!(content, "new");
    assert!(Path::new("late").exists());

    println!("holding");
    stdin().read_line(&mut content).unwrap();
    // Closing any descriptor of a file ends a process's record locks.
    drop((whole, open("fcntl")));
    println!("released");
    stdin().read_line(&mut content).unwrap();
}

#[test]
fn a_shared_folder_keeps_posixs_promises_in_vm() {
    if std::env::var_os(IN_GUEST).is_some() {
        return guest();
    }
    let top = tempfile::tempdir().unwrap();
    let at = |name| top.path().join(name);
    let (whole, record) = (open(at("flock")), open(at("fcntl")));
    flock(&whole, LockExclusive).unwrap();
    fcntl_lock(&record, LockExclusive).unwrap();
    fs::write(at("changing"), "old").unwrap();

    let mut command = shell(&[], r#"exec "$0" --nocapture posix::"#);
    let command = command.arg(std::env::current_exe().unwrap());
    let command = command.env(IN_GUEST, "1").current_dir(&top);
    let command = command.stdin(Stdio::piped()).stderr(Stdio::inherit());
    let mut run = command.spawn().unwrap();
    let mut lines = BufReader::new(run.stdout.take().unwrap()).lines();
    let mut wait_for = |word| assert!(lines.any(|line| line.unwrap() == word), "no {word}");

    wait_for("appending");
    append(top.path(), 0);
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
    wait_for("holding");
    assert_eq!(try_both(), [Err(Errno::AGAIN); 2]);
    writeln!(run.stdin.as_ref().unwrap()).unwrap();
    wait_for("released");
    assert_eq!(try_both(), [Ok(()); 2]);
    stdout_of(run.wait_with_output().unwrap());

    let log = fs::read_to_string(at("log")).unwrap();
    let distinct: std::collections::HashSet<_> = log.lines().collect();
    assert_eq!((distinct.len(), log.len()), (4 * LINES, 4 * LINES * 102));
    assert_eq!(fs::read(at("linked")).unwrap(), b"named later");
    assert_eq!(fs::read(at("mapped")).unwrap(), b"a..z");
    assert!(fs::metadata(at("allocated")).unwrap().blocks() >= 2048);
    assert!(fs::metadata(at("fifo")).unwrap().file_type().is_fifo());
}
