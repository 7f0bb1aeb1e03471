//! The guest's files: the host's under an overlay in memory, and the user's folders themselves.

use std::ffi::CStr;
use std::fs::{self, DirBuilder, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, chroot, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nestedsgx_init::{COMMAND_DIR, Job, SHARES_TAG, STATE_DIR, SYSTEM_TAG};
use rustix::mount::{MountFlags, mount_bind, mount_move};

/// What the root is made of. These mounts stay in the initramfs, out of the program's sight.
pub struct Layers {
    initramfs: File,
    shares: usize,
}

impl Layers {
    fn path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.initramfs.as_raw_fd()).into()
    }

    /// The host's root.
    pub fn host(&self) -> PathBuf {
        self.path("system/0")
    }

    /// What has been written over it.
    pub fn changes(&self) -> PathBuf {
        self.path("changes/upper")
    }

    /// The host's folder for those changes. The first use makes it.
    pub fn saved(&self) -> PathBuf {
        self.share(self.shares)
    }

    fn share(&self, index: usize) -> PathBuf {
        self.path(&format!("shares/{index}"))
    }
}

pub fn mount(source: &str, target: impl AsRef<Path>, kind: &str, options: &CStr) -> Result<()> {
    let target = target.as_ref();
    fs::create_dir_all(target)
        .and_then(|()| {
            Ok(rustix::mount::mount(
                source,
                target,
                kind,
                MountFlags::empty(),
                options,
            )?)
        })
        .with_context(|| format!("cannot mount {kind} on {}", target.display()))
}

/// None is `noexec`: enclave code is mapped from a file in /dev.
pub fn mount_kernel_filesystems() -> Result<()> {
    mount("devtmpfs", "/dev", "devtmpfs", c"")?;
    mount("proc", "/proc", "proc", c"")?;
    mount("sysfs", "/sys", "sysfs", c"")
}

fn mount_run(job: &Job) -> Result<()> {
    mount("tmpfs", "/run", "tmpfs", c"mode=755")?;
    fs::create_dir("/run/lock")?;
    fs::set_permissions("/run/lock", Permissions::from_mode(0o1777))?;
    for (name, folder) in &job.environment {
        if name == "XDG_RUNTIME_DIR" && Path::new(folder).starts_with("/run") {
            (DirBuilder::new().recursive(true).mode(0o700)).create(folder)?;
        }
    }
    Ok(())
}

fn mount_shares(job: &Job, layers: &Layers) -> Result<()> {
    let mut shares: Vec<_> = job.shares.iter().map(Path::new).zip(0..).collect();
    if !shares
        .iter()
        .any(|(place, _)| *place == Path::new(STATE_DIR))
    {
        mount("tmpfs", STATE_DIR, "tmpfs", c"mode=700")?;
    }
    // Outer ones first.
    shares.sort();
    for (place, index) in shares {
        fs::create_dir_all(place)
            .and_then(|()| Ok(mount_bind(layers.share(index), place)?))
            .with_context(|| format!("cannot share {}", place.display()))?;
    }
    Ok(())
}

pub fn enter_host_root(job: &Job) -> Result<Layers> {
    let mut as_path = File::options();
    let layers = Layers {
        initramfs: as_path.read(true).custom_flags(libc::O_PATH).open("/")?,
        shares: job.shares.len(),
    };
    mount(SYSTEM_TAG, "/system", "virtiofs", c"")?;
    mount(SHARES_TAG, "/shares", "virtiofs", c"")?;
    mount("tmpfs", "/changes", "tmpfs", c"")?;
    fs::create_dir("/changes/upper")?;
    fs::create_dir("/changes/work")?;
    let options =
        c"lowerdir=/system/0,upperdir=/changes/upper,workdir=/changes/work,redirect_dir=on";
    mount("overlay", "/new", "overlay", options)?;
    for directory in ["/dev", "/proc", "/sys"] {
        mount_move(directory, format!("/new{directory}")).context(directory)?;
    }
    std::env::set_current_dir("/new")?;
    mount_move(".", "/")?;
    chroot(".")?;

    mount(
        "devpts",
        "/dev/pts",
        "devpts",
        c"gid=5,mode=620,ptmxmode=666",
    )?;
    mount("tmpfs", "/dev/shm", "tmpfs", c"")?;
    mount("mqueue", "/dev/mqueue", "mqueue", c"")?;
    mount("cgroup2", "/sys/fs/cgroup", "cgroup2", c"")?;
    mount("configfs", "/sys/kernel/config", "configfs", c"")?;
    for (name, target) in [
        ("fd", ""),
        ("stdin", "/0"),
        ("stdout", "/1"),
        ("stderr", "/2"),
    ] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
    }

    mount_run(job)?;

    // These come before the shares are mounted, so that they never reach the host.
    let release = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    offer(
        job.module_directory.as_ref(),
        &Path::new("/lib/modules").join(release),
    );
    offer(
        job.command.as_ref(),
        &Path::new(COMMAND_DIR).join("nestedsgx"),
    );
    if let Some(service) = &job.aesm {
        crate::aesm::listen(service.clone()).context("cannot offer the AESM socket")?;
    }

    mount_shares(job, &layers)?;
    std::env::set_current_dir(&job.directory)
        .with_context(|| format!("cannot enter {}", Path::new(&job.directory).display()))?;
    Ok(layers)
}

/// Links `place` to `target`, unless the host has a file of its own there. Most programs do
/// without these links, so a host that hides the folder from us does not stop the run.
fn offer(target: &Path, place: &Path) {
    let _ = place.parent().map(fs::create_dir_all);
    let _ = symlink(target, place);
}
