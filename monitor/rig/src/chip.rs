//! The simulator's AMD-SP, behind the firmware's own channel.
//!
//! It names no type of the monitor's, because the monitor's unit tests are another build of that crate.

use core::sync::atomic::{AtomicUsize, Ordering};

use aes_gcm::{AeadInPlace, Aes256Gcm, KeyInit};
use nestedsgx_abi::snp_report::AttestationReport;
use nestedsgx_abi::snp_request::{KeySelection, RequestError};
use nestedsgx_amd_sp::{AmdSp, Launch, PAGE_SIZE, Settings};
use nestedsgx_attest_core::report_data::Purpose;
use nestedsgx_guest_message::{Channel, Host};
use p384::ecdsa::{Signature, SigningKey, signature::Signer};
use spin::Mutex;
use zeroize::Zeroizing;

type Certificates = [u8; nestedsgx_guest_message::CERTIFICATES_SIZE];

pub const LAUNCH: Launch = Launch {
    measurement: [0x4d; 48],
    policy: 0x30000,
    entropy: [9; 32],
};

/// The settings of a launch with an ID block.
pub fn signed(launch: &Launch, signer: u8, family: u8, image: u8, svn: u8) -> Settings {
    let versions = [1, 0, 0, 0, svn, 0, 0, 0];
    let policy = launch.policy.to_le_bytes();
    let ids = [[family; 16], [image; 16]].concat();
    let block = [&launch.measurement[..], &ids, &versions, &policy].concat();
    let key = SigningKey::from_slice(&[signer; 48]).unwrap();
    let signature: Signature = key.sign(&block);
    let point = key.verifying_key().to_encoded_point(false);
    let mut auth = [0; 4096].to_vec();
    (auth[0], auth[0x240]) = (1, 2);
    let numbers = [&signature.to_bytes(), &point.as_bytes()[1..]].concat();
    for (at, number) in core::iter::zip([0x40, 0x88, 0x244, 0x28c], numbers.chunks(48)) {
        auth.splice(at..at + 48, number.iter().rev().copied());
    }
    Settings {
        id_block: Some([block, auth].concat()),
        ..Settings::new([1; 32])
    }
}

/// A record, a keyring or a message, which claims to have these numbers of roots and inherited keys.
pub fn wrapped(
    magic: &[u8; 8],
    key: &[u8; 32],
    version: [u8; 16],
    [roots, inherited]: [u32; 2],
    body: &[u8],
) -> Vec<u8> {
    let counts = [1, inherited].map(u32::to_le_bytes).concat();
    let header = [magic, &counts[..], &version, &[0; 12], &roots.to_le_bytes()].concat();
    encrypted(key, &header, body.to_vec())
}

/// A message of version 3, whose one root has its mitigations.
pub fn mitigated_message(key: &[u8; 32], root: &[u8]) -> Vec<u8> {
    let [version, roots] = [3, 1].map(u32::to_le_bytes);
    let header = [&b"NSGXFLET"[..], &version, &[0; 32], &roots, &[0; 8]].concat();
    encrypted(key, &header, [&[0; 32], root].concat())
}

fn encrypted(key: &[u8; 32], header: &[u8], mut body: Vec<u8>) -> Vec<u8> {
    let tag =
        Aes256Gcm::new(key.into()).encrypt_in_place_detached(&[0; 12].into(), header, &mut body);
    [&tag.unwrap()[..], header, &body].concat()
}

pub struct Chip {
    /// Whether its reports on the launch lack the simulator's mark, as those of a real chip do.
    pub passes_for_real: bool,
    link: Mutex<(Channel, Relay)>,
    requests: AtomicUsize,
}

impl Chip {
    pub fn new(settings: Settings, launch: &Launch) -> Self {
        let sp = AmdSp::launch(settings, launch).unwrap();
        Self {
            passes_for_real: false,
            link: Mutex::new((Channel::new(&sp.vmpck(0)), Relay(sp))),
            requests: AtomicUsize::new(0),
        }
    }

    /// How often the monitor has turned to the AMD-SP.
    pub fn requests(&self) -> usize {
        self.requests.load(Ordering::Relaxed)
    }
}

impl Default for Chip {
    fn default() -> Self {
        Self::new(Settings::new([1; 32]), &LAUNCH)
    }
}

impl Chip {
    pub fn derived_key(
        &self,
        selection: &KeySelection,
    ) -> Result<Zeroizing<[u8; 32]>, RequestError> {
        self.requests.fetch_add(1, Ordering::Relaxed);
        let (channel, relay) = &mut *self.link.lock();
        channel.derived_key(relay, selection)
    }

    pub fn report(
        &self,
        report_data: &[u8; 64],
        certificates: Option<&mut Certificates>,
    ) -> Result<AttestationReport, RequestError> {
        self.requests.fetch_add(1, Ordering::Relaxed);
        let (channel, relay) = &mut *self.link.lock();
        let mut report = channel.report(relay, report_data, certificates)?;
        if self.passes_for_real && *report_data == Purpose::Aik.report_data(&[]) {
            report.report_id[15] ^= 1;
        }
        Ok(report)
    }
}

struct Relay(AmdSp);

impl Host for Relay {
    fn guest_request(
        &mut self,
        request: &[u8],
        response: &mut [u8],
        certificates: Option<&mut Certificates>,
    ) -> u64 {
        let mut page = [0; PAGE_SIZE];
        page[..request.len()].copy_from_slice(request);
        let response = response.try_into().unwrap();
        let status = match certificates {
            None => self.0.guest_request(&page, response),
            Some(table) => {
                let answer = self.0.extended_guest_request(&page, response, 4);
                table[..answer.certificates.len()].copy_from_slice(answer.certificates);
                answer.exit_info_2
            }
        };
        assert!(!self.0.nonce_was_reused());
        status
    }
}
