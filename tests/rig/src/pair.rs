//! Two machines with one owner, different chips, a cable between them and an agent on each.

use crate::{GuestProcess, Launch, Machine, Run, Status, TIMEOUT};
use crate::{built, folder, free_port, measurement, nestedsgx, note, quote, wait_until};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

/// A folder with an authority `ca`, certificates `1` and `2` for the two agents, and policies.
pub struct Credentials(TempDir);

impl Default for Credentials {
    fn default() -> Self {
        let credentials = Self(folder());
        credentials.authority("ca");
        credentials.certify("1", "ca", "10.0.3.1");
        credentials.certify("2", "ca", "10.0.3.2");
        credentials
    }
}

impl Credentials {
    /// The path of a file in the folder, such as `ca.crt`, `1.key` or `owner.pem`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn request(&self, name: &str) -> Command {
        let mut openssl = Command::new("openssl");
        openssl.current_dir(self.0.path());
        openssl.args(["req", "-x509", "-noenc", "-days", "2", "-newkey", "ec"]);
        openssl.args(["-pkeyopt", "ec_paramgen_curve:P-256"]);
        openssl.args(["-subj", &format!("/CN={name}")]);
        openssl.args(["-keyout", &format!("{name}.key")]);
        openssl.args(["-out", &format!("{name}.crt")]);
        openssl
    }

    /// Makes `NAME.crt` and `NAME.key` for a new authority.
    pub fn authority(&self, name: &str) {
        self.request(name).run().ok();
    }

    /// Makes `NAME.crt` and `NAME.key` for the machine at an IP address.
    pub fn certify(&self, name: &str, authority: &str, address: &str) {
        let mut openssl = self.request(name);
        openssl.args(["-CA", &format!("{authority}.crt")]);
        openssl.args(["-CAkey", &format!("{authority}.key")]);
        openssl.args(["-addext", "basicConstraints=CA:false"]);
        openssl.args(["-addext", &format!("subjectAltName=IP:{address}")]);
        openssl.run().ok();
    }

    /// Signs `text` as `NAME.policy` with the key `OWNER.pem`, which it makes if there is none.
    pub fn sign_policy(&self, name: &str, owner: &str, text: &str) -> PathBuf {
        let key = self.path(&format!("{owner}.pem"));
        if !key.exists() {
            nestedsgx().args(["policy", "keygen"]).arg(&key).run().ok();
        }
        let [source, policy] = ["toml", "policy"].map(|it| self.path(&format!("{name}.{it}")));
        std::fs::write(&source, text).expect("cannot write a policy");
        let mut sign = nestedsgx();
        sign.args(["policy", "sign"]).arg(source);
        sign.arg("--key").arg(key).arg("--output").arg(&policy);
        sign.run().ok();
        policy
    }

    /// The owner whose key is `owner.pem`, as a verifier names it.
    pub fn owner(&self) -> String {
        owner_of(&self.path("owner.pem"))
    }

    /// The line of a policy that admits the built firmware.
    pub fn built_firmware() -> String {
        let measured = measurement(&built("lib/nestedsgx/svsm.igvm"));
        format!("measurements = [\"{measured}\"]")
    }

    /// The text of a policy that lets simulated machines migrate. `lines` name the firmware.
    pub fn policy_text(lines: &str) -> String {
        format!(
            "number = 1\nallow = [\"export\", \"import\", \"skip-zero-pages\"]\n{lines}\n\
             [[platform]]\nproduct = \"Simulated\"\nmin-tcb = \"snp=24\"\n"
        )
    }

    /// Signs `both.policy` with `owner.pem`, for the built firmware.
    pub fn default_policy(&self) -> PathBuf {
        self.sign_policy("both", "owner", &Self::policy_text(&Self::built_firmware()))
    }
}

/// One machine of a [`Pair`].
pub struct Side {
    /// Its agent, unless a case has taken it to stop it.
    pub agent: Option<GuestProcess>,
    pub machine: Machine,
    /// Its address on the cable: 10.0.3.1 or 10.0.3.2.
    pub address: String,
    /// The port on the host's loopback that reaches its port 7000.
    pub port: u16,
}

impl Deref for Side {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}

impl Side {
    /// Where its agent listens.
    pub fn agent_address(&self) -> String {
        format!("{}:7447", self.address)
    }

    /// Starts an agent with these further options, in the place of the one that runs.
    #[track_caller]
    pub fn start_agent(&mut self, options: &str) {
        self.spawn_agent(options).await_output("listening");
    }

    #[track_caller]
    fn spawn_agent(&mut self, options: &str) -> &GuestProcess {
        self.agent = None;
        let listen = self.agent_address();
        let agent = self.spawn(&format!("exec nestedsgx agent --listen {listen} {options}"));
        self.agent.insert(agent)
    }

    fn configure(&self, number: usize, credentials: &Path) -> GuestProcess {
        let (from, address) = (quote(credentials), &self.address);
        // Without the tmpfs, `run` would save the credentials on the host when the machine stops.
        self.spawn(&format!(
            "set -e; PATH=$PATH:/usr/sbin; cd {from}
             mount --mkdir -t tmpfs tmpfs /etc/nestedsgx
             cp ca.crt /etc/nestedsgx/
             cp {number}.crt /etc/nestedsgx/agent.crt
             cp {number}.key /etc/nestedsgx/agent.key
             ip address add {address}/24 dev eth1
             ip link set eth1 mtu 32000 up"
        ))
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        if let Some(output) = self.agent.as_ref().and_then(GuestProcess::try_peek) {
            note(format!("agent of {}: {output}", self.address));
        }
    }
}

/// Two machines that can migrate to each other.
pub struct Pair {
    pub sides: [Side; 2],
    pub credentials: Credentials,
}

impl Pair {
    /// Boots two such machines under [`Credentials::default_policy`].
    #[track_caller]
    pub fn boot(launch: Launch) -> Self {
        let credentials = Credentials::default();
        let launch = launch.option("--policy", credentials.default_policy());
        Self::boot_with(credentials, [launch.clone(), launch])
    }

    /// Boots two machines that may differ, and that name their own policies.
    #[track_caller]
    pub fn boot_with(credentials: Credentials, launches: [Launch; 2]) -> Self {
        let cable = credentials.path("cable");
        let mut number = 0;
        let started = launches.map(|launch| {
            number += 1;
            let port = free_port();
            let (machine, ready) = plug(launch, number, port, &cable).start();
            // The first machine makes the cable's socket.
            wait_until("the cable exists", || {
                cable.exists() || machine.host_process().peek().status != Status::Running
            });
            let side = Side {
                agent: None,
                machine,
                address: format!("10.0.3.{number}"),
                port,
            };
            (side, ready)
        });
        let mut sides = started.map(|(side, ready)| {
            side.receive(&ready, TIMEOUT);
            side
        });
        let configuring = [0, 1].map(|it| sides[it].configure(it + 1, credentials.0.path()));
        for (side, configuring) in sides.iter_mut().zip(configuring) {
            configuring.wait().ok();
            side.spawn_agent("");
        }
        for agent in sides.iter().flat_map(|side| &side.agent) {
            agent.await_output("listening");
        }
        Self { sides, credentials }
    }

    /// Shuts the second machine down, and boots another in its place.
    #[track_caller]
    pub fn replace_second(&mut self, launch: Launch) {
        let side = &mut self.sides[1];
        side.agent = None;
        side.machine.clone().shut_down().ok();
        self.boot_second(launch);
    }

    /// Boots a second machine in the place of one that has ended.
    #[track_caller]
    pub fn boot_second(&mut self, launch: Launch) {
        let side = &mut self.sides[1];
        side.machine = plug(launch, 2, side.port, &self.credentials.path("cable")).boot();
        side.configure(2, self.credentials.0.path()).wait().ok();
        side.start_agent("");
    }
}

/// Gives a machine its end of the cable, and publishes its port 7000.
fn plug(launch: Launch, number: usize, port: u16, cable: &Path) -> Launch {
    let (server, cable) = (if number == 1 { "on" } else { "off" }, cable.display());
    let qemu = [
        "-netdev",
        &format!("stream,id=cable,server={server},addr.type=unix,addr.path={cable}"),
        "-device",
        &format!(
            "virtio-net-pci,netdev=cable,mac=52:54:00:00:03:0{number},romfile=,\
             disable-legacy=on,iommu_platform=on"
        ),
    ];
    launch
        .name(&format!("machine {number}"))
        .option("--publish", format!("{port}:7000"))
        .args(qemu.map(|it| format!("--qemu-arg={it}")))
}

/// What `verify --owner` takes for the owner whose key is in this file.
#[track_caller]
pub(crate) fn owner_of(key: &Path) -> String {
    nestedsgx().args(["policy", "owner"]).arg(key).run().ok()
}
