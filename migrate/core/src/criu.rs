//! Running CRIU. It stops at a gate (`criu/gate.sh`) when its work is done, with the processes
//! still held, and waits for a verdict. It needs nothing from whoever started it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use nestedsgx_durable::create_folder;
use rustix::fs::{CWD, FlockOperation, Mode, flock, mkfifoat};

use crate::driver::Enclave;
use crate::holder::{spawn_detached, system_command};
use crate::journal::{Journal, ROOT};
use crate::network::{OPEN_CONNECTION, Tcp};
use crate::tree::Process;

const PROGRAM: &str = "criu";
const PLUGIN: &str = "nestedsgx.so";
const GATE: &str = "gate.sh";
const TICK: Duration = Duration::from_millis(10);
pub const PROCESSOR: &str = "cpuinfo.img";

/// The folder with our plugin and gate.
#[derive(Clone)]
pub struct Criu(PathBuf);

fn command() -> Command {
    let mut command = system_command(PROGRAM);
    // An operator's settings could make it release the processes.
    command
        .arg("--no-default-config")
        .env_remove("CRIU_CONFIG_FILE");
    command
}

/// The first errors in a log of CRIU's, without their time and place.
fn errors(log: &[u8]) -> String {
    let log = String::from_utf8_lossy(log);
    let error = |line: &str| {
        Some(
            line.split_once("Error (")?
                .1
                .split_once("): ")?
                .1
                .to_owned(),
        )
    };
    let errors: Vec<String> = log.lines().filter_map(error).take(4).collect();
    match errors.is_empty() {
        true => "it ended without giving a cause".into(),
        false => errors.join("; "),
    }
}

/// CRIU keeps a thread's registers in a buffer of fixed size, and only warns if the processor's
/// XSAVE area can be larger. It then fails in the middle of a dump, if the kernel has enabled more
/// than fits: `enabled` bytes.
fn check_xsave(log: &[u8], enabled: u32) -> Result<()> {
    let log = String::from_utf8_lossy(log);
    let room = |(_, rest): (&str, &str)| {
        let (sizes, _) = rest.split_once(')')?;
        sizes.split(' ').nth(1)?.parse::<u32>().ok()
    };
    match log.split_once("exceed xsave_struct (").and_then(room) {
        Some(room) if room < enabled => bail!(
            "the processor's XSAVE area has {enabled} bytes, and CRIU has room for {room}: \
             install a later CRIU"
        ),
        _ => Ok(()),
    }
}

fn enabled_xsave_bytes() -> u32 {
    #[allow(unused_unsafe, reason = "older compilers need it")]
    // SAFETY: every x86-64 processor has CPUID.
    unsafe { std::arch::x86_64::__cpuid_count(0xd, 0) }.ebx
}

impl Criu {
    /// `library` is the installed `lib/nestedsgx`.
    pub fn new(library: &Path) -> Result<Self> {
        let folder = library.join("criu");
        for part in [PLUGIN, GATE].map(|name| folder.join(name)) {
            ensure!(
                part.exists(),
                "our plugin for CRIU lacks {}: run `make`, or `make install` again",
                part.display()
            );
        }
        Ok(Self(folder))
    }

    /// Fails unless CRIU can work on this machine.
    pub fn probe() -> Result<()> {
        create_folder(ROOT.as_ref())?;
        Self::processor("dump", ROOT.as_ref())
    }

    /// `dump` describes this processor in `folder`, and `check` compares it with that description.
    /// Both make CRIU probe the kernel, which it does once a boot and must not do in the pause.
    pub fn processor(action: &str, folder: &Path) -> Result<()> {
        let output = command()
            .args(["cpuinfo", action, "--cpu-cap=fpu,ins", "-v2", "-D"])
            .arg(folder)
            .output()
            .context("cannot run criu: install Debian's package criu")?;
        ensure!(
            output.status.success(),
            "CRIU does not accept the kernel or the processor: {}",
            errors(&output.stderr)
        );
        check_xsave(&output.stderr, enabled_xsave_bytes())
    }
}

/// The one dump or restore of a migration.
pub struct Run<'a>(pub &'a Journal);

impl Run<'_> {
    fn path(&self, name: &str) -> PathBuf {
        self.0.folder.join(name)
    }

    pub fn images(&self) -> Result<PathBuf> {
        let folder = self.path("images");
        create_folder(&folder).map(|()| folder)
    }

    /// When the gate saw this action.
    pub fn time_of(&self, action: &str) -> Option<SystemTime> {
        self.path(action).metadata().ok()?.modified().ok()
    }

    pub fn has_begun(&self) -> bool {
        self.0.has("criu.log") || self.is_running()
    }

    /// CRIU inherits a locked file.
    fn is_running(&self) -> bool {
        let lock = File::open(self.path("criu.lock"));
        lock.is_ok_and(|lock| flock(lock, FlockOperation::NonBlockingLockShared).is_err())
    }

    fn start(&self, criu: &Criu, command: &mut Command, tcp: Tcp) -> Result<()> {
        let lock = File::create(self.path("criu.lock"))?;
        flock(&lock, FlockOperation::LockExclusive)?;
        if !self.0.has("verdict") {
            mkfifoat(CWD, self.path("verdict"), Mode::RUSR | Mode::WUSR)?;
        }
        command.arg("--images-dir").arg(self.images()?);
        command.arg("--work-dir").arg(&self.0.folder);
        command.arg("--libdir").arg(&criu.0);
        command.arg("--action-script").arg(criu.0.join(GATE));
        command.args(["--log-file=criu.log", "-v1", "--manage-cgroups=ignore"]);
        // Occlum holds some.
        command.arg("--file-locks");
        command.args(match tcp {
            Tcp::Refuse => &[][..],
            Tcp::Close => &["--tcp-close"],
            Tcp::Keep => &["--tcp-established", "--network-lock=nftables"],
        });
        command.env("NESTEDSGX_JOURNAL", &self.0.folder);
        spawn_detached(command.stdin(lock).stderr(Stdio::null())).map(drop)
    }

    pub fn dump(&self, criu: &Criu, root: Process, tcp: Tcp) -> Result<()> {
        root.open()?;
        let mut command = command();
        command.args(["dump", "--tree", &root.pid.to_string()]);
        command.args((tcp != Tcp::Refuse).then_some("--skip-in-flight"));
        self.start(criu, &mut command, tcp)
    }

    pub fn restore(&self, criu: &Criu, enclaves: &[Enclave], tcp: Tcp) -> Result<()> {
        let files: Vec<i32> = enclaves
            .iter()
            .map(|enclave| enclave.0.as_raw_fd())
            .collect();
        let mut command = command();
        command.args(["restore", "--restore-detached", "--pidfile"]);
        command.arg(self.path("pid"));
        for (index, file) in files.iter().enumerate() {
            command.arg(format!("--inherit-fd=fd[{file}]:nestedsgx-{index}"));
        }
        // SAFETY: the closure makes only system calls, which is safe after `fork`.
        unsafe {
            command.pre_exec(move || {
                match files
                    .iter()
                    .all(|&file| libc::fcntl(file, libc::F_SETFD, 0) == 0)
                {
                    true => Ok(()),
                    false => Err(io::Error::last_os_error()),
                }
            })
        };
        self.start(criu, &mut command, tcp)
    }

    /// Makes way for another restore, once CRIU has ended.
    pub fn reset(&self) -> Result<()> {
        let files = ["began", "held", "verdict", "pid", "criu.log"];
        files.into_iter().try_for_each(|name| self.0.forget(name))
    }

    pub fn restored_pid(&self) -> Result<i32> {
        Ok(fs::read_to_string(self.path("pid"))?.trim().parse()?)
    }

    /// Waits half a second at most for CRIU to reach the gate. Fails if CRIU has ended.
    pub fn is_held(&self) -> Result<bool> {
        for _ in 0..50 {
            if !self.is_running() {
                let cause = errors(&fs::read(self.path("criu.log")).unwrap_or_default());
                if cause.contains("Connected TCP socket") || cause.contains("In-flight") {
                    bail!("a TCP connection is open: {OPEN_CONNECTION}");
                }
                if cause.contains("pagemap-cache") {
                    bail!(
                        "CRIU failed: {cause}. Before version 4.0 it cannot dump a mapping of \
                         1 TiB, such as Gramine reserves"
                    );
                }
                bail!("CRIU failed: {cause}");
            }
            if self.0.has("held") {
                return Ok(true);
            }
            sleep(TICK);
        }
        Ok(false)
    }

    /// Lets CRIU go on, and waits for its end. A dump that is `accepted` kills the processes, and
    /// another lets them run. A restore lets them run in either case.
    pub fn release(&self, accepted: bool) {
        let mut is_told = false;
        loop {
            // This opens only while the gate listens, which it still does if CRIU was killed.
            let mut options = File::options();
            let gate = options.write(true).custom_flags(libc::O_NONBLOCK);
            is_told = is_told
                || gate
                    .open(self.path("verdict"))
                    .and_then(|mut gate| gate.write_all(if accepted { b"0\n" } else { b"1\n" }))
                    .is_ok();
            if !self.is_running() {
                return;
            }
            sleep(TICK);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_xsave_area_that_criu_has_no_room_for_is_refused() {
        let log =
            b"Warn  (cpu.c:135): cpu: fpu: max xsave frame exceed xsave_struct (11008 4096)\n";
        let error = super::check_xsave(log, 11008).unwrap_err().to_string();
        assert!(error.contains("11008 bytes, and CRIU has room for 4096"));
        assert!(super::check_xsave(log, 2696).is_ok());
        assert!(super::check_xsave(b"", 11008).is_ok());
    }

    #[test]
    fn a_log_is_cut_down_to_its_causes() {
        let log =
            b"(00.1) Warn  (a.c:1): no\n(00.2)  7: Error (criu/b.c:2): Can't fork (7): taken\n";
        assert_eq!(super::errors(log), "Can't fork (7): taken");
    }
}
