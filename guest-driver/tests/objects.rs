//! What `make` has built.

use std::path::{Path, PathBuf};
use std::process::Command;

pub fn build_folder() -> PathBuf {
    crate::driver_folder().with_file_name("build")
}

/// The names that `nm` lists with these options.
pub fn symbols(object: &Path, options: &[&str]) -> Vec<String> {
    let mut nm = Command::new("nm");
    let output = nm.arg("-j").args(options).arg(object).output().unwrap();
    assert!(output.status.success(), "cannot read {object:?}: run make");
    let names = String::from_utf8(output.stdout).unwrap();
    names.lines().map(str::to_owned).collect()
}
