//! The owners of files, as the guest sees them.
//!
//! The program is root in the guest, so the user's files are root's there. Tools such as `tar`
//! expect that root can give a file away. Where the host refuses that, the file stays the user's,
//! and the guest sees its new owner until the run ends.

use std::collections::HashMap;
use std::os::fd::AsFd;

use rustix::fs::{AtFlags, Gid, Statx, Uid, chownat};
use rustix::io::{Errno, Result};
use rustix::process::{getegid, geteuid};

use crate::nodes::{Identity, status};

/// A user and a group.
type Owner = (u32, u32);

pub struct Owners {
    user: Owner,
    pretended: HashMap<Identity, Owner>,
}

impl Owners {
    pub fn new() -> Self {
        Self {
            user: (geteuid().as_raw(), getegid().as_raw()),
            pretended: HashMap::new(),
        }
    }

    pub fn of(&self, file: &Statx) -> Owner {
        let shown = |id, ours| if id == ours { 0 } else { id };
        let pretended = self.pretended.get(&Identity::of(file)).copied();
        pretended.unwrap_or((
            shown(file.stx_uid, self.user.0),
            shown(file.stx_gid, self.user.1),
        ))
    }

    pub fn set(&mut self, fd: impl AsFd, user: Option<u32>, group: Option<u32>) -> Result<()> {
        if user == Some(u32::MAX) || group == Some(u32::MAX) {
            return Err(Errno::INVAL);
        }
        let file = status(&fd)?;
        let old = self.of(&file);
        let new = (user.unwrap_or(old.0), group.unwrap_or(old.1));
        let real = |id, ours| if id == 0 { ours } else { id };
        match chownat(
            &fd,
            c"",
            user.map(|id| Uid::from_raw(real(id, self.user.0))),
            group.map(|id| Gid::from_raw(real(id, self.user.1))),
            AtFlags::EMPTY_PATH,
        ) {
            // The second is for an ID that our user namespace lacks.
            Err(Errno::PERM | Errno::INVAL) if file.stx_uid == self.user.0 => {}
            result => result?,
        }
        self.pretended.remove(&Identity::of(&file));
        if self.of(&status(&fd)?) != new {
            self.pretended.insert(Identity::of(&file), new);
        }
        Ok(())
    }

    /// Gives a new file to the guest's user who made it.
    pub fn created(&mut self, fd: impl AsFd, folder: &Statx, creator: Owner) -> Result<()> {
        let file = status(&fd)?;
        self.pretended.remove(&Identity::of(&file));
        let inherits = u32::from(folder.stx_mode) & libc::S_ISGID != 0;
        let group = if inherits {
            self.of(folder).1
        } else {
            creator.1
        };
        if self.of(&file) != (creator.0, group) {
            // Some file systems, such as FAT, have one owner for all files.
            let _ = self.set(fd, Some(creator.0), Some(group));
        }
        Ok(())
    }
}
