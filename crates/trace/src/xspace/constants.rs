//! Finds the large constants in a trace's programs. An array that a jitted function closes over is one, byte for byte.
//!
//! To blank a constant is to take its `literal` out of its instruction. XLA reads such an instruction as a constant
//! of the same shape whose value is not known, and prints it as `{...}`, as it does any long one.

use std::io::{self, BufRead};

use super::splice::{Span, Splice};
use crate::limits::MAX_PARTS;
use crate::wire::Header::Delimited;
use crate::wire::Stream;
use crate::wire::decode::{Payload, field};

/// Smaller ones are scalars, indices and the like, which explain a program.
const MAX_KEPT_BYTES: usize = 1024;
/// No constant over that size fits in so few bytes: a 64-bit integer takes at least one.
const MAX_HARMLESS: u64 = MAX_KEPT_BYTES as u64 / 8;
/// A longer literal is not read to be measured: an element's encoding is at most 2.5 times its size.
const MAX_MEASURED: u64 = 16 << 10;
const OPCODE: u64 = 2;
const LITERAL: u64 = 8;
const INITIAL_DATA: u64 = 15;

/// The messages on the way from a plane to a constant, in `xplane.proto` and XLA's `hlo.proto`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Message {
    EventMetadataEntry,
    EventMetadata,
    Stat,
    Hlo,
    Module,
    RecoveryTable,
    RecoveryEntry,
    RecoveryModule,
    Computation,
    Instruction,
    BufferAssignment,
    BufferAllocation,
}

impl Message {
    /// A stat's name comes later in the stream than its value, so every stat's bytes are tried as a program.
    fn child(self, field: u64) -> Option<Self> {
        Some(match (self, field) {
            (Self::EventMetadataEntry, 2) => Self::EventMetadata,
            (Self::EventMetadata, 5) => Self::Stat,
            (Self::EventMetadata, 3) | (Self::Stat, 6) => Self::Hlo,
            (Self::Hlo, 1) => Self::Module,
            (Self::Module, 20) => Self::RecoveryTable,
            (Self::RecoveryTable, 1) => Self::RecoveryEntry,
            (Self::RecoveryEntry, 3) => Self::RecoveryModule,
            (Self::Module | Self::RecoveryModule, 3) => Self::Computation,
            (Self::Computation, 2) => Self::Instruction,
            (Self::Hlo, 3) => Self::BufferAssignment,
            (Self::BufferAssignment, 3) => Self::BufferAllocation,
            _ => return None,
        })
    }
}

/// What blanks the large constants of one plane.
#[derive(Clone, Debug, Default)]
pub(super) struct Blanks {
    pub count: usize,
    /// The literals' removal, and the new lengths of the messages around them.
    pub splices: Vec<Splice>,
}

impl Blanks {
    /// Reads the `length` bytes of a `message` whose `header` has just been read, and had this field `number`.
    pub fn search(
        &mut self,
        stream: &mut Stream<impl BufRead>,
        message: Message,
        (header, number, length): (Span, u64, u64),
    ) -> io::Result<()> {
        let (end, first) = (header.end + length, self.splices.len());
        // Bytes that do not parse are some other stat's, and stay as they are.
        while length > MAX_HARMLESS && stream.position() < end && self.count <= MAX_PARTS {
            let start = stream.position();
            let Ok((number, value)) = stream.header(end)? else { break };
            let Delimited(length) = value else { continue };
            match (message, number, message.child(number)) {
                (.., Some(child)) => {
                    self.search(stream, child, (start..stream.position(), number, length))?
                }
                (Message::Instruction, OPCODE, _) => {
                    if !matches!(
                        &read_short(stream, length)?.unwrap_or_default()[..],
                        b"constant" | b"custom-call"
                    ) {
                        break;
                    }
                }
                (Message::Instruction, LITERAL, _) => {
                    let size = read_short(stream, length)?.and_then(|literal| size_of_elements(&literal));
                    if size.is_none_or(|size| size > MAX_KEPT_BYTES) {
                        self.remove(start..stream.position());
                    }
                }
                // Newer XLA can repeat a constant as the first contents of its buffer.
                (Message::BufferAllocation, INITIAL_DATA, _) if length > MAX_KEPT_BYTES as u64 => {
                    stream.skip(length)?;
                    self.remove(start..stream.position());
                }
                _ => stream.skip(length)?,
            }
        }
        if self.splices.len() > first {
            self.splices.push(Splice::around(number, &header, length, &self.splices[first..]));
        }
        stream.skip(end - stream.position())
    }

    fn remove(&mut self, field: Span) {
        self.splices.push(Splice::removal(field));
        self.count += 1;
    }
}

/// Passes over a field that is longer than [`MAX_MEASURED`].
fn read_short(stream: &mut Stream<impl BufRead>, length: u64) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = (length <= MAX_MEASURED).then(Vec::new);
    stream.pass(length, |piece| bytes.iter_mut().for_each(|bytes| bytes.extend_from_slice(piece)))?;
    Ok(bytes)
}

/// The bytes that a LiteralProto's elements take in memory, if it parses.
fn size_of_elements(literal: &[u8]) -> Option<usize> {
    let (mut size, mut unread) = (0, vec![literal]);
    while let Some(mut literal) = unread.pop() {
        while !literal.is_empty() {
            let (number, payload) = field(&mut literal).ok()?;
            let varints = |packed: &[u8]| packed.iter().filter(|byte| **byte < 0x80).count();
            match (number, payload) {
                // The shape, and a tuple's elements.
                (1, _) => {}
                (10, Payload::Bytes(element)) => unread.push(element),
                // 32-bit and 64-bit integers are varints. Every other type, present or future, is as wide as stored.
                (4 | 6, Payload::Bytes(packed)) => size += 4 * varints(packed),
                (5 | 7, Payload::Bytes(packed)) => size += 8 * varints(packed),
                (_, Payload::Bytes(packed)) => size += packed.len(),
                (_, Payload::Varint(_) | Payload::Fixed(_)) => size += 8,
            }
        }
    }
    Some(size)
}
