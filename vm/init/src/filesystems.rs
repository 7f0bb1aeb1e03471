//! The guest's files: the host's under an overlay in memory, and the working directory itself.

use std::ffi::CStr;
use std::fs;
use std::os::unix::fs::{chroot, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use nestedsgx_init::{COMMAND_DIR, Job, ROOT_TAG, STATE_DIR, STATE_TAG, WORK_TAG};
use rustix::mount::{MountFlags, mount_move};

/// The host does not expect the guest to see its changes here, so everything is cached.
const ROOT_OPTIONS: &CStr =
    c"trans=virtio,version=9p2000.L,msize=262144,cache=loose,noxattr,access=any";
/// `directio` shows each write to the host at once. `cache=mmap` allows shared mappings.
const WORK_OPTIONS: &CStr = c"trans=virtio,version=9p2000.L,msize=262144,cache=mmap,directio";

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

pub fn enter_host_root(job: &Job) -> Result<()> {
    mount(ROOT_TAG, "/host", "9p", ROOT_OPTIONS)?;
    mount("tmpfs", "/changes", "tmpfs", c"")?;
    fs::create_dir("/changes/upper")?;
    fs::create_dir("/changes/work")?;
    let layers = c"lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work,redirect_dir=on";
    mount("overlay", "/new", "overlay", layers)?;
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

    // These come before the working directory is mounted, so that they never reach the host.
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

    match job.state_is_shared {
        true => mount(STATE_TAG, STATE_DIR, "9p", WORK_OPTIONS)?,
        false => mount("tmpfs", STATE_DIR, "tmpfs", c"mode=700")?,
    }
    if job.directory_is_shared {
        mount(WORK_TAG, &job.directory, "9p", WORK_OPTIONS)?;
    }
    std::env::set_current_dir(&job.directory)
        .with_context(|| format!("cannot enter {}", Path::new(&job.directory).display()))
}

/// Links `place` to `target`, unless the host has a file of its own there. Most programs do
/// without these links, so a host that hides the folder from us does not stop the run.
fn offer(target: &Path, place: &Path) {
    let _ = place.parent().map(fs::create_dir_all);
    let _ = symlink(target, place);
}
