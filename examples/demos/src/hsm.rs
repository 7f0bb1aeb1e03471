//! From a blank token to an audited migration, and a restore after the loss of a machine.

use crate::shown;
use nestedsgx_rig::{Counter, Credentials, KeyService, Machine, Pair, say};
use std::fs;

const PID: u32 = 20000;
/// The status of a command that was refused.
const REFUSED: i32 = 1;

/// The key service, the machines A and B, and the counting enclave on one of them.
struct Demo<'a> {
    service: KeyService,
    a: &'a Machine,
    b: &'a Machine,
    counter: Counter,
}

fn heading(text: &str) {
    say(format!("\n{text}"));
}

impl Demo<'_> {
    #[track_caller]
    fn count(&self, machine: &Machine, expected: i64) {
        let count = self.counter.tell(machine, "next");
        say(format!("The enclave counts: {count}"));
        assert_eq!(count, expected);
    }

    /// Runs a command that needs the service in A or B, and shows what it prints.
    #[track_caller]
    fn on(&self, name: &str, arguments: &str) -> nestedsgx_rig::Output {
        let machine = if name == "A" { self.a } else { self.b };
        let arguments = format!("{arguments} --key-service {}", self.service.address());
        shown(self.service.in_guest(name, machine, &arguments))
    }

    fn migrate(&self, to: &str) {
        let migrate = format!("migrate {PID} --to {to} --close-tcp");
        heading("B attests, but the officer has enrolled only A:");
        say(self.service.enrol("A", self.a));
        self.on("A", &migrate).fails(REFUSED, "enrolled");
        heading("With both enrolled, the enclave moves:");
        say(self.service.enrol("B", self.b));
        self.on("A", &migrate).ok();
        self.count(self.b, 2);
    }

    fn back_up(&self) {
        heading("A backup, and an escrow of the sealing keys alone, while it runs on:");
        for output in [
            "--output counter.backup",
            "--escrow --output counter.escrow",
        ] {
            self.on("B", &format!("backup {PID} {output}")).ok();
        }
        self.count(self.b, 3);
    }

    fn restore(&mut self) {
        heading(
            "B is lost, and the service is killed and started again. \
             A restore on A needs the officer:",
        );
        self.b.host_process().kill_group();
        self.service.kill();
        self.service.start();
        let restore = "restore counter.backup";
        self.on("A", restore).fails(REFUSED, "release");
        self.service.release("counter.backup", "A");
        self.on("A", restore).ok();
        self.count(self.a, 3);

        heading("That number has come twice, so the enclave's quotes say that it was restored:");
        let quote = format!("quote {}", self.service.path("quote").display());
        assert_eq!(self.counter.tell(self.a, &quote), 0);
        let verdict = self.service.verify("quote", "--allow-restored").ok();
        let mut lines = verdict.lines();
        let restored = lines.find(|line| line.to_lowercase().contains("restored"));
        say(restored.expect("the quote does not say so"));
        shown(self.service.officer("revoke B")).ok();
    }

    fn audit(&self) {
        heading("All of it is in the log:");
        shown(self.service.audit("audit.log")).ok();
        heading(
            "Without its last record, the log no longer reaches the head that the token holds:",
        );
        let log = fs::read_to_string(self.service.path("audit.log")).unwrap();
        let (cut, _) = log.trim_end().rsplit_once('\n').unwrap();
        fs::write(self.service.path("cut.log"), format!("{cut}\n")).unwrap();
        let audit = self.service.audit("cut.log");
        assert!(!audit.succeeded(), "{audit}");
        let printed = audit.stdout + &audit.stderr;
        say(printed.lines().last().unwrap_or_default());
    }
}

/// Migrates, backs up and restores the enclave of `examples/hsm`, with keys from SoftHSM.
pub fn hsm() {
    heading("Setting up a key service on a blank SoftHSM2 token:");
    let credentials = Credentials::default();
    let service = KeyService::set_up_showing(&credentials, |line| say(format!("  {line}")));
    heading("Booting two simulated machines, A and B, and starting an enclave on A...");
    let launch = service.connect(Machine::launch().args(["--memory=512M", "--epc=16M"]));
    let pair = Pair::boot_with(credentials, [launch.clone(), launch]);
    let [a, b] = &pair.sides;
    let mut demo = Demo {
        service,
        a,
        b,
        counter: Counter::start(a, PID, "counter"),
    };
    demo.count(a, 1);
    demo.migrate(&b.agent_address());
    demo.back_up();
    demo.restore();
    demo.audit();
}
