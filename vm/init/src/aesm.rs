//! The socket on which SGX runtimes ask for quotes. Its service starts with the first client.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::process::Command;

use rustix::event::{PollFd, PollFlags, poll};

const DIRECTORY: &str = "/var/run/aesmd";

fn serve(listener: UnixListener, service: &OsString) -> io::Result<()> {
    rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&listener, PollFlags::IN)], None))?;
    // Init reaps it with the orphans.
    Command::new(service)
        .args(["--listen-fd", "0"])
        .stdin(OwnedFd::from(listener))
        .spawn()
        .map(drop)
}

pub fn listen(service: OsString) -> anyhow::Result<()> {
    // This hides the socket of an AESM on the host, and that folder's owner.
    crate::filesystems::mount("tmpfs", DIRECTORY, "tmpfs", c"mode=755")?;
    let path = format!("{DIRECTORY}/aesm.socket");
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(&path, Permissions::from_mode(0o666))?;
    std::thread::spawn(move || {
        if let Err(error) = serve(listener, &service) {
            eprintln!("init: cannot start {service:?}: {error}");
        }
    });
    Ok(())
}
