//! The SVSM attestation protocol.

use nestedsgx_abi::snp_report::AttestationReport;
use nestedsgx_abi::svsm_attestation::{ATTEST_SERVICES, ATTEST_SINGLE_SERVICE, NESTEDSGX};
use nestedsgx_amd_sp::{CertificateTable, Settings};
use nestedsgx_attest_core::cert_table::{CertTable, VCEK};
use nestedsgx_attest_core::report_data::Purpose;
use sha2::{Digest, Sha512};
use zerocopy::{FromBytes, IntoBytes};

use super::vm::{MEMORY_SIZE, Vm, request as request_key, settings};
use crate::{Arguments, Refusal};

/// The address and size of the report, nonce, manifest and certificates; then the service.
fn request() -> [u64; 11] {
    let mut words = [
        0x1000, 0x1000, 0xfc0, 64, 0x2000, 0x1000, 0x3000, 0x4000, 0, 0, 0,
    ];
    words[8..10].as_mut_bytes().copy_from_slice(&NESTEDSGX);
    words
}

fn attest(vm: &Vm, number: u32, request: [u64; 11]) -> (Result<(), Refusal>, [u64; 3]) {
    vm.memory.lock()[..0x58].copy_from_slice(request.as_bytes());
    let mut args = Arguments::default();
    let status = vm.keys.attest(vm, number, &mut args);
    (status, [args.rcx, args.rdx, args.r8])
}

#[test]
fn the_guests_nonce_is_hashed_with_the_manifest_and_never_used_as_it_is() {
    let vm = Vm::on(settings());
    let nonce = Purpose::Aik.report_data(b"the guest's own key");
    vm.memory.lock()[0xfc0..0x1000].copy_from_slice(&nonce);
    for (number, size) in [(ATTEST_SERVICES, 72), (ATTEST_SINGLE_SERVICE, 24)] {
        let answer = attest(&vm, number, request());
        assert_eq!(answer, (Ok(()), [size, 0x4000, 0x4a0]));
        let memory = vm.memory.lock();
        let manifest = &memory[0x2000..][..size as usize];
        let (report, _) = AttestationReport::read_from_prefix(&memory[0x1000..]).unwrap();
        let digest = Sha512::digest([&nonce, manifest].concat());
        assert_eq!((report.vmpl, report.report_data), (0, digest.into()));
        assert!(manifest.ends_with(&request_key().cpusvn));
        let table = CertTable::parse(&memory[0x3000..0x7000]).unwrap();
        assert!(table.get(&VCEK).is_some());
    }
}

#[test]
fn bad_requests_are_refused_and_a_short_buffer_learns_the_sizes() {
    use Refusal::{InvalidAddress, InvalidParameter};
    let vm = Vm::on(Settings {
        certificates: CertificateTable::Empty,
        ..settings()
    });
    let changed = |word: usize, value| {
        let mut request = request();
        request[word] = value;
        attest(&vm, ATTEST_SINGLE_SERVICE, request)
    };
    assert_eq!(changed(1, 0x49f), (Err(InvalidParameter), [24, 0, 0x4a0]));
    assert_eq!(changed(7, 0), (Ok(()), [24, 0, 0x4a0]));
    for (word, value, refusal) in [
        (0, 0x1008, InvalidParameter),
        (0, MEMORY_SIZE, InvalidAddress),
        (1, 1 << 32, InvalidParameter),
        (2, u64::MAX - 0xfff, InvalidAddress),
        (3, 65, InvalidParameter),
        (3, u64::MAX, InvalidParameter),
        (5, 23, InvalidParameter),
        (8, 0, InvalidParameter),
        (10, 1, InvalidParameter),
    ] {
        assert_eq!(changed(word, value).0, Err(refusal), "{word} {value:#x}");
    }
    assert_eq!(attest(&vm, 2, request()).0, Err(Refusal::UnsupportedCall));
}
