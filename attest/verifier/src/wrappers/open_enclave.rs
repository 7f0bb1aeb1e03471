//! What Open Enclave's `oe_get_report` and `oe_get_evidence` give, and so EGo too.

use nestedsgx_attest_core::quote::{self, Quote};
use nestedsgx_quote_frame as frame;
use sha2::{Digest, Sha256};

use super::{Binding, Bound, Opened};

const SGX_ECDSA: [u8; 16] = 0xa3a21e87_1b4d_4014_b70a_a125d2fbcd8c_u128.to_be_bytes();
const SGX_LOCAL: [u8; 16] = 0x09268c33_6e0b_45e5_8a27_15644d0ef89a_u128.to_be_bytes();
const LOCAL: &str = "this is a local report of Open Enclave's, which only an enclave on its \
                     machine can check; ask for a remote one";
const CUT_SHORT: &str = "Open Enclave's evidence is cut short";
const REPORT_DATA_AT: usize = 368;
const LENGTH_AT: usize = 432;

/// Opens a report or evidence that has a header, or gives `None` if `bytes` have none.
pub fn open(bytes: &[u8]) -> Option<Result<Opened, String>> {
    Some(match bytes {
        [1, 0, 0, 0, 1, 0, 0, 0, ..] => Err(LOCAL.into()),
        [1, 0, 0, 0, 2, 0, 0, 0, ..] => sized(bytes, 8).map(|quote| Opened {
            evidence: quote,
            needs_quote: true,
            wrapper: Some("Open Enclave's report"),
            ..Opened::default()
        }),
        [3, 0, 0, 0, format @ ..] if format.starts_with(&SGX_LOCAL) => Err(LOCAL.into()),
        [3, 0, 0, 0, format @ ..] if format.starts_with(&SGX_ECDSA) => {
            sized(bytes, 24).and_then(|data| with_claims(&data).ok_or(CUT_SHORT.into()))
        }
        _ => return None,
    })
}

/// Opens one of our quotes, which custom claims follow if it is evidence without a header.
pub fn open_headless(bytes: &[u8]) -> Opened {
    let bytes = &frame::unwrap(bytes)[..];
    let has_trailer = matches!(Quote::parse(bytes), Err(quote::Error::TrailingBytes));
    let opened = has_trailer.then(|| with_claims(bytes)).flatten();
    // Only the binding tells claims from stray bytes.
    opened.filter(is_bound).unwrap_or_else(|| Opened {
        evidence: bytes.into(),
        ..Opened::default()
    })
}

/// The bytes that follow the 64-bit size at `at`, with their quote out of its frame.
fn sized(bytes: &[u8], at: usize) -> Result<Vec<u8>, String> {
    let data = bytes.get(at..).and_then(|rest| {
        let (size, data) = rest.split_first_chunk()?;
        data.get(..usize::try_from(u64::from_le_bytes(*size)).ok()?)
    });
    data.map(frame::unwrap).ok_or(CUT_SHORT.into())
}

fn is_bound(opened: &Opened) -> bool {
    let report_data = opened
        .evidence
        .get(REPORT_DATA_AT..)
        .and_then(<[u8]>::first_chunk);
    (opened.binding.as_ref().zip(report_data)).is_some_and(|(binding, data)| binding.holds(data))
}

/// The claims follow the quote's whole buffer, which our quoting library fills up with zeros.
fn with_claims(data: &[u8]) -> Option<Opened> {
    let length = u32::from_le_bytes(*data.get(LENGTH_AT..)?.first_chunk()?);
    let split = |at| {
        let (quote, claims) = data.split_at_checked(at)?;
        Some(Opened {
            evidence: quote.into(),
            needs_quote: true,
            wrapper: Some("Open Enclave's evidence"),
            binding: Some(Binding {
                bound: Bound::Claims(claims.into()),
                digests: vec![Sha256::digest(claims).to_vec()],
            }),
            ..Opened::default()
        })
    };
    (split(quote::MAX_SIZE).filter(is_bound)).or_else(|| split(LENGTH_AT + 4 + length as usize))
}
