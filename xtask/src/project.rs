//! The checkout and the cache that every command works in.

use anyhow::{Context, Result};
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use xshell::{Shell, cmd};

pub struct Project {
    /// The checkout, which is the working directory.
    pub root: PathBuf,
    /// Where downloads are kept. They outlive `make clean`.
    pub cache: PathBuf,
    /// Cargo's folder for the root workspace.
    pub target: PathBuf,
}

impl Project {
    /// Changes to the checkout, and gives children the environment that the Makefile would.
    ///
    /// # Safety
    /// No other thread may be running.
    pub unsafe fn enter() -> Result<Self> {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent();
        let root = root.context("xtask is in the checkout")?.to_owned();
        env::set_current_dir(&root)?;
        let home = env::var_os("HOME").map(|home| Path::new(&home).join(".cache"));
        let caches = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or(home);
        let cache = env::var_os("CACHE").map(PathBuf::from);
        let cache = cache.or(caches.map(|caches| caches.join("nestedsgx")));
        let cache = std::path::absolute(cache.context("set HOME or XDG_CACHE_HOME")?)?;
        let target = root.join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()));

        let inherited = env::var_os("PATH").unwrap_or_default();
        let mut path = vec![root.join("build/toolchain")];
        path.extend(env::split_paths(&inherited));
        path.extend(["/usr/sbin".into(), "/sbin".into()]);
        // Build scripts watch what `cargo run` sets, and would run again each time it comes or goes.
        let is_of_cargo_run =
            |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
        let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let stale: Vec<String> = names.filter(|name| is_of_cargo_run(name)).collect();
        // SAFETY: the caller says that no other thread reads the environment.
        unsafe {
            stale.iter().for_each(|name| env::remove_var(name));
            // It would name a job server whose descriptors we do not have.
            env::remove_var("MAKEFLAGS");
            env::set_var("PATH", env::join_paths(path)?);
            env::set_var("CACHE", &cache);
            // A test or demo that names no machine must not get the user's own.
            env::set_var("XDG_STATE_HOME", root.join("build/state"));
            env::set_var("NESTEDSGX", root.join("build/bin/nestedsgx"));
        }
        Ok(Self {
            root,
            cache,
            target,
        })
    }

    /// The command that compiles these goals.
    pub fn make(&self, goals: &[&str]) -> Command {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let mut make = Command::new("make");
        make.arg(format!("--jobs={cores}")).args(goals);
        make
    }

    /// Has `fill` make the folder `out` in its working directory, which then becomes the cache's
    /// folder `name`: whole, or not at all. It does nothing if that folder exists.
    pub fn cached(
        &self,
        name: &str,
        fill: impl FnOnce(&Shell, &Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let folder = self.cache.join(name);
        if folder.exists() {
            return Ok(folder);
        }
        eprintln!("set-up: fetching {name}");
        let sh = Shell::new()?;
        let work = sh.create_dir(self.cache.join(format!("{name}.{}", std::process::id())))?;
        sh.change_dir(&work);
        let filled = fill(&sh, &folder).and_then(|()| {
            // Another build may have been first, with the same files.
            Ok(cmd!(sh, "mv --no-clobber -T out {folder}").quiet().run()?)
        });
        sh.remove_path(work)?;
        match filled {
            Err(error) if !folder.exists() => Err(error),
            _ => Ok(folder),
        }
    }
}
