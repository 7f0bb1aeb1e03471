//! The real reports in `../shared/snp-reports`, beside the checkout. Without that folder,
//! `build.rs` has the tests that need it ignored.

use std::fs;
use std::path::{Path, PathBuf};

use nestedsgx_attest::{Collateral, Verdict, Verifier};
use serde_json::Value;

pub struct Samples(PathBuf);

/// A report with its chain in DER.
#[derive(Clone)]
pub struct Sample {
    pub folder: PathBuf,
    pub report: Vec<u8>,
    pub root: Vec<u8>,
    pub intermediate: Vec<u8>,
    pub signing: Vec<u8>,
    pub expected: Value,
}

impl Samples {
    pub fn reports() -> Self {
        Self::in_shared("snp-reports")
    }

    /// Public files in other software's wrappers.
    pub fn wrapped() -> Self {
        Self::in_shared("wrapped-evidence")
    }

    fn in_shared(name: &str) -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("../../../shared")
            .join(name);
        Self(folder)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.join(name)).unwrap()
    }

    pub fn get(&self, name: &str) -> Sample {
        let folder = self.0.join(name);
        let read = |names: &[&str]| {
            names
                .iter()
                .find_map(|name| fs::read(folder.join(name)).ok())
                .unwrap()
        };
        let der = |names| pem::parse(read(names)).unwrap().into_contents();
        Sample {
            report: read(&["report.bin"]),
            root: der(&["ark.pem"]),
            intermediate: der(&["ask.pem", "asvk.pem"]),
            signing: read(&["vcek.der", "vlek.der"]),
            expected: serde_json::from_slice(&read(&["expected.json"])).unwrap(),
            folder,
        }
    }

    pub fn all(&self) -> Vec<Sample> {
        let entries = fs::read_dir(&self.0).unwrap().map(Result::unwrap);
        let all: Vec<_> = entries
            .filter(|entry| entry.path().join("report.bin").exists())
            .map(|entry| self.get(entry.file_name().to_str().unwrap()))
            .collect();
        assert!(!all.is_empty());
        all
    }
}

impl Sample {
    pub fn time(&self, name: &str) -> u64 {
        self.expected[name].as_u64().unwrap()
    }

    /// A verifier with these certificates, at a time when the sample's chain is valid.
    pub fn verifier(&self, certificates: &[&[u8]]) -> Verifier {
        let mut verifier = Verifier::new();
        verifier.at = Some(self.time("verify_at_unix"));
        verifier.expectations.allow_debug = self.expected["debug"] == true;
        // These chips had the firmware of their day.
        verifier.expectations.allow_outdated = true;
        for bytes in certificates {
            verifier
                .collateral
                .extend(Collateral::parse(bytes).unwrap());
        }
        verifier
    }

    pub fn with_chain(&self) -> Verifier {
        self.verifier(&[&self.root, &self.intermediate, &self.signing])
    }

    pub fn verify_with(&self, certificates: &[&[u8]]) -> Verdict {
        self.verifier(certificates).verify(&self.report)
    }
}
