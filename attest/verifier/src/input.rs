//! Files and values as users have them.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;

/// Far more than any report, quote, certificate or settings file needs.
pub const MAX_SIZE: usize = 1 << 20;

/// Reads a file, or standard input for `-`, and stops as soon as it is larger than [`MAX_SIZE`].
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let source: Box<dyn Read> = if path == Path::new("-") {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path)?)
    };
    let mut bytes = Vec::new();
    source.take(MAX_SIZE as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_SIZE {
        return Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            "the file is too large: the limit is 1 MiB",
        ));
    }
    Ok(bytes)
}

/// UTF-8, or what a byte order mark says.
pub fn text(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// Hex in either case, with or without `0x`, spaces and colons.
pub fn hex(text: &str) -> Result<Vec<u8>, String> {
    let digits: String = text
        .split(|c: char| c.is_whitespace() || c == ':')
        .map(|word| word.trim_start_matches("0x").trim_start_matches("0X"))
        .collect();
    hex::decode(digits).map_err(|error| format!("not hex: {error}"))
}

/// Exactly `N` bytes in [`hex()`].
pub fn hex_array<const N: usize>(text: &str) -> Result<[u8; N], String> {
    hex(text)?.try_into().map_err(|bytes: Vec<u8>| {
        format!("{} hex digits are needed, not {}", 2 * N, 2 * bytes.len())
    })
}

/// Up to `N` bytes in [`hex()`], followed by zeros.
pub fn hex_padded<const N: usize>(text: &str) -> Result<[u8; N], String> {
    let (bytes, mut padded) = (hex(text)?, [0; N]);
    match padded.get_mut(..bytes.len()) {
        Some([]) | None => Err(format!("2 to {} hex digits are needed", 2 * N)),
        Some(start) => {
            start.copy_from_slice(&bytes);
            Ok(padded)
        }
    }
}

/// The binary data in `bytes`, which may be that data itself, or hex or base64 of it.
pub fn binary(bytes: &[u8]) -> Result<Cow<'_, [u8]>, String> {
    let text = text(bytes);
    // Every binary format of ours has a zero among its first bytes.
    if text.contains('\0') {
        return Ok(Cow::Borrowed(bytes));
    }
    let hex_error = match hex(&text) {
        Ok(decoded) => return Ok(Cow::Owned(decoded)),
        Err(error) => error,
    };
    let symbols: String = text.split_whitespace().collect();
    if symbols.bytes().all(|symbol| symbol.is_ascii_hexdigit()) {
        return Err(format!("the hex is cut short ({hex_error})"));
    }
    let standard = symbols.replace('-', "+").replace('_', "/");
    let decoded = STANDARD_NO_PAD.decode(standard.trim_end_matches('='));
    decoded
        .map(Cow::Owned)
        .map_err(|error| format!("the text is neither hex nor whole base64 ({error})"))
}
