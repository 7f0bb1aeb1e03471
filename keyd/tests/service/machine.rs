//! What a monitor does towards a key service.

use std::sync::{LazyLock, Mutex};

use nestedsgx_abi::protocol::key_service::{
    AttestedEnrolment, AttestedRequest, Enrolment, REQUEST_MAGIC, Request,
};
use nestedsgx_abi::protocol::migration::{Hello, VERSION, role};
use nestedsgx_amd_sp::{AmdSp, Launch, PAGE_SIZE, Settings};
use nestedsgx_attest_core::key_service::{self, key_id, point};
use nestedsgx_attest_core::policy::{PublicKey, key_digest};
use nestedsgx_attest_core::report_data::Purpose;
use nestedsgx_guest_message::{CERTIFICATES_SIZE, Channel, Host};
use nestedsgx_keyd::protocol::{Evidence, Hex, key_name};
use p384::SecretKey;
use p384::ecdsa::signature::Signer;
use p384::ecdsa::{Signature, SigningKey};
use p384::elliptic_curve::rand_core::OsRng;
use p384::pkcs8::EncodePublicKey;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

pub const FIRMWARE: [u8; 48] = [0x4d; 48];

pub fn owner() -> SecretKey {
    SecretKey::from_slice(&[7; 48]).unwrap()
}

struct Relay(AmdSp);

impl Host for Relay {
    fn guest_request(
        &mut self,
        request: &[u8],
        response: &mut [u8],
        table: Option<&mut [u8; CERTIFICATES_SIZE]>,
    ) -> u64 {
        let mut page = [0; PAGE_SIZE];
        page[..request.len()].copy_from_slice(request);
        let answer = (self.0).extended_guest_request(&page, response.try_into().unwrap(), 4);
        table.unwrap()[..answer.certificates.len()].copy_from_slice(answer.certificates);
        answer.exit_info_2
    }
}

/// Tests share these, because a chip's certificate takes long to make.
type Chip = LazyLock<Mutex<(Channel, Relay)>>;
static CHIP: Chip = LazyLock::new(|| launch(FIRMWARE));
static CHIP_WITH_OTHER_FIRMWARE: Chip = LazyLock::new(|| launch([0x66; 48]));

fn launch(measurement: [u8; 48]) -> Mutex<(Channel, Relay)> {
    let settings = Settings {
        host_data: key_digest(owner().public_key().to_public_key_der().unwrap().as_bytes()),
        ..Settings::new([1; 32])
    };
    let launch = Launch {
        measurement,
        policy: 0x30000,
        entropy: [9; 32],
    };
    let sp = AmdSp::launch(settings, &launch).unwrap();
    Mutex::new((Channel::new(&sp.vmpck(0)), Relay(sp)))
}

/// The secret half of each hello's key. A test may use any machine's, as broken firmware could.
static SESSION_KEYS: std::sync::Mutex<std::collections::BTreeMap<[u8; 97], SecretKey>> =
    std::sync::Mutex::new(std::collections::BTreeMap::new());

#[derive(Clone)]
pub struct Machine {
    chip: &'static Chip,
    signing: SecretKey,
    encryption: SecretKey,
    pub enrolment: Enrolment,
    pub policy_number: u64,
}

/// One session of a machine's, and its attested request.
#[derive(Clone)]
pub struct Session {
    machine: Machine,
    request: Request,
    pub evidence: Evidence,
    /// The log that the header of the file names, for a restore or a recovery.
    pub made_under: Option<Hex>,
}

/// What a backup or an escrow keeps of its key, and the share that its monitor got.
pub struct Stored {
    pub hello: Hello,
    pub log: Option<Hex>,
    pub share: [u8; 32],
}

impl Stored {
    /// What `restore --show` prints.
    pub fn key(&self) -> String {
        key_name(&key_id(&self.hello), self.log.as_ref()).to_string()
    }
}

impl Machine {
    pub fn new() -> Self {
        Self::with_keys([(); 2].map(|()| SecretKey::random(&mut OsRng)))
    }

    /// The same machine in each run, for fixtures.
    pub fn from_seed(seed: u8) -> Self {
        Self::with_keys([seed, !seed].map(|byte| SecretKey::from_slice(&[byte; 48]).unwrap()))
    }

    fn with_keys([signing, encryption]: [SecretKey; 2]) -> Self {
        Self {
            chip: &CHIP,
            enrolment: key_service::enrolment(&signing, &encryption),
            signing,
            encryption,
            policy_number: 1,
        }
    }

    pub fn with_other_firmware(&self) -> Self {
        Self {
            chip: &CHIP_WITH_OTHER_FIRMWARE,
            ..self.clone()
        }
    }

    /// A report on `body`, and the certificate table.
    fn attest(&self, body: &[u8]) -> ([u8; 1184], Vec<u8>) {
        let (channel, relay) = &mut *self.chip.lock().unwrap();
        let mut table = [0; CERTIFICATES_SIZE];
        let report = channel.report(
            relay,
            &Purpose::KeyService.report_data(body),
            Some(&mut table),
        );
        (zerocopy::transmute!(report.unwrap()), table.into())
    }

    pub fn attested_enrolment(&self) -> Evidence {
        let (enrolment, (report, table)) = (self.enrolment, self.attest(self.enrolment.as_bytes()));
        Evidence::new(AttestedEnrolment { enrolment, report }.as_bytes(), &table)
    }

    pub fn hello(&self, role: u32) -> Hello {
        let secret = SecretKey::random(&mut OsRng);
        let key = point(&secret.public_key());
        SESSION_KEYS.lock().unwrap().insert(key, secret);
        Hello {
            version: VERSION,
            role,
            policy_number: self.policy_number,
            key,
            ..Hello::new_zeroed()
        }
    }

    /// Unlike a monitor, it signs any pair of hellos.
    pub fn session(&self, own: Hello, peer: Hello) -> Session {
        let request = Request {
            magic: REQUEST_MAGIC,
            own,
            peer,
            enrolment: self.enrolment,
        };
        let signature: Signature = SigningKey::from(&self.signing).sign(request.as_bytes());
        let (report, table) = self.attest(request.as_bytes());
        let attested = AttestedRequest {
            request,
            signature: signature.to_vec().try_into().unwrap(),
            report,
        };
        Session {
            machine: self.clone(),
            request,
            evidence: Evidence::new(attested.as_bytes(), &table),
            made_under: None,
        }
    }

    /// A backup or an escrow.
    pub fn stores(&self, role: u32) -> Session {
        self.session(self.hello(role), Hello::new_zeroed())
    }

    /// A restore or a recovery of `stored`.
    pub fn opens(&self, stored: &Stored) -> Session {
        let role = match stored.hello.role {
            role::ESCROW => role::RECOVER,
            _ => role::RESTORE,
        };
        Session {
            made_under: stored.log.clone(),
            ..self.session(self.hello(role), stored.hello)
        }
    }

    /// The session with the hello `own` and a new one on `destination`.
    pub fn pairs(&self, own: Hello, destination: &Self) -> [Session; 2] {
        let peer = destination.hello(role::DESTINATION);
        [self.session(own, peer), destination.session(peer, own)]
    }

    pub fn sends_to(&self, destination: &Self) -> [Session; 2] {
        self.pairs(self.hello(role::SOURCE), destination)
    }
}

impl Session {
    pub fn hello(&self) -> Hello {
        self.request.own
    }

    /// The key that this session's hello names under `log`.
    pub fn key(&self, log: &Hex) -> String {
        key_name(&key_id(&self.request.own), Some(log)).to_string()
    }

    pub fn open(&self, grant: &Hex, service: &PublicKey) -> Option<[u8; 32]> {
        let grant = FromBytes::read_from_bytes(&grant.0).ok()?;
        let own = SESSION_KEYS
            .lock()
            .unwrap()
            .get(&self.request.own.key)?
            .clone();
        let share = key_service::unwrap(
            &grant,
            &self.request,
            service,
            [&self.machine.encryption, &own],
        );
        share.ok().map(|share| *share)
    }
}
