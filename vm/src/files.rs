//! Which of the host's folders the guest shares, their servers, and what went wrong with them.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, ensure};
use nestedsgx_files::{Access, Event, Server, Share};
use nestedsgx_init::{SHARES_TAG, STATE_DIR, SYSTEM_TAG};
use rustix::process::{Resource, getrlimit, setrlimit};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::Machine;

/// The guest has these of its own, so a folder that holds one is shared only when it is named.
const SYSTEM: [&str; 6] = [
    "/etc",
    "/run",
    "/usr/bin",
    "/usr/lib",
    "/usr/sbin",
    "/var/lib",
];

/// Sharing `/` would give away every system folder, and the rest belong to the guest's kernel.
fn is_shareable(folder: &Path) -> bool {
    let under = |top: &str| folder.starts_with(top);
    folder.parent().is_some()
        && (under("/dev/shm") || !["/dev", "/proc", "/sys"].into_iter().any(under))
}

/// Whether a home or temporary folder is the user's. A service's home may be `/` or `/usr/sbin`.
fn is_personal(folder: &Path) -> bool {
    is_shareable(folder) && !SYSTEM.iter().any(|it| Path::new(it).starts_with(folder))
}

fn resolve(folder: &Path) -> io::Result<PathBuf> {
    // The last component makes this fail for a file.
    folder.join(".").canonicalize()
}

/// Leaves out each folder that is inside another, so that a file can be renamed between the two.
fn outermost(mut folders: Vec<PathBuf>) -> Vec<PathBuf> {
    folders.sort();
    folders.dedup_by(|inner, outer| inner.starts_with(outer));
    folders
}

/// A new name for the folder that gets what the program leaves in system folders.
fn folder_for_saving() -> Result<PathBuf> {
    let is_writable = |path: &PathBuf| {
        let nearest = path.ancestors().find(|folder| folder.exists());
        nearest.is_some_and(|it| rustix::fs::access(it, rustix::fs::Access::WRITE_OK).is_ok())
    };
    let mut random = [0; 4];
    getrandom(&mut random, GetRandomFlags::empty())?;
    let time = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
    let name = format!("{time}-{}", hex::encode(random));
    let usual = crate::state::home().map(|home| home.join("saved"));
    Ok(match usual.ok().filter(is_writable) {
        Some(folder) => folder.join(name),
        None => std::path::absolute(std::env::temp_dir())?.join(format!("nestedsgx-saved-{name}")),
    })
}

/// The folders of the host that the guest writes to.
pub struct Places {
    /// Each of the user's, also those inside another.
    own: Vec<PathBuf>,
    state: Option<PathBuf>,
    pub saved: PathBuf,
}

impl Places {
    pub fn choose(machine: &Machine, working_directory: &Path) -> Result<Self> {
        let named = ["HOME", "TMPDIR"].into_iter().filter_map(std::env::var_os);
        let usual = named.chain(["/tmp".into(), "/var/tmp".into()]);
        let mut own: Vec<_> = usual
            .filter(|folder| Path::new(folder).is_absolute())
            .filter_map(|folder| resolve(folder.as_ref()).ok())
            .filter(|folder| is_personal(folder))
            .collect();
        own.extend(is_shareable(working_directory).then(|| working_directory.into()));
        for folder in &machine.shared {
            let refusal = || format!("cannot share {}", folder.display());
            let resolved = resolve(folder).with_context(refusal)?;
            ensure!(
                is_shareable(&resolved),
                "{}: the guest has its own /, /dev, /proc and /sys, so name another folder",
                refusal()
            );
            own.push(resolved);
        }
        Ok(Self {
            own,
            state: machine.guest_state.clone(),
            saved: folder_for_saving()?,
        })
    }

    /// Each share's folder on the host, and its place in the guest.
    pub fn mounts(&self) -> Vec<(PathBuf, PathBuf)> {
        let own = outermost(self.own.clone()).into_iter();
        let state = self.state.clone().map(|it| (it, STATE_DIR.into()));
        own.map(|it| (it.clone(), it)).chain(state).collect()
    }

    /// The folders that were there when the run began, and are no longer.
    pub fn missing(&self) -> Vec<PathBuf> {
        let all = self.own.iter().chain(&self.state);
        outermost(all.filter(|it| !it.is_dir()).cloned().collect())
    }
}

/// A virtio-fs device's tag, and QEMU's end of the socket to its server.
pub type Device = (&'static str, OwnedFd);

/// Starts both servers, and gives that of the shares.
pub fn serve(
    places: &Places,
    notify: impl Fn(Event) + Clone + Send + Sync + 'static,
) -> Result<(Server, [Device; 2])> {
    // The guest's open files are ours too.
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);

    let share = |path| Share {
        path,
        is_made_on_demand: false,
    };
    let mut shares: Vec<_> = places.mounts().into_iter().map(|it| share(it.0)).collect();
    shares.push(Share {
        path: places.saved.clone(),
        is_made_on_demand: true,
    });
    let failed = |error| anyhow!("cannot start the file server: {error}");
    let root = vec![share("/".into())];
    let (_, system) = Server::start(Access::Cached, root, notify.clone()).map_err(failed)?;
    let (server, shares) = Server::start(Access::Coherent, shares, notify).map_err(failed)?;
    Ok((server, [(SYSTEM_TAG, system), (SHARES_TAG, shares)]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_root_and_the_kernels_folders_are_never_shared() {
        for directory in ["/", "/dev", "/dev/pts", "/proc/1", "/sys"] {
            assert!(!is_shareable(directory.as_ref()), "{directory}");
        }
        for directory in ["/tmp", "/device", "/dev/shm/x", "/home/a/proc"] {
            assert!(is_shareable(directory.as_ref()), "{directory}");
        }
    }

    #[test]
    fn a_system_folder_is_not_shared_for_being_a_home() {
        for home in ["/", "/etc", "/usr", "/usr/sbin", "/var", "/run"] {
            assert!(!is_personal(home.as_ref()), "{home}");
        }
        for home in ["/root", "/var/lib/jenkins", "/usr/home/a", "/run/user/1"] {
            assert!(is_personal(home.as_ref()), "{home}");
        }
    }

    #[test]
    fn a_folder_inside_another_is_no_share_of_its_own() {
        let folders = ["/a/b", "/a b", "/a", "/a/c/d", "/ab", "/a"].map(PathBuf::from);
        let kept = ["/a", "/a b", "/ab"].map(PathBuf::from);
        assert_eq!(outermost(folders.into()), kept);
    }
}
