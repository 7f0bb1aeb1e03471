//! Under `cargo install --git`, builds the rest of the product for the command to carry.
//! In a checkout the archive is empty, and `make` puts those files beside the command.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

/// Cargo leaves this file in its own copy of a repository.
const CARGO_COPY: &str = ".cargo-ok";

fn run(command: &mut Command) -> io::Result<()> {
    // Cargo reads our stdout as instructions.
    match command.stdout(io::stderr()).status()? {
        status if status.success() => Ok(()),
        status => Err(io::Error::other(format!("{command:?} failed: {status}"))),
    }
}

fn bundle(repository: &Path, copy: &Path, archive: &Path) -> io::Result<()> {
    // `make` writes beside the sources, which a build script must not.
    run(Command::new("cp").arg("-aT").args([repository, copy]))?;
    fs::remove_file(copy.join(CARGO_COPY))?;
    run(Command::new("make")
        .current_dir(copy)
        .env("SETUP_INSTALLS", "no")
        // The Cargo that runs us has locked its own folder.
        .env_remove("CARGO_TARGET_DIR")
        .env("CARGO_BUILD_TARGET_DIR", copy.join("target"))
        .env_remove("CARGO_ENCODED_RUSTFLAGS")
        .env_remove("CARGO_MANIFEST_DIR"))?;
    run(Command::new("tar")
        .current_dir(copy.join("build/lib/nestedsgx"))
        .args(["--dereference", "--mode=u=rwX,go=rX", "-czf"])
        .args([archive, ".".as_ref()]))
}

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets it"));
    let (repository, archive) = (Path::new(".."), out.join("bundle.tar.gz"));
    if repository.join(CARGO_COPY).exists() {
        bundle(repository, &out.join("source"), &archive)?;
    } else {
        fs::write(&archive, [])?;
    }
    let mut id = DefaultHasher::new();
    id.write(&fs::read(archive)?);
    println!("cargo::rustc-env=NESTEDSGX_BUNDLE_ID={:016x}", id.finish());
    Ok(())
}
