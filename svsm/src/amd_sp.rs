//! The AMD-SP under the monitor: the one channel on VMPCK0, and its way through the host.

use crate::boot::{firmware, secrets_page};
use crate::cpu::Cpu;
use crate::host::{CERTIFICATES, REQUEST, RESPONSE};
use nestedsgx_abi::snp::PAGE;
use nestedsgx_abi::snp::ghcb::{exit, field};
use nestedsgx_abi::snp_report::AttestationReport;
use nestedsgx_abi::snp_request::{KeySelection, RequestError};
use nestedsgx_ghcb::{Ghcb, SharedMemory};
use nestedsgx_guest_message::{Channel, Host};
use nestedsgx_monitor::keys::{Certificates, CpuSvn, SecureProcessor};
use spin::{Mutex, MutexGuard, Once};
use zeroize::Zeroizing;

/// Its lock also guards the shared pages.
fn channel() -> MutexGuard<'static, Channel> {
    static CHANNEL: Once<Mutex<Channel>> = Once::new();
    let open = || Mutex::new(Channel::new(&secrets_page().vmpck[0]));
    CHANNEL.call_once(open).lock()
}

impl SecureProcessor for Cpu {
    fn launch_cpusvn(&self) -> Option<CpuSvn> {
        firmware().cpusvn
    }

    fn derived_key(&self, selection: &KeySelection) -> Result<Zeroizing<[u8; 32]>, RequestError> {
        channel().derived_key(&mut Relay(self.ghcb), selection)
    }

    fn report(
        &self,
        report_data: &[u8; 64],
        certificates: Option<&mut Certificates>,
    ) -> Result<AttestationReport, RequestError> {
        channel().report(&mut Relay(self.ghcb), report_data, certificates)
    }
}

struct Relay(Ghcb);

impl Host for Relay {
    fn guest_request(
        &mut self,
        request: &[u8],
        response: &mut [u8],
        certificates: Option<&mut Certificates>,
    ) -> u64 {
        clear(REQUEST);
        REQUEST.write(0, request);
        let pages = [REQUEST.physical(), RESPONSE.physical()];
        let outcome = if certificates.is_some() {
            // A host with no certificates may leave the buffer as it is.
            clear(CERTIFICATES);
            let buffer = [
                (field::RAX, CERTIFICATES.physical()),
                (field::RBX, CERTIFICATES.bytes() as u64 / PAGE),
            ];
            self.0.request(exit::EXTENDED_GUEST_REQUEST, pages, &buffer)
        } else {
            self.0.request(exit::GUEST_REQUEST, pages, &[])
        };
        RESPONSE.read(0, response);
        if let Some(table) = certificates {
            CERTIFICATES.read(0, table);
        }
        outcome.map_or(u64::MAX, |()| self.0.get(field::EXIT_INFO_2))
    }
}

fn clear(memory: SharedMemory) {
    for offset in (0..memory.bytes()).step_by(PAGE as usize) {
        memory.write(offset, &[0; PAGE as usize]);
    }
}
