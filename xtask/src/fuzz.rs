//! Running the fuzzer and the mutants, which take too long for `make test-all`.

use crate::{Project, packages};
use anyhow::{Result, bail};
use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use xshell::{Shell, cmd};

const TARGETS: [&str; 5] = ["core", "calls", "migration", "evidence", "boot"];

pub fn run(project: &Project, targets: &[String], seconds: u64) -> Result<()> {
    packages::install(&["g++ procps"])?;
    let sh = &Shell::new()?;
    let build = cmd!(
        sh,
        "cargo build --locked --profile fuzz -p nestedsgx-fuzz --features libfuzzer"
    );
    let wrapper = project.root.join("tests/fuzz/rustc.sh");
    build.env("RUSTC_WRAPPER", wrapper).run()?;
    let fuzzer = project.target.join("fuzz/nestedsgx-fuzz");
    let all = TARGETS.map(String::from);
    for target in if targets.is_empty() { &all } else { targets } {
        fuzz(sh, &fuzzer, target, seconds)?;
    }
    Ok(())
}

/// Fuzzes for this much CPU time, however busy the machine is. `build/fuzz/TARGET` keeps the corpus
/// from run to run, the log, and any input that failed.
fn fuzz(sh: &Shell, fuzzer: &Path, target: &str, seconds: u64) -> Result<()> {
    let folder = format!("build/fuzz/{target}");
    let (corpus, log) = (
        sh.create_dir(format!("{folder}/corpus"))?,
        format!("{folder}/log"),
    );
    let engine = cmd!(
        sh,
        "{fuzzer} {corpus} -artifact_prefix={folder}/ -print_final_stats=1"
    );
    let engine = engine.args(["-timeout=300", "-report_slow_units=300"]);
    let engine = engine
        .env("FUZZ_TARGET", target)
        .env("FUZZ_CORPUS", &corpus);
    let mut engine = Command::from(engine).stderr(File::create(&log)?).spawn()?;

    let (pid, mut used) = (engine.id().to_string(), 0);
    while engine.try_wait()?.is_none() {
        used = cmd!(sh, "ps -o times= -p {pid}").read()?.trim().parse()?;
        if used >= seconds {
            cmd!(sh, "kill -USR1 {pid}").quiet().run()?;
            break;
        }
        std::thread::sleep(Duration::from_secs(2));
    }
    if !engine.wait()?.success() {
        cmd!(sh, "tail -n 30 {log}").quiet().run()?;
        bail!("{target} failed. To repeat it: cargo run -p nestedsgx-fuzz {target} FILE");
    }
    let log = String::from_utf8_lossy(&sh.read_binary_file(log)?).into_owned();
    let words: Vec<&str> = log.split_whitespace().collect();
    let after =
        |key: &str| Vec::from_iter(words.windows(2).filter(|it| it[0] == key).map(|it| it[1]));
    let (edges, runs) = (after("cov:"), after("stat::number_of_executed_units:"));
    let ([seeded, .., reached], [runs]) = (&edges[..], &runs[..]) else {
        bail!("{target} did not get past its seeds in {used} s");
    };
    println!("ok      {target}: {runs} runs in {used} s of CPU, from {seeded} edges to {reached}");
    Ok(())
}

pub fn mutants(parts: &[String]) -> Result<()> {
    let sh = Shell::new()?;
    let mutants = cmd!(
        sh,
        "cargo run --locked -p nestedsgx-mutants -- build/mutants {parts...}"
    );
    Ok(mutants.run()?)
}
