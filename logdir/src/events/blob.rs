//! Walks a protobuf message that a stat holds, such as a program's HLO, without loading it.

use std::ops::Range;

use super::{Error, Plane, Trace, layout};
use crate::wire;

/// The unread part of a message, a string or a packed list, which stays in the file.
#[derive(Debug, Clone)]
pub struct Blob(Range<u64>);

/// The value of one field of a [`Blob`].
#[derive(Debug, Clone)]
pub enum Part {
    Integer(i64),
    Blob(Blob),
    Fixed,
}

impl Trace<'_> {
    /// The bytes stat `stat` of the first kind of event whose name is wanted.
    pub fn metadata_blob(
        &mut self,
        plane: &Plane,
        stat: i64,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<Option<Blob>, Error> {
        let mut entries = Blob(plane.metadata.clone());
        while let Some(mut entry) = self.next_blob(&mut entries, layout::EVENT_METADATA)? {
            let Some(mut metadata) = self.next_blob(&mut entry, 2)? else { continue };
            let Some(name) = self.next_blob(&mut metadata.clone(), 2)? else { continue };
            if !wanted(&self.text(name)?) {
                continue;
            }
            while let Some(mut fields) = self.next_blob(&mut metadata, 5)? {
                let (mut id, mut bytes) = (0, None);
                while let Some(field) = self.next_part(&mut fields)? {
                    match field {
                        (1, Part::Integer(value)) => id = value,
                        (6, Part::Blob(blob)) => bytes = Some(blob),
                        _ => {}
                    }
                }
                if id == stat && bytes.is_some() {
                    return Ok(bytes);
                }
            }
        }
        Ok(None)
    }

    /// Takes the next field off the front of `message`, and gives its number and value.
    pub fn next_part(&mut self, message: &mut Blob) -> Result<Option<(u64, Part)>, Error> {
        self.source.seek(message.0.start);
        let Some(field) = self.source.field(message.0.end)? else { return Ok(None) };
        message.0.start = self.source.position();
        let part = match (field.integer(), field.extent()) {
            (Some(value), _) => Part::Integer(value),
            (_, Some(extent)) => Part::Blob(Blob(extent)),
            _ => Part::Fixed,
        };
        Ok(Some((field.number, part)))
    }

    /// Advances `message` to the next nested message or string with this field number.
    pub fn next_blob(&mut self, message: &mut Blob, number: u64) -> Result<Option<Blob>, Error> {
        while let Some(field) = self.next_part(message)? {
            if let (found, Part::Blob(blob)) = field
                && found == number
            {
                return Ok(Some(blob));
            }
        }
        Ok(None)
    }

    /// A string, cut to its first 4 KiB.
    pub fn text(&mut self, blob: Blob) -> Result<String, Error> {
        self.source.text(blob.0)
    }

    /// Adds a repeated field's numbers, packed or not, to `list`. It is an error to exceed `limit`.
    pub fn integers(&mut self, part: Part, list: &mut Vec<i64>, limit: usize) -> Result<(), Error> {
        match part {
            Part::Integer(value) => list.push(value),
            Part::Blob(Blob(Range { mut start, end })) => {
                while start < end && list.len() <= limit {
                    let length = (end - start).min(wire::MAX_VARINT) as usize;
                    let mut bytes = self.source.bytes(start, length)?;
                    list.push(wire::varint(&mut bytes).map_err(|error| error.at(start))?.cast_signed());
                    start += (length - bytes.len()) as u64;
                }
            }
            Part::Fixed => {}
        }
        if list.len() > limit {
            return Err(wire::Malformed("a list that is too long").at(self.source.position()));
        }
        Ok(())
    }
}
