//! Where the project's files are, and the scratch folders and ports of a case.

use crate::skip;
use std::ffi::OsStr;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use tempfile::TempDir;

/// The project's folder, which is the working directory of every machine.
pub fn root() -> &'static Path {
    let rig = Path::new(env!("CARGO_MANIFEST_DIR"));
    rig.ancestors().nth(2).expect("the rig is in tests/rig")
}

/// A file that make has built, by its path under `build/`.
#[track_caller]
pub fn built(path: &str) -> PathBuf {
    let path = root().join("build").join(path);
    let shown = path.display();
    assert!(path.exists(), "no {shown}: run `make test-programs`");
    path
}

/// A public test file in the folder `shared` beside the project. Without it the case is skipped.
pub fn shared(path: &str) -> PathBuf {
    let path = root().join("../shared").join(path);
    if !path.exists() {
        skip(&format!("no {}", path.display()));
    }
    path
}

/// The ready-built software that this variable names. Without the variable the case is skipped.
#[track_caller]
pub fn needs(variable: &str) -> PathBuf {
    let Some(path) = std::env::var_os(variable).filter(|it| !it.is_empty()) else {
        skip(&format!("{variable} is not set"));
    };
    let path = root().join(path);
    assert!(path.exists(), "{variable}: no {}", path.display());
    path
}

/// The built `nestedsgx` command, which never gets the user's own machine.
#[track_caller]
pub fn nestedsgx() -> Command {
    let mut command = Command::new(built("bin/nestedsgx"));
    command.current_dir(root());
    command.env("XDG_STATE_HOME", root().join("build/state"));
    command
}

/// A new folder that the host and every guest see at the same, short path.
pub fn folder() -> TempDir {
    TempDir::with_prefix(folder_prefix()).expect("cannot make a temporary folder")
}

pub(crate) fn folder_prefix() -> String {
    format!("rig-{}-", std::process::id())
}

/// A TCP port on loopback that is free now, and that this process has not been given before.
pub fn free_port() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    // They lie below the ports of outgoing connections, which could take one meanwhile.
    let port = || {
        let index = std::process::id() % 100 * 120 + NEXT.fetch_add(1, Ordering::Relaxed);
        20000 + (index % 12000) as u16
    };
    let mut ports = std::iter::repeat_with(port).take(12000);
    let free = ports.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok());
    free.expect("no free port")
}

/// A path or a text as one word of a shell command.
pub fn quote(text: impl AsRef<OsStr>) -> String {
    let text = text.as_ref().to_string_lossy();
    shlex::try_quote(&text).expect("a NUL byte").into()
}
