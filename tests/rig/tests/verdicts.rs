//! The runner's verdicts, with no machine. Under the name `runner` this program is the runner that
//! is tested, and under the name `program` it has cases as one in C does.

use libtest_mimic::{Arguments, Trial};
use nestedsgx_rig::{Output, Run, Status, Suite, cases, folder, note, skip};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().collect();
    let path = Path::new(&arguments[0]);
    if path.ends_with("program") {
        return program(&arguments[1]);
    }
    if path.ends_with("runner") {
        return runner(&path.with_file_name("program"));
    }
    let tests = cases![
        each_case_of_a_program_gets_its_own_verdict,
        a_skip_is_counted_and_is_no_failure,
        a_fixture_is_shared_until_a_case_fails_and_is_then_made_anew,
        a_fixture_that_cannot_be_made_fails_every_case,
        a_program_that_is_not_built_fails,
        a_slow_case_runs_only_when_asked_for,
        a_filter_that_matches_nothing_fails,
    ];
    let trials = tests.map(|(name, test)| {
        Trial::test(name, move || {
            test(&mut ());
            Ok(())
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit_code()
}

fn program(case: &str) -> ExitCode {
    let (said, status) = match case {
        "--list" => ("passes\nfails\nskips\nhangs 1\npasses_again", 0),
        "fails" => ("the reason", 1),
        "skips" => ("nothing to test", 77),
        "hangs" => {
            std::thread::sleep(Duration::from_secs(600));
            ("it woke", 0)
        }
        _ => ("all is well", 0),
    };
    println!("{said}");
    status.into()
}

fn runner(program: &Path) -> ExitCode {
    static MADE: AtomicU32 = AtomicU32::new(0);
    let numbered = Suite::new("numbered", || MADE.fetch_add(1, Ordering::Relaxed) + 1)
        .case("first", |number| assert_eq!(*number, 1))
        .case("skips", |_| skip("not today"))
        .case("shares", |number| assert_eq!(*number, 1))
        .case("fails", |_| {
            note("what led to it");
            panic!("on purpose");
        })
        .case("gets_a_new_one", |number| assert_eq!(*number, 2));
    let broken = Suite::<()>::new("broken", || panic!("it does not boot"))
        .case("one", |_| ())
        .case("two", |_| ());
    let plain = |name| Suite::new(name, || ());
    let tiers = plain("tiers").case("quick", |_| ());
    nestedsgx_rig::main(vec![
        numbered.boxed(),
        broken.boxed(),
        tiers.slow().case("slow", |_| ()).boxed(),
        plain("c").on_host(program.to_str().unwrap()).boxed(),
        plain("unbuilt").on_host("no/such.app").boxed(),
    ])
}

/// Runs the runner with these arguments, and requires its status and its count of each verdict.
#[track_caller]
fn run(arguments: &str, status: i32, counts: &str) -> Output {
    let folder = folder();
    for name in ["runner", "program"] {
        symlink(std::env::current_exe().unwrap(), folder.path().join(name)).unwrap();
    }
    let mut runner = Command::new(folder.path().join("runner"));
    let output = runner.args(arguments.split(' ')).run();
    assert_eq!(output.status, Status::Exited(status), "{output}");
    assert!(output.says(counts), "{output}");
    output
}

/// Requires that the line which reports a case has this text.
#[track_caller]
fn assert_reported(output: &Output, case: &str, text: &str) {
    let start = format!("test {case} ");
    let line = output.stdout.lines().find(|line| line.starts_with(&start));
    assert!(line.is_some_and(|line| line.contains(text)), "{output}");
}

fn each_case_of_a_program_gets_its_own_verdict(_: &mut ()) {
    let output = run("c::program::", 101, " 2 passed; 2 failed; 1 ignored;");
    for (case, verdict) in [
        ("passes", " ok"),
        ("fails", "FAILED"),
        ("skips", "ignored (nothing to test)"),
        ("hangs", "FAILED"),
        ("passes_again", " ok"),
    ] {
        assert_reported(&output, &format!("c::program::{case}"), verdict);
    }
    assert!(output.says("the reason") && output.says("TimedOut"));
}

fn a_skip_is_counted_and_is_no_failure(_: &mut ()) {
    let output = run("::skips", 0, " 0 passed; 0 failed; 2 ignored;");
    assert_reported(&output, "numbered::skips", "ignored (not today)");
}

fn a_fixture_is_shared_until_a_case_fails_and_is_then_made_anew(_: &mut ()) {
    let output = run("numbered::", 101, " 3 passed; 1 failed; 1 ignored;");
    assert_reported(&output, "numbered::fails", "FAILED");
    assert!(output.says("what led to it") && output.says("on purpose"));
}

fn a_fixture_that_cannot_be_made_fails_every_case(_: &mut ()) {
    let output = run("broken::", 101, " 0 passed; 2 failed; 0 ignored;");
    assert!(output.says("it does not boot"));
}

fn a_program_that_is_not_built_fails(_: &mut ()) {
    let output = run("unbuilt::", 101, " 0 passed; 1 failed; 0 ignored;");
    assert!(output.says("such.app lists no case"));
}

fn a_slow_case_runs_only_when_asked_for(_: &mut ()) {
    let _ = run("tiers::", 0, " 1 passed; 0 failed; 1 ignored;");
    let all = "tiers:: --include-ignored";
    let _ = run(all, 0, " 2 passed; 0 failed; 0 ignored;");
}

fn a_filter_that_matches_nothing_fails(_: &mut ()) {
    let _ = run("no_such_case", 1, "no case matches");
    let _ = run("tiers::slow", 1, "no case matches");
}
