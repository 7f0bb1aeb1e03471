//! The SVSM attestation protocol, by which the guest shows which firmware it runs on.
//!
//! This is the guest's only way to a VMPL0 report. Its `REPORT_DATA` is a SHA-512 digest, so the
//! guest cannot make it begin with one of the monitor's 16-byte tags.

use nestedsgx_abi::protocol;
use nestedsgx_abi::snp::PAGE;
use nestedsgx_abi::snp_report::AttestationReport;
use nestedsgx_abi::svsm_attestation::{
    ATTEST_SERVICES, ATTEST_SINGLE_SERVICE, Buffer, Manifest, NESTEDSGX, Request, Service,
    ServicesManifest,
};
use sha2::{Digest, Sha512};
use zerocopy::{FromZeros, IntoBytes};

use super::{Certificates, Keys};
use crate::error::require;
use crate::platform::GuestAddress;
use crate::{Arguments, Platform, Refusal};

impl Keys {
    /// Answers a call of the attestation protocol.
    pub fn attest(
        &self,
        platform: &impl Platform,
        number: u32,
        args: &mut Arguments,
    ) -> Result<(), Refusal> {
        let manifest = Manifest {
            protocol: protocol::PROTOCOL,
            protocol_version: protocol::VERSION,
            cpusvn: self.roots().map_or([0; 16], |(current, _)| current.cpusvn),
        };
        match number {
            ATTEST_SERVICES => {
                let (request, all) = (
                    platform.guest_value(GuestAddress(args.rcx))?,
                    ServicesManifest::from(manifest),
                );
                answer(platform, &request, all.as_bytes(), args)
            }
            ATTEST_SINGLE_SERVICE => {
                let request = platform.guest_value(GuestAddress(args.rcx))?;
                let after = args.rcx.saturating_add(size_of::<Request>() as u64);
                let service: Service = platform.guest_value(GuestAddress(after))?;
                let known = (service.guid, service.manifest_version, service.reserved);
                require(known == (NESTEDSGX, 0, 0), Refusal::InvalidParameter)?;
                answer(platform, &request, manifest.as_bytes(), args)
            }
            _ => Err(Refusal::UnsupportedCall),
        }
    }
}

fn answer(
    platform: &impl Platform,
    request: &Request,
    manifest: &[u8],
    args: &mut Arguments,
) -> Result<(), Refusal> {
    let outputs = [request.manifest, request.certificates, request.report];
    let is_sound = |buffer: &Buffer| buffer.address % PAGE == 0 && buffer.size >> 32 == 0;
    let nonce_fits = request.nonce.size <= PAGE - request.nonce.address % PAGE;
    let sound = nonce_fits && outputs.iter().all(is_sound);
    require(sound, Refusal::InvalidParameter)?;

    let mut page = [0; PAGE as usize];
    let nonce = &mut page[..request.nonce.size as usize];
    platform.read_guest(GuestAddress(request.nonce.address), nonce)?;
    let digest = Sha512::new_with_prefix(nonce).chain_update(manifest);

    let mut table = Certificates::new_box_zeroed().or(Err(Refusal::NoMemory))?;
    let wanted = (request.certificates.size != 0).then_some(&mut *table);
    let report = platform.report(&digest.finalize().into(), wanted);
    let report: AttestationReport = report.or(Err(Refusal::Unavailable))?;
    // A table ends with an entry whose GUID is zero.
    let certificates = match table.starts_with(&[0; 16]) {
        true => &[][..],
        false => &table[..],
    };

    let contents = [manifest, certificates, report.as_bytes()];
    [args.rcx, args.rdx, args.r8] = contents.map(|bytes| bytes.len() as u64);
    let pairs = || core::iter::zip(outputs, contents).filter(|(_, bytes)| !bytes.is_empty());
    let all_fit = pairs().all(|(buffer, bytes)| bytes.len() as u64 <= buffer.size);
    require(all_fit, Refusal::InvalidParameter)?;
    for (buffer, bytes) in pairs() {
        platform.write_guest(GuestAddress(buffer.address), bytes)?;
    }
    Ok(())
}
