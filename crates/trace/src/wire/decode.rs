//! The decoder, over a slice. The readers of streams and of files hand it their bytes.

use crate::error::Malformed;

/// What follows a field's tag.
#[derive(Debug, Clone, Copy)]
pub enum Header {
    Varint(u64),
    Fixed(u64),
    /// The length of the body, which comes next.
    Delimited(u64),
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Payload<'a> {
    Varint(u64),
    Fixed(u64),
    Bytes(&'a [u8]),
}

/// The most bytes that a tag and its [`Header`] can take.
pub(crate) const MAX_HEADER: usize = 20;
pub(crate) const MAX_VARINT: u64 = 10;

#[inline(always)]
pub(crate) fn varint(bytes: &mut &[u8]) -> Result<u64, Malformed> {
    if let [byte @ ..0x80, rest @ ..] = *bytes {
        *bytes = rest;
        return Ok(u64::from(*byte));
    }
    let (mut value, mut shift, mut unread) = (0, 0, *bytes);
    while let [byte, rest @ ..] = unread
        && shift < 64
    {
        value |= u64::from(byte & 0x7f) << shift;
        if *byte < 0x80 {
            *bytes = rest;
            return Ok(value);
        }
        (unread, shift) = (rest, shift + 7);
    }
    Err(Malformed::UnendedNumber)
}

#[inline(always)]
fn fixed<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], Malformed> {
    let (value, rest) = bytes.split_first_chunk().ok_or(Malformed::Overrun)?;
    *bytes = rest;
    Ok(*value)
}

/// Takes a field's number and header off the front of `bytes`.
#[inline(always)]
pub(crate) fn header(bytes: &mut &[u8]) -> Result<(u64, Header), Malformed> {
    let tag = varint(bytes)?;
    let header = match tag & 7 {
        _ if tag < 8 || tag > u32::MAX.into() => return Err(Malformed::FieldNumber),
        0 => Header::Varint(varint(bytes)?),
        2 => Header::Delimited(varint(bytes)?),
        1 => Header::Fixed(u64::from_le_bytes(fixed(bytes)?)),
        5 => Header::Fixed(u32::from_le_bytes(fixed(bytes)?).into()),
        _ => return Err(Malformed::WireType),
    };
    Ok((tag >> 3, header))
}

/// Takes a whole field off the front of `bytes`.
#[inline(always)]
pub(crate) fn field<'a>(bytes: &mut &'a [u8]) -> Result<(u64, Payload<'a>), Malformed> {
    // Nearly every field has a one-byte tag, and nearly every message a one-byte length.
    match *bytes {
        [tag @ 8..0x80, rest @ ..] if tag & 7 == 0 => {
            *bytes = rest;
            return Ok((u64::from(tag >> 3), Payload::Varint(varint(bytes)?)));
        }
        [tag @ 8..0x80, length @ ..0x80, rest @ ..] if tag & 7 == 2 => {
            let (payload, rest) = rest.split_at_checked(usize::from(*length)).ok_or(Malformed::Overrun)?;
            *bytes = rest;
            return Ok((u64::from(tag >> 3), Payload::Bytes(payload)));
        }
        _ => {}
    }
    let (number, header) = header(bytes)?;
    let payload = match header {
        Header::Varint(value) => Payload::Varint(value),
        Header::Fixed(value) => Payload::Fixed(value),
        Header::Delimited(length) => {
            let length = usize::try_from(length).unwrap_or(usize::MAX);
            let (payload, rest) = bytes.split_at_checked(length).ok_or(Malformed::Overrun)?;
            *bytes = rest;
            Payload::Bytes(payload)
        }
    };
    Ok((number, payload))
}

/// The first whole number in field `number` of a message. Protobuf leaves out a zero.
#[inline]
pub(crate) fn integer(mut message: &[u8], number: u64) -> Result<i64, Malformed> {
    while !message.is_empty() {
        match field(&mut message)? {
            (found, Payload::Varint(value)) if found == number => return Ok(value.cast_signed()),
            _ => {}
        }
    }
    Ok(0)
}

/// The longest start of `bytes` that holds only whole fields.
pub(crate) fn whole_fields(bytes: &[u8]) -> &[u8] {
    let (mut rest, mut whole) = (bytes, 0);
    while field(&mut rest).is_ok() {
        whole = bytes.len() - rest.len();
    }
    &bytes[..whole]
}
