//! The linters.

use crate::steps::{self, Step};
use crate::{Project, debian, packages, tools};
use anyhow::{Result, ensure};
use std::process::Command;
use xshell::{Shell, cmd};

/// The root workspace, and the two whose images must get no `std` feature from it.
pub const WORKSPACES: [&str; 3] = ["Cargo.toml", "svsm/Cargo.toml", "snp-sim/Cargo.toml"];

/// The packages of those two that also build for the host, and so have unit tests.
pub const TESTED: [(&str, &[&str]); 2] = [
    (
        WORKSPACES[1],
        &[
            "-pnestedsgx-svsm-core",
            "-pnestedsgx-stub",
            "-pnestedsgx-ovmf",
            "--lib",
        ],
    ),
    (
        WORKSPACES[2],
        &["-pnestedsgx-snp-model", "-pnestedsgx-snp-conformance"],
    ),
];

/// Their packages, in groups that may share features.
const IMAGES: [(&str, &[&str]); 4] = [
    (
        WORKSPACES[1],
        &[
            "-pnestedsgx-svsm",
            "-pnestedsgx-ghcb",
            "-pnestedsgx-svsm-core",
        ],
    ),
    (WORKSPACES[1], &["-pnestedsgx-stub", "-pnestedsgx-ovmf"]),
    (WORKSPACES[1], &["-pnestedsgx-igvm"]),
    (
        WORKSPACES[2],
        &["-pnestedsgx-snp-sim", "-pnestedsgx-snp-model"],
    ),
];

/// The project's files with these names, committed or not. It needs no git.
fn files(sh: &Shell, patterns: &[&str]) -> Result<Vec<String>> {
    let names = patterns.iter().flat_map(|it| ["-o", "-name", it]).skip(1);
    let ignored = "( -name target -o -name .git -o -path ./build ) -prune".split(' ');
    let found = cmd!(sh, "find . {ignored...} -o -type f ( {names...} ) -print").read()?;
    Ok(found.lines().map(String::from).collect())
}

/// Runs a command of Cargo's on every package, with `options` after those that choose them.
fn on_every_package(sh: &Shell, verb: &str, options: &[&str]) -> Vec<Command> {
    let all_targets = (verb == "clippy").then_some("--all-targets");
    let mut commands = vec![cmd!(
        sh,
        "cargo {verb} --locked --workspace {all_targets...}"
    )];
    for (manifest, packages) in IMAGES {
        commands.push(cmd!(
            sh,
            "cargo {verb} --locked --manifest-path {manifest} {packages...}"
        ));
    }
    for (manifest, packages) in TESTED.into_iter().filter(|_| verb == "clippy") {
        commands.push(cmd!(
            sh,
            "cargo {verb} --locked --manifest-path {manifest} {packages...} --tests"
        ));
    }
    let finish = |it: xshell::Cmd<'_>| it.args(options).env("RUSTDOCFLAGS", "-Dwarnings").into();
    commands.into_iter().map(finish).collect()
}

/// Sets up, and gives a step for each linter.
pub fn steps(project: &Project) -> Result<Vec<Step>> {
    packages::install(&[packages::PRODUCT, packages::LINT])?;
    debian::kernel(project)?;
    let deny = tools::cargo_deny(project)?.join("bin/cargo-deny");
    let python = tools::python(project)?.join("bin/python");
    let sh = &Shell::new()?;
    let scripts = files(sh, &["*.sh", "*.preinst"])?;
    let modules = &files(sh, &["*.py", "*.pyi"])?;
    let sources = modules.iter().filter(|path| !path.contains("/tests/"));

    let rustfmt = WORKSPACES.map(|it| cmd!(sh, "cargo fmt --all --check --manifest-path {it}"));
    // Advisories come from the network and change daily: `cargo deny check advisories` shows them.
    let checks = [
        "check",
        "--config",
        "deny.toml",
        "bans",
        "licenses",
        "sources",
    ];
    let deny = WORKSPACES.map(|it| cmd!(sh, "{deny} --locked --manifest-path {it}").args(checks));
    let python = [
        cmd!(sh, "{python} -m ruff check --no-cache {modules...}"),
        cmd!(
            sh,
            "{python} -m ruff format --check --no-cache {modules...}"
        ),
        cmd!(
            sh,
            "{python} -m mypy --strict --cache-dir build/mypy --ignore-missing-imports {sources...}"
        ),
    ];
    let go = [
        cmd!(sh, "sh -c '! gofmt -l examples/go | grep .'"),
        cmd!(sh, "go vet examples/go/main.go").env(
            "CGO_CFLAGS",
            format!("-I{}/attest/c", project.root.display()),
        ),
    ];
    let clippy = on_every_package(sh, "clippy", &["--no-deps", "--", "-Dwarnings"]);
    Ok(vec![
        Step::new("rustfmt", rustfmt),
        Step::new("clippy", clippy),
        Step::new(
            "cargo doc",
            on_every_package(sh, "doc", &["--no-deps", "--keep-going"]),
        ),
        Step::new("cargo deny", deny),
        Step::new("sparse", [project.make(&["sparse"])]),
        Step::new(
            "shellcheck",
            [cmd!(sh, "shellcheck -x .ci/run {scripts...}")],
        ),
        Step::new("ruff and mypy", python),
        Step::new("gofmt and go vet", go),
    ])
}

pub fn run(project: &Project, filter: Option<&str>) -> Result<()> {
    let mut chosen = steps(project)?;
    chosen.retain(|step| step.name.contains(filter.unwrap_or_default()));
    ensure!(!chosen.is_empty(), "no linter has such a name");
    let finished: Result<Vec<_>> = chosen.into_iter().map(Step::run).collect();
    steps::conclude(&finished?)
}
