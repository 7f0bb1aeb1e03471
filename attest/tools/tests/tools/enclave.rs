//! Enclave files. The `sgxs` crate writes the stream, and OpenSSL and `objcopy` do the rest.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nestedsgx_abi::sgx::SigStruct;
use nestedsgx_attest_tools::measure::measure;
use serde_json::{Value, json};
use sgxs::sgxs::{CanonicalSgxsWriter, MeasECreate, SecinfoTruncated};
use sha2::{Digest, Sha256};
use zerocopy::{FromZeros, IntoBytes};

use crate::assert_error;

fn shell(folder: &Path, script: &str) -> Vec<u8> {
    let output = Command::new("sh")
        .args(["-ec", script])
        .current_dir(folder)
        .output()
        .unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    output.stdout
}

fn stream(content: u8) -> Vec<u8> {
    let mut bytes = Vec::new();
    let ecreate = MeasECreate {
        ssaframesize: 1,
        size: 0x4000,
    };
    let mut writer = CanonicalSgxsWriter::new(&mut bytes, ecreate, true).unwrap();
    let (mut data, secinfo) = (&[content; 8192][..], SecinfoTruncated::default());
    writer
        .write_pages(Some(&mut data), 2, None, secinfo)
        .unwrap();
    bytes
}

/// A SIGSTRUCT for `stream`, and what `measure` must say of it.
fn sign(folder: &Path, stream: &[u8]) -> (SigStruct, Value) {
    let mut sigstruct = SigStruct {
        header: SigStruct::HEADER,
        enclavehash: Sha256::digest(stream).into(),
        isvprodid: 3,
        isvsvn: 4,
        ..SigStruct::new_zeroed()
    };
    fs::write(folder.join("body"), sigstruct.signed_parts().concat()).unwrap();
    let signature = shell(
        folder,
        "openssl genrsa -3 -out key 3072; openssl sha256 -sign key body",
    );
    let modulus = shell(folder, "openssl rsa -in key -noout -modulus | cut -d= -f2");
    hex::decode_to_slice(modulus.trim_ascii(), &mut sigstruct.modulus).unwrap();
    sigstruct.signature.copy_from_slice(&signature);
    sigstruct.modulus.reverse();
    sigstruct.signature.reverse();
    let identity = json!({
        "mrenclave": hex::encode(sigstruct.enclavehash),
        "mrsigner": hex::encode(Sha256::digest(sigstruct.modulus)),
        "product_id": 3,
        "svn": 4,
    });
    (sigstruct, identity)
}

#[test]
fn each_form_of_a_signed_enclave_gives_its_identity() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, bytes: &[u8]| -> PathBuf {
        fs::write(folder.path().join(name), bytes).unwrap();
        folder.path().join(name)
    };
    let values = |path: &Path| measure(path, None).map(|measured| measured.to_json());
    let (mut sigstruct, identity) = sign(folder.path(), &stream(1));

    let sgxs = write("app.sgxs", &stream(1));
    assert_eq!(
        values(&sgxs).unwrap(),
        json!({"mrenclave": identity["mrenclave"]})
    );
    let sig = write("app.sig", sigstruct.as_bytes());
    assert_eq!(values(&sig).unwrap(), identity);
    assert_eq!(values(&sgxs).unwrap(), identity);
    let unmeasured = [&stream(1)[..], b"UNMEASRD", &[7; 56 + 256]].concat();
    assert_eq!(values(&write("app.esgxs", &unmeasured)).unwrap(), identity);
    assert_error(
        measure(&write("other.sgxs", &stream(2)), Some(&sig)),
        "signs another enclave",
    );
    assert_error(values(&write("cut.sgxs", &stream(1)[..1000])), "cut short");

    let elf = |metadata: &[u8]| {
        write(
            "note",
            &[b"\x0d\0\0\0\0\x50\0\0\x01\0\0\0sgx_metadata\0", metadata].concat(),
        );
        shell(
            folder.path(),
            "objcopy --add-section .note.sgxmeta=note /bin/true enclave.so",
        );
        folder.path().join("enclave.so")
    };
    let metadata = [
        b"\x4c\x0e\x5d\x63\x94\x02\xa8\x86",
        &[0; 56][..],
        sigstruct.as_bytes(),
    ]
    .concat();
    assert_eq!(values(&elf(&metadata)).unwrap(), identity);
    assert_error(values(&elf(&[0; 4096])), "not signed");
    let open_enclave = |sigstruct: &[u8]| {
        write("info", &[&[1; 144], sigstruct, &[0xec; 8]].concat());
        shell(
            folder.path(),
            "objcopy --add-section .oeinfo=info /bin/true enclave.signed",
        );
        values(&folder.path().join("enclave.signed"))
    };
    assert_eq!(open_enclave(sigstruct.as_bytes()).unwrap(), identity);
    assert_error(open_enclave(&[0; 1808]), "run oesign");
    assert_error(values(Path::new("/bin/true")), "not an enclave");

    assert_error(
        values(&write("cut", &sigstruct.as_bytes()[..1807])),
        "cut short",
    );
    sigstruct.isvsvn += 1;
    assert_error(
        values(&write("altered", sigstruct.as_bytes())),
        "signature is wrong",
    );
    assert_error(values(Path::new("/dev/zero")), "not an IGVM file");
}
