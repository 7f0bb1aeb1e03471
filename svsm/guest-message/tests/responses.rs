//! Responses that have the right number, and are not the report that was asked for.

use aes_gcm::{AeadInPlace, Aes256Gcm, KeyInit};
use nestedsgx_abi::snp_request::RequestError;
use nestedsgx_guest_message::{CERTIFICATES_SIZE, Channel, Host};

const VMPCK: [u8; 32] = [7; 32];
const MSG_KEY_RSP: u8 = 4;
const MSG_REPORT_RSP: u8 = 6;
const WHOLE: u16 = 0x20 + 0x4a0;

/// An AMD-SP that answers the first request with this kind, size and status, under this key.
struct Answer(u8, u16, u8, [u8; 32]);

impl Host for Answer {
    fn guest_request(
        &mut self,
        request: &[u8],
        response: &mut [u8],
        _: Option<&mut [u8; CERTIFICATES_SIZE]>,
    ) -> u64 {
        let Self(kind, size, status, key) = *self;
        let (header, payload) = response.split_at_mut(0x60);
        header.copy_from_slice(&request[..0x60]);
        (header[0x20], header[0x34], payload[0]) = (2, kind, status);
        header[0x36..0x38].copy_from_slice(&size.to_le_bytes());
        let (nonce, payload) = (&header[0x20..0x2c], &mut payload[..size.into()]);
        let cipher = Aes256Gcm::new(&key.into());
        let tag = cipher.encrypt_in_place_detached(nonce.into(), &header[0x30..], payload);
        header[..16].copy_from_slice(&tag.unwrap());
        0
    }
}

#[test]
fn a_refusal_or_a_short_forged_or_other_response_is_no_report() {
    for (mut answer, error) in [
        (Answer(MSG_REPORT_RSP, WHOLE, 0, VMPCK), None),
        (
            Answer(MSG_REPORT_RSP, WHOLE, 0x27, VMPCK),
            Some(RequestError::Refused(0x27)),
        ),
        (
            Answer(MSG_REPORT_RSP, WHOLE - 1, 0, VMPCK),
            Some(RequestError::NoResponse),
        ),
        (
            Answer(MSG_KEY_RSP, WHOLE, 0, VMPCK),
            Some(RequestError::NoResponse),
        ),
        (
            Answer(MSG_REPORT_RSP, WHOLE, 0, [8; 32]),
            Some(RequestError::NoResponse),
        ),
    ] {
        let report = Channel::new(&VMPCK).report(&mut answer, &[0; 64], None);
        assert_eq!(report.err(), error);
    }
}
