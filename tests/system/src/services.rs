//! What an ordinary service holds comes through a migration and a backup, or is refused by name.

mod holdings;
mod room;

use nestedsgx_rig::{
    Cases, Credentials, KeyService, Machine, Output, Pair, Report, Side, Suite, built, cases,
    quote, wait_until,
};

const PID: u32 = 20000;
const NAMES: [&str; 2] = ["a", "b"];
const BACKUP: &str = "service.backup";

/// A named case, as `cases!` lists them.
type Case = (&'static str, fn(&mut Site));

/// Two machines with a key service, each of which runs systemd's journal.
struct Site {
    pair: Pair,
    keys: KeyService,
}

impl Site {
    fn boot() -> Self {
        let credentials = Credentials::default();
        let keys = KeyService::set_up(&credentials);
        let launch = keys.connect(Machine::launch());
        let pair = Pair::boot_with(credentials, [launch.clone(), launch]);
        for (side, name) in pair.sides.iter().zip(NAMES) {
            keys.enrol(name, side);
            side.sh("set -e; mkdir -p /run/systemd/journal; ln -s /run/systemd/journal/dev-log /dev/log
                     tr -d - </proc/sys/kernel/random/uuid >/run/machine-id
                     touch /etc/machine-id; mount --bind /run/machine-id /etc/machine-id
                     mount --mkdir -t tmpfs tmpfs /var/log/journal; mount --mkdir -t tmpfs tmpfs /srv")
                .ok();
            side.start_daemon(900, "/lib/systemd/systemd-journald", "/dev/null");
        }
        Self { pair, keys }
    }

    /// Starts the service on a side, in the place of any other, and gives it these commands.
    fn start(&self, on: usize, wrapper: &str, commands: &[&str]) -> &Side {
        self.pair
            .sides
            .iter()
            .for_each(|side| side.kill_daemon(PID));
        let side = &self.pair.sides[on];
        let [program, enclave] = ["service.app", "probe.enclave"]
            .map(|name| quote(built(&format!("tests/services/{name}"))));
        let first = side.start_server(PID, &format!("{wrapper} {program} {enclave}"), "count");
        assert_eq!(first, "1");
        for command in commands {
            assert_ne!(tell(side, command), -1, "{command}");
        }
        // Later processes must not take the service's IDs on either machine.
        side.sh("echo 1000 >/proc/sys/kernel/ns_last_pid").ok();
        side
    }

    fn migrate_command(&self, from: usize, pid: u32) -> String {
        let (to, keys) = (
            self.pair.sides[1 - from].agent_address(),
            self.keys.address(),
        );
        format!("nestedsgx migrate {pid} --to {to} --key-service {keys} --close-tcp --streams 1")
    }

    fn migrate(&self, from: usize, options: &str) -> Output {
        self.migrate_process(from, PID, options)
    }

    fn migrate_process(&self, from: usize, pid: u32, options: &str) -> Output {
        self.pair.sides[from].sh(&format!("{} {options}", self.migrate_command(from, pid)))
    }

    fn with_keys(&self, on: usize, arguments: &str) -> Output {
        let arguments = format!("{arguments} --key-service {}", self.keys.address());
        (self.keys).in_guest(NAMES[on], &self.pair.sides[on], &arguments)
    }

    fn back_up(&self, on: usize, options: &str) -> Output {
        self.back_up_process(on, PID, options)
    }

    fn back_up_process(&self, on: usize, pid: u32, options: &str) -> Output {
        self.pair.sides[on]
            .sh(&format!("rm -f {}", quote(self.keys.path(BACKUP))))
            .ok();
        self.with_keys(on, &format!("backup {pid} --output {BACKUP} {options}"))
    }

    /// Ends the service, and restores its backup.
    fn restore(&self, on: usize, options: &str) -> Output {
        self.pair.sides[on].kill_daemon(PID);
        self.restore_beside(on, options)
    }

    fn restore_beside(&self, on: usize, options: &str) -> Output {
        self.keys.release(BACKUP, NAMES[on]);
        self.with_keys(on, &format!("restore {BACKUP} {options}"))
    }

    /// Asserts that `--check` and `backup` both refuse the service on side 0, which runs on.
    fn is_refused(&self, cause: &str) {
        self.migrate(0, "--check").fails(1, cause);
        self.back_up(0, "").fails(1, cause);
        assert_eq!(tell(&self.pair.sides[0], "count"), 2);
    }
}

#[track_caller]
fn tell(side: &Side, line: &str) -> i64 {
    side.ask(line).expect("no answer").parse().unwrap()
}

fn start_with_everything(site: &Site) {
    for side in &site.pair.sides {
        side.sh("rm -rf /srv/watched; mkdir /srv/watched").ok();
        wait_until("the journal listens", || {
            side.sh("test -S /dev/log -a -S /run/systemd/journal/stdout")
                .succeeded()
        });
    }
    let commands = ["fill 12", "timer", "log first", "watch /srv/watched"];
    site.start(0, "systemd-cat -t service.app", &commands);
}

fn has_everything(side: &Side, count: i64, mark: &str) {
    assert_eq!(tell(side, "count"), count);
    assert_eq!(tell(side, "wrong-pages"), 0);
    assert_eq!(tell(side, "ticks"), 1, "the timer has stopped");
    side.sh(&format!("touch /srv/watched/{mark}")).ok();
    assert_eq!(tell(side, "events"), 1);
    assert_eq!(tell(side, &format!("log {mark}")), 1);
    wait_until("both lines are in this machine's journal", || {
        let journal = side.sh("journalctl --identifier service.app --output cat");
        ["syslog", "stdout"]
            .iter()
            .all(|way| journal.says(&format!("{way}-{mark}")))
    });
}

fn memory_timers_loggers_and_watches_move_there_and_back(site: &mut Site) {
    start_with_everything(site);
    let report: Report = site.migrate(0, "--json").json();
    assert!(
        report.bytes_sent > 12 << 20 && report.pause_bytes < 1 << 20,
        "{report:?}"
    );
    assert_eq!(report.demands, 0);
    has_everything(&site.pair.sides[1], 2, "there");

    let back = site.migrate(1, "--mode stop-copy --json >/dev/full");
    assert!(back.succeeded() && back.says("cannot be printed"), "{back}");
    has_everything(&site.pair.sides[0], 3, "back");
}

fn memory_timers_loggers_and_watches_come_back_from_a_backup(site: &mut Site) {
    start_with_everything(site);
    site.back_up(0, ">/dev/full").ok();
    has_everything(&site.pair.sides[0], 2, "saved");
    site.restore(0, ">/dev/full").ok();
    has_everything(&site.pair.sides[0], 2, "restored");
}

fn pidfds_of_children_move_and_are_backed_up(site: &mut Site) {
    site.start(0, "", &["pidfds"]);
    site.back_up(0, "").ok();
    site.restore(0, "").ok();
    site.migrate(0, "").ok();
    assert_eq!(tell(&site.pair.sides[1], "pidfds-work"), 1);
}

fn memory_in_a_deleted_file_moves_and_is_backed_up(site: &mut Site) {
    let side = site.start(0, "", &["deleted 2", "put 42"]);
    site.back_up(0, "").ok();
    site.restore(0, "").ok();
    assert_eq!(tell(side, "get"), 42);
    site.migrate(0, "").ok();
    assert_eq!(tell(&site.pair.sides[1], "get"), 42);
}

fn an_enclave_that_reads_the_kernels_clock_page_runs_on(site: &mut Site) {
    let uptime = |side: &Side| side.sh("cut -d . -f 1 /proc/uptime").json::<u64>();
    let younger = usize::from(uptime(&site.pair.sides[0]) > uptime(&site.pair.sides[1]));
    assert_eq!(tell(site.start(younger, "", &[]), "clock"), 1);
    site.back_up(younger, "").ok();
    site.restore(younger, "").ok();
    assert_eq!(tell(&site.pair.sides[younger], "clock"), 1);
    site.migrate(younger, "").ok();
    assert_eq!(tell(&site.pair.sides[1 - younger], "clock"), 1);
}

fn a_file_of_the_same_size_with_other_content_is_refused(site: &mut Site) {
    site.pair.sides[1].sh("head -c 8 /dev/zero >/srv/db").ok();
    let side = site.start(0, "", &["open /srv/db", "put 100"]);
    site.migrate(0, "--check").fails(1, "/srv/db differs");
    site.back_up(0, "").ok();
    assert_eq!(tell(side, "put 7"), 0);
    site.restore(0, "").fails(1, "/srv/db differs");
    site.restore(0, "--allow-changed-files").ok();
    assert_eq!(tell(side, "get"), 7);
}

fn a_log_that_has_grown_since_the_backup_keeps_its_lines(site: &mut Site) {
    let side = site.start(0, "", &["append /srv/log", "put 1"]);
    site.back_up(0, "").ok();
    assert_eq!(tell(side, "put 2"), 0);
    site.restore(0, "").ok();
    assert_eq!(tell(side, "put 3"), 0);
    assert_eq!(
        side.sh("od -An -td8 -w64 /srv/log | xargs; rm /srv/log")
            .ok(),
        "1 2 3"
    );
}

fn a_lock_in_a_shared_folder_is_refused_unless_it_may_be_dropped(site: &mut Site) {
    let open = format!("open {}", site.keys.path("locked").display());
    for lock in ["flock", "lockf"] {
        site.start(0, "", &[&open, "put 5", lock]);
        site.is_refused("locked is locked");
    }
    site.migrate(0, "--drop-locks").ok();
    assert_eq!(tell(&site.pair.sides[1], "get"), 5);
}

fn what_cannot_move_is_named_before_anything_stops(site: &mut Site) {
    for (wrapper, command, cause) in [
        (
            "",
            "connect /run/systemd/journal/stdout",
            "is connected to the server at /run/systemd",
        ),
        ("", "io_uring", "has [io_uring] as descriptor"),
        ("", "pidfd 1", "a pidfd of process 1, which would stay"),
        ("", "thread-pidfd", "has a thread's pidfd"),
        ("", "unnamed /tmp", "with no name in the shared folder /tmp"),
        ("unshare --mount", "timer", "has mounts of its own"),
    ] {
        site.start(0, wrapper, &[command]);
        site.is_refused(cause);
    }
}

fn killing_the_commands_whole_service_after_the_commit_loses_nothing(site: &mut Site) {
    let side = site.start(0, "", &[]);
    let command = site.migrate_command(0, PID);
    side.sh(&format!(
        "job=/sys/fs/cgroup/job; mkdir -p $job
         sh -c \"echo 0 >$job/cgroup.procs; exec nice -n 19 {command} --mode post-copy\" 2>&1 |
             {{ while read -r line && [ \"$line\" != 'nestedsgx: committed' ]; do :; done; echo 1 >$job/cgroup.kill; }}"
    ))
    .ok();
    let unfinished = side.unfinished();
    assert_eq!(unfinished[0].step, "committed");
    side.sh(&format!("nestedsgx migrate --resume {}", unfinished[0].id))
        .ok();
    assert_eq!(tell(&site.pair.sides[1], "count"), 2);
    side.await_end(PID);
}

pub fn suites() -> Vec<Box<dyn Cases>> {
    let suite = Suite::new("services", Site::boot).machines(2).cases(cases![
        memory_timers_loggers_and_watches_move_there_and_back,
        memory_timers_loggers_and_watches_come_back_from_a_backup,
        pidfds_of_children_move_and_are_backed_up,
        memory_in_a_deleted_file_moves_and_is_backed_up,
        an_enclave_that_reads_the_kernels_clock_page_runs_on,
        a_file_of_the_same_size_with_other_content_is_refused,
        a_log_that_has_grown_since_the_backup_keeps_its_lines,
        a_lock_in_a_shared_folder_is_refused_unless_it_may_be_dropped,
        what_cannot_move_is_named_before_anything_stops,
        killing_the_commands_whole_service_after_the_commit_loses_nothing,
    ]);
    let add = |suite: Suite<Site>, &(name, case): &Case| suite.case(name, case);
    let suite = holdings::CASES.iter().chain(room::CASES).fold(suite, add);
    let slow = Suite::new("services::slow", Site::boot).machines(2).slow();
    let slow = (holdings::SLOW_CASES.iter().chain(room::SLOW_CASES)).fold(slow, add);
    vec![suite.boxed(), slow.boxed()]
}
