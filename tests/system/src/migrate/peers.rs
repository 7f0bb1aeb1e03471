//! Destinations of other kinds. The first machine stays up, and the second boots as a case needs it.

use super::firmware::{debug_firmware, next_firmware};
use super::service::{self, QUICK, SMALL, Server, Service, assert_refused};
use nestedsgx_rig::{Cases, Credentials, Launch, Machine, Pair, Run, Suite};
use nestedsgx_rig::{built, cases, folder, quote};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

pub fn suite() -> Box<dyn Cases> {
    let suite = Suite::new("migrate::peers", Peers::boot).machines(2);
    let suite = suite.cases(cases![
        a_destination_without_a_policy_is_refused,
        another_owner_is_refused,
        a_lower_tcb_is_refused,
        other_firmware_is_refused,
        a_debug_guest_is_refused,
        a_machine_that_has_sealed_in_another_fleet_is_refused_until_it_joins,
        an_enclave_under_load_moves_to_and_from_four_vcpus,
        the_fleet_outlives_a_reboot,
        a_host_without_certificates_is_refused_with_the_cure,
        an_unknown_root_is_refused,
        the_operator_supplies_the_certificates,
    ]);
    suite.boxed()
}

/// What the second machine is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Second {
    WithoutPolicy,
    /// One that a single case has asked for.
    Other,
    /// It has four vCPUs, and keeps its chip and its state in [`Peers::files`].
    FourCpus,
    /// That chip after a reboot as a member of the fleet, on a host that attaches no certificates.
    WithoutCertificates,
}

/// The fixture. Between cases, the server is on the first machine.
struct Peers {
    service: Service,
    second: Second,
    policy: PathBuf,
    /// The second machine's `state`, and its chip's certificates in `certs`.
    files: TempDir,
}

impl Peers {
    fn boot() -> Self {
        let credentials = Credentials::default();
        let policy = credentials.default_policy();
        let launches = [
            service::launch().option("--policy", &policy),
            service::launch(),
        ];
        let mut service = Service::new(Pair::boot_with(credentials, launches));
        service.serve(SMALL);
        Self {
            service,
            second: Second::WithoutPolicy,
            policy,
            files: folder(),
        }
    }

    fn credentials(&self) -> &Credentials {
        &self.service.pair.credentials
    }

    /// The options of a machine like the first.
    fn launch(&self) -> Launch {
        service::launch().option("--policy", &self.policy)
    }

    fn file(&self, name: &str) -> PathBuf {
        self.files.path().join(name)
    }

    fn replace(&mut self, second: Second, launch: Launch) {
        self.service.replace_second(launch);
        self.second = second;
    }

    #[track_caller]
    fn refuses(&mut self, destination: Launch, cause: &str) {
        self.replace(Second::Other, destination);
        (self.service).refuses_before_the_pause("", &[cause, "not moved"]);
    }

    /// Boots a new chip with four vCPUs, which is in no fleet.
    fn boot_four_cpus(&mut self) {
        let files = folder();
        let launch = self.launch().option("--state", files.path().join("state"));
        self.replace(Second::FourCpus, launch.option("--cpus", "4"));
        self.files = files;
    }

    fn want_four_cpus(&mut self) {
        if self.second != Second::FourCpus {
            self.boot_four_cpus();
        }
    }

    fn want_no_certificates(&mut self) {
        if self.second == Second::WithoutCertificates {
            return;
        }
        self.want_four_cpus();
        self.service.there().sh(&self.join()).ok();
        save_certificates(self.service.there(), &self.file("certs"));
        let launch = self.launch().option("--state", self.file("state"));
        let launch = launch.option("--sim", "certificates=empty");
        self.replace(Second::WithoutCertificates, launch);
    }

    /// The command with which the second machine joins the first's fleet.
    fn join(&self) -> String {
        let first = self.service.here().agent_address();
        format!("nestedsgx fleet join {first} --allow-key-change")
    }

    /// Starts a server of its own on the second machine, and gives its PID.
    fn start_replica(&self, enclave: &str) -> u32 {
        let (pid, enclave) = (
            self.service.pid + 5000,
            format!("examples/migrate/{enclave}"),
        );
        (self.service.there()).start_key_value(pid, &built(&enclave), "");
        pid
    }

    /// Requires a refusal while the second machine's agent has these certificates.
    #[track_caller]
    fn refuses_certificates(&mut self, certificates: &Path, cause: &str) {
        let option = format!("--certs {}", quote(certificates));
        self.service.there_mut().start_agent(&option);
        self.service.refuses("", &[cause]);
        self.service.there_mut().start_agent("");
    }
}

/// Saves the table that a machine's host attaches, as an operator would have it: a file for each.
fn save_certificates(machine: &Machine, folder: &Path) {
    fs::create_dir(folder).unwrap();
    let table = folder.with_extension("table");
    let request = "/sys/kernel/config/tsm/report/table";
    for command in [
        format!("mkdir {request}"),
        format!("cat {request}/privlevel_floor >{request}/privlevel"),
        format!("head -c 64 /dev/zero >{request}/inblob"),
        format!("cat {request}/auxblob >{}", quote(&table)),
        format!("rmdir {request}"),
    ] {
        machine.sh(&command).ok();
    }
    let table = fs::read(table).unwrap();
    // An entry is a GUID, an offset and a length.
    for (name, entry) in ["vcek", "ask", "ark"].iter().zip(table.chunks(24)) {
        let field = |at: usize| u32::from_le_bytes(entry[at..at + 4].try_into().unwrap()) as usize;
        let certificate = &table[field(16)..][..field(20)];
        fs::write(folder.join(format!("{name}.der")), certificate).unwrap();
    }
}

fn a_destination_without_a_policy_is_refused(peers: &mut Peers) {
    if peers.second != Second::WithoutPolicy {
        peers.replace(Second::WithoutPolicy, service::launch());
    }
    (peers.service).refuses_before_the_pause("", &["no policy", "not moved"]);
}

fn another_owner_is_refused(peers: &mut Peers) {
    let text = Credentials::policy_text(&Credentials::built_firmware());
    let policy = peers.credentials().sign_policy("foreign", "other", &text);
    let launch = service::launch().option("--policy", policy);
    peers.refuses(launch, "another owner");
}

fn a_lower_tcb_is_refused(peers: &mut Peers) {
    let launch = peers.launch().option("--sim", "tcb=4.0.23.219");
    peers.refuses(launch, "lower than the policy's min-tcb");
}

fn other_firmware_is_refused(peers: &mut Peers) {
    let launch = (peers.launch()).option("--igvm", next_firmware(peers.credentials()));
    peers.refuses(launch, "does not name the peer's firmware");
}

fn a_debug_guest_is_refused(peers: &mut Peers) {
    let launch = (peers.launch()).option("--igvm", debug_firmware(peers.credentials()));
    peers.refuses(launch, "with debugging");
}

fn a_machine_that_has_sealed_in_another_fleet_is_refused_until_it_joins(peers: &mut Peers) {
    peers.boot_four_cpus();
    let replica = peers.start_replica("small.enclave");
    let (service, second) = (&peers.service, peers.service.there());
    let own = second.ask("KEY").unwrap();
    assert_ne!(service.ask("KEY"), own);
    service.refuses_before_the_pause("--close-tcp", &["another fleet", "--allow-key-change"]);
    assert_eq!(second.ask("KEY").unwrap(), own);
    assert_refused(&second.sh(&peers.join()), &["stop them first"]);
    second.kill_daemon(replica);
    second.sh(&peers.join()).ok();
    service.migrate(&service.to_there("--check")).ok();
}

fn an_enclave_under_load_moves_to_and_from_four_vcpus(peers: &mut Peers) {
    peers.want_four_cpus();
    peers.service.restart(Server("medium.enclave", "--watch"));
    peers.service.under_load(|service| {
        service.moves("--mode post-copy");
        service.moves("--mode hybrid --max-rounds 1");
    });
    peers.service.restart(SMALL);
}

fn the_fleet_outlives_a_reboot(peers: &mut Peers) {
    let key = peers.service.ask("KEY");
    peers.want_no_certificates();
    // The enclave that asks is another build of the same signer, and stores no CPUSVN.
    let replica = peers.start_replica("medium.enclave");
    assert_eq!(peers.service.there().ask("KEY"), Some(key));
    peers.service.there().kill_daemon(replica);
}

fn a_host_without_certificates_is_refused_with_the_cure(peers: &mut Peers) {
    peers.want_no_certificates();
    let causes = ["destination refuses", "lacks its VCEK", "--certs"];
    peers.service.refuses("", &causes);
    let files = folder();
    let others = files.path().join("certs");
    save_certificates(peers.service.here(), &others);
    peers.refuses_certificates(&others, "not for this chip");
}

fn an_unknown_root_is_refused(peers: &mut Peers) {
    peers.want_no_certificates();
    let chain = ["certs/vcek.der", "certs/ask.der"].map(|it| fs::read(peers.file(it)).unwrap());
    let rootless = peers.file("rootless");
    fs::write(&rootless, chain.concat()).unwrap();
    peers.refuses_certificates(&rootless, "no platform under the peer's root");
}

fn the_operator_supplies_the_certificates(peers: &mut Peers) {
    peers.want_no_certificates();
    let (own, files) = (peers.file("certs"), folder());
    let service = &mut peers.service;

    // As a destination it has a fleet's folder of DER, with another chip's certificate too.
    let others = files.path().join("others");
    save_certificates(service.here(), &others);
    let (from, another) = (quote(&own), quote(others.join("vcek.der")));
    let certs = "/etc/nestedsgx/certs";
    service.there().sh(&format!("cp -r {from} {certs}")).ok();
    (service
        .there()
        .sh(&format!("cp {another} {certs}/another.der")))
    .ok();
    service.moves(QUICK);

    // As a source it has one PEM file, saved on Windows.
    service.here().sh(&format!("rm -r {certs}")).ok();
    service.refuses("", &["lacks its VCEK"]);
    let pem = ["ark.der", "vcek.der", "ask.der"].map(|name| {
        let mut openssl = Command::new("openssl");
        openssl.args(["x509", "-inform", "DER", "-in"]);
        openssl.arg(own.join(name)).run().ok() + "\n"
    });
    let chain = files.path().join("chain.pem");
    fs::write(
        &chain,
        format!("\u{feff}{}", pem.concat().replace('\n', "\r\n")),
    )
    .unwrap();
    service.moves(&format!("{QUICK} --certs {}", quote(chain)));
}
