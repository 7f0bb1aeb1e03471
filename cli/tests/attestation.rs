//! `verify`, `policy` and `measure`, on a quote that the firmware made on the simulator.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

/// A folder with a copy of `attest/samples`, in which the command runs.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        let samples = concat!(env!("CARGO_MANIFEST_DIR"), "/../attest/samples");
        for file in fs::read_dir(samples).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), folder.0.path().join(file.file_name())).unwrap();
        }
        folder
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    fn write(&self, name: &str, bytes: &[u8]) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }

    #[track_caller]
    fn run(&self, arguments: &str, status: i32) -> String {
        let mut command = Command::new(env!("CARGO_BIN_EXE_nestedsgx"));
        command
            .args(arguments.split_whitespace())
            .current_dir(&self.0);
        let Output {
            status: found,
            stdout,
            stderr,
        } = command.output().unwrap();
        let (stdout, stderr) = (
            String::from_utf8(stdout).unwrap(),
            String::from_utf8(stderr).unwrap(),
        );
        assert_eq!(found.code(), Some(status), "{arguments}\n{stdout}{stderr}");
        if stdout.is_empty() { stderr } else { stdout }
    }

    #[track_caller]
    fn json(&self, arguments: &str, status: i32) -> Value {
        serde_json::from_str(&self.run(&format!("{arguments} --json"), status)).unwrap()
    }

    #[track_caller]
    fn assert_refused(&self, arguments: &str, cause: &str) {
        let json = self.json(&format!("verify {arguments}"), 1);
        assert_eq!(
            (&json["verified"], &json["cause"]),
            (&false.into(), &cause.into()),
            "{arguments}"
        );
    }
}

#[test]
fn a_stored_quote_verifies_and_each_altered_link_is_refused() {
    let folder = Folder::new();
    let json = folder.json("verify quote.bin --expect expected.toml", 0);
    assert_eq!(
        (&json["verified"], &json["identity_checked"]),
        (&true.into(), &true.into())
    );
    assert_eq!(
        (&json["product"], &json["vmpl"]),
        (&"Simulated".into(), &0.into())
    );

    let quote = folder.read("quote.bin");
    let table = 1813 + 4 + folder.read("policy.bin").len() + 4;
    let last_byte_of = |entry: usize| {
        let word =
            |at| u32::from_le_bytes(quote[table + 24 * entry + at..][..4].try_into().unwrap());
        table + (word(16) + word(20)) as usize - 1
    };
    for (at, link, cause) in [
        (last_byte_of(2), "root", "bad_certificate"),
        (last_byte_of(1), "intermediate", "bad_certificate"),
        (last_byte_of(0), "signing_certificate", "bad_certificate"),
        (629 + 0x180, "certificate_tcb", "tcb_mismatch"),
        (629 + 0x1a0, "chip_id", "chip_id_mismatch"),
        (629 + 0x90, "report_signature", "bad_report_signature"),
        (540, "attestation_key", "key_not_bound"),
        (440, "quote_signature", "bad_quote_signature"),
        (48 + 64, "quote_signature", "bad_quote_signature"),
        (1817 + 16, "quote_signature", "bad_quote_signature"),
    ] {
        let mut altered = quote.clone();
        altered[at] ^= 1;
        folder.write("altered", &altered);
        let json = folder.json("verify altered --expect expected.toml", 1);
        let failed = json["checks"]
            .as_array()
            .unwrap()
            .iter()
            .find(|check| check["result"] == "fail")
            .unwrap();
        assert_eq!(
            (&failed["link"], &json["cause"]),
            (&link.into(), &cause.into()),
            "byte {at}"
        );
    }
}

#[test]
fn each_flag_replaces_the_files_expectation() {
    let folder = Folder::new();
    let (short, long) = ("01".repeat(32), "01".repeat(48));
    for (flag, cause) in [
        (format!("--mrenclave {short}"), "identity_mismatch"),
        (format!("--mrsigner {short}"), "identity_mismatch"),
        ("--product-id 1".into(), "identity_mismatch"),
        ("--min-svn 1".into(), "svn_too_old"),
        (format!("--min-cpusvn {}", "ff".repeat(16)), "svn_too_old"),
        ("--report-data 01".into(), "report_data_mismatch"),
        (format!("--measurement {long}"), "firmware_mismatch"),
        (format!("--id-key {long}"), "firmware_mismatch"),
        (format!("--author-key {long}"), "firmware_mismatch"),
        ("--family-id 01".into(), "firmware_mismatch"),
        ("--image-id 01".into(), "firmware_mismatch"),
        ("--min-guest-svn 2".into(), "svn_too_old"),
        (format!("--owner {short}"), "untrusted_owner"),
        ("--min-policy 3".into(), "policy_too_old"),
        ("--min-policy 1".into(), "policy_too_old"),
        ("--min-tcb snp=25".into(), "tcb_too_old"),
        (
            "--require-platform ciphertext-hiding".into(),
            "platform_mismatch",
        ),
        (format!("--chip-id {}", "01".repeat(8)), "chip_not_listed"),
        ("--require-crl".into(), "no_revocation_list"),
        ("--at 1".into(), "not_yet_valid"),
    ] {
        folder.assert_refused(&format!("quote.bin --expect expected.toml {flag}"), cause);
    }
}

#[test]
fn each_refusal_by_default_names_the_flag_that_lifts_it() {
    let folder = Folder::new();
    let measurement = folder.json("verify quote.bin", 1)["measurement"].take();
    let mut command = format!(
        "verify quote.bin --measurement {}",
        measurement.as_str().unwrap()
    );
    for cause in ["simulated", "untrusted_signer", "untrusted_owner"] {
        let json = folder.json(&command, 1);
        assert_eq!(json["cause"], cause);
        command += json["error"]
            .as_str()
            .unwrap()
            .rsplit_once("pass")
            .unwrap()
            .1;
    }
    assert!(
        folder
            .run(&command, 0)
            .contains("The identity was NOT checked")
    );
}

/// Whether or not a firmware is installed beside the command, it is not the sample's.
#[test]
fn a_quote_from_firmware_that_nobody_named_is_refused() {
    let json = Folder::new().json("verify quote.bin --allow-simulated", 1);
    let cause = json["cause"].as_str().unwrap();
    assert!(
        ["firmware_mismatch", "firmware_not_named"].contains(&cause),
        "{json}"
    );
}

#[test]
fn unreadable_input_is_a_refusal_and_a_bad_flag_is_wrong_usage() {
    let folder = Folder::new();
    for arguments in [
        "absent",
        "/dev/zero",
        "/dev/null",
        "quote.bin --certs absent",
    ] {
        folder.assert_refused(arguments, "malformed");
    }
    assert!(
        folder
            .run("verify quote.bin --mrenclave 00", 2)
            .contains("--mrenclave: 64 hex digits")
    );
    assert!(
        folder
            .run("verify quote.bin --expect quote.bin", 1)
            .contains("quote.bin")
    );
    assert!(
        folder
            .run("measure quote.bin", 1)
            .contains("not an IGVM file")
    );
    folder.run("measure --id-block out", 2);
}

#[test]
fn a_missing_vcek_is_fetched_only_on_request() {
    let folder = Folder::new();
    let quote = folder.read("quote.bin");
    folder.write("report", &quote[629..1813]);
    let message = folder.run("verify report --allow-simulated", 1);
    assert!(message.contains("the VCEK is missing; supply it with --certs, or pass --fetch"));

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        BufReader::new(&stream)
            .lines()
            .find(|line| line.as_ref().unwrap().is_empty());
        stream
            .write_all(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
            .unwrap();
    });
    let message = folder.run(
        &format!("verify report --fetch --kds-url {url} --cache cache"),
        1,
    );
    assert!(message.contains("the server answered 404"), "{message}");
    assert!(folder.0.path().join("cache").is_dir());
}

#[test]
fn a_tls_address_is_connected_to_and_a_failed_handshake_is_a_refusal() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream.write_all(b"SSH-2.0-Server\r\n").unwrap();
        std::io::copy(&mut stream, &mut std::io::sink())
    });
    let message = Folder::new().run(&format!("verify tls://{address}"), 1);
    assert!(message.contains("the TLS handshake failed"), "{message}");
}

#[test]
fn a_policy_is_made_signed_and_shown() {
    let folder = Folder::new();
    let owner = folder.run("policy keygen owner.pem", 0);
    assert_eq!(folder.run("policy owner owner.pem", 0), owner);
    folder.write("policy.toml", folder.run("policy new", 0).as_bytes());
    folder.run("policy sign policy.toml --key owner.pem --output signed", 0);
    assert!(folder.run("policy show signed", 0).contains(&owner));
    assert!(
        folder
            .run("policy show policy.toml", 1)
            .contains("not a signed policy")
    );
    assert!(
        folder
            .run(
                "policy sign policy.toml --key owner.pem --output owner.pem",
                1
            )
            .contains("is an input")
    );

    let stored = folder.json("policy show policy.bin", 0);
    assert_eq!(stored["allow"], serde_json::json!(["export", "import"]));
    assert_eq!(
        stored["owner"],
        folder.json("verify quote.bin", 1)["host_data"]
    );
}
