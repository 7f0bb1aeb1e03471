//! Drives the model as a guest would, and has the `sev` crate judge its reports.

use aes_gcm::{AeadInPlace, Aes256Gcm, KeyInit};
use nestedsgx_amd_sp::{AmdSp, CertificateTable, Error, Launch, PAGE_SIZE, Settings, Tcb};
use p384::ecdsa::{Signature, SigningKey, signature::Signer};
use sev::certs::snp::{Chain, Verifiable};
use sev::firmware::guest::AttestationReport;
use sev::firmware::host::{CertTableEntry, CertType};
use sev::parser::ByteParser;
use sha2::{Digest, Sha384};

const KEY: u8 = 3;
const REPORT: u8 = 5;
const INVALID_PARAM: u32 = 0x16;
const LAUNCH: Launch = Launch {
    measurement: [0x4d; 48],
    policy: 0x30000,
    entropy: [9; 32],
};

fn settings() -> Settings {
    Settings::new([1; 32])
}

/// A guest that holds one VMPCK.
struct Guest {
    sp: AmdSp,
    vmpck: u8,
    sequence: u64,
}

impl Guest {
    fn new(settings: Settings, launch: &Launch, vmpck: u8) -> Self {
        Self {
            sp: AmdSp::launch(settings, launch).unwrap(),
            vmpck,
            sequence: 1,
        }
    }

    fn cipher(&self) -> Aes256Gcm {
        Aes256Gcm::new(&self.sp.vmpck(self.vmpck.into()).into())
    }

    fn wrap(&self, kind: u8, payload: &[u8]) -> [u8; PAGE_SIZE] {
        let mut page = [0; PAGE_SIZE];
        let (header, body) = page.split_at_mut(0x60);
        header[0x20..0x28].copy_from_slice(&self.sequence.to_le_bytes());
        header[0x30..0x37].copy_from_slice(&[1, 1, 0x60, 0, kind, 1, payload.len() as u8]);
        header[0x3c] = self.vmpck;
        let body = &mut body[..payload.len()];
        body.copy_from_slice(payload);
        let tag = (self.cipher())
            .encrypt_in_place_detached(header[0x20..0x2c].into(), &header[0x30..], body)
            .unwrap();
        header[..16].copy_from_slice(&tag);
        page
    }

    /// The body of the response, or the status inside it.
    fn unwrap(&mut self, page: &[u8; PAGE_SIZE]) -> Result<Vec<u8>, u32> {
        assert_eq!(page[0x20..0x28], (self.sequence + 1).to_le_bytes());
        self.sequence += 2;
        let size = usize::from(u16::from_le_bytes([page[0x36], page[0x37]]));
        let mut body = page[0x60..][..size].to_vec();
        let (nonce, tag) = (page[0x20..0x2c].into(), page[..16].into());
        (self.cipher())
            .decrypt_in_place_detached(nonce, &page[0x30..0x60], &mut body, tag)
            .unwrap();
        match u32::from_le_bytes(body[..4].try_into().unwrap()) {
            0 => Ok(body[0x20..].to_vec()),
            status => Err(status),
        }
    }

    fn send(&mut self, request: &[u8; PAGE_SIZE]) -> u64 {
        self.sp.guest_request(request, &mut [0; PAGE_SIZE])
    }

    fn ask(&mut self, kind: u8, payload: &[u8]) -> Result<Vec<u8>, u32> {
        let (request, mut response) = (self.wrap(kind, payload), [0; PAGE_SIZE]);
        assert_eq!(self.sp.guest_request(&request, &mut response), 0);
        self.unwrap(&response)
    }

    fn key(&mut self, fields: u8, vmpl: u8, svn: u8, tcb: Tcb) -> Result<Vec<u8>, u32> {
        let mut request = [0; 0x20];
        (request[8], request[0x10], request[0x14]) = (fields, vmpl, svn);
        request[0x18..].copy_from_slice(&tcb.to_bytes());
        self.ask(KEY, &request)
    }
}

fn report_request(vmpl: u8) -> [u8; 0x60] {
    let mut request = [0; 0x60];
    request[..0x40].fill(0xda);
    request[0x40] = vmpl;
    request
}

fn id_block(launch: &Launch, id_key: u8, author_key: Option<u8>, svn: u8) -> Vec<u8> {
    fn put_reversed(to: &mut [u8], numbers: &[u8]) {
        for (to, number) in to.chunks_mut(0x48).zip(numbers.chunks(48)) {
            to[..48].copy_from_slice(number);
            to[..48].reverse();
        }
    }
    fn sign(auth: &mut [u8], seed: u8, message: &[u8]) {
        let key = SigningKey::from_slice(&[seed; 48]).unwrap();
        let signature: Signature = key.sign(message);
        put_reversed(auth, &signature.to_bytes());
        auth[0x200] = 2;
        let point = key.verifying_key().to_encoded_point(false);
        put_reversed(&mut auth[0x204..], &point.as_bytes()[1..]);
    }
    let block = [
        &launch.measurement[..],
        &[0xfa; 16],
        &[0x1a; 16],
        &[1, 0, 0, 0, svn, 0, 0, 0],
        &launch.policy.to_le_bytes(),
    ]
    .concat();
    let mut auth = vec![0; PAGE_SIZE];
    auth[0] = 1;
    sign(&mut auth[0x40..], id_key, &block);
    if let Some(author_key) = author_key {
        auth[4] = 1;
        let signed = auth[0x240..0x644].to_vec();
        sign(&mut auth[0x680..], author_key, &signed);
    }
    [block, auth].concat()
}

fn with_id_block(file: Vec<u8>) -> Settings {
    Settings {
        id_block: Some(file),
        ..settings()
    }
}

#[test]
fn the_sev_crate_accepts_a_report_and_its_chain() {
    let file = id_block(&LAUNCH, 1, Some(2), 7);
    let settings = Settings {
        host_data: [0x0d; 32],
        tcb: "5.1.25.220".parse().unwrap(),
        ..with_id_block(file.clone())
    };
    let mut guest = Guest::new(settings, &LAUNCH, 1);
    let (request, mut response) = (guest.wrap(REPORT, &report_request(1)), [0; PAGE_SIZE]);
    let answer = guest.sp.extended_guest_request(&request, &mut response, 4);
    assert_eq!(answer.exit_info_2, 0);
    let table = CertTableEntry::vec_bytes_to_cert_table(&mut answer.certificates.to_vec()).unwrap();
    let kinds: Vec<_> = table.iter().map(|entry| entry.cert_type.clone()).collect();
    assert_eq!(kinds, [CertType::VCEK, CertType::ASK, CertType::ARK]);
    let chain = Chain::from_cert_table_der(table).unwrap();

    let mut bytes = guest.unwrap(&response).unwrap();
    let report = AttestationReport::from_bytes(&bytes).unwrap();
    (&chain, &report).verify().unwrap();
    assert_eq!((report.vmpl, report.guest_svn), (1, 7));
    assert_eq!(report.report_data, [0xda; 64]);
    assert_eq!(report.measurement, LAUNCH.measurement);
    assert_eq!(report.host_data, [0x0d; 32]);
    assert_eq!(u64::from(report.policy), LAUNCH.policy);
    assert_eq!(
        (report.family_id, report.image_id),
        ([0xfa; 16], [0x1a; 16])
    );
    assert_eq!(report.id_key_digest, *Sha384::digest(&file[0x2a0..0x6a4]));
    assert!(report.key_info.author_key_en());
    assert_eq!((report.current_tcb.snp, report.reported_tcb.snp), (25, 24));
    assert_eq!(report.committed_tcb.microcode, 219);

    bytes[0x90] ^= 1;
    let altered = AttestationReport::from_bytes(&bytes).unwrap();
    assert!((&chain, &altered).verify().is_err());
}

/// AMDESE/sev-guest#26.
#[test]
fn vmpl1_gets_nothing_of_vmpl0_and_its_next_request_succeeds() {
    let mut guest = Guest::new(settings(), &LAUNCH, 1);
    assert_eq!(guest.ask(REPORT, &report_request(0)), Err(INVALID_PARAM));
    assert_eq!(guest.key(0, 0, 0, Tcb::DEFAULT), Err(INVALID_PARAM));
    assert_eq!(guest.ask(REPORT, &report_request(4)), Err(INVALID_PARAM));
    assert!(guest.ask(REPORT, &report_request(1)).is_ok());

    // Naming VMPCK0 without holding it does not help.
    let mut request = guest.wrap(REPORT, &report_request(0));
    request[0x3c] = 0;
    assert_eq!(guest.send(&request), 0x0b);
}

#[test]
fn a_replayed_skipped_or_altered_message_is_refused_and_uses_no_number() {
    let mut guest = Guest::new(settings(), &LAUNCH, 0);
    let first = guest.wrap(KEY, &[0; 0x20]);
    guest.ask(KEY, &[0; 0x20]).unwrap();
    assert_eq!(guest.send(&first), 0x1d);
    assert!(!guest.sp.nonce_was_reused());

    guest.sequence += 2;
    assert_eq!(guest.send(&guest.wrap(KEY, &[0; 0x20])), 0x1d);
    guest.sequence -= 2;
    for offset in (0..0x10).chain(0x20..0x28).chain(0x30..0x80) {
        let mut request = guest.wrap(KEY, &[0; 0x20]);
        request[offset] ^= 0x80;
        assert_ne!(guest.send(&request), 0, "byte {offset:#x}");
    }
    for (kind, size) in [(KEY, 0x10), (REPORT, 0x50), (KEY, 0x21), (0x7f, 0x60)] {
        assert_eq!(guest.send(&guest.wrap(kind, &vec![0; size])), 0x16);
    }
    guest.ask(KEY, &[0; 0x20]).unwrap();
}

#[test]
fn a_busy_or_short_answer_uses_no_number_and_the_host_notices_reuse() {
    let settings = Settings {
        throttle: 2,
        certificates: CertificateTable::Empty,
        ..settings()
    };
    let mut guest = Guest::new(settings, &LAUNCH, 0);
    let (request, mut response) = (guest.wrap(REPORT, &report_request(0)), [0; PAGE_SIZE]);
    let mut send = |pages| {
        let answer = (guest.sp).extended_guest_request(&request, &mut response, pages);
        (answer.exit_info_2, answer.pages, answer.certificates.into())
    };
    assert_eq!(send(0), (1 << 32, 1, vec![]));
    assert_eq!(send(1), (2 << 32, 1, vec![]));
    assert_eq!(send(1), (2 << 32, 1, vec![]));
    assert_eq!(send(1), (0, 1, vec![0; 24]));
    guest.unwrap(&response).unwrap();

    assert_eq!(guest.send(&guest.wrap(REPORT, &report_request(0))), 2 << 32);
    assert!(!guest.sp.nonce_was_reused());
    guest.send(&guest.wrap(REPORT, &report_request(1)));
    assert!(guest.sp.nonce_was_reused());
}

#[test]
fn key_measurement_stands_in_for_the_measurement_in_keys_and_not_in_reports() {
    let upgraded = Launch {
        measurement: [0x77; 48],
        ..LAUNCH
    };
    let pinned = Settings::parse(|name| match name {
        "chip" => Some(settings().chip.into()),
        "key-measurement" => Some(hex::encode(LAUNCH.measurement).into()),
        _ => None,
    });
    let mut pinned = Guest::new(pinned.unwrap(), &upgraded, 0);
    let key = |guest: &mut Guest| guest.key(1 << 3, 0, 0, Tcb::DEFAULT).unwrap();
    let first = key(&mut Guest::new(settings(), &LAUNCH, 0));
    assert_eq!(key(&mut pinned), first);
    assert_ne!(key(&mut Guest::new(settings(), &upgraded, 0)), first);
    let report = pinned.ask(5, &report_request(0)).unwrap();
    assert_eq!(report[0x90..0xc0], upgraded.measurement);
}

#[test]
fn a_key_depends_on_the_fixed_inputs_and_on_the_selected_ones() {
    let key = |settings, launch: &Launch, fields, vmpl| {
        (Guest::new(settings, launch, 0).key(fields, vmpl, 0, Tcb::DEFAULT)).unwrap()
    };
    let other = Launch {
        measurement: [0; 48],
        policy: 0xb0000,
        entropy: [0; 32],
    };
    let base = key(settings(), &LAUNCH, 0, 0);
    assert_eq!(base, key(settings(), &other, 0, 0));
    for fields in [1, 8] {
        let ours = key(settings(), &LAUNCH, fields, 0);
        assert_ne!(ours, key(settings(), &other, fields, 0));
    }
    let owned = Settings {
        host_data: [1; 32],
        ..settings()
    };
    let signed = |id, author| {
        key(
            with_id_block(id_block(&LAUNCH, id, author, 0)),
            &LAUNCH,
            0,
            0,
        )
    };
    assert_ne!(base, key(owned, &LAUNCH, 0, 0));
    assert_ne!(base, key(Settings::new([2; 32]), &LAUNCH, 0, 0));
    assert_ne!(base, key(settings(), &LAUNCH, 0, 1));
    assert_ne!(base, key(settings(), &LAUNCH, 2, 0));
    assert_ne!(base, signed(1, None));
    assert_ne!(signed(1, None), signed(2, None));
    assert_eq!(signed(1, Some(3)), signed(2, Some(3)));
}

/// virtee/snpguest#156.
#[test]
fn older_versions_can_be_asked_for_and_newer_ones_cannot() {
    let (old, new) = (Tcb::DEFAULT, "4.0.25.219".parse().unwrap());
    let guest = |tcb, committed_tcb, svn| {
        let settings = Settings {
            tcb,
            committed_tcb,
            ..with_id_block(id_block(&LAUNCH, 1, None, svn))
        };
        Guest::new(settings, &LAUNCH, 0)
    };
    let (mut before, mut after) = (guest(old, old, 1), guest(new, new, 2));
    assert_eq!(before.key(0x30, 0, 1, old), after.key(0x30, 0, 1, old));
    assert_ne!(before.key(0, 0, 0, old), after.key(0, 0, 0, old));
    assert!(after.key(0x30, 0, 2, new).is_ok());
    assert_eq!(before.key(0x30, 0, 2, old), Err(INVALID_PARAM));
    assert_eq!(before.key(0x30, 0, 1, new), Err(INVALID_PARAM));
    assert_eq!(guest(new, old, 1).key(0x30, 0, 1, new), Err(INVALID_PARAM));
}

#[test]
fn a_wrong_id_block_fails_the_launch_with_its_cause() {
    for (offset, cause) in [
        (0, "BAD_MEASUREMENT"),
        (0x58, "POLICY_FAILURE"),
        (0x50, "version"),
        (0x54, "ID key did not"),
        (0x60 + 0x40, "ID key did not"),
        (0x60 + 0x680, "author key did not"),
    ] {
        let mut file = id_block(&LAUNCH, 1, Some(2), 0);
        file[offset] ^= 1;
        let error = AmdSp::launch(with_id_block(file), &LAUNCH).err().unwrap();
        assert!(error.to_string().contains(cause), "{offset:#x}: {error}");
    }
}

#[test]
fn a_malformed_setting_is_named() {
    let parse = |name: &str, value: &str| {
        Settings::parse(|file| match file {
            _ if file == name => Some(value.into()),
            "chip" => Some(vec![1; 32]),
            _ => None,
        })
    };
    let settings = parse("tcb", "1.2.3.4\r\n").unwrap();
    assert_eq!(settings.committed_tcb.to_bytes(), [1, 2, 0, 0, 0, 0, 3, 4]);
    for (file, value) in [
        ("chip", "short"),
        ("tcb", "1.2.3"),
        ("tcb", "1.2.3.256"),
        ("committed-tcb", "5.0.0.0"),
        ("host-data", "abc"),
        ("id-block", "x"),
        ("certificates", "some"),
        ("throttle", "-1"),
    ] {
        let error = parse(file, value).err();
        assert!(matches!(error, Some(Error::Setting { name, .. }) if name == file));
    }
}
