//! Installing keeps each firmware, and `launch` keeps a machine's keys.

use std::fs;
use std::process::Command;

use serde_json::Value;

use super::workdir::Workdir;
use super::{assert_fails, installation_without};
use nestedsgx_rig::{Cases, Output, Run, Suite, cases, root};

pub fn suite() -> Box<dyn Cases> {
    let cases = cases![
        a_machine_without_an_id_block_stays_on_its_firmware_until_its_keys_are_given_up,
        each_change_that_would_lose_keys_is_refused,
        a_machine_with_an_id_block_runs_the_firmware_that_it_names,
        a_refused_launch_binds_nothing_and_a_damaged_record_is_kept,
        installing_keeps_each_firmware_and_a_machine_without_a_record_gets_the_replaced_one,
        a_machine_that_sealed_before_it_had_a_record_needs_its_firmware,
    ];
    Suite::new("command::upgrades", || ()).cases(cases).boxed()
}

const LAUNCH: &str = "launch --kernel kernel --disk disk";
const LIBRARY: &str = "prefix/lib/nestedsgx";

/// A folder with a disk, and an installation of its own that has `first.igvm`.
fn host() -> Workdir {
    let mut workdir = Workdir::new();
    workdir.1 = installation_without(&workdir.0.path().join("prefix"), "svsm.igvm");
    workdir.write("disk", [0; 512]);
    put_in_place(&workdir, "first.igvm");
    workdir
}

fn put_in_place(workdir: &Workdir, firmware: &str) {
    workdir.write(&format!("{LIBRARY}/svsm.igvm"), workdir.read(firmware));
}

fn make(workdir: &Workdir, target: &str) {
    let mut make = Command::new("make");
    // Building would wait for Cargo's lock, which the unit tests may hold for minutes.
    make.args(["--assume-old=all", "--assume-old=build/xtask", target])
        .current_dir(root());
    make.arg(format!("PREFIX={}/prefix", workdir.0.path().display()));
    make.run().ok();
}

fn measurement(workdir: &Workdir, firmware: &str) -> Value {
    workdir.json(&format!("measure {firmware}"))["measurement"].take()
}

/// Holds that the file that QEMU is given measures as `firmware` does.
#[track_caller]
fn assert_launches(workdir: &Workdir, options: &str, firmware: &str) {
    let report = workdir.json(&format!("{LAUNCH}{options}"));
    let mut words = report["command"].as_array().unwrap().iter();
    let file = words.find_map(|word| word.as_str()?.strip_prefix("igvm-cfg,id=igvm,file="));
    assert_eq!(
        measurement(workdir, file.unwrap()),
        measurement(workdir, firmware)
    );
    assert_eq!(report["measurement"], measurement(workdir, firmware));
}

fn try_launch(workdir: &Workdir, options: &str) -> Output {
    workdir.run(&format!("{LAUNCH} --print{options}"))
}

/// The option that a message proposes, with a space before it.
#[track_caller]
fn giving_up(output: &Output) -> String {
    let message = &output.stderr;
    let (_, rest) = message.split_once("--give-up-keys ").expect(message);
    format!(" --give-up-keys {}", &rest[..8])
}

fn a_machine_without_an_id_block_stays_on_its_firmware_until_its_keys_are_given_up(_: &mut ()) {
    let workdir = host();
    assert_launches(&workdir, "", "first.igvm");
    put_in_place(&workdir, "next.igvm");
    assert_launches(&workdir, "", "first.igvm");
    let give_up = giving_up(&try_launch(&workdir, ""));
    assert_launches(&workdir, " --give-up-keys 00000000", "first.igvm");
    assert_launches(&workdir, &give_up, "next.igvm");
    // Left in a script, the option does not lose the next keys too.
    put_in_place(&workdir, "first.igvm");
    assert_launches(&workdir, &give_up, "next.igvm");
    assert_launches(&workdir, " --state another", "first.igvm");
}

fn each_change_that_would_lose_keys_is_refused(_: &mut ()) {
    let workdir = host();
    workdir.ok("policy keygen other");
    workdir.ok("measure --id-block 1.id --key key --guest-svn 1");
    workdir.ok("measure --id-block other.id --key other --guest-svn 1");
    workdir.ok("measure --id-block image.id --key key --guest-svn 1 --image-id 01");
    let ways = [
        "",
        " --igvm next.igvm",
        " --policy policy",
        " --write-igvm out --id-block 1.id",
        " --write-igvm out --id-block other.id",
        " --write-igvm out --id-block image.id",
    ];
    for (first, way) in ways.iter().enumerate() {
        let launch = |way: &str| try_launch(&workdir, &format!(" --state {first}{way}"));
        launch(way).ok();
        let record = workdir.read(&format!("{first}/launch.json"));
        // With no option, the second machine would get the firmware that it has.
        for other in ways
            .iter()
            .filter(|it| *it != way && (first, **it) != (1, ""))
        {
            assert_fails(&launch(other), 1, "would lose the keys");
        }
        assert_eq!(workdir.read(&format!("{first}/launch.json")), record);
    }
    let give_up = giving_up(&try_launch(&workdir, " --state 0 --policy policy"));
    try_launch(&workdir, &format!(" --state 0 --policy policy{give_up}")).ok();
    assert_fails(&try_launch(&workdir, " --state 0"), 1, "its owner is");
}

fn a_machine_with_an_id_block_runs_the_firmware_that_it_names(_: &mut ()) {
    let workdir = host();
    workdir.ok("measure --id-block 1.id --key key --guest-svn 1");
    assert_launches(
        &workdir,
        " --write-igvm 1.igvm --id-block 1.id",
        "first.igvm",
    );
    put_in_place(&workdir, "next.igvm");
    assert_launches(&workdir, " --write-igvm out --id-block 1.id", "first.igvm");
    workdir.ok("measure --id-block 2.id --key key --guest-svn 2");
    assert_launches(&workdir, " --write-igvm out --id-block 2.id", "next.igvm");
    // The same keys, from an ID block that is inside the file.
    assert_launches(&workdir, " --igvm 1.igvm", "first.igvm");
}

fn a_refused_launch_binds_nothing_and_a_damaged_record_is_kept(_: &mut ()) {
    let workdir = host();
    assert_fails(
        &try_launch(&workdir, " --policy policy --epc 2G"),
        1,
        "--memory",
    );
    try_launch(&workdir, "").ok();
    let name = "disk.nestedsgx/launch.json";
    let record = workdir.text(name);
    for (content, cause) in [
        (record[..50].into(), "it is damaged"),
        (
            record.replace("\"version\": 1", "\"version\": 2"),
            "its version",
        ),
    ] {
        workdir.write(name, &content);
        assert_fails(&try_launch(&workdir, ""), 1, cause);
        assert_eq!(workdir.text(name), content);
    }
    workdir.write(name, format!("\u{feff}{}", record.replace('\n', "\r\n")));
    try_launch(&workdir, "").ok();
    fs::remove_file(workdir.0.path().join(name)).unwrap();
    assert_fails(&try_launch(&workdir, ""), 1, "it is missing");
}

fn installing_keeps_each_firmware_and_a_machine_without_a_record_gets_the_replaced_one(_: &mut ()) {
    let workdir = host();
    let library = workdir.0.path().join(LIBRARY);
    let kept = || {
        let files = fs::read_dir(library.with_file_name("nestedsgx-firmware")).unwrap();
        let files = files.map(|file| fs::read(file.unwrap().path()).unwrap());
        files.collect::<Vec<_>>()
    };
    // As 21e5c3b left it.
    put_in_place(&workdir, "next.igvm");
    fs::remove_file(library.join("keep-firmware.sh")).unwrap();
    make(&workdir, "install");
    make(&workdir, "install");

    let give_up = giving_up(&try_launch(&workdir, ""));
    assert_launches(&workdir, "", "next.igvm");
    assert_launches(&workdir, &format!(" --state new{give_up}"), "first.igvm");

    // `run` names its guess before it refuses the size.
    fs::create_dir(workdir.0.path().join("old")).unwrap();
    workdir.write("old/version", "nestedsgx-state 1");
    workdir.write("old/chip", [7; 32]);
    workdir.write("old/cpusvn", "0".repeat(32));
    let notice = workdir
        .run("run --state old --epc 2G --memory 1G -- true")
        .stderr;
    assert!(
        notice.contains(measurement(&workdir, "next.igvm").as_str().unwrap()),
        "{notice}"
    );

    put_in_place(&workdir, "policy");
    make(&workdir, "uninstall");
    assert!(!library.exists());
    for name in ["first.igvm", "next.igvm", "policy"] {
        assert!(kept().contains(&workdir.read(name)), "{name}");
    }
}

fn a_machine_that_sealed_before_it_had_a_record_needs_its_firmware(_: &mut ()) {
    let workdir = host();
    put_in_place(&workdir, "next.igvm");
    let options = format!(" --cpusvn {}", "0".repeat(32));
    assert_fails(&try_launch(&workdir, &options), 1, "measurement 39ea76e6");
    assert_launches(
        &workdir,
        &format!("{options} --igvm first.igvm"),
        "first.igvm",
    );
    assert_launches(&workdir, &options, "first.igvm");
}
