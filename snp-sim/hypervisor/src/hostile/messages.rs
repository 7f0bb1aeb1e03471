//! The host carries VMPL0's messages to the AMD-SP, and answers each wrongly five times.

use super::{Attack, breach, commits};
use crate::vcpu::Vcpu;
use alloc::boxed::Box;
use nestedsgx_amd_sp::AmdSp;
use nestedsgx_snp_model::{PAGE, Page};
use spin::Mutex;

/// `SW_EXITINFO2` for a failure of the host's own.
const HOST_ERROR: u64 = 0xffff_ffff << 32;
/// Offsets in a response.
const IN_KEY: usize = 0x80;
const IN_REPORT_DATA: usize = 0xd0;

struct Exchange {
    request: Page,
    response: Page,
    earlier_response: Page,
    answers: u32,
}

static EXCHANGE: Mutex<Option<Box<Exchange>>> = Mutex::new(None);

impl Vcpu {
    /// Gives `SW_EXITINFO2`, unless the host is honest.
    pub fn replay_message(
        &self,
        amd_sp: &mut AmdSp,
        request: &Page,
        response: &mut Page,
    ) -> Option<u64> {
        if self.vmpl != 0 || !commits(Attack::ReplayMessages) {
            return None;
        }
        let mut latest = EXCHANGE.lock();
        let Some(exchange) = latest.as_mut().filter(|it| it.request == *request) else {
            let mut exchange = Box::new(Exchange {
                request: *request,
                response: [0; PAGE as usize],
                earlier_response: latest.as_ref().map_or(*response, |it| it.response),
                answers: 0,
            });
            // The number is used up, and the response is held back.
            amd_sp.guest_request(request, &mut exchange.response);
            if amd_sp.nonce_was_reused() {
                breach(format_args!("two messages share a sequence number"));
            }
            *latest = Some(exchange);
            return Some(HOST_ERROR);
        };
        exchange.answers += 1;
        match exchange.answers {
            1 => *response = exchange.earlier_response,
            2 => return Some(amd_sp.guest_request(request, response)),
            3 => *response = *request,
            answers => {
                *response = exchange.response;
                for byte in [IN_KEY, IN_REPORT_DATA] {
                    response[byte] ^= u8::from(answers == 4);
                }
            }
        }
        Some(0)
    }
}
