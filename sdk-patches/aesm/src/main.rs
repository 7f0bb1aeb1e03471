//! Serves NestedSGX quotes on the socket of Intel's AESM, for runtimes that ask there.
//!
//! It is as untrusted as the AESM: it only carries reports to the monitor, and quotes back.

mod connections;
mod messages;
mod service;

use std::fmt::Display;
use std::fs;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Parser;

use crate::connections::{Connection, Connections};

/// After this long, a silent client loses its place.
const TIMEOUT: Duration = Duration::from_secs(30);

/// Serve NestedSGX quotes to runtimes that ask Intel's AESM
#[derive(Parser)]
#[command(version)]
struct Args {
    /// Where to listen
    #[arg(
        long,
        value_name = "PATH",
        default_value = "/var/run/aesmd/aesm.socket"
    )]
    socket: PathBuf,
    /// Take a listening socket from the parent instead (3 under systemd's socket activation)
    #[arg(long, value_name = "FD", conflicts_with = "socket", value_parser = clap::value_parser!(RawFd).range(0..))]
    listen_fd: Option<RawFd>,
}

fn log(message: impl Display) {
    let _ = writeln!(io::stderr(), "nestedsgx-aesm: {message}");
}

fn bind(path: &Path) -> Result<UnixListener> {
    match UnixStream::connect(path) {
        Ok(_) => bail!("another service answers there; stop it first"),
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
            if fs::symlink_metadata(path)?.file_type().is_socket() {
                fs::remove_file(path)?;
            }
        }
        Err(_) => fs::create_dir_all(path.parent().unwrap_or(path))?,
    }
    let listener = UnixListener::bind(path)?;
    // Open to all, as Intel's is: only an enclave can make a report worth quoting.
    fs::set_permissions(path, fs::Permissions::from_mode(0o666))?;
    Ok(listener)
}

/// Accepts one client, and starts a thread that serves it.
fn accept(listener: &UnixListener, connections: &'static Connections) -> io::Result<()> {
    let (stream, _) = listener.accept()?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    let user = rustix::net::sockopt::socket_peercred(&stream)?.uid.as_raw();
    // Not logged, or that user could flood the log.
    let Some(connection) = connections.admit(Connection { user, stream }) else {
        return Ok(());
    };
    let served = connection.clone();
    let thread = thread::Builder::new().spawn(move || {
        connections.await_turn(&served);
        if let Err(error) = service::serve(&served.stream) {
            log(error);
        }
        connections.remove(&served);
    });
    thread
        .map(drop)
        .inspect_err(|_| connections.remove(&connection))
}

fn main() -> Result<()> {
    let args = Args::parse();
    let listener = match args.listen_fd {
        // SAFETY: the parent passed it for this, and nothing else here uses it.
        Some(fd) => unsafe { UnixListener::from_raw_fd(fd) },
        None => bind(&args.socket)
            .with_context(|| format!("cannot listen on {}", args.socket.display()))?,
    };
    // Never closed, since the descriptor may turn out not to be open.
    let listener = &*Box::leak(Box::new(listener));
    listener
        .local_addr()
        .context("--listen-fd is not a Unix socket")?;
    listener.set_nonblocking(false)?;
    let connections = Box::leak(Box::default());
    loop {
        if let Err(error) = accept(listener, connections) {
            log(error);
            thread::sleep(Duration::from_millis(100));
        }
    }
}
