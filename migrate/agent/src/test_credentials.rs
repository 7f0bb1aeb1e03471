//! A certificate for the tests.

use std::process::Command;

use nestedsgx_net::Credentials;

/// Makes credentials for 127.0.0.1. The files last as long as the folder.
pub fn self_signed() -> (tempfile::TempDir, Credentials) {
    let folder = tempfile::tempdir().unwrap();
    let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=a \
            -addext basicConstraints=CA:false -addext subjectAltName=IP:127.0.0.1 -keyout key -out crt";
    let made = Command::new("openssl")
        .args(arguments.split_whitespace())
        .current_dir(&folder)
        .output();
    assert!(made.unwrap().status.success());
    let credentials = Credentials {
        certificate: folder.path().join("crt"),
        key: folder.path().join("key"),
        authority: folder.path().join("crt"),
    };
    (folder, credentials)
}
