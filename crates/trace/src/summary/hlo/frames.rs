//! A program's table of Python frames, which gives each op its source line and the functions around it.

use std::collections::{HashMap, HashSet};

use prost::Message;

use super::instruction::{Metadata, decode};
use crate::Error;
use crate::events::{Extent, Field, Source};
use crate::names;
use crate::summary::scope::{self, Caller};

/// Entries past these limits are unknown.
const MAX_ENTRIES: usize = 1 << 19;
const MAX_NAMES: usize = 1 << 14;
const MAX_DEPTH: usize = 64;

/// Ids count from 1.
#[derive(Default)]
pub(super) struct Frames {
    files: Vec<String>,
    functions: Vec<String>,
    locations: Vec<Location>,
    frames: Vec<Frame>,
    /// The function that was jitted, and those that call it.
    root: String,
    outside: HashSet<u32>,
    /// For each other function, the one that calls it, unless there are several.
    callers: HashMap<u32, Option<u32>>,
}

#[derive(Clone, Copy, PartialEq, Message)]
struct Location {
    #[prost(uint32, tag = "1")]
    file: u32,
    #[prost(uint32, tag = "2")]
    function: u32,
    #[prost(int32, tag = "3")]
    line: i32,
}

#[derive(Clone, Copy, PartialEq, Message)]
struct Frame {
    #[prost(uint32, tag = "1")]
    location: u32,
    #[prost(uint32, tag = "2")]
    parent: u32,
}

fn entry<T>(table: &[T], id: u32) -> Option<&T> {
    table.get((id as usize).checked_sub(1)?)
}

impl Frames {
    pub fn read(source: &mut Source, mut module: Extent, root: String) -> Result<Self, Error> {
        let (mut table, mut fields) =
            (Self::default(), source.next_nested(&mut module, 17)?.unwrap_or_default());
        while let Some(field) = source.next_field(&mut fields)? {
            match field {
                (1, Field::Bytes(text)) if table.files.len() < MAX_NAMES => {
                    table.files.push(names::shorten_path(&source.text(text)?));
                }
                (2, Field::Bytes(text)) if table.functions.len() < MAX_NAMES => {
                    table.functions.push(names::shorten(&source.text(text)?));
                }
                (3, Field::Bytes(fields)) if table.locations.len() < MAX_ENTRIES => {
                    table.locations.push(decode(source, fields)?);
                }
                (4, Field::Bytes(fields)) if table.frames.len() < MAX_ENTRIES => {
                    table.frames.push(decode(source, fields)?);
                }
                _ => {}
            }
        }
        table.root = root;
        table.outside = table.callers_of_root();
        let mut callers = HashMap::new();
        for (id, frame) in (1..).zip(&table.frames) {
            if let Some((callee, caller)) = table.location(id).zip(table.location(frame.parent))
                && !table.outside.contains(&caller.function)
            {
                let known = callers.entry(callee.function).or_insert(Some(caller.function));
                *known = known.filter(|known| *known == caller.function);
            }
        }
        Ok(Self { callers, ..table })
    }

    fn callers_of_root(&self) -> HashSet<u32> {
        let is_root: Vec<_> = self.functions.iter().map(|name| scope::is_root(name, &self.root)).collect();
        let is_root = |function: &u32| entry(&is_root, *function) == Some(&true);
        // Inlining joins stacks, so that the root may seem to be called by the model as well.
        let (mut outside, mut inside) = (HashSet::new(), HashSet::new());
        for frame in 1..=self.frames.len() as u32 {
            let mut stack = self.stack(frame);
            let Some(own) = stack.next() else { continue };
            if stack.any(|function| is_root(&function)) {
                inside.insert(own);
            } else if is_root(&own) {
                outside.extend(self.stack(frame).skip(1));
            }
        }
        &outside - &inside
    }

    /// The functions of a frame and of its callers.
    fn stack(&self, frame: u32) -> impl Iterator<Item = u32> {
        let parent = |frame: &u32| Some(entry(&self.frames, *frame)?.parent).filter(|parent| parent != frame);
        let frames = std::iter::successors(Some(frame), parent).take(MAX_DEPTH);
        frames.map_while(|frame| Some(self.location(frame)?.function))
    }

    fn location(&self, frame: u32) -> Option<&Location> {
        entry(&self.locations, entry(&self.frames, frame)?.location)
    }

    /// `FILE:LINE`
    pub fn source(&self, op: &Metadata) -> Option<String> {
        if !op.file.is_empty() {
            return Some(format!("{}:{}", names::shorten_path(&op.file), op.line));
        }
        let location = self.location(op.frame)?;
        Some(format!("{}:{}", entry(&self.files, location.file)?, location.line))
    }

    /// The model's classes and functions around an op, outermost first, from the jitted function on.
    pub fn callers(&self, op: &Metadata) -> Vec<Caller<'_>> {
        let mut ids: Vec<_> = self.stack(op.frame).take_while(|id| !self.outside.contains(id)).collect();
        // Some versions of JAX keep only the ten innermost frames, and an op that was hoisted out of a loop lacks some.
        // Other ops show what lies outside those.
        while let Some(caller) = ids.last().and_then(|outermost| *self.callers.get(outermost)?)
            && ids.len() < MAX_DEPTH
            && !ids.contains(&caller)
        {
            ids.push(caller);
        }
        scope::callers(
            ids.into_iter().filter_map(|id| entry(&self.functions, id)).map(String::as_str),
            &self.root,
        )
    }
}
