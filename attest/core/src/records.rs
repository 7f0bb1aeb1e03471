//! The extensible part of quotes and policies: a run of (kind: u16, length: u16, value).

/// The bytes that a record takes besides its value.
pub const OVERHEAD: usize = 4;

/// Splits the first record off `bytes`, as its kind and value. `None` if it is cut short.
pub(crate) fn take<'a>(bytes: &mut &'a [u8]) -> Option<(u16, &'a [u8])> {
    let (&[k0, k1, l0, l1], rest) = bytes.split_first_chunk()?;
    let (value, rest) = rest.split_at_checked(u16::from_le_bytes([l0, l1]).into())?;
    *bytes = rest;
    Some((u16::from_le_bytes([k0, k1]), value))
}

/// Fills in the head of a record whose `length` bytes of value follow it in `out`, and gives the
/// record's whole size.
pub(crate) fn put_head(out: &mut [u8], kind: u16, length: usize) -> Option<usize> {
    let record = out.get_mut(..OVERHEAD + length)?;
    record[..2].copy_from_slice(&kind.to_le_bytes());
    record[2..OVERHEAD].copy_from_slice(&u16::try_from(length).ok()?.to_le_bytes());
    Some(record.len())
}

/// Writes a record at the start of `out` and gives its size. `None` if it does not fit.
pub(crate) fn put(out: &mut [u8], kind: u16, value: &[u8]) -> Option<usize> {
    let size = put_head(out, kind, value.len())?;
    out[OVERHEAD..size].copy_from_slice(value);
    Some(size)
}
