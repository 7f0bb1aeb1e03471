//! Launch measurements, beside the `igvm` crate's own, and ID blocks.

use igvm::measurement::generate_snp_measurement;
use igvm::snp_defs::SevVmsa;
use igvm::{
    IgvmDirectiveHeader, IgvmFile, IgvmInitializationHeader, IgvmPlatformHeader, IgvmRevision,
};
use igvm_defs::{
    IGVM_VHS_PARAMETER_INSERT, IGVM_VHS_SUPPORTED_PLATFORM, IgvmPageDataFlags, IgvmPageDataType,
    IgvmPlatformType,
};
use nestedsgx_attest_tools::firmware::{Launch, measure};
use nestedsgx_attest_tools::id_block::{self, Release};
use p384::ecdsa::signature::Verifier;
use p384::ecdsa::{Signature, SigningKey, VerifyingKey};
use sha2::{Digest, Sha384};
use zerocopy::FromZeros;

use crate::assert_error;

fn page(
    number: u64,
    flags: IgvmPageDataFlags,
    data_type: IgvmPageDataType,
    data: &[u8],
) -> IgvmDirectiveHeader {
    IgvmDirectiveHeader::PageData {
        gpa: number << 12,
        compatibility_mask: 1,
        flags,
        data_type,
        data: data.to_vec(),
    }
}

fn normal(number: u64, data: &[u8]) -> IgvmDirectiveHeader {
    page(
        number,
        IgvmPageDataFlags::new(),
        IgvmPageDataType::NORMAL,
        data,
    )
}

fn vmsa() -> IgvmDirectiveHeader {
    let mut vmsa = SevVmsa::new_box_zeroed().unwrap();
    vmsa.rip = 0x1000;
    IgvmDirectiveHeader::SnpVpContext {
        gpa: 10 << 12,
        compatibility_mask: 1,
        vp_index: 0,
        vmsa,
    }
}

/// The file, and its measurement by the `igvm` crate.
fn pack(directives: Vec<IgvmDirectiveHeader>) -> (Vec<u8>, [u8; 48]) {
    let platform = IgvmPlatformHeader::SupportedPlatform(IGVM_VHS_SUPPORTED_PLATFORM {
        compatibility_mask: 1,
        highest_vtl: 0,
        platform_type: IgvmPlatformType::SEV_SNP,
        platform_version: 1,
        shared_gpa_boundary: 0,
    });
    let policy = vec![IgvmInitializationHeader::GuestPolicy {
        policy: 0x30000,
        compatibility_mask: 1,
    }];
    let measurement = generate_snp_measurement(&policy, &directives, 1).unwrap();
    let mut bytes = Vec::new();
    let file = IgvmFile::new(IgvmRevision::V1, vec![platform], policy, directives);
    file.unwrap().serialize(&mut bytes).unwrap();
    (bytes, measurement)
}

#[test]
fn every_kind_of_page_measures_as_in_the_igvm_crate() {
    let flags = IgvmPageDataFlags::new();
    let (file, measurement) = pack(vec![
        normal(1, &[7; 4096]),
        normal(2, b"a short page"),
        page(3, flags, IgvmPageDataType::SECRETS, &[]),
        page(4, flags, IgvmPageDataType::CPUID_DATA, &[1]),
        page(
            5,
            flags.with_unmeasured(true),
            IgvmPageDataType::NORMAL,
            &[2],
        ),
        page(6, flags.with_shared(true), IgvmPageDataType::NORMAL, &[3]),
        IgvmDirectiveHeader::ParameterArea {
            number_of_bytes: 8192,
            parameter_area_index: 0,
            initial_data: Vec::new(),
        },
        IgvmDirectiveHeader::ParameterInsert(IGVM_VHS_PARAMETER_INSERT {
            gpa: 7 << 12,
            compatibility_mask: 1,
            parameter_area_index: 0,
        }),
        normal(9, &[]),
        vmsa(),
    ]);
    let expected = Launch {
        measurement,
        guest_policy: 0x30000,
    };
    assert_eq!(measure(&file).unwrap(), expected);
    for size in (0..file.len()).step_by(61) {
        assert_error(measure(&file[..size]), "not a whole IGVM file");
    }
}

#[test]
fn a_file_that_hosts_would_measure_differently_is_refused() {
    assert_error(
        measure(&pack(vec![vmsa(), normal(1, &[1])]).0),
        "follows a VMSA",
    );
    assert_error(measure(&pack(vec![normal(1, &[1])]).0), "no SEV-SNP VMSA");
}

#[test]
fn an_id_block_has_amds_layout_and_verifies_under_the_key_in_it() {
    let launch = Launch {
        measurement: [9; 48],
        guest_policy: 0x30000,
    };
    let release = Release {
        family_id: [1; 16],
        image_id: [2; 16],
        svn: 5,
    };
    let key = SigningKey::from_slice(&[3; 48]).unwrap();
    let file = id_block::sign(&launch, &release, &key);
    let (block, page) = file.split_at(96);
    let tail = [1, 0, 0, 0, 5, 0, 0, 0, 0, 0, 3, 0, 0, 0, 0, 0];
    assert_eq!(block, [&[9; 48][..], &[1; 16], &[2; 16], &tail].concat());
    assert_eq!((page.len(), page[0], page[0x240]), (4096, 1, 2));

    let pair = |at: usize| {
        [at, at + 72]
            .map(|at| page[at..][..48].iter().rev().copied().collect::<Vec<_>>())
            .concat()
    };
    let in_page = VerifyingKey::from_sec1_bytes(&[vec![4], pair(0x244)].concat()).unwrap();
    in_page
        .verify(block, &Signature::from_slice(&pair(0x40)).unwrap())
        .unwrap();
    assert_eq!(
        id_block::key_digest(key.verifying_key()),
        *Sha384::digest(&page[0x240..0x644])
    );
}
