//! Lets only plain data of a bounded size reach the pickle library.
//!
//! A pickle can name code, nest without end, and refer to one value so often that it never ends. This refuses all
//! three. It also writes each reference out, since the library loses a shared value that lies within another.

use std::collections::HashMap;

use super::error::Error;

const MAX_BYTES: usize = 128 << 20;
const MAX_VALUES: usize = 8 << 20;
const MAX_DEPTH: u8 = 32;

#[derive(Clone, Copy)]
struct Value {
    /// Where it lies in the output.
    start: u32,
    end: u32,
    /// With those that it holds.
    count: u32,
    depth: u8,
    memo: Option<u32>,
}

#[derive(Default)]
struct Flattener {
    out: Vec<u8>,
    stack: Vec<Value>,
    /// The height of the stack and the place in the output of each open mark, and whether it lies in `frames`.
    marks: Vec<(usize, u32, bool)>,
    memo: HashMap<u32, Value>,
    values: usize,
}

pub(super) fn flatten(mut rest: &[u8]) -> Result<Vec<u8>, Error> {
    let mut flat = Flattener::default();
    loop {
        let whole = rest;
        let opcode = take(&mut rest, 1)?[0];
        let argument = match opcode {
            b'K' | b'q' | b'h' | 0x80 => take(&mut rest, 1)?,
            b'M' => take(&mut rest, 2)?,
            b'J' | b'r' | b'j' => take(&mut rest, 4)?,
            b'G' | 0x95 => take(&mut rest, 8)?,
            // Strings, bytes and long numbers, after their lengths.
            b'U' | b'C' | 0x8a | 0x8c => counted(&mut rest, 1)?,
            b'X' | b'T' | b'B' => counted(&mut rest, 4)?,
            _ => &[],
        };
        let encoded = &whole[..whole.len() - rest.len()];
        match opcode {
            b'.' => return Ok([&flat.out[..], b"."].concat()),
            // The protocol, and a frame of the stream.
            0x80 | 0x95 => {}
            b'(' => flat.mark()?,
            b'q' | b'r' => flat.remember(little_endian(argument))?,
            0x94 => flat.remember(flat.memo.len() as u32)?,
            b'h' | b'j' => flat.recall(little_endian(argument))?,
            // Tuples.
            b't' => flat.gather(None, false, encoded)?,
            0x85..=0x87 => flat.gather(Some(usize::from(opcode - 0x84)), false, encoded)?,
            // Items for a list or a dict.
            b'e' | b'u' => flat.gather(None, true, encoded)?,
            b'a' => flat.gather(Some(1), true, encoded)?,
            b's' => flat.gather(Some(2), true, encoded)?,
            b'N' | 0x88 | 0x89 | b']' | b'}' | b')' | b'K' | b'M' | b'J' | b'G' | b'U' | b'C' | 0x8a
            | 0x8c | b'X' | b'T' | b'B' => flat.push(encoded, 1, 0)?,
            b'c' | b'i' | b'o' | b'R' | b'b' | b'P' | b'Q' | 0x81..=0x84 | 0x92 | 0x93 => {
                return Err(Error::NamesCode);
            }
            _ => return Err(Error::Corrupt(format!("a pickle opcode that dumps do not use, {opcode:#04x}"))),
        }
    }
}

impl Flattener {
    fn push(&mut self, encoded: &[u8], count: u32, depth: u8) -> Result<(), Error> {
        let start = self.out.len() as u32;
        self.write(encoded, count as usize)?;
        self.stack.push(Value { start, end: self.out.len() as u32, count, depth, memo: None });
        Ok(())
    }

    fn write(&mut self, encoded: &[u8], values: usize) -> Result<(), Error> {
        self.values += values;
        if self.values > MAX_VALUES || self.out.len() + encoded.len() > MAX_BYTES {
            return Err(Error::TooLarge("8 million values or 128 MiB, with every reference written out"));
        }
        self.out.extend_from_slice(encoded);
        Ok(())
    }

    fn mark(&mut self) -> Result<(), Error> {
        if self.marks.len() >= MAX_DEPTH.into() {
            return Err(too_deep());
        }
        let is_frames =
            matches!(&self.stack[..], [.., key, _] if self.out[..key.end as usize].ends_with(b"frames"));
        self.marks.push((self.stack.len(), self.out.len() as u32, is_frames || self.is_in_frames()));
        self.write(b"(", 0)
    }

    fn is_in_frames(&self) -> bool {
        self.marks.last().is_some_and(|(.., is_in_frames)| *is_in_frames)
    }

    fn remember(&mut self, id: u32) -> Result<(), Error> {
        let top = self.stack.last_mut().ok_or_else(unbalanced)?;
        top.memo = Some(id);
        self.memo.insert(id, *top);
        self.write(&[], 1)
    }

    fn recall(&mut self, id: u32) -> Result<(), Error> {
        let value = *self.memo.get(&id).ok_or_else(|| Error::Corrupt("a reference to nothing".into()))?;
        // The entries share their stack frames, which are not read, and would outweigh all else.
        if self.is_in_frames() {
            return self.push(b"N", 1, 0);
        }
        let copy = self.out[value.start as usize..value.end as usize].to_vec();
        self.push(&copy, value.count, value.depth)
    }

    /// Takes so many values, or all since the mark. They make a tuple, or `join` the value below them.
    fn gather(&mut self, count: Option<usize>, join: bool, encoded: &[u8]) -> Result<(), Error> {
        let (from, start) = match count {
            None => self.marks.pop().map(|(height, start, _)| (height, start)),
            Some(count) => self.stack.len().checked_sub(count).map(|from| (from, self.stack[from].start)),
        }
        .ok_or_else(unbalanced)?;
        if from < self.marks.last().map_or(0, |(height, ..)| *height) + usize::from(join) {
            return Err(unbalanced());
        }
        self.write(encoded, usize::from(!join))?;
        let (count, depth) = self
            .stack
            .drain(from..)
            .fold((0, 0), |(count, depth), item| (count + item.count, item.depth.max(depth)));
        let tuple = Value { start, end: start, count: 1, depth: 0, memo: None };
        let holder = self.stack.pop_if(|_| join).unwrap_or(tuple);
        let value = Value {
            end: self.out.len() as u32,
            count: holder.count + count,
            depth: holder.depth.max(depth + 1),
            ..holder
        };
        if value.depth > MAX_DEPTH {
            return Err(too_deep());
        }
        self.memo.extend(value.memo.map(|id| (id, value)));
        self.stack.push(value);
        Ok(())
    }
}

fn take<'a>(rest: &mut &'a [u8], length: usize) -> Result<&'a [u8], Error> {
    rest.split_off(..length).ok_or_else(|| Error::Corrupt("a pickle that does not end".into()))
}

fn counted<'a>(rest: &mut &'a [u8], width: usize) -> Result<&'a [u8], Error> {
    let length = little_endian(take(rest, width)?);
    take(rest, length as usize)
}

fn little_endian(bytes: &[u8]) -> u32 {
    bytes.iter().rev().fold(0, |number, byte| number << 8 | u32::from(*byte))
}

fn unbalanced() -> Error {
    Error::Corrupt("a pickle that takes more values than it gave".into())
}

fn too_deep() -> Error {
    Error::Corrupt(format!("values nested over {MAX_DEPTH} deep"))
}
