//! The host's part in a guest request: throttling, certificates, and watching for nonce reuse.

use alloc::vec::Vec;

use crate::message::Wrapped;
use crate::{AmdSp, CertificateTable, PAGE_SIZE, certificates};

// The host's own errors, in the upper half of SW_EXITINFO2.
const INVALID_LENGTH: u64 = 1 << 32;
const BUSY: u64 = 2 << 32;
const GENERIC: u64 = 0xffff_ffff << 32;

#[derive(Default)]
pub(crate) struct Relay {
    busy_answers: u32,
    dropped: u32,
    /// For each VMPCK, the latest sequence number seen and its message.
    latest: [Option<(u64, Vec<u8>)>; 4],
    nonce_reused: bool,
}

/// The host's answer to an extended guest request.
pub struct Extended<'a> {
    pub exit_info_2: u64,
    /// For RBX: the pages needed if the buffer was too short, or else the pages given.
    pub pages: u64,
    /// For the start of the guest's buffer. It fits, and is empty after a failure.
    pub certificates: &'a [u8],
}

impl AmdSp {
    /// Serves exit 0x80000011, and gives `SW_EXITINFO2`.
    pub fn guest_request(
        &mut self,
        request: &[u8; PAGE_SIZE],
        response: &mut [u8; PAGE_SIZE],
    ) -> u64 {
        self.relay.watch(request);
        if self.relay.dropped < self.settings.dropped_requests {
            self.relay.dropped += 1;
            return GENERIC;
        }
        if self.relay.busy_answers < self.settings.throttle {
            self.relay.busy_answers += 1;
            return BUSY;
        }
        self.relay.busy_answers = 0;
        match self.serve(request, response) {
            Ok(()) => 0,
            Err(status) => status as u64,
        }
    }

    /// Serves exit 0x80000012, whose certificate buffer is `pages` long.
    pub fn extended_guest_request(
        &mut self,
        request: &[u8; PAGE_SIZE],
        response: &mut [u8; PAGE_SIZE],
        pages: u64,
    ) -> Extended<'_> {
        let needed = match self.settings.certificates {
            CertificateTable::Oversized => pages.saturating_add(1),
            _ => self.certificate_table().len().div_ceil(PAGE_SIZE) as u64,
        };
        if pages < needed {
            self.relay.watch(request);
            return Extended {
                exit_info_2: INVALID_LENGTH,
                pages: needed,
                certificates: &[],
            };
        }
        let exit_info_2 = self.guest_request(request, response);
        Extended {
            exit_info_2,
            pages,
            certificates: match exit_info_2 {
                0 => self.certificate_table(),
                _ => &[],
            },
        }
    }

    /// Whether the host has seen a different message under a VMPCK's latest sequence number, or
    /// seen the number go back. A real host could then break that VMPCK's encryption.
    pub fn nonce_was_reused(&self) -> bool {
        self.relay.nonce_reused
    }

    fn certificate_table(&mut self) -> &[u8] {
        let table = match (self.certificate_table.take(), self.settings.certificates) {
            (Some(table), _) => table,
            (None, CertificateTable::Full) => {
                let vcek = self.vcek().verifying_key().into();
                certificates::table(&self.settings, vcek)
            }
            (None, _) => alloc::vec![0; certificates::ENTRY_SIZE],
        };
        self.certificate_table.insert(table)
    }
}

impl Relay {
    fn watch(&mut self, request: &[u8; PAGE_SIZE]) {
        let Some(message) = Wrapped::parse(request) else {
            return;
        };
        match &mut self.latest[message.vmpck] {
            Some((sequence, bytes)) if message.sequence <= *sequence => {
                self.nonce_reused |= bytes != message.bytes;
            }
            latest => *latest = Some((message.sequence, message.bytes.into())),
        }
    }
}
