//! The ioctls of NestedSGX's Linux driver, with a module for each header in `guest-driver/include`.
//!
//! The headers say what each ioctl does. Names here are theirs, without the prefix.

mod ioctl;
pub mod key_service;
pub mod keys;
pub mod machine;
pub mod migration;
pub mod pager;

use std::fs::File;
use std::io;

pub use ioctl::{Ioctl, Opener, refusal};

/// The device that takes every ioctl which needs no enclave or session.
pub const DEVICE: &str = "/dev/NestedSGX";

/// Opens [`DEVICE`]. The error names it, and the command that finds the cure.
pub fn open() -> io::Result<File> {
    let file = File::options().read(true).write(true).open(DEVICE);
    file.map_err(|error| {
        let message = format!("cannot open {DEVICE} ({error}); try `nestedsgx doctor`");
        io::Error::new(error.kind(), message)
    })
}
