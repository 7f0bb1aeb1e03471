//! The guest's side of `run::posix`, which works in its current folder. With the argument `append`
//! it is the host's writer.

use std::fs::{self, File};
use std::io::{Read, Write, stdin};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::Command;
use std::thread;

use rustix::fs::FlockOperation::{LockExclusive, NonBlockingLockExclusive};
use rustix::fs::{AtFlags, CWD, FallocateFlags, Mode, OFlags, fcntl_lock, flock};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap};

const LINES: usize = 200;

fn open(path: impl AsRef<Path>) -> File {
    let mut options = File::options();
    let options = options.read(true).write(true).create(true).truncate(false);
    options.open(path).unwrap()
}

fn append(writer: usize) {
    let mut options = File::options();
    let log = options.append(true).create(true).open("log");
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

fn main() {
    if std::env::args().nth(1).is_some() {
        return append(0);
    }
    descriptors_outlive_names();
    special_files_work();
    write_through_a_mapping();

    let (whole, record, mut changing) = (open("flock"), open("fcntl"), open("changing"));
    assert_eq!(flock(&whole, NonBlockingLockExclusive), Err(Errno::AGAIN));
    assert_eq!(
        fcntl_lock(&record, NonBlockingLockExclusive),
        Err(Errno::AGAIN)
    );
    // It waits for the host's lock, until a signal ends that.
    let waiting = Command::new("timeout")
        .args(["2", "flock", "flock", "true"])
        .status();
    assert_eq!(waiting.unwrap().code(), Some(124));
    changing.read_exact_at(&mut [0; 3], 0).unwrap();
    assert!(!Path::new("late").exists());

    println!("appending");
    thread::scope(|scope| {
        for writer in 1..=3 {
            scope.spawn(move || append(writer));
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
