//! One client's conversation. Each message follows its length, a little-endian `u32`.

use std::io::{self, ErrorKind, Read, Write};

use nestedsgx_quoting::{Device, MAX_QUOTE_SIZE};
use prost::{Message, encoding};

use crate::messages::{Answer, Bytes, GetQuote, Number, Question, Request, Response, Target};

const MAX_REQUEST_SIZE: usize = 64 << 10;

// Intel's `aesm_error_t`.
const SUCCESS: u32 = 0;
const UNEXPECTED_ERROR: u32 = 1;
const NO_DEVICE_ERROR: u32 = 2;
const PARAMETER_ERROR: u32 = 3;

pub fn serve(mut client: impl Read + Write) -> io::Result<()> {
    loop {
        let mut size = [0; 4];
        match client.read_exact(&mut size) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
            result => result?,
        }
        let size = u32::from_le_bytes(size) as usize;
        if size > MAX_REQUEST_SIZE {
            let message = format!("a request of {size} bytes; the limit is {MAX_REQUEST_SIZE}");
            return Err(io::Error::other(message));
        }
        let mut request = vec![0; size];
        client.read_exact(&mut request)?;
        let response = match Request::decode(&*request)?.question {
            Some(question) => {
                let answer = Some(answer(question));
                Response { answer }.encode_to_vec()
            }
            None => refusal(&request)?,
        };
        client.write_all(&[&(response.len() as u32).to_le_bytes(), &*response].concat())?;
    }
}

fn answer(question: Question) -> Answer {
    let number = |value| Number {
        error: SUCCESS,
        value: Some(value),
    };
    match question {
        Question::InitQuote(request) => Answer::InitQuote(target(request.wants_key_id)),
        Question::QuoteSize(()) => Answer::QuoteSize(number(MAX_QUOTE_SIZE as u32)),
        Question::Quote(request) => Answer::Quote(bytes(quote(&request))),
        Question::SelectKey(()) => Answer::SelectKey(bytes(Ok(key()))),
        Question::KeyCount(()) => Answer::KeyCount(number(1)),
        Question::Keys(()) => Answer::Keys(bytes(Ok(key()))),
    }
}

/// Every answer has its question's number and begins with an error code. Intel's client library
/// crashes on one that has another number.
fn refusal(mut request: &[u8]) -> io::Result<Vec<u8>> {
    let (number, _) = encoding::decode_key(&mut request)?;
    let cause = "only ECDSA quotes are served: there is no EPID and no launch token";
    let mut response = Vec::new();
    encoding::message::encode(number, &bytes(Err(io::Error::other(cause))), &mut response);
    Ok(response)
}

/// The one `sgx_att_key_id_t`. Clients pick a key by Intel's number for ECDSA, so it carries that.
fn key() -> Vec<u8> {
    const ALGORITHM_OFFSET: usize = 154;
    const ECDSA: u8 = 2;
    let mut key = vec![0; 256];
    key[ALGORITHM_OFFSET] = ECDSA;
    key
}

fn target(wants_key_id: bool) -> Target {
    match Device::open().and_then(|device| device.target_info()) {
        Ok(info) => Target {
            error: SUCCESS,
            key_id_size: Some(32),
            // The quoting target's measurement stands for the key.
            key_id: wants_key_id.then(|| info[..32].into()),
            target_info: Some(info.into()),
        },
        Err(error) => Target {
            error: code(&error),
            ..Target::default()
        },
    }
}

/// As Intel's service does, this pads the quote to the size that was asked for.
fn quote(request: &GetQuote) -> io::Result<Vec<u8>> {
    let invalid = |message| io::Error::new(ErrorKind::InvalidInput, message);
    let report = (*request.report).try_into();
    let report = report.map_err(|_| invalid("a report has 432 bytes"))?;
    if !request.quoting_enclave_report.is_empty() {
        return Err(invalid(
            "there is no quoting enclave to report on; ask without qe_report_info",
        ));
    }
    let mut quote = Device::open()?.quote(report)?;
    let room = MAX_QUOTE_SIZE.min(request.buffer_size as usize);
    if quote.len() > room {
        return Err(invalid(
            "the buffer is too small for the quote; give it 8192 bytes",
        ));
    }
    quote.resize(room, 0);
    Ok(quote)
}

fn bytes(result: io::Result<Vec<u8>>) -> Bytes {
    Bytes {
        error: result.as_ref().map_or_else(code, |_| SUCCESS),
        value: result.ok(),
    }
}

/// The code loses the cause, so that goes to the log.
fn code(error: &io::Error) -> u32 {
    crate::log(error);
    match error.kind() {
        ErrorKind::InvalidInput => PARAMETER_ERROR,
        ErrorKind::NotFound | ErrorKind::PermissionDenied => NO_DEVICE_ERROR,
        _ => UNEXPECTED_ERROR,
    }
}
