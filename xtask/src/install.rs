//! Copying the built product under a prefix, into a tarball and into Debian packages.

use crate::{Project, packages};
use anyhow::{Context, Result};
use std::path::Path;
use xshell::{Shell, cmd};

const LIBRARY: &str = "lib/nestedsgx";

/// Each shell, and where under `share/` it looks for completions.
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "bash-completion/completions/nestedsgx"),
    ("fish", "fish/vendor_completions.d/nestedsgx.fish"),
    ("zsh", "zsh/site-functions/_nestedsgx"),
];

/// Removes the installed library, but keeps its firmware, under which machines have their keys.
fn remove_library(sh: &Shell, prefix: &Path) -> Result<()> {
    let library = prefix.join(LIBRARY);
    let keep = cmd!(sh, "packaging/keep-firmware.sh");
    keep.env("LIBRARY", &library).quiet().run()?;
    Ok(sh.remove_path(library)?)
}

pub fn install(project: &Project, prefix: &Path) -> Result<()> {
    let sh = &Shell::new()?;
    let (command, library) = (
        project.root.join("build/bin/nestedsgx"),
        prefix.join(LIBRARY),
    );
    remove_library(sh, prefix)?;
    cmd!(sh, "install -D -m 755 {command} {prefix}/bin/nestedsgx").run()?;
    cmd!(sh, "install -d {library}").quiet().run()?;
    cmd!(sh, "cp -RL build/{LIBRARY}/. {library}").run()?;
    cmd!(sh, "chmod -R u=rwX,go=rX {library}").quiet().run()?;

    let made = sh.create_temp_dir()?;
    let (manual, share) = (made.path().join("man1"), prefix.join("share"));
    cmd!(sh, "{command} manual {manual}").quiet().run()?;
    let pages = sh.read_dir(manual)?;
    cmd!(sh, "install -D -m 644 -t {share}/man/man1 {pages...}")
        .quiet()
        .run()?;
    for (shell, path) in COMPLETIONS {
        let file = made.path().join(shell);
        sh.write_file(
            &file,
            cmd!(sh, "{command} completions {shell}").output()?.stdout,
        )?;
        cmd!(sh, "install -D -m 644 {file} {share}/{path}")
            .quiet()
            .run()?;
    }
    Ok(())
}

pub fn uninstall(prefix: &Path) -> Result<()> {
    let (sh, share) = (&Shell::new()?, prefix.join("share"));
    remove_library(sh, prefix)?;
    sh.remove_path(prefix.join("bin/nestedsgx"))?;
    for (_, path) in COMPLETIONS {
        sh.remove_path(share.join(path))?;
    }
    for page in sh.read_dir(share.join("man/man1")).unwrap_or_default() {
        let name = page.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with("nestedsgx") && name.ends_with(".1") {
            sh.remove_path(&page)?;
        }
    }
    Ok(())
}

/// Makes the tarball, whose one folder is an installation, and prints its path.
pub fn dist(project: &Project) -> Result<()> {
    let (sh, tarball) = (&Shell::new()?, "build/dist/nestedsgx-x86_64-linux.tar.gz");
    let staging = sh.create_temp_dir()?;
    let (top, folder) = (staging.path(), staging.path().join("nestedsgx"));
    install(project, &folder)?;
    let licences = ["LICENSE-APACHE", "LICENSE-GPL-2.0", "LICENSE-MIT"];
    cmd!(
        sh,
        "cp -R README.md CHANGELOG.md docs {licences...} {folder}"
    )
    .quiet()
    .run()?;
    sh.create_dir("build/dist")?;
    let owner = ["--owner=0", "--group=0", "--mode=u=rwX,go=rX"];
    cmd!(sh, "tar {owner...} -czf {tarball} -C {top} nestedsgx")
        .quiet()
        .run()?;
    println!("{tarball}");
    Ok(())
}

/// Makes the packages in `build/deb/`. `DEB_VERSION` overrides the command's version.
pub fn deb(project: &Project) -> Result<()> {
    packages::install(&[packages::DEB])?;
    let sh = &Shell::new()?;
    sh.remove_path("build/deb")?;
    let source = sh.create_dir("build/deb/source")?;
    let files = source.join("debian/tmp");
    cmd!(sh, "cp -R packaging/debian {source}").quiet().run()?;
    install(project, &files.join("usr"))?;
    cmd!(sh, "cp -R README.md CHANGELOG.md LICENSE-MIT docs {files}")
        .quiet()
        .run()?;
    let driver = sh.create_dir(files.join("driver"))?;
    let is_source = "( -name *.[ch] -o -name Kbuild )".split(' ');
    let sources = cmd!(
        sh,
        "find guest-driver -name client -prune -o {is_source...} -printf '%P\n'"
    );
    for name in sources.read()?.lines() {
        cmd!(sh, "install -D -m 644 guest-driver/{name} {driver}/{name}")
            .quiet()
            .run()?;
    }
    for file in sh.read_dir("guest-driver")? {
        if file.extension().is_some_and(|it| it == "rules") {
            sh.copy_file(file, &files)?;
        }
    }

    let built = cmd!(sh, "build/bin/nestedsgx --version").read()?;
    let built = built.split(' ').nth(1).context("it prints no version")?;
    let version = std::env::var("DEB_VERSION").unwrap_or(built.into());
    let date = cmd!(sh, "date -R").read()?;
    let changelog = format!(
        "nestedsgx ({version}) unstable; urgency=medium\n\n  * Built by make deb.\n\n \
         -- NestedSGX <root@localhost>  {date}\n"
    );
    sh.write_file(source.join("debian/changelog"), changelog)?;
    sh.change_dir(&source);
    let rules = cmd!(sh, "{source}/debian/rules binary");
    Ok(rules.env("DEB_RULES_REQUIRES_ROOT", "no").run()?)
}
