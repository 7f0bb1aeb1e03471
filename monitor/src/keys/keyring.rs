//! The seal keys that enclaves brought here from other machines, and what they mean for a request.
//!
//! No record is for a CPUSVN beyond the one that this machine had when it arrived. So an inherited
//! key is never kept under, or replaced by, the root of an earlier version than its own.

use alloc::boxed::Box;

use nestedsgx_abi::sgx::{AttributeFlags, ReportBody};
use sha2::{Digest, Sha256};
use zerocopy::IntoBytes;

use super::CpuSvn;
use super::seal::{Details, Leaves, Scope};
use super::sheet::{Record, Sheet};

/// It takes no memory until the first key arrives.
pub(super) type Keyring = Option<Box<Sheet>>;

/// The digests by which a build is known: as itself, and as any build of its product.
pub(super) fn identities(enclave: &ReportBody) -> [[u8; 32]; 2] {
    let debug = enclave.attributes.has(AttributeFlags::DEBUG);
    [(b"build", enclave.mrenclave), (b"maker", enclave.mrsigner)].map(|(kind, name)| {
        let digest = Sha256::new_with_prefix(kind).chain_update(name);
        let digest = digest.chain_update(enclave.isvprodid.as_bytes());
        digest.chain_update([debug.into()]).finalize().into()
    })
}

/// The keyring of a machine whose own CPUSVN is `current`.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    records: &'a [Record],
    current: CpuSvn,
}

impl<'a> View<'a> {
    pub fn new(keyring: &'a Keyring, current: CpuSvn) -> Self {
        let records = keyring.as_ref().map_or(&[][..], |sheet| sheet.records());
        Self { records, current }
    }

    /// The records that count, oldest first.
    pub fn about(self, subject: [u8; 32]) -> impl DoubleEndedIterator<Item = &'a Record> {
        let counts = move |record: &&Record| record.subject == subject && record.pending == 0;
        self.records.iter().filter(counts)
    }

    /// The CPUSVN that `enclave` sees: the one that it brought, until this machine's is advanced.
    pub fn cpusvn_of(self, enclave: &ReportBody) -> CpuSvn {
        if self.records.is_empty() {
            return self.current;
        }
        let latest = |identity| {
            self.about(identity)
                .rfind(|record| record.arrived_at == self.current.0)
        };
        let brought = identities(enclave).into_iter().find_map(latest);
        brought.map_or(self.current, |record| CpuSvn(record.cpusvn))
    }

    /// The local version that stands for `asked` where no inherited key covers a request. So a
    /// later ISVSVN can seal under another machine's label, and a sibling that has
    /// always run here keeps its `MRENCLAVE` key.
    pub fn local_version(self, enclave: &ReportBody, asked: CpuSvn) -> CpuSvn {
        if asked.labelled_as(self.current) == asked {
            return asked;
        }
        let [build, maker] = identities(enclave);
        let first = (self.about(maker).chain(self.about(build))).find(|r| r.cpusvn == asked.0);
        first.map_or(asked, |record| CpuSvn(record.arrived_at))
    }

    pub fn leaves(self, scope: &Scope, details: &Details) -> Option<Leaves> {
        if self.records.is_empty() {
            return None;
        }
        let record = self.about(scope.digest()).rfind(|record| {
            record.cpusvn == scope.cpusvn
                && record.isv.covers(details.isvsvn)
                && record.config.covers(details.configsvn)
        })?;
        Some(Leaves::under(&record.isv, &record.config, details))
    }
}
