//! Reads the HLO that a trace carries: each op's origin and cost, and who takes part in each collective.

mod collectives;
mod cost;
mod decode;
mod frames;
mod groups;
mod instruction;
mod ops;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};

pub(super) use self::collectives::Collectives;
use super::Device;
use super::detail::{Op, OpFacts};
use crate::events::{Contents, Extent, Plane, Trace, Value};
use crate::{Error, names};

/// Adds what the HLO says to the `facts` that the events stated, and gives the collectives of each program.
pub(super) fn read(
    trace: &mut Trace,
    contents: &Contents,
    device: Device,
    ops: &[Op],
    facts: &mut [OpFacts],
) -> Result<HashMap<u64, Collectives>, Error> {
    let mut programs = HashMap::<u64, Vec<usize>>::new();
    for (index, op) in ops.iter().enumerate().filter(|(_, op)| op.occurrences > 0) {
        programs.entry(op.program).or_default().push(index);
    }
    let mut collectives = HashMap::new();
    for (program, module) in modules(trace, contents, |program| programs.contains_key(&program))? {
        let Some(own) = programs.remove(&program) else { continue };
        let wanted: HashSet<_> = own.iter().map(|op| names::kernel(&ops[*op].name)).collect();
        let read = unless_malformed(ops::read(&mut trace.source, module.clone(), &wanted, device))?;
        for op in own.iter().copied() {
            if let Some(read) = read.get(&names::kernel(&ops[op].name)).cloned() {
                let stated = std::mem::take(&mut facts[op]);
                facts[op] = OpFacts {
                    origin: if read.origin.scope.is_some() { read.origin } else { stated.origin },
                    // A TPU's compiler knows its own costs best.
                    cost: if device == Device::Tpu { stated.cost } else { read.cost },
                    traffic: read.traffic.or(stated.traffic),
                    holds_others: read.holds_others,
                };
            }
        }
        if own.iter().any(|op| ops[*op].is_collective) {
            collectives.insert(program, unless_malformed(Collectives::read(&mut trace.source, module))?);
        }
    }
    Ok(collectives)
}

/// The global id of the TPU core that a plane shows, as device assignments give it.
pub(super) fn tpu_device_id(trace: &mut Trace, plane: &Plane) -> Result<Option<i64>, Error> {
    let id = trace.stat_names(plane)?.id_of("core_details");
    let Some(Value::Bytes(details)) = plane.stat(id) else { return Ok(None) };
    Ok(crate::wire::decode::integer(details, 6).ok())
}

/// Where the wanted programs lie, in the order of the file.
fn modules(
    trace: &mut Trace,
    contents: &Contents,
    is_wanted: impl Fn(u64) -> bool,
) -> Result<Vec<(u64, Extent)>, Error> {
    let Some(plane) = contents.planes.iter().find(|plane| plane.name == "/host:metadata") else {
        return Ok(Vec::new());
    };
    let stat = unless_malformed(trace.stat_names(plane))?.id_of("Hlo Proto");
    let program = |name: &str| Some(names::module(name)?.1).filter(|program| is_wanted(*program));
    let protos = stat.map_or(Ok(Vec::new()), |stat| trace.metadata_bytes(plane, stat, program));
    let mut modules = Vec::new();
    for (program, mut proto) in unless_malformed(protos)? {
        modules.extend(
            unless_malformed(trace.source.next_nested(&mut proto, 1))?.map(|module| (program, module)),
        );
    }
    Ok(modules)
}

/// Damaged HLO says nothing, and the trace's events still stand.
fn unless_malformed<T: Default>(read: Result<T, Error>) -> Result<T, Error> {
    match read {
        Err(Error::Corrupt { .. }) => Ok(T::default()),
        other => other,
    }
}
