//! IGVM files for the tests, written and measured by the `igvm` crate.

use igvm::snp_defs::{SevSelector, SevVmsa};
use igvm::{IgvmDirectiveHeader as Directive, IgvmFile, IgvmInitializationHeader};
use igvm_defs::{IGVM_VHS_PARAMETER, IgvmPageDataFlags, IgvmPageDataType};
use zerocopy::FromZeros;

const BASE: u64 = 0x80_0000;
pub const DIRECT_VMSA: u64 = BASE - 0x5000;
pub const LEGACY_VMSA: u64 = 0xffff_ffff_f000;

pub struct Firmware {
    pub file: Vec<u8>,
    pub measurement: [u8; 48],
}

pub fn page(gpa: u64, data_type: IgvmPageDataType, data: &[u8]) -> Directive {
    Directive::PageData {
        gpa,
        compatibility_mask: 1,
        flags: IgvmPageDataFlags::new(),
        data_type,
        data: data.to_vec(),
    }
}

fn vmsa(gpa: u64) -> Directive {
    let flat = |selector, attrib| SevSelector {
        selector,
        attrib,
        limit: u32::MAX,
        base: 0,
    };
    let mut vmsa = Box::new(SevVmsa::new_zeroed());
    vmsa.cs = flat(8, 0xc9b);
    (vmsa.ds, vmsa.es, vmsa.ss) = (flat(16, 0xc93), flat(16, 0xc93), flat(16, 0xc93));
    (vmsa.cr0, vmsa.efer, vmsa.rflags, vmsa.rip) = (0x31, 0x1000, 2, BASE);
    (vmsa.xcr0, vmsa.mxcsr) = (1, 0x1f80);
    vmsa.sev_features = 0x29.into();
    Directive::SnpVpContext {
        gpa,
        compatibility_mask: 1,
        vp_index: 0,
        vmsa,
    }
}

/// `image` at 8 MiB. Below it: the scenario, the secrets, CPUID and the parameters.
pub fn build(image: &[u8], scenario: u32, extra: Vec<Directive>, vmsa_gpa: u64) -> Firmware {
    let parameter = |byte_offset| IGVM_VHS_PARAMETER {
        parameter_area_index: 0,
        byte_offset,
    };
    let mut directives = vec![
        page(
            BASE - 0x4000,
            IgvmPageDataType::NORMAL,
            &scenario.to_le_bytes(),
        ),
        page(BASE - 0x3000, IgvmPageDataType::SECRETS, &[]),
        page(BASE - 0x2000, IgvmPageDataType::CPUID_DATA, &[]),
        Directive::ParameterArea {
            number_of_bytes: 4096,
            parameter_area_index: 0,
            initial_data: Vec::new(),
        },
        Directive::VpCount(parameter(0)),
        Directive::MemoryMap(parameter(8)),
        Directive::ParameterInsert(igvm_defs::IGVM_VHS_PARAMETER_INSERT {
            gpa: BASE - 0x1000,
            compatibility_mask: 1,
            parameter_area_index: 0,
        }),
    ];
    for (gpa, data) in (BASE..).step_by(4096).zip(image.chunks(4096)) {
        directives.push(page(gpa, IgvmPageDataType::NORMAL, data));
    }
    directives.extend(extra);
    directives.push(vmsa(vmsa_gpa));
    let policy = vec![IgvmInitializationHeader::GuestPolicy {
        policy: 0x30000,
        compatibility_mask: 1,
    }];
    let platform =
        igvm::IgvmPlatformHeader::SupportedPlatform(igvm_defs::IGVM_VHS_SUPPORTED_PLATFORM {
            compatibility_mask: 1,
            highest_vtl: 0,
            platform_type: igvm_defs::IgvmPlatformType::SEV_SNP,
            platform_version: 1,
            shared_gpa_boundary: 0,
        });
    let measurement = igvm::measurement::generate_snp_measurement(&policy, &directives, 1).unwrap();
    let mut file = Vec::new();
    IgvmFile::new(igvm::IgvmRevision::V1, vec![platform], policy, directives)
        .unwrap()
        .serialize(&mut file)
        .unwrap();
    Firmware { file, measurement }
}
