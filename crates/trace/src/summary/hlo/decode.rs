//! The few fields of XLA's `hlo.proto` and `xla_data.proto` that say who talks to whom.

use std::collections::HashMap;

use super::groups::{DeviceAssignment, Groups, Ids, Iota, List, Mesh, SubAxis};
use crate::Error;
use crate::events::{Extent, Field, Source};

/// Far above the largest job. It bounds every list that is read.
pub(super) const MAX_DEVICES: usize = 1 << 18;

/// Of a mesh or a reshape.
const MAX_AXES: usize = 64;

/// A collective, or an instruction that may stand for one.
#[derive(Default)]
pub(super) struct Instruction {
    pub name: String,
    /// Only the low half, which is unique in the computation. Newer XLA puts that one's id above it.
    pub id: u32,
    pub groups: Option<Groups>,
    /// The id of the asynchronous op that this one updates or ends.
    pub continues: Option<u32>,
    pub calls: Option<i64>,
}

pub(super) fn assignment(source: &mut Source, mut module: Extent) -> Result<Option<DeviceAssignment>, Error> {
    let Some(mut fields) = source.next_nested(&mut module, 15)? else { return Ok(None) };
    let Some(by_partition) = lists(source, &mut fields, 3)? else { return Ok(None) };
    let (partitions, replicas) = (by_partition.len(), by_partition.first().map_or(0, Vec::len));
    let mut positions = HashMap::new();
    for (partition, devices) in by_partition.iter().enumerate() {
        positions
            .extend(devices.iter().zip(0..).map(|(id, replica)| (*id, replica * partitions + partition)));
    }
    let whole =
        by_partition.iter().all(|ids| ids.len() == replicas) && positions.len() == replicas * partitions;
    Ok((whole && replicas > 0).then_some(DeviceAssignment { replicas, partitions, positions }))
}

/// `None` for the many instructions that have nothing to do with collectives.
pub(super) fn instruction(source: &mut Source, whole: Extent) -> Result<Option<Instruction>, Error> {
    let Some(opcode) = source.next_nested(&mut whole.clone(), 2)? else { return Ok(None) };
    let opcode = source.text(opcode)?;
    let continues = opcode.ends_with("-done") || opcode.ends_with("-update");
    let collective = opcode.strip_suffix("-start").unwrap_or(&opcode);
    let may_be_global = matches!(collective, "all-gather" | "all-reduce" | "reduce-scatter");
    let permute = collective == "collective-permute";
    let has_groups = may_be_global
        || permute
        || matches!(collective, "all-to-all" | "ragged-all-to-all" | "collective-broadcast");
    if !(has_groups || continues || opcode == "async-start" || opcode == "fusion") {
        return Ok(None);
    }

    let mut instruction = Instruction::default();
    let (mut channel, mut global, mut list, mut pairs) = (false, false, None, Vec::new());
    let mut fields = whole.clone();
    while let Some(field) = source.next_field(&mut fields)? {
        match field {
            (1, Field::Bytes(name)) => instruction.name = source.text(name)?,
            (26, Field::Integer(id)) => channel = id != 0,
            (35, Field::Integer(id)) => instruction.id = id as u32,
            (36, ids) if continues && instruction.continues.is_none() => {
                instruction.continues = first(source, ids)?.map(|id| id as u32);
            }
            (38, ids) => instruction.calls = first(source, ids)?,
            (52, Field::Bytes(pair)) if pairs.len() <= MAX_DEVICES => pairs.push(scalars(source, pair)?),
            (71, Field::Integer(value)) => global = value != 0,
            (87, Field::Bytes(mut devices)) => {
                list = Some(match source.next_nested(&mut devices.clone(), 2)? {
                    Some(fields) => iota_groups(source, fields)?,
                    None => lists(source, &mut devices, 1)?.map_or(List::Invalid, List::Listed),
                });
            }
            (92, Field::Bytes(fields)) => list = Some(iota_groups(source, fields)?),
            (93, Field::Bytes(fields)) => list = Some(List::Mesh(mesh_groups(source, fields)?)),
            _ => {}
        }
    }
    if has_groups {
        let list = match list {
            _ if permute => List::Pairs(pairs),
            Some(list) => list,
            None => lists(source, &mut whole.clone(), 49)?.map_or(List::Invalid, List::Listed),
        };
        let ids = match (global, channel, may_be_global) {
            (true, ..) => Ids::Flattened,
            (_, false, _) => Ids::Replicas,
            (_, true, true) => Ids::ReplicasWithAllPartitions,
            (_, true, false) => Ids::Partitions,
        };
        instruction.groups = Some(Groups { ids, list });
    }
    Ok(Some(instruction))
}

fn iota_groups(source: &mut Source, fields: Extent) -> Result<List, Error> {
    let [_, size] = scalars(source, fields.clone())?;
    Ok(List::Iota { size, order: iota(source, fields, 3)? })
}

/// The dimensions are in field `number`, and their permutation in the next.
fn iota(source: &mut Source, fields: Extent, number: u64) -> Result<Iota, Error> {
    Ok(Iota {
        dimensions: repeated(source, fields.clone(), number, MAX_AXES)?,
        permutation: repeated(source, fields, number + 1, MAX_AXES)?,
    })
}

fn mesh_groups(source: &mut Source, mut fields: Extent) -> Result<Mesh, Error> {
    let mut mesh = Mesh::default();
    while let Some(field) = source.next_field(&mut fields)? {
        match field {
            (1, Field::Bytes(mut layout)) => {
                mesh.devices = repeated(source, layout.clone(), 2, MAX_DEVICES)?;
                if let Some(order) = source.next_nested(&mut layout.clone(), 3)? {
                    mesh.order = Some(iota(source, order, 1)?);
                }
                while let Some(axis) = source.next_nested(&mut layout, 1)? {
                    let [_, size] = scalars(source, axis)?;
                    source.integers(Field::Integer(size), &mut mesh.sizes, MAX_AXES)?;
                }
            }
            (2, Field::Bytes(mut axis)) if mesh.grouped.len() < MAX_AXES => {
                let [index, _] = scalars(source, axis.clone())?;
                let part = source.next_nested(&mut axis, 2)?.map(|part| scalars(source, part)).transpose()?;
                mesh.grouped.push((index, part.map(|[before, size]| SubAxis { before, size })));
            }
            _ => {}
        }
    }
    Ok(mesh)
}

/// Every message in field `number`, each a list of ids. `None` if they are too many.
fn lists(source: &mut Source, fields: &mut Extent, number: u64) -> Result<Option<Vec<Vec<i64>>>, Error> {
    let (mut lists, mut total) = (Vec::new(), 0);
    while let Some(list) = source.next_nested(fields, number)? {
        let ids = repeated(source, list, 1, MAX_DEVICES)?;
        total += ids.len().max(1);
        if total > MAX_DEVICES {
            return Ok(None);
        }
        lists.push(ids);
    }
    Ok(Some(lists))
}

fn repeated(source: &mut Source, mut fields: Extent, number: u64, limit: usize) -> Result<Vec<i64>, Error> {
    let mut list = Vec::new();
    while let Some((found, part)) = source.next_field(&mut fields)? {
        if found == number {
            source.integers(part, &mut list, limit)?;
        }
    }
    Ok(list)
}

fn first(source: &mut Source, ids: Field) -> Result<Option<i64>, Error> {
    let mut list = Vec::new();
    source.integers(ids, &mut list, MAX_DEVICES)?;
    Ok(list.first().copied())
}

/// Fields 1 and 2 of a message, where they are numbers.
fn scalars(source: &mut Source, mut fields: Extent) -> Result<[i64; 2], Error> {
    let mut values = [0; 2];
    while let Some(field) = source.next_field(&mut fields)? {
        if let (number @ 1..=2, Field::Integer(value)) = field {
            values[number as usize - 1] = value;
        }
    }
    Ok(values)
}
