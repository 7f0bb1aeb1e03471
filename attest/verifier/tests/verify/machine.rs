//! A machine under the test authority that makes quotes as the monitor does.

use nestedsgx_abi::sgx::ReportBody;
use nestedsgx_attest::{Product, Verdict, Verifier};
use nestedsgx_attest_core::cert_table::{ARK, ASK, CertTable, VCEK};
use nestedsgx_attest_core::policy::{self, Draft, Permissions};
use nestedsgx_attest_core::quote::{self, Contents, Floors};
use p384::pkcs8::EncodePublicKey;
use zerocopy::{FromZeros, IntoBytes};

use crate::authority::{Chip, ec_key};
use crate::table;

pub struct Machine {
    pub chip: Chip,
    pub enclave: ReportBody,
    pub policy: Option<Vec<u8>>,
    pub host_table: Vec<u8>,
    pub restored: bool,
    pub floors: Floors,
    pub root_mitigations: u64,
}

/// A policy and its owner.
pub fn signed_policy(owner_seed: u8, number: u64, permissions: Permissions) -> (Vec<u8>, [u8; 32]) {
    let key = ec_key(owner_seed);
    let spki = p384::PublicKey::from(key.verifying_key())
        .to_public_key_der()
        .unwrap();
    let draft = Draft {
        number,
        permissions,
        rules: &[],
    };
    let mut out = [0; policy::MAX_SIZE];
    let signed = draft.sign(&key, spki.as_bytes().try_into().unwrap(), &mut out);
    (
        signed.unwrap().to_vec(),
        policy::key_digest(spki.as_bytes()),
    )
}

impl Machine {
    pub fn new(product: Product) -> Self {
        let mut chip = Chip::new(product);
        chip.report.report_data = quote::aik_report_data(ec_key(2).verifying_key());
        let mut enclave = ReportBody {
            mrenclave: [0xe1; 32],
            mrsigner: [0x51; 32],
            isvprodid: 7,
            isvsvn: 4,
            reportdata: [0xda; 64],
            cpusvn: [chip.report.committed_tcb.0, [0, 1, 0, 0, 0, 0, 0, 0]]
                .as_flattened()
                .try_into()
                .unwrap(),
            ..ReportBody::new_zeroed()
        };
        enclave.attributes.flags = 5;
        Self {
            host_table: table(&[
                (ARK, &chip.root()),
                (ASK, &chip.intermediate()),
                (VCEK, &chip.certificate()),
            ]),
            root_mitigations: chip.report.launch_mit_vector,
            chip,
            enclave,
            policy: None,
            restored: false,
            floors: Floors::default(),
        }
    }

    pub fn owned(mut self, number: u64) -> Self {
        let (policy, owner) = signed_policy(3, number, Permissions::EXPORT);
        (self.policy, self.chip.report.host_data) = (Some(policy), owner);
        self
    }

    pub fn owner(&self) -> String {
        format!("owner = '{}'\n", hex::encode(self.chip.report.host_data))
    }

    pub fn quote(&self) -> Vec<u8> {
        let contents = Contents {
            report_body: self.enclave.as_bytes().try_into().unwrap(),
            snp_report: &self.chip.signed_report(),
            policy: self.policy.as_deref(),
            restored: self.restored,
            floors: self.floors,
            root_mitigations: self.root_mitigations,
            certificates: CertTable::parse(&self.host_table).unwrap(),
        };
        let mut out = [0xff; quote::MAX_SIZE];
        let size = quote::encode(&contents, &ec_key(2), &mut out).unwrap();
        out[..size].to_vec()
    }

    /// A verifier that trusts this machine's firmware.
    pub fn verifier(&self, certificates: &[&[u8]]) -> Verifier {
        let mut verifier = self.chip.verifier(certificates);
        verifier
            .expectations
            .measurement
            .push(self.chip.report.measurement);
        verifier
    }

    pub fn judge(&self, quote: &[u8], expectations: &str) -> Verdict {
        let mut verifier = self.verifier(&[]);
        if !expectations.is_empty() {
            verifier.expect_toml(expectations.as_bytes()).unwrap();
        }
        verifier.verify(quote)
    }

    pub fn verify(&self, expectations: &str) -> Verdict {
        self.judge(&self.quote(), expectations)
    }
}

/// A line of expectations.
pub fn digest(name: &str, byte: &str, size: usize) -> String {
    format!("{name} = '{}'\n", byte.repeat(size))
}
