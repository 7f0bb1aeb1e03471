//! The guest's `/etc/hosts`, when it has names that the host's has not.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

const PLACE: &str = "/etc/hosts";
const OURS: &str = "/run/nestedsgx-hosts";

struct Hosts {
    /// The lines for the private network. A newer list than the job's may come during boot.
    members: Option<String>,
    /// The file, and the lines that follow those.
    file: Option<(File, Vec<u8>)>,
}

static HOSTS: Mutex<Hosts> = Mutex::new(Hosts {
    members: None,
    file: None,
});

fn change(change: impl FnOnce(&mut Hosts)) -> io::Result<()> {
    let mut hosts = HOSTS.lock().expect("no holder panics");
    change(&mut hosts);
    let (Some(members), Some((file, rest))) = (&hosts.members, &hosts.file) else {
        return Ok(());
    };
    // In place, because it is mounted.
    let content = [members.as_bytes(), rest].concat();
    file.write_all_at(&content, 0)?;
    file.set_len(content.len() as u64)
}

/// Puts `members`, and `local` as names of loopback, before the host's own lines.
pub fn install(members: &str, local: &[String]) -> io::Result<()> {
    let mut rest = format!("127.0.0.1 localhost {}\n", local.join(" ")).into_bytes();
    match fs::read(PLACE) {
        Ok(lines) => rest.extend(lines),
        Err(_) => drop(File::create(PLACE)?),
    }
    let file = File::create(OURS)?;
    change(|hosts| {
        hosts.members.get_or_insert(members.into());
        hosts.file = Some((file, rest));
    })?;
    Ok(rustix::mount::mount_bind(OURS, PLACE)?)
}

pub fn set_members(members: String) -> io::Result<()> {
    change(|hosts| hosts.members = Some(members))
}
