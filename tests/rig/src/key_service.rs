//! A key service on this host, on a SoftHSM token, set up as in `docs/guides/key-service.md`.

use crate::pair::owner_of;
use crate::{Credentials, Launch, Machine, Output, Process, Run, Status};
use crate::{free_port, nestedsgx, note, quote, wait_until};
use serde::Deserialize;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// `nestedsgx keyd`, with its owner, officer and auditor. Their files are beside the
/// [`Credentials`] that it was set up with, which is also where each command runs.
pub struct KeyService {
    folder: PathBuf,
    port: u16,
    process: Option<Process>,
    show: fn(&str),
}

impl KeyService {
    /// The PKCS#11 module of the token.
    pub const SOFTHSM: &str = "/usr/lib/softhsm/libsofthsm2.so";
    const TOKEN: &str = "--token nestedsgx --pin-file pin";

    /// Goes from a blank token to a running service that has the owner's `keyd.policy`.
    #[track_caller]
    pub fn set_up(credentials: &Credentials) -> Self {
        Self::set_up_showing(credentials, |_| ())
    }

    /// As [`Self::set_up`]. `show` gets each `nestedsgx` command from now on, with who types it.
    #[track_caller]
    pub fn set_up_showing(credentials: &Credentials, show: fn(&str)) -> Self {
        let mut service = Self {
            folder: credentials.path(""),
            port: free_port(),
            process: None,
            show,
        };
        credentials.certify("keyd", "ca", "127.0.0.1");
        service.make_keys();
        service.make_token();
        service.start();
        service.put_policy_in_force();
        service
    }

    fn make_keys(&self) {
        let openssl = |words: String| {
            let mut openssl = Command::new("openssl");
            openssl.args(words.split(' ')).current_dir(&self.folder);
            openssl.run().ok()
        };
        for name in ["owner", "officer"] {
            self.on_host(name, &format!("policy keygen {name}.pem"))
                .ok();
            openssl(format!("pkey -in {name}.pem -pubout -out {name}.pub"));
        }
        let request = "req -x509 -key officer.pem -subj /CN=officer -days 2";
        let officer = openssl(format!("{request} -addext basicConstraints=CA:false"));
        let authority = fs::read_to_string(self.path("ca.crt")).expect("no authority");
        self.write("officer.crt", &officer);
        self.write("clients.crt", &(authority + &officer));
    }

    fn make_token(&self) {
        let tokens = self.path("tokens");
        fs::create_dir(&tokens).expect("cannot make the token's folder");
        let setting = format!("directories.tokendir = {}\n", tokens.display());
        self.write("softhsm2.conf", &setting);
        self.write("pin", "the user's PIN\n");
        self.write("so-pin", "the security officer's PIN\n");
        let init = format!(
            "keyd init --module {} {} --so-pin-file so-pin --log audit.log \
             --owner owner.pub --officer officer.pub --output keyd.pub",
            Self::SOFTHSM,
            Self::TOKEN
        );
        self.on_host("service", &init).ok();
    }

    fn put_policy_in_force(&self) {
        let text = format!(
            "number = 1\nallow = [\"export\", \"import\", \"backup\", \"escrow\"]\n{}\n\
             key-service = \"keyd.pub\"\n[[platform]]\nproduct = \"Simulated\"\n",
            Credentials::built_firmware()
        );
        self.write("keyd.toml", &text);
        let sign = "policy sign keyd.toml --key owner.pem --output keyd.policy";
        self.on_host("owner", sign).ok();
        self.officer("policy keyd.policy").ok();
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).expect("cannot write to the service's folder");
    }

    /// The path of a file in the service's folder, such as `audit.log` or a backup.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// Where it listens, for the host and for each machine that [`Self::connect`] has prepared.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// Gives a machine the service's policy, and a way to the service.
    pub fn connect(&self, launch: Launch) -> Launch {
        let launch = launch.option("--policy", self.path("keyd.policy"));
        launch.option("--reach", self.address())
    }

    /// Starts the service, in the place of the one that runs.
    #[track_caller]
    pub fn start(&mut self) {
        self.start_with(Path::new(Self::SOFTHSM), &[]);
    }

    /// Starts it on one of the modules in `keyd/tests` that wrap SoftHSM, with these variables.
    #[track_caller]
    pub fn start_with(&mut self, module: &Path, variables: &[(&str, &str)]) {
        self.process = None;
        let serve = format!(
            "keyd serve --listen {} --log audit.log --cert keyd.crt --key keyd.key \
             --ca clients.crt --module {} {}",
            self.address(),
            quote(module),
            Self::TOKEN
        );
        let mut command = self.command("service", &serve);
        command.env("TOKEN_MODULE", Self::SOFTHSM);
        let process = command.envs(variables.iter().copied()).start();
        self.process.insert(process).await_output("listening");
    }

    /// Kills the service, as a power cut would.
    #[track_caller]
    pub fn kill(&mut self) {
        self.process.as_ref().expect("it runs").kill_group();
        self.await_end();
    }

    /// Waits until the service has ended.
    #[track_caller]
    pub fn await_end(&mut self) {
        let process = self.process.take().expect("it was started");
        let has_ended = || process.peek().status != Status::Running;
        wait_until("the key service has ended", has_ended);
        note(format!("key service: {}", process.peek()));
    }

    fn command(&self, who: &str, arguments: &str) -> Command {
        (self.show)(&format!("{who}$ nestedsgx {arguments}"));
        let mut command = nestedsgx();
        command.args(shlex::split(arguments).expect("a quotation is open"));
        command.env("SOFTHSM2_CONF", self.path("softhsm2.conf"));
        command.current_dir(&self.folder);
        command
    }

    /// Runs `nestedsgx` on the host, with arguments as a shell would split them.
    #[track_caller]
    pub fn on_host(&self, who: &str, arguments: &str) -> Output {
        self.command(who, arguments).run()
    }

    /// Runs `nestedsgx` in a machine, which `who` names.
    #[track_caller]
    pub fn in_guest(&self, who: &str, machine: &Machine, arguments: &str) -> Output {
        (self.show)(&format!("{who}# nestedsgx {arguments}"));
        let folder = quote(&self.folder);
        machine.sh(&format!("cd {folder} && exec nestedsgx {arguments}"))
    }

    /// Runs a command of `nestedsgx keyd` as the officer.
    #[track_caller]
    pub fn officer(&self, arguments: &str) -> Output {
        let address = self.address();
        let arguments = format!("keyd {arguments} --key-service {address} --ca ca.crt");
        self.on_host("officer", &arguments)
    }

    /// Enrols a machine under this name, and gives what the officer is told.
    #[track_caller]
    pub fn enrol(&self, name: &str, machine: &Machine) -> String {
        let file = format!("{name}.enrolment");
        if !self.path(&file).exists() {
            let print = format!("keyd enrolment >{file}");
            self.in_guest(name, machine, &print).ok();
        }
        self.officer(&format!("enrol {name} {file}")).ok()
    }

    /// The key of a backup or an escrow in the service's folder, by which the officer names it.
    #[track_caller]
    pub fn key_of(&self, file: &str) -> String {
        #[derive(Deserialize)]
        struct Shown {
            key: String,
        }
        let mut show = nestedsgx();
        show.args(["restore", "--show", "--json"])
            .arg(self.path(file));
        show.run().json::<Shown>().key
    }

    /// Allows one restore of that file on the machine with this name.
    #[track_caller]
    pub fn release(&self, file: &str, name: &str) -> String {
        let key = self.key_of(file);
        self.officer(&format!("release {key} --to {name}")).ok()
    }

    /// Verifies a log, such as `audit.log`, against the token.
    #[track_caller]
    pub fn audit(&self, log: &str) -> Output {
        let audit = format!("audit {log} --module {} {}", Self::SOFTHSM, Self::TOKEN);
        self.on_host("auditor", &audit)
    }

    /// Verifies a quote of one of the owner's machines, with these further options.
    #[track_caller]
    pub fn verify(&self, file: &str, options: &str) -> Output {
        let verify = format!(
            "verify {file} --allow-simulated --allow-backup --allow-escrow --owner {} {options}",
            owner_of(&self.path("owner.pub"))
        );
        self.on_host("anyone", &verify)
    }
}

impl Drop for KeyService {
    fn drop(&mut self) {
        if let Some(process) = &self.process {
            note(format!("key service: {}", process.peek()));
        }
    }
}
