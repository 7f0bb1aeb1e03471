//! A program's IDs, its System V objects, its other timers and the files that it takes along.

use nestedsgx_rig::{Report, Side, cases};
use serde_json::Value;

use super::{Case, PID, Site, tell};

pub const CASES: &[Case] =
    &cases![ids_semaphores_timers_and_files_come_through_a_move_and_a_backup];

pub const SLOW_CASES: &[Case] = &cases![
    another_user_in_namespaces_of_its_own_moves_and_is_backed_up,
    a_check_names_what_the_destination_lacks,
    a_terminal_shows_progress,
];

/// Asserts that the service has all that it was given, and adds one to each count.
fn has_all(side: &Side, count: i64) {
    assert_eq!(tell(side, "pidfds-work"), 1);
    assert_eq!(tell(side, "pid"), i64::from(PID));
    for question in ["count", "sysv-next", "semaphore-next"] {
        assert_eq!(tell(side, question), count, "{question}");
    }
    assert_eq!(tell(side, "signals"), 1, "a timer has stopped");
    assert_eq!(tell(side, "get"), count - 1);
    assert_eq!(tell(side, &format!("put {count}")), 0);
    assert_eq!(side.sh("cat /srv/data/closed").ok(), "ours");
}

fn ids_semaphores_timers_and_files_come_through_a_move_and_a_backup(site: &mut Site) {
    let [a, b] = &site.pair.sides;
    a.sh("mkdir /srv/data; echo ours >/srv/data/closed").ok();
    let commands = [
        "sysv",
        "semaphore",
        "alarms",
        "pidfds",
        "open /srv/data/db",
        "put 1",
        "flock",
    ];
    site.start(0, "sh -c 'exec \"$0\" \"$@\" >>/srv/output'", &commands);
    assert_eq!(tell(a, "log first"), 1);
    b.sh("mkdir /srv/data; echo theirs >/srv/data/closed").ok();
    b.start_daemon(PID, "sleep 600", "/dev/null");

    let pid = site
        .migrate(0, "--carry /srv/data --json")
        .json::<Report>()
        .pid;
    assert_ne!(pid, PID);
    has_all(b, 2);
    assert_eq!(
        b.sh("cat /srv/output /srv/.data.replaced/closed | xargs")
            .ok(),
        "stdout-first theirs"
    );
    assert_eq!(
        a.sh("tail -n +2 /proc/sysvipc/shm; ls /dev/shm").ok(),
        "sem.service"
    );

    site.back_up_process(1, pid, "--carry /srv/data").ok();
    assert_eq!(tell(b, "put 99"), 0);
    b.kill_daemon(pid);
    let restored: Value = site.restore_beside(1, "--json").json();
    has_all(b, 3);

    let back = site.migrate_process(
        1,
        restored["pid"].as_u64().unwrap() as u32,
        "--carry /srv/data --json",
    );
    assert_eq!(back.json::<Report>().pid, PID);
    has_all(a, 4);
    assert_eq!(b.sh(&format!("cat /proc/{PID}/comm")).ok(), "sleep");
    nestedsgx_rig::wait_until("the namespaces end", || {
        !b.sh("pgrep -x nestedsgx-init").succeeded()
    });
    for side in [a, b] {
        side.kill_daemon(PID);
        side.sh("rm -r /srv/data /srv/output /dev/shm/sem.service && ipcrm --all")
            .ok();
    }
}

fn another_user_in_namespaces_of_its_own_moves_and_is_backed_up(site: &mut Site) {
    for side in &site.pair.sides {
        side.sh("chmod 666 /dev/sgx_enclave").ok();
    }
    let user = "setpriv --reuid 1234 --regid 1234 --groups 5,6 --no-new-privs \
                --inh-caps +dac_override --ambient-caps +dac_override";
    let side = site.start(
        0,
        &format!("unshare --uts --ipc --cgroup {user}"),
        &["sysv"],
    );
    let identity = format!(
        "nsenter --uts --target {PID} hostname; grep -E '^(.id|Groups|Cap|NoNew)' /proc/{PID}/status"
    );
    side.sh(&format!("nsenter --uts --target {PID} hostname own"))
        .ok();
    let before = side.sh(&identity).ok();
    site.back_up(0, "").ok();
    site.restore(0, "").ok();
    site.migrate(0, "").ok();
    let there = &site.pair.sides[1];
    assert_eq!((tell(there, "count"), tell(there, "sysv-next")), (2, 2));
    assert_eq!(there.sh(&identity).ok(), before);
}

fn a_check_names_what_the_destination_lacks(site: &mut Site) {
    let [a, b] = &site.pair.sides;
    a.sh("mkdir /srv/only-here; echo 1 >/srv/both").ok();
    b.sh("echo 1 >/srv/both").ok();
    for (command, cause) in [
        ("watch /srv/only-here", "the program needs /srv/only-here"),
        (
            "serve /srv/only-here/socket",
            "the program needs /srv/only-here",
        ),
        ("open /srv/only-here/db", "give --carry"),
        ("read /proc/1/stat", "of a process that would stay behind"),
        ("queue", "POSIX message queue"),
        ("child", "has another uts namespace"),
    ] {
        site.start(0, "", &[command]);
        site.migrate(0, "--check").fails(1, cause);
    }
    site.start(0, "", &["open /srv/both", "flock"]);
    b.start_daemon(PID, "flock --no-fork /srv/both sleep 600", "/dev/null");
    site.migrate(0, "--check").fails(1, "so has a program here");
    site.migrate(0, "--check --carry /srv")
        .fails(1, "mount point");
}

fn a_terminal_shows_progress(site: &mut Site) {
    let side = site.start(0, "", &["fill 12"]);
    let backup = format!(
        "nestedsgx backup {PID} -o /srv/shown --key-service {}",
        site.keys.address()
    );
    for command in [backup, site.migrate_command(0, PID)] {
        let shown = side.sh(&format!("TERM=xterm script -qec '{command}' /dev/null"));
        assert!(shown.succeeded() && shown.says("MiB of 1"), "{shown}");
    }
    side.sh("rm /srv/shown").ok();
}
