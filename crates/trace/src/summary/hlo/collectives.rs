//! Which devices take part in each collective of a program, from the HLO that a trace carries.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use super::decode::{self, Instruction};
use super::groups::{DeviceAssignment, Member, Members};
use crate::events::{Extent, Field, Source};
use crate::{Error, names};

/// Collectives past these two limits stay unknown, so that memory is bounded.
const MAX_OPS: usize = 1 << 16;
const MAX_MEMBERS: usize = 1 << 20;

/// The collectives of one program. The default knows none.
#[derive(Debug, Default)]
pub(in crate::summary) struct Collectives {
    pub(super) assignment: DeviceAssignment,
    /// An index into `tables`, by instruction name. Most ops share their groups with many others.
    ops: HashMap<String, usize>,
    tables: Vec<Members>,
}

/// A replica group, or one ring or chain of a permute.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::summary) struct ReplicaGroup {
    /// Equal for all members, on every host, and different for the other groups of the op.
    pub key: u64,
    pub size: u32,
}

impl Collectives {
    pub(super) fn read(source: &mut Source, mut module: Extent) -> Result<Self, Error> {
        let Some(assignment) = decode::assignment(source, module.clone())? else {
            return Ok(Self::default());
        };
        let mut builder = Builder { known: Self { assignment, ..Self::default() }, ..Builder::default() };
        while let Some(computation) = source.next_nested(&mut module, 3)? {
            builder.computation(source, computation)?;
        }
        Ok(builder.known)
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

    /// The size of an op's first group, and its members' positions in the assignment, as HLO writes them.
    pub fn first_group(&self, op: &str) -> Option<(u32, String)> {
        let table = self.tables.get(*self.ops.get(op)?)?;
        let Member { first, size, .. } = *table.iter().flatten().next()?;
        let is_in_it = |position: &usize| table[*position].is_some_and(|member| member.first == first);
        let members = match &Vec::from_iter((0..table.len()).filter(is_in_it))[..] {
            [first, second, _, _, .., last] => format!("{first},{second},…,{last}"),
            few => few.iter().map(usize::to_string).collect::<Vec<_>>().join(","),
        };
        Some((size, format!("{{{members}}}")))
    }

    fn member(&self, op: &str, device: i64) -> Option<Member> {
        let table = self.tables.get(*self.ops.get(op)?)?;
        *table.get(*self.assignment.positions.get(&device)?)?
    }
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
