//! `nestedsgx init`, `bundle` and `approve`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::{Value, json};

use super::assert_fails;
use super::workdir::Workdir;
use crate::run::shell;
use nestedsgx_rig::{Cases, Run, Suite, cases, root};

pub fn suite() -> Box<dyn Cases> {
    let cases = cases![
        a_new_fleet_has_one_private_key_for_both_jobs_and_allows_only_migration,
        openssl_accepts_a_certificate_only_for_its_addresses_and_its_fleet,
        an_approval_raises_only_what_is_asked_for_and_refreshes_the_bundles,
        launch_takes_a_bundle_as_it_takes_the_separate_files,
        a_mistake_is_refused_with_its_cause,
        a_machine_keeps_its_keys_over_an_approved_upgrade_and_gets_its_files,
    ];
    Suite::new("command::init", || ()).cases(cases).boxed()
}

const A: &str = "fleet/bundles/a.bundle";

fn fleet(options: &str) -> Workdir {
    let workdir = Workdir::new();
    workdir.ok(&format!("init fleet{options}"));
    assert_eq!(
        workdir
            .ok("bundle make fleet a --address 192.0.2.7 --address a.example")
            .trim(),
        A
    );
    workdir
}

fn policy(workdir: &Workdir) -> Value {
    workdir.json("policy show fleet/policy")
}

fn products(workdir: &Workdir) -> Vec<Value> {
    let platforms = policy(workdir)["platforms"].take();
    let platforms = platforms.as_array().unwrap().iter();
    platforms.map(|it| it["product"].clone()).collect()
}

/// The policy's number and `GUEST_SVN` in machine A's bundle, and the least that its peers need.
fn versions(workdir: &Workdir) -> Value {
    let bundle = workdir.json(&format!("bundle show {A}"));
    let least = &policy(workdir)["signed_firmware"][0]["min_guest_svn"];
    json!([bundle["policy"], bundle["guest_svn"], least])
}

fn a_new_fleet_has_one_private_key_for_both_jobs_and_allows_only_migration(_: &mut ()) {
    let workdir = fleet("");
    let (bundle, policy) = (workdir.json(&format!("bundle show {A}")), policy(&workdir));
    assert_eq!(
        bundle["owner"],
        workdir.ok("policy owner fleet/owner.pem").trim()
    );
    let signed = workdir.json("measure --id-block id --key fleet/owner.pem --guest-svn 1");
    assert_eq!(workdir.read("id"), workdir.read("fleet/release.id"));
    assert_eq!(policy["signed_firmware"][0]["id_key"], signed["id_key"]);
    assert_eq!(policy["allow"], json!(["export", "import"]));
    assert!(products(&workdir).contains(&json!("Genoa")));
    assert!(!products(&workdir).contains(&json!("Simulated")));
    assert_eq!(products(&fleet(" --platform simulated")), ["Simulated"]);
    for secret in ["fleet", "fleet/owner.pem", "fleet/ca.key", A] {
        let status = fs::metadata(workdir.0.path().join(secret)).unwrap();
        assert_eq!(status.permissions().mode() & 0o077, 0, "{secret}");
    }
    for key in ["fleet/owner.pem", "fleet/ca.key"] {
        let key = workdir.text(key);
        assert!(!workdir.text(A).contains(key.lines().nth(2).unwrap()));
    }
    let key = workdir.read("fleet/owner.pem");
    assert_fails(&workdir.run("init fleet"), 1, "not empty");
    assert_eq!(workdir.read("fleet/owner.pem"), key);
}

fn openssl_accepts_a_certificate_only_for_its_addresses_and_its_fleet(_: &mut ()) {
    let workdir = fleet("");
    workdir.ok("init other");
    workdir.ok("bundle make fleet a");
    workdir.ok(&format!("bundle install {A} --into etc"));
    for (options, is_valid) in [
        ("etc/ca.crt -verify_ip 192.0.2.7 -purpose sslserver", true),
        (
            "etc/ca.crt -verify_hostname a.example -purpose sslclient",
            true,
        ),
        ("etc/ca.crt -verify_ip 192.0.2.8", false),
        ("other/ca.crt", false),
    ] {
        let mut openssl = Command::new("openssl");
        openssl.args(format!("verify -CAfile {options} etc/agent.crt").split(' '));
        let output = openssl.current_dir(&workdir.0).run();
        assert_eq!(output.succeeded(), is_valid, "{options}: {output:?}");
    }
    let key = fs::metadata(workdir.0.path().join("etc/agent.key")).unwrap();
    assert_eq!(key.permissions().mode() & 0o077, 0);
}

fn an_approval_raises_only_what_is_asked_for_and_refreshes_the_bundles(_: &mut ()) {
    let workdir = fleet("");
    let first = workdir.read(A);
    workdir.ok("approve fleet");
    assert_eq!(workdir.read(A), first);
    assert_fails(
        &workdir.run("approve fleet --security-fix"),
        1,
        "name the new firmware",
    );

    workdir.ok("approve fleet --igvm next.igvm --security-fix");
    assert_eq!(versions(&workdir), json!([1, 2, 1]));
    let measurement = &workdir.json("measure next.igvm")["measurement"];
    assert_eq!(
        &workdir.json(&format!("bundle show {A}"))["measurement"],
        measurement
    );
    // The firmware that lacks the fix must not get the higher number.
    assert_fails(
        &workdir.run("approve fleet"),
        1,
        "approved with GUEST_SVN 1",
    );
    for _ in 0..2 {
        workdir.ok("approve fleet --policy-only --retire-older");
        assert_eq!(versions(&workdir), json!([2, 2, 2]));
    }

    let source = workdir
        .text("fleet/policy.toml")
        .replace("\"export\", ", "");
    workdir.write(
        "fleet/policy.toml",
        format!("\u{feff}{}", source.replace('\n', "\r\n")),
    );
    workdir.ok("approve fleet --policy-only");
    assert_eq!(versions(&workdir), json!([3, 2, 2]));
    assert_eq!(policy(&workdir)["allow"], json!(["import"]));

    workdir.ok(&format!("bundle install {A} --into etc"));
    workdir.write("first.bundle", first);
    assert_fails(
        &workdir.run("bundle install first.bundle --into etc"),
        1,
        "it has policy 3",
    );
    assert_eq!(workdir.read("etc/policy"), workdir.read("fleet/policy"));
}

fn launch_takes_a_bundle_as_it_takes_the_separate_files(_: &mut ()) {
    let workdir = fleet("");
    let common = "--kernel kernel --state machine --write-igvm signed";
    let separate = workdir.command(&format!(
        "{common} --policy fleet/policy --id-block fleet/release.id"
    ));
    let signed = workdir.read("signed");
    let mut command = workdir.command(&format!("{common} --bundle {A}"));
    let at = command.iter().position(|word| word.ends_with(A)).unwrap();
    assert!(command[at].starts_with("name=opt/org.nestedsgx/bundle,file=/"));
    command.drain(at - 1..=at);
    assert_eq!((command, workdir.read("signed")), (separate, signed));
}

fn a_mistake_is_refused_with_its_cause(_: &mut ()) {
    let workdir = fleet("");
    workdir.ok("init other");
    workdir.ok("bundle make other b");
    workdir.ok(&format!("bundle install {A} --into etc"));
    let bundle = workdir.text(A);
    workdir.write("cut", &bundle[..bundle.len() / 2]);
    workdir.write("changed", bundle.replace("192.0.2.7", "192.0.2.8"));
    workdir.write("later", bundle.replace("\"version\": 1", "\"version\": 2"));
    workdir.write("other/ca.key", workdir.read("fleet/ca.key"));
    for (words, cause) in [
        ("bundle show cut", "not whole JSON"),
        ("bundle show changed", "has been changed"),
        ("bundle show later", "its version"),
        ("bundle show /dev/zero", "too large"),
        ("bundle make fleet ../b", "no name for a machine"),
        ("bundle make fleet @", "no name for a machine"),
        (
            "bundle make fleet b --address 192.0.2.7:7447",
            "without a port",
        ),
        (
            "bundle make fleet b --address 192.0.2.777",
            "neither an IP address",
        ),
        ("bundle make . b", "no `version`"),
        ("bundle make other c", "for another key"),
        (
            "bundle install other/bundles/b.bundle --into etc",
            "another owner's",
        ),
        ("approve fleet --igvm policy", "not a whole IGVM file"),
    ] {
        assert_fails(&workdir.run(words), 1, cause);
    }
    let run = workdir.run(&format!("run --bundle {A} --igvm next.igvm -- true"));
    assert_fails(&run, 125, "nestedsgx approve");
    workdir.write("fleet/owner.pem", workdir.read("key"));
    assert_fails(&workdir.run("approve fleet"), 1, "has not signed");
    assert_eq!(workdir.text(A), bundle);
}

fn a_machine_keeps_its_keys_over_an_approved_upgrade_and_gets_its_files(_: &mut ()) {
    let workdir = fleet(" --platform Simulated");
    let fixtures = root().join("tests/fixtures/v1");
    let boot = |options: &[&str], more: &str| {
        let script = format!(r#"set -e; {more}; echo 2 2 current | "$0" "$1" keys"#);
        let mut guest = shell(
            &[&["--state", "a", "--bundle", A], options].concat(),
            &script,
        );
        guest.arg(root().join("build/tests/fixtures/witness.app"));
        guest
            .arg(fixtures.join("witness.enclave"))
            .current_dir(&workdir.0);
        guest.run().ok()
    };
    // The bundle also comes as it does under `launch`.
    let fw_cfg = format!("--qemu-arg=name=opt/org.nestedsgx/bundle,file={A}");
    let first = boot(
        &["--qemu-arg=-fw_cfg", &fw_cfg],
        "PATH=$PATH:/usr/sbin; nestedsgx bundle install --into /run/etc >&2; diff -r /run/etc /etc/nestedsgx",
    );
    assert!(
        !first.contains("error") && first.starts_with("2 2 current "),
        "{first}"
    );
    workdir.ok("approve fleet --igvm next.igvm --security-fix --retire-older");
    let second = boot(
        &["--igvm", "next.igvm"],
        "nestedsgx doctor | grep 'policy 2 of owner' >&2",
    );
    assert_eq!(second, first);
}
