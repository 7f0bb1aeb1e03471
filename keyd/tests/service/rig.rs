//! A folder with a token and its keys and certificates, and a service that runs there.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nestedsgx_attest_core::policy::PublicKey;
use nestedsgx_keyd::enrolment;
use nestedsgx_keyd::protocol::{Client, Granted, Hex, Request, Status};
use nestedsgx_net::Credentials;
use p384::pkcs8::{DecodePublicKey, EncodePrivateKey, EncodePublicKey, LineEnding};
use serde_json::Value;
use tempfile::TempDir;

use crate::machine::{FIRMWARE, Machine, Session, Stored, owner};

pub const SOFTHSM: &str = "/usr/lib/softhsm/libsofthsm2.so";
pub const PIN: &str = "user-pin-3141";
pub const SO_PIN: &str = "so-pin-2718";
pub const TOKEN: &str = "--module ./token.so --token keys --pin-file pin";
pub const INIT: &str = "keyd init --owner owner.pem --officer officer.pem -o keyd.pub --log log";
const EVERYTHING: &str = r#""export", "import", "backup", "escrow""#;

const CERTIFICATES: &str = "set -e
    new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-384 -noenc'
    leaf='-addext basicConstraints=CA:false'
    $new -subj /CN=ca -keyout ca.key -out ca.crt
    $new -subj /CN=agent -keyout agent.key -out agent.crt -CA ca.crt -CAkey ca.key $leaf
    $new -subj /CN=keyd -keyout keyd.key -out keyd.crt -CA ca.crt -CAkey ca.key $leaf \
        -addext extendedKeyUsage=serverAuth -addext subjectAltName=IP:127.0.0.1
    $new -subj /CN=officer -keyout officer.pem -out officer.crt $leaf
    cat ca.crt officer.crt >clients.crt";

/// What `make test` has built.
fn built(path: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../build")
        .join(path);
    assert!(
        path.exists(),
        "run `make test`, which builds {}",
        path.display()
    );
    path
}

pub struct Rig {
    folder: TempDir,
    environment: Vec<(&'static str, &'static str)>,
    service: Option<Child>,
    pub address: String,
}

impl Rig {
    /// With a blank token.
    pub fn blank() -> Self {
        Self::on("unsteady_token.so", &[])
    }

    /// With a blank token behind one of the tests' modules, which gets these variables.
    pub fn on(module: &str, environment: &[(&'static str, &'static str)]) -> Self {
        let rig = Self {
            folder: TempDir::new().unwrap(),
            environment: environment.into(),
            service: None,
            address: String::new(),
        };
        let mut script = Command::new("sh");
        let made = script.args(["-c", CERTIFICATES]).current_dir(&rig.folder);
        assert!(made.output().unwrap().status.success());
        fs::create_dir(rig.path("tokens")).unwrap();
        std::os::unix::fs::symlink(built(&format!("keyd/{module}")), rig.path("token.so")).unwrap();
        rig.write(
            "softhsm2.conf",
            format!("directories.tokendir = {}\n", rig.path("tokens").display()),
        );
        rig.write("pin", format!("{PIN}\n"));
        rig.write("so-pin", SO_PIN);
        rig.write("owner.pem", owner().to_pkcs8_pem(LineEnding::LF).unwrap());
        rig
    }

    /// A running service with a policy, and machines that are enrolled as a, b and so on.
    pub fn with_machines<const N: usize>() -> (Self, [Machine; N]) {
        let mut rig = Self::blank();
        let machines = rig.set_up();
        (rig, machines)
    }

    /// Takes a blank token to what [`Self::with_machines`] gives.
    pub fn set_up<const N: usize>(&mut self) -> [Machine; N] {
        self.run(&format!("{INIT} {TOKEN} --so-pin-file so-pin"))
            .unwrap();
        let machines = std::array::from_fn(|_| Machine::new());
        self.start_new_log(&machines.each_ref());
        machines
    }

    fn start_new_log(&mut self, machines: &[&Machine]) {
        self.start().unwrap();
        self.give_policy(1, EVERYTHING).unwrap();
        for (name, machine) in ('a'..).zip(machines) {
            self.enrol(&name.to_string(), machine).unwrap();
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn remove(&self, name: &str) {
        fs::remove_file(self.path(name)).unwrap();
    }

    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(built("bin/nestedsgx"));
        command
            .args(words.split(' '))
            .current_dir(&self.folder)
            .stdin(Stdio::null());
        command.env("SOFTHSM2_CONF", self.path("softhsm2.conf"));
        command
            .envs(self.environment.iter().copied())
            .env("TOKEN_MODULE", SOFTHSM)
            .env("TOKEN_FAULTS", self.folder.path());
        command
    }

    /// Gives what `nestedsgx WORDS` prints, as an error if its status is 1.
    pub fn run(&self, words: &str) -> Result<String, String> {
        let output = self.command(words).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(!text.contains(PIN) && !text.contains(SO_PIN), "{text}");
        match output.status.code() {
            Some(0) => Ok(text),
            Some(1) => Err(text),
            _ => panic!("{words}: {}: {text}", output.status),
        }
    }

    /// A `keyd` command of the officer's.
    pub fn order(&self, words: &str) -> Result<String, String> {
        self.run(&format!(
            "keyd {words} --key-service {} --ca ca.crt",
            self.address
        ))
    }

    /// Leaves a signed policy in `policy.bin`.
    pub fn sign_policy(&self, number: u64, allow: &str, service: &str, owner: &str) {
        let firmware = Hex::of(FIRMWARE);
        self.write(
            "policy.toml",
            format!(
                "number = {number}\nallow = [{allow}]\nmeasurements = ['{firmware}']\n\
             key-service = '{service}'\n[[platform]]\nproduct = 'Simulated'\n"
            ),
        );
        self.run(&format!(
            "policy sign policy.toml --key {owner} -o policy.bin"
        ))
        .unwrap();
    }

    pub fn give_policy(&self, number: u64, allow: &str) -> Result<String, String> {
        self.sign_policy(number, allow, "keyd.pub", "owner.pem");
        self.order("policy policy.bin")
    }

    pub fn enrol(&self, name: &str, machine: &Machine) -> Result<String, String> {
        self.write(
            "enrolment",
            enrolment::write(machine.attested_enrolment()).unwrap(),
        );
        self.order(&format!("enrol {name} enrolment"))
    }

    /// Starts a service on the log with this name, and gives it and its address, or why it ended.
    pub fn launch(&self, log: &str) -> Result<(Child, String), String> {
        let said = format!("{log}.stderr");
        let tls = "--cert keyd.crt --key keyd.key --ca clients.crt";
        let mut command = self.command(&format!(
            "keyd serve --listen 127.0.0.1:0 --log {log} {tls} {TOKEN}"
        ));
        let mut child = (command
            .stderr(File::create(self.path(&said)).unwrap())
            .spawn())
        .unwrap();
        let began = Instant::now();
        while child.try_wait().unwrap().is_none() && began.elapsed().as_secs() < 120 {
            let text = self.read(&said);
            let rest = text.split_once("listening on ").map(|(_, rest)| rest);
            if let Some((address, _)) = rest.and_then(|rest| rest.split_once('\n')) {
                return Ok((child, address.into()));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        let _ = child.kill();
        child.wait().unwrap();
        Err(self.read(&said))
    }

    pub fn start(&mut self) -> Result<(), String> {
        let (child, address) = self.launch("log")?;
        (self.service, self.address) = (Some(child), address);
        Ok(())
    }

    /// With SIGKILL.
    pub fn kill(&mut self) {
        if let Some(mut child) = self.service.take() {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }

    pub fn kill_and_start(&mut self) {
        self.kill();
        self.start().unwrap();
    }

    pub fn await_end(&mut self) -> ExitStatus {
        self.service.take().unwrap().wait().unwrap()
    }

    /// With the certificate and the key that have this name.
    pub fn client_as(&self, name: &str) -> Client {
        let credentials = Credentials {
            certificate: self.path(&format!("{name}.crt")),
            key: self.path(&format!("{name}.key")),
            authority: self.path("ca.crt"),
        };
        nestedsgx_keyd::protocol::Client::new(&self.address, &credentials).unwrap()
    }

    pub fn client(&self) -> Client {
        self.client_as("agent")
    }

    pub fn service_key(&self) -> PublicKey {
        let key = p384::PublicKey::from_public_key_pem(&self.read("keyd.pub")).unwrap();
        key.to_public_key_der()
            .unwrap()
            .as_bytes()
            .try_into()
            .unwrap()
    }

    /// Asks once.
    pub fn grants(&self, sessions: &[Session]) -> Result<Granted, String> {
        let requests = sessions.iter().map(|one| one.evidence.clone()).collect();
        let made_under = sessions.first().and_then(|one| one.made_under.clone());
        let answer = (self.client()).ask(&Request::Share(requests, made_under));
        answer.map_err(|error| format!("{error:#}"))
    }

    /// The share that each of the sessions finds in its grant.
    pub fn share(&self, sessions: &[Session]) -> Result<[u8; 32], String> {
        let (granted, service) = (self.grants(sessions)?, self.service_key());
        let opened = sessions.iter().zip(&granted.grants);
        let shares: Vec<_> = opened
            .map(|(one, grant)| one.open(grant, &service).unwrap())
            .collect();
        assert_eq!(shares, vec![shares[0]; sessions.len()]);
        Ok(shares[0])
    }

    pub fn share_for(&self, session: &Session) -> Result<[u8; 32], String> {
        self.share(std::slice::from_ref(session))
    }

    /// The hash of the log's first record.
    pub fn log(&self) -> Hex {
        self.client().ask::<Status>(&Request::Status).unwrap().log
    }

    /// Makes a backup or an escrow with `session`.
    pub fn store(&self, session: &Session) -> Stored {
        let granted = self.grants(std::slice::from_ref(session)).unwrap();
        let stored = Stored {
            hello: session.hello(),
            share: session
                .open(&granted.grants[0], &self.service_key())
                .unwrap(),
            log: Some(granted.log),
        };
        assert_eq!(stored.key(), granted.key.to_string());
        stored
    }

    /// Loses the log, and starts the service on a new one with these machines as a, b and so on.
    pub fn lose_log(&mut self, machines: &[&Machine]) {
        self.kill();
        self.remove("log");
        self.run(&format!("{INIT} {TOKEN} --after-loss")).unwrap();
        self.start_new_log(machines);
    }

    /// Gives what OpenSC's tool prints, logged in to the token.
    pub fn pkcs11_tool(&self, words: &[&str]) -> String {
        let mut tool = Command::new("pkcs11-tool");
        tool.args(["--module", SOFTHSM, "--token-label", "keys", "--login"])
            .args(["--pin", "env:PIN"])
            .args(words)
            .current_dir(&self.folder);
        tool.env("PIN", PIN)
            .env("SOFTHSM2_CONF", self.path("softhsm2.conf"));
        let output = tool.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// The records' events, once the log has verified against the token.
    pub fn events(&self) -> Vec<Value> {
        let report = self.run(&format!("audit log --json {TOKEN}")).unwrap();
        let report: Value = serde_json::from_str(&report).unwrap();
        assert!(report["verified"] == true && report["end_checked"] == true);
        let records = report["records"].as_array().unwrap();
        records
            .iter()
            .map(|record| record["event"].clone())
            .collect()
    }

    pub fn count(&self, kind: &str) -> usize {
        self.events()
            .iter()
            .filter(|event| event["kind"] == kind)
            .count()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.kill();
    }
}
