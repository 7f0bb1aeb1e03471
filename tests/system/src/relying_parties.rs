//! The verifier as programs in Go and Python use it.

use nestedsgx_rig::{Cases, Run, Suite, built, cases, folder, nestedsgx, root, shared};
use serde_json::Value;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

const BUILD_TIMEOUT: Duration = Duration::from_secs(1200);

pub fn suites() -> Vec<Box<dyn Cases>> {
    let go = Suite::new("relying_parties", || ())
        .cases(cases![go_takes_a_quote_and_refuses_it_with_a_changed_byte]);
    let python = Suite::new("relying_parties", install_wheel)
        .slow()
        .cases(cases![
            python_passes_its_own_tests,
            python_has_the_types_that_its_stubs_give,
            python_gives_the_commands_verdict_on_real_reports,
            python_installs_from_a_git_url,
        ]);
    vec![python.boxed(), go.boxed()]
}

fn go_takes_a_quote_and_refuses_it_with_a_changed_byte(_: &mut ()) {
    let (work, library) = (folder(), built("lib/nestedsgx"));
    let (program, library) = (work.path().join("verify"), library.display());
    let mut build = Command::new("go");
    build.args(["build", "-buildvcs=false", "-o"]).arg(&program);
    build.env("CGO_CFLAGS", format!("-I{library}/include"));
    build.env("CGO_LDFLAGS", format!("-L{library} -Wl,-rpath,{library}"));
    let build = build.current_dir(root().join("examples/go")).start();
    build.wait_for(BUILD_TIMEOUT).ok();

    let samples = root().join("attest/samples");
    let verify = |quote: &Path| {
        let mut verify = Command::new(&program);
        verify.arg(samples.join("expected.toml")).arg(quote).run()
    };
    let mut quote = fs::read(samples.join("quote.bin")).unwrap();
    let report_data: String = quote[368..432]
        .iter()
        .map(|it| format!("{it:02x}"))
        .collect();
    assert_eq!(verify(&samples.join("quote.bin")).ok(), report_data);
    quote[112] ^= 1;
    fs::write(work.path().join("changed"), quote).unwrap();
    verify(&work.path().join("changed")).fails(1, "quote signature");
}

/// A Python environment, in a folder that is removed with it.
struct Python(nestedsgx_rig::TempDir);

impl Python {
    fn new() -> Self {
        let home = folder();
        let mut venv = Command::new("/usr/bin/python3");
        venv.args(["-m", "venv"]).arg(home.path()).run().ok();
        Self(home)
    }

    fn command(&self) -> Command {
        let mut python = Command::new(self.0.path().join("bin/python"));
        python.current_dir(self.0.path());
        python
    }

    fn pip(&self, arguments: &[&str]) {
        self.pip_with(&[], arguments);
    }

    fn pip_with(&self, variables: &[(&str, PathBuf)], arguments: &[&str]) {
        let mut pip = self.command();
        pip.env("MATURIN_PEP517_ARGS", "--profile dev");
        pip.envs(variables.iter().cloned());
        let pip = pip.args(["-m", "pip", "-q"]).args(arguments).start();
        pip.wait_for(BUILD_TIMEOUT).ok();
    }

    fn run_own_tests(&self) {
        let tests = root().join("attest/python/tests");
        let mut unittest = self.command();
        let output = unittest
            .args(["-B", "-m", "unittest", "discover"])
            .arg(tests)
            .run();
        output.ok();
        assert!(!output.says("Ran 0 tests"), "{output}");
    }
}

fn install_wheel() -> Python {
    let (python, source) = (Python::new(), root().join("attest/python"));
    python.pip(&["wheel", "--wheel-dir", "wheels", &source.to_string_lossy()]);
    python.pip(&[
        "install",
        "--no-index",
        "--find-links",
        "wheels",
        "nestedsgx",
    ]);
    python
}

fn python_passes_its_own_tests(python: &mut Python) {
    python.run_own_tests();
}

fn python_has_the_types_that_its_stubs_give(python: &mut Python) {
    python.pip(&["install", "mypy"]);
    python
        .command()
        .args(["-m", "mypy.stubtest", "nestedsgx"])
        .run()
        .ok();
}

fn python_gives_the_commands_verdict_on_real_reports(python: &mut Python) {
    const JUDGE: &str = "import json, nestedsgx, sys
verifier = nestedsgx.Verifier(certs=[sys.argv[1]], at=int(sys.argv[2]), allow_outdated=sys.argv[3])
print(json.dumps(verifier.verify(open(sys.argv[1] + '/report.bin', 'rb').read()).to_dict()))";
    let folders = fs::read_dir(shared("snp-reports")).unwrap();
    let folders = folders.map(|entry| entry.unwrap().path());
    let folders: Vec<PathBuf> = folders
        .filter(|it| it.join("report.bin").exists())
        .collect();
    let mut verdicts = Vec::new();
    for (folder, outdated) in folders.iter().flat_map(|it| [(it, false), (it, true)]) {
        let facts = fs::read(folder.join("expected.json")).unwrap();
        let at = serde_json::from_slice::<Value>(&facts).unwrap()["verify_at_unix"].to_string();
        let mut command = nestedsgx();
        command.arg("verify").arg(folder.join("report.bin"));
        command.args(["--json", "--at", &at, "--certs"]).arg(folder);
        let printed = command
            .args(outdated.then_some("--allow-outdated"))
            .run()
            .stdout;
        let wanted: Value = serde_json::from_str(&printed).unwrap();
        let mut judge = python.command();
        judge
            .args(["-c", JUDGE])
            .arg(folder)
            .args([at, outdated.to_string()]);
        assert_eq!(judge.run().json::<Value>(), wanted, "{}", folder.display());
        verdicts.push(wanted["verified"] == true);
    }
    assert!(verdicts.contains(&true) && verdicts.contains(&false));
}

/// It installs the last commit.
fn python_installs_from_a_git_url(_: &mut Python) {
    let python = Python::new();
    let url = format!("git+file://{}#subdirectory=attest/python", root().display());
    // Cargo would take what a clone leaves in the checkout's folder for the checkout's own.
    let target = ("CARGO_TARGET_DIR", python.0.path().join("target"));
    python.pip_with(&[target], &["install", &url]);
    python.run_own_tests();
}
