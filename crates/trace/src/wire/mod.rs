//! Protobuf's wire format. Generated code would hold a whole message in memory, and a trace is one message.

pub(crate) mod decode;
mod stream;

pub use decode::Header;
pub use stream::{Stream, malformed};

pub fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// A field that holds a number.
pub fn number(field: u64, value: u64) -> Vec<u8> {
    let mut out = Vec::new();
    put_varint(&mut out, field << 3);
    put_varint(&mut out, value);
    out
}

/// What comes before the `length` bytes of a string or message field.
pub fn header(field: u64, length: u64) -> Vec<u8> {
    let mut out = Vec::new();
    put_varint(&mut out, field << 3 | 2);
    put_varint(&mut out, length);
    out
}

pub fn delimited(field: u64, body: &[u8]) -> Vec<u8> {
    [&header(field, body.len() as u64), body].concat()
}
