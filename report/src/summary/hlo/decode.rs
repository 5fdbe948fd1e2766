//! The few fields of XLA's `hlo.proto` and `xla_data.proto` that say who talks to whom.

use std::collections::HashMap;

use sliceprof_logdir::events::{Blob, Error, Part, Trace};

use super::MAX_DEVICES;
use super::groups::{Groups, Ids, Iota, List, Mesh, SubAxis};

/// Of a mesh or a reshape.
const MAX_AXES: usize = 64;

/// Which device runs each partition of each replica.
#[derive(Debug, Default)]
pub(super) struct Assignment {
    pub replicas: usize,
    pub partitions: usize,
    /// XLA's flattened id, `replica * partitions + partition`, by global device id.
    pub positions: HashMap<i64, usize>,
}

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

pub(super) fn assignment(trace: &mut Trace, mut module: Blob) -> Result<Option<Assignment>, Error> {
    let Some(mut fields) = trace.next_blob(&mut module, 15)? else { return Ok(None) };
    let Some(by_partition) = lists(trace, &mut fields, 3)? else { return Ok(None) };
    let (partitions, replicas) = (by_partition.len(), by_partition.first().map_or(0, Vec::len));
    let mut positions = HashMap::new();
    for (partition, devices) in by_partition.iter().enumerate() {
        positions
            .extend(devices.iter().zip(0..).map(|(id, replica)| (*id, replica * partitions + partition)));
    }
    let whole =
        by_partition.iter().all(|ids| ids.len() == replicas) && positions.len() == replicas * partitions;
    Ok((whole && replicas > 0).then_some(Assignment { replicas, partitions, positions }))
}

/// `None` for the many instructions that have nothing to do with collectives.
pub(super) fn instruction(trace: &mut Trace, whole: Blob) -> Result<Option<Instruction>, Error> {
    let Some(opcode) = trace.next_blob(&mut whole.clone(), 2)? else { return Ok(None) };
    let opcode = trace.text(opcode)?;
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
    while let Some(field) = trace.next_part(&mut fields)? {
        match field {
            (1, Part::Blob(name)) => instruction.name = trace.text(name)?,
            (26, Part::Integer(id)) => channel = id != 0,
            (35, Part::Integer(id)) => instruction.id = id as u32,
            (36, ids) if continues && instruction.continues.is_none() => {
                instruction.continues = first(trace, ids)?.map(|id| id as u32);
            }
            (38, ids) => instruction.calls = first(trace, ids)?,
            (52, Part::Blob(pair)) if pairs.len() <= MAX_DEVICES => pairs.push(scalars(trace, pair)?),
            (71, Part::Integer(value)) => global = value != 0,
            (87, Part::Blob(mut devices)) => {
                list = Some(match trace.next_blob(&mut devices.clone(), 2)? {
                    Some(fields) => iota_groups(trace, fields)?,
                    None => lists(trace, &mut devices, 1)?.map_or(List::Invalid, List::Listed),
                });
            }
            (92, Part::Blob(fields)) => list = Some(iota_groups(trace, fields)?),
            (93, Part::Blob(fields)) => list = Some(List::Mesh(mesh_groups(trace, fields)?)),
            _ => {}
        }
    }
    if has_groups {
        let list = match list {
            _ if permute => List::Pairs(pairs),
            Some(list) => list,
            None => lists(trace, &mut whole.clone(), 49)?.map_or(List::Invalid, List::Listed),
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

fn iota_groups(trace: &mut Trace, fields: Blob) -> Result<List, Error> {
    let [_, size] = scalars(trace, fields.clone())?;
    Ok(List::Iota { size, order: iota(trace, fields, 3)? })
}

/// The dimensions are in field `number`, and their permutation in the next.
fn iota(trace: &mut Trace, fields: Blob, number: u64) -> Result<Iota, Error> {
    Ok(Iota {
        dimensions: repeated(trace, fields.clone(), number, MAX_AXES)?,
        permutation: repeated(trace, fields, number + 1, MAX_AXES)?,
    })
}

fn mesh_groups(trace: &mut Trace, mut fields: Blob) -> Result<Mesh, Error> {
    let mut mesh = Mesh::default();
    while let Some(field) = trace.next_part(&mut fields)? {
        match field {
            (1, Part::Blob(mut layout)) => {
                mesh.devices = repeated(trace, layout.clone(), 2, MAX_DEVICES)?;
                if let Some(order) = trace.next_blob(&mut layout.clone(), 3)? {
                    mesh.order = Some(iota(trace, order, 1)?);
                }
                while let Some(axis) = trace.next_blob(&mut layout, 1)? {
                    let [_, size] = scalars(trace, axis)?;
                    trace.integers(Part::Integer(size), &mut mesh.sizes, MAX_AXES)?;
                }
            }
            (2, Part::Blob(mut axis)) if mesh.grouped.len() < MAX_AXES => {
                let [index, _] = scalars(trace, axis.clone())?;
                let part = trace.next_blob(&mut axis, 2)?.map(|part| scalars(trace, part)).transpose()?;
                mesh.grouped.push((index, part.map(|[before, size]| SubAxis { before, size })));
            }
            _ => {}
        }
    }
    Ok(mesh)
}

/// Every message in field `number`, each a list of ids. `None` if they are too many.
fn lists(trace: &mut Trace, fields: &mut Blob, number: u64) -> Result<Option<Vec<Vec<i64>>>, Error> {
    let (mut lists, mut total) = (Vec::new(), 0);
    while let Some(list) = trace.next_blob(fields, number)? {
        let ids = repeated(trace, list, 1, MAX_DEVICES)?;
        total += ids.len().max(1);
        if total > MAX_DEVICES {
            return Ok(None);
        }
        lists.push(ids);
    }
    Ok(Some(lists))
}

fn repeated(trace: &mut Trace, mut fields: Blob, number: u64, limit: usize) -> Result<Vec<i64>, Error> {
    let mut list = Vec::new();
    while let Some((found, part)) = trace.next_part(&mut fields)? {
        if found == number {
            trace.integers(part, &mut list, limit)?;
        }
    }
    Ok(list)
}

fn first(trace: &mut Trace, ids: Part) -> Result<Option<i64>, Error> {
    let mut list = Vec::new();
    trace.integers(ids, &mut list, MAX_DEVICES)?;
    Ok(list.first().copied())
}

/// Fields 1 and 2 of a message, where they are numbers.
fn scalars(trace: &mut Trace, mut fields: Blob) -> Result<[i64; 2], Error> {
    let mut values = [0; 2];
    while let Some(field) = trace.next_part(&mut fields)? {
        if let (number @ 1..=2, Part::Integer(value)) = field {
            values[number as usize - 1] = value;
        }
    }
    Ok(values)
}
