//! Which devices take part in each collective of a program, from the HLO that a trace carries.

mod decode;
mod groups;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use self::decode::Instruction;
use self::groups::{DeviceAssignment, Member, Members};
use crate::events::{Contents, Extent, Field, Plane, Source, Trace, Value};
use crate::{Error, names};

/// Collectives past these two limits stay unknown, so that memory is bounded.
const MAX_OPS: usize = 1 << 16;
const MAX_MEMBERS: usize = 1 << 20;

/// The collectives of one program. The default knows none.
#[derive(Debug, Default)]
pub(super) struct Collectives {
    assignment: DeviceAssignment,
    /// An index into `tables`, by instruction name. Most ops share their groups with many others.
    ops: HashMap<String, usize>,
    tables: Vec<Members>,
}

/// A replica group, or one ring or chain of a permute.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct ReplicaGroup {
    /// Equal for all members, on every host, and different for the other groups of the op.
    pub key: u64,
    pub size: u32,
}

impl Collectives {
    /// Reads the HLO of one program. HLO that is absent or malformed gives the default.
    pub fn read(trace: &mut Trace, contents: &Contents, program: u64) -> Result<Self, Error> {
        match Self::decode(trace, contents, program) {
            Err(Error::Corrupt { .. }) => Ok(Self::default()),
            other => other.map(Option::unwrap_or_default),
        }
    }

    /// How many devices run the program; 0 if that is unknown.
    pub fn devices(&self) -> usize {
        self.assignment.positions.len()
    }

    /// The group of a global device id in the instruction named `op`.
    pub fn group(&self, op: &str, device: i64) -> Option<ReplicaGroup> {
        self.member(op, device).map(|member| ReplicaGroup { key: member.first.into(), size: member.size })
    }

    /// A device's place along its chain or ring in a permute. Places count from the end, or in a
    /// ring from the member, that comes first in the assignment, whichever way the data goes.
    pub fn stage(&self, op: &str, device: i64) -> Option<u32> {
        self.member(op, device)?.stage
    }

    fn member(&self, op: &str, device: i64) -> Option<Member> {
        let table = self.tables.get(*self.ops.get(op)?)?;
        *table.get(*self.assignment.positions.get(&device)?)?
    }

    fn decode(trace: &mut Trace, contents: &Contents, program: u64) -> Result<Option<Self>, Error> {
        let Some(mut module) = find_module(trace, contents, program)? else { return Ok(None) };
        let Some(assignment) = decode::assignment(&mut trace.source, module.clone())? else {
            return Ok(None);
        };
        let mut builder = Builder { known: Self { assignment, ..Self::default() }, ..Builder::default() };
        while let Some(computation) = trace.source.next_nested(&mut module, 3)? {
            builder.computation(&mut trace.source, computation)?;
        }
        Ok(Some(builder.known))
    }
}

/// The global id of the TPU core that a plane shows, as device assignments give it.
pub(super) fn tpu_device_id(trace: &mut Trace, plane: &Plane) -> Result<Option<i64>, Error> {
    let id = trace.stat_names(plane)?.id_of("core_details");
    let Some(Value::Bytes(details)) = plane.stat(id) else { return Ok(None) };
    Ok(crate::wire::decode::integer(details, 6).ok())
}

fn find_module(trace: &mut Trace, contents: &Contents, program: u64) -> Result<Option<Extent>, Error> {
    let Some(plane) = contents.planes.iter().find(|plane| plane.name == "/host:metadata") else {
        return Ok(None);
    };
    let Some(stat) = trace.stat_names(plane)?.id_of("Hlo Proto") else { return Ok(None) };
    let wanted = |name: &str| names::module(name).is_some_and(|(_, id)| id == program);
    let Some(mut proto) = trace.metadata_bytes(plane, stat, wanted)? else { return Ok(None) };
    trace.source.next_nested(&mut proto, 1)
}

/// XLA writes a computation before its callers, and an instruction before its users.
#[derive(Default)]
struct Builder {
    known: Collectives,
    hasher: RandomState,
    /// The table made from each distinct list of groups, by the list's hash.
    made: HashMap<u64, Option<usize>>,
    /// The table of each computation whose collectives all have the same groups.
    computations: HashMap<i64, usize>,
}

impl Builder {
    fn computation(&mut self, source: &mut Source, mut computation: Extent) -> Result<(), Error> {
        let mut tables = HashMap::new();
        let mut id = 0;
        while let Some(field) = source.next_field(&mut computation)? {
            match field {
                (2, Field::Bytes(fields)) if self.known.ops.len() < MAX_OPS => {
                    if let Some(instruction) = decode::instruction(source, fields)?
                        && let Some(table) = self.table(&instruction, &tables)
                        && tables.len() < MAX_OPS
                    {
                        tables.insert(instruction.id, table);
                        self.known.ops.insert(names::shorten(&instruction.name), table);
                    }
                }
                (5, Field::Integer(value)) => id = value,
                _ => {}
            }
        }
        if let Some(table) = tables.values().next()
            && tables.values().all(|other| other == table)
            && self.computations.len() < MAX_OPS
        {
            self.computations.insert(id, *table);
        }
        Ok(())
    }

    fn table(&mut self, instruction: &Instruction, earlier: &HashMap<u32, usize>) -> Option<usize> {
        let Some(groups) = &instruction.groups else {
            // A `-done` continues its `-start`; an `async-start` or a fusion wraps a collective.
            let continued = instruction.continues.and_then(|start| earlier.get(&start));
            return continued.or_else(|| self.computations.get(&instruction.calls?)).copied();
        };
        let hash = self.hasher.hash_one(groups);
        if let Some(table) = self.made.get(&hash) {
            return *table;
        }
        if (self.made.len() + 1) * self.known.devices() > MAX_MEMBERS || self.made.len() >= MAX_OPS {
            return None;
        }
        let table = groups.members(&self.known.assignment).map(|members| {
            self.known.tables.push(members);
            self.known.tables.len() - 1
        });
        self.made.insert(hash, table);
        table
    }
}
