//! Downloads, against a mock of AMD's key server on the loopback interface.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, thread};

use nestedsgx_attest::kds::KeyServer;
use nestedsgx_attest::{Cause, Link, Outcome, Product, Verdict};
use tempfile::TempDir;
use zerocopy::IntoBytes;

use crate::authority::{Chip, INTERMEDIATE_SERIAL, NOW};
use crate::samples::Samples;
use crate::{assert_refused, assert_verified, outcome};

const LEVELS: &str = "blSPL=03&teeSPL=02&snpSPL=200&ucodeSPL=115";

#[derive(Default)]
struct State {
    requests: Vec<Instant>,
    /// Heads to answer with before any file is served.
    refusals: Vec<&'static str>,
}

/// Serves its files at exactly their paths, and answers 404 to any other form.
struct Mock {
    url: String,
    state: Arc<Mutex<State>>,
    cache: TempDir,
}

impl Mock {
    fn new(files: Vec<(String, Vec<u8>)>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            state: Arc::default(),
            cache: tempfile::tempdir().unwrap(),
        };
        let state = Arc::clone(&mock.state);
        thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let file = files
                    .iter()
                    .find(|(path, _)| head[0] == format!("GET {path} HTTP/1.1"));
                let mut state = state.lock().unwrap();
                state.requests.push(Instant::now());
                let (status, body) = match (state.refusals.pop(), file) {
                    (Some(refusal), _) => (refusal, &[][..]),
                    (None, Some((_, body))) => ("200 OK", &body[..]),
                    (None, None) => ("404 Not Found", &[][..]),
                };
                let head = format!(
                    "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n",
                    body.len()
                );
                stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
            }
        });
        mock
    }

    fn for_vcek(chip: &Chip) -> Self {
        Self::new(vec![(vcek_path(chip), chip.certificate())])
    }

    fn server(&self) -> Option<KeyServer> {
        Some(KeyServer::new(&self.url, self.cache.path()))
    }

    fn requests(&self) -> usize {
        self.state.lock().unwrap().requests.len()
    }

    /// Verifies as a new process would, with only the cache in common with the last.
    fn verify(&self, chip: &Chip, certificates: &[&[u8]]) -> Verdict {
        let mut verifier = chip.verifier(certificates);
        verifier.key_server = self.server();
        verifier.verify(chip.signed_report().as_bytes())
    }
}

fn vcek_path(chip: &Chip) -> String {
    match chip.product {
        Product::Turin => format!("/vcek/v1/Turin/{}?fmcSPL=01&{LEVELS}", "c1".repeat(8)),
        product => format!("/vcek/v1/{product}/{}?{LEVELS}", "c1".repeat(64)),
    }
}

#[track_caller]
fn assert_missing(verdict: &Verdict, reason: &str) {
    let message = assert_refused(verdict, Link::SigningCertificate, Cause::MissingCertificate);
    assert!(message.contains(reason), "{message}");
}

/// trustee#456, snphost#111
#[test]
fn a_hundred_verifications_cause_one_download() {
    let chip = Chip::new(Product::Milan);
    let (mock, report) = (Mock::for_vcek(&chip), chip.signed_report());
    thread::scope(|scope| {
        for _ in 0..10 {
            scope.spawn(|| {
                let mut verifier = chip.verifier(&[]);
                verifier.key_server = mock.server();
                (0..10).for_each(|_| assert_verified(&verifier.verify(report.as_bytes())));
            });
        }
    });
    assert_eq!(mock.requests(), 1);
}

/// AMDSEV#285
#[test]
#[cfg_attr(not(has_snp_reports), ignore = "built without ../shared/snp-reports")]
fn a_real_turin_vcek_is_asked_for_by_8_bytes_and_turins_fields() {
    let samples = Samples::reports();
    let sample = samples.get("turin-v5-oak");
    let path = "/vcek/v1/Turin/3b42092f69c656d3?fmcSPL=00&blSPL=01&teeSPL=00&snpSPL=02&ucodeSPL=71";
    let mock = Mock::new(vec![(path.into(), sample.signing.clone())]);
    let mut verifier = sample.verifier(&[]);
    verifier.key_server = mock.server();
    assert_verified(&verifier.verify(&sample.report));
}

/// snpguest#89, snpguest#109
#[test]
fn the_product_is_found_for_reports_that_do_and_do_not_name_it() {
    for product in [Product::Milan, Product::Genoa, Product::Turin] {
        for version in [2, 3] {
            let mut chip = Chip::new(product);
            chip.report.version = version;
            if version == 2 {
                chip.report.cpuid = [0; 3];
            }
            let mock = Mock::for_vcek(&chip);
            assert_verified(&mock.verify(&chip, &[]));
            assert_verified(&mock.verify(&chip, &[]));
            let tries_milan_first = version == 2 && product == Product::Genoa;
            assert_eq!(mock.requests(), 1 + usize::from(tries_milan_first));
        }
    }
}

/// go-sev-guest#72
#[test]
fn the_vcek_is_fetched_by_the_reported_tcb_even_if_an_older_one_is_supplied() {
    let (mut chip, mut older) = (Chip::new(Product::Milan), Chip::new(Product::Milan));
    chip.report.current_tcb.0[7] += 1;
    older.set("3.8", vec![2, 1, 100]);
    assert_verified(&Mock::for_vcek(&chip).verify(&chip, &[&older.certificate()]));
}

/// go-sev-guest#69
#[test]
fn nothing_is_downloaded_for_a_missing_vlek_a_masked_chip_or_a_whole_chain() {
    let mock = Mock::new(Vec::new());
    assert_missing(
        &mock.verify(&Chip::new(Product::Milan).with_vlek(), &[]),
        "only the cloud provider has it",
    );
    let mut chip = Chip::new(Product::Milan);
    chip.report.chip_id = [0; 64];
    assert_missing(&mock.verify(&chip, &[]), "masks the chip ID");
    assert_verified(&mock.verify(&chip, &[&chip.certificate()]));
    assert_eq!(mock.requests(), 0);
}

#[test]
fn the_asvk_above_a_vlek_is_fetched() {
    let chip = Chip::new(Product::Genoa).with_vlek();
    let chain = [chip.intermediate(), chip.root()].map(|der| pem::Pem::new("CERTIFICATE", der));
    let mock = Mock::new(vec![(
        "/vlek/v1/Genoa/cert_chain".into(),
        pem::encode_many(&chain).into(),
    )]);
    assert_verified(&mock.verify(&chip, &[&chip.certificate()]));
}

#[test]
fn venices_root_is_fetched_with_its_vcek_and_only_the_pinned_one_is_kept() {
    let chip = Chip::new(Product::Venice);
    let serving = |root: Vec<u8>| {
        let path = format!(
            "/vcek/v1/Venice/{}?fmcSPL=01&teeSPL=02&snpSPL=200",
            "c1".repeat(8)
        );
        let chain = [chip.intermediate(), root].map(|der| pem::Pem::new("CERTIFICATE", der));
        Mock::new(vec![
            (
                "/vcek/v1/Venice/cert_chain".into(),
                pem::encode_many(&chain).into(),
            ),
            (path, chip.certificate()),
        ])
    };
    let mock = serving(chip.root());
    assert_verified(&mock.verify(&chip, &[&chip.certificate()]));
    assert_eq!(mock.requests(), 1);
    assert_verified(&mock.verify(&chip, &[]));
    assert_eq!(mock.requests(), 2);
    assert_verified(&serving(chip.root()).verify(&chip, &[]));
    assert_missing(
        &serving(chip.root_with_key(1)).verify(&chip, &[]),
        "not what was asked for",
    );
}

#[test]
fn a_short_pause_is_waited_out_and_a_long_one_binds_every_user_of_the_cache() {
    let chip = Chip::new(Product::Milan);
    let mock = Mock::for_vcek(&chip);
    mock.state
        .lock()
        .unwrap()
        .refusals
        .push("429 Too Many Requests\r\nRetry-After: 1");
    assert_verified(&mock.verify(&chip, &[]));
    let times = mock.state.lock().unwrap().requests.clone();
    // The pause is counted from a file's time, which is coarse.
    assert!(times.len() == 2 && times[1] - times[0] > Duration::from_millis(950));

    mock.state
        .lock()
        .unwrap()
        .refusals
        .push("429 Too Many Requests\r\nRetry-After: 3000");
    for id in [2, 3] {
        let mut other = Chip::new(Product::Milan);
        other.set_id(&[id; 64]);
        assert_missing(&mock.verify(&other, &[]), "try again in");
    }
    assert_verified(&mock.verify(&chip, &[]));
    assert_eq!(mock.requests(), 3);
}

#[test]
fn a_failed_request_is_reported_and_not_repeated_at_once() {
    let (chip, mock) = (Chip::new(Product::Milan), Mock::new(Vec::new()));
    let (mut verifier, report) = (chip.verifier(&[]), chip.signed_report());
    verifier.key_server = mock.server();
    for _ in 0..2 {
        assert_missing(&verifier.verify(report.as_bytes()), "404");
    }
    assert_eq!(mock.requests(), 1);
}

#[test]
fn neither_the_server_nor_the_cache_is_trusted() {
    let (chip, mut other) = (Chip::new(Product::Milan), Chip::new(Product::Milan));
    other.set_id(&[2; 64]);
    for answer in [other.certificate(), b"<html>".to_vec()] {
        assert_missing(
            &Mock::new(vec![(vcek_path(&chip), answer)]).verify(&chip, &[]),
            "not what was asked for",
        );
    }

    let mock = Mock::for_vcek(&chip);
    assert_verified(&mock.verify(&chip, &[]));
    for file in fs::read_dir(mock.cache.path()).unwrap() {
        fs::write(file.unwrap().path(), &chip.certificate()[..100]).unwrap();
    }
    assert_verified(&mock.verify(&chip, &[]));
    assert_eq!(mock.requests(), 2);
}

#[test]
fn a_required_revocation_list_is_fetched_once() {
    let chip = Chip::new(Product::Milan);
    let verify = |mock: &Mock| {
        let mut verifier = chip.verifier(&[&chip.certificate()]);
        (verifier.key_server, verifier.require_crl) = (mock.server(), true);
        verifier.verify(chip.signed_report().as_bytes())
    };
    let serving = |serial| {
        Mock::new(vec![(
            "/vcek/v1/Milan/crl".into(),
            chip.revocation_list(serial, NOW),
        )])
    };
    let mock = serving(7);
    for _ in 0..2 {
        assert_eq!(
            outcome(&verify(&mock), Link::Revocation),
            Some(Outcome::Pass)
        );
    }
    assert_eq!(mock.requests(), 1);
    assert_refused(
        &verify(&serving(INTERMEDIATE_SERIAL)),
        Link::Revocation,
        Cause::Revoked,
    );
    assert_refused(
        &verify(&Mock::new(Vec::new())),
        Link::Revocation,
        Cause::NoRevocationList,
    );
}

#[test]
fn an_https_server_is_spoken_to_in_tls() {
    let (chip, cache) = (Chip::new(Product::Milan), tempfile::tempdir().unwrap());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    let server = thread::spawn(move || {
        let mut start = [0; 2];
        listener.accept().unwrap().0.read_exact(&mut start).unwrap();
        start
    });
    let mut verifier = chip.verifier(&[]);
    verifier.key_server = Some(KeyServer::new(&url, cache.path()));
    assert_missing(&verifier.verify(chip.signed_report().as_bytes()), &url);
    assert_eq!(server.join().unwrap(), [0x16, 3], "a TLS handshake record");
}
