//! What a program's HLO says of each of its ops: where it comes from, what it costs, and what it sends.
//!
//! XLA writes a computation before its callers, and an instruction before its users, so one pass is enough.

use std::collections::{HashMap, HashSet};

use super::cost;
use super::frames::Frames;
use super::instruction::{Instruction, Metadata, Shape};
use crate::Error;
use crate::events::{Extent, Field, Source};
use crate::names;
use crate::summary::Device;
use crate::summary::detail::{OpCost, OpFacts, Origin, Pass, Traffic};
use crate::summary::scope::OpName;

/// Of a program that is larger, the later ops stay unknown, so that memory is bounded.
const MAX_COMPUTATIONS: usize = 1 << 17;
const MAX_INSTRUCTIONS: usize = 1 << 18;

/// What an instruction's users need to know of it.
#[derive(Default)]
struct Value {
    shape: Shape,
    /// The parameter that it is, or is a view of.
    parameter: Option<i64>,
    bytes_written: f64,
    /// Whether it is computed from a gradient.
    follows_gradient: bool,
    traffic: Option<Traffic>,
}

/// What a computation's callers need to know of it.
#[derive(Default)]
struct Computation {
    flops: Option<f64>,
    bytes: f64,
    /// Stands for a fusion that has none of its own.
    metadata: Metadata,
    has_gradient: bool,
    traffic: Option<Traffic>,
}

struct Reader<'a> {
    device: Device,
    frames: Frames,
    /// As [`names::kernel`] gives them.
    wanted: &'a HashSet<String>,
    computations: HashMap<i64, Computation>,
    /// Each with the number of its computation, in the order of the file.
    ops: Vec<(usize, String, OpFacts)>,
    /// By that number: a computation's id, and those that it calls, each with whether it does so with a gradient.
    calls: Vec<(i64, Vec<(i64, bool)>)>,
}

/// The facts of the `wanted` ops of a module, by their names as [`names::kernel`] gives them.
pub(super) fn read(
    source: &mut Source,
    mut module: Extent,
    wanted: &HashSet<String>,
    device: Device,
) -> Result<HashMap<String, OpFacts>, Error> {
    let name = source.next_nested(&mut module.clone(), 1)?.map(|name| source.text(name)).transpose()?;
    let frames = Frames::read(source, module.clone(), names::function(&name.unwrap_or_default()))?;
    let (computations, ops, calls) = Default::default();
    let mut reader = Reader { device, frames, wanted, computations, ops, calls };
    while reader.calls.len() < MAX_COMPUTATIONS
        && let Some(fields) = source.next_nested(&mut module, 3)?
    {
        reader.computation(source, fields)?;
    }
    Ok(reader.finish())
}

impl Reader<'_> {
    fn computation(&mut self, source: &mut Source, mut fields: Extent) -> Result<(), Error> {
        let mut whole = Computation { flops: Some(0.0), ..Computation::default() };
        let (mut values, mut calls) = (HashMap::<u32, Value>::new(), Vec::new());
        // By parameter: what its users read of it, and its size.
        let mut read = HashMap::<i64, (f64, f64)>::new();
        let (mut id, mut root, mut has_product) = (0, 0, false);
        while let Some(field) = source.next_field(&mut fields)? {
            let op = match field {
                (2, Field::Bytes(fields)) if values.len() < MAX_INSTRUCTIONS => {
                    Instruction::read(source, fields)?
                }
                (number @ (5 | 6), Field::Integer(value)) => {
                    *if number == 5 { &mut id } else { &mut root } = value;
                    continue;
                }
                _ => continue,
            };
            let operands: Vec<_> = op.operands.iter().filter_map(|id| values.get(id)).collect();
            let (value, flops) = self.instruction(&op, &operands);
            for (index, operand) in operands.iter().enumerate().filter(|_| value.parameter.is_none()) {
                if let Some(parameter) = operand.parameter {
                    let (bytes, _) = read.entry(parameter).or_insert((0.0, operand.shape.bytes()));
                    *bytes += cost::bytes_read(&op, index, &operand.shape);
                }
            }
            let is_given_gradient = operands.iter().any(|operand| operand.follows_gradient);
            if holds_others(&op) {
                calls.extend(op.calls.iter().map(|callee| (*callee, is_given_gradient)));
            }
            whole.flops = whole.flops.zip(flops).map(|(sum, flops)| sum + flops);
            whole.has_gradient |= value.follows_gradient;
            whole.traffic = whole.traffic.or_else(|| value.traffic.clone());
            // A product of matrices is most of its fusion. Else the last op speaks for it.
            if op.metadata.has_source() && !has_product {
                has_product = matches!(op.opcode.as_str(), "dot" | "convolution");
                whole.metadata = op.metadata;
            }
            values.insert(op.id, Value { shape: op.shape, ..value });
        }
        whole.bytes = read.values().map(|(read, size)| read.min(*size)).sum::<f64>()
            + values.get(&(root as u32)).map_or(0.0, |root| root.bytes_written);
        self.computations.insert(id, whole);
        self.calls.push((id, calls));
        Ok(())
    }

    /// Keeps its facts if they are wanted. Gives its FLOPs, and its value without the shape.
    fn instruction(&mut self, op: &Instruction, operands: &[&Value]) -> (Value, Option<f64>) {
        let inputs: Vec<_> = operands.iter().map(|operand| &operand.shape).collect();
        let called = op.calls.first().and_then(|id| self.computations.get(id));
        let fused = called.filter(|_| op.opcode == "fusion");
        let metadata = match fused {
            Some(fused) if !op.metadata.has_source() && fused.metadata.has_source() => &fused.metadata,
            _ => &op.metadata,
        };
        let flops = cost::flops(op, &inputs, called.and_then(|called| called.flops), self.device);
        let calls_gradient = |id| self.computations.get(id).is_some_and(|called| called.has_gradient);
        let mut value = Value {
            bytes_written: cost::bytes_written(op, &inputs),
            follows_gradient: metadata.op_name.contains("transpose(")
                || operands.iter().any(|operand| operand.follows_gradient)
                || op.calls.iter().any(calls_gradient),
            traffic: traffic(op, operands, called),
            ..Value::default()
        };
        match (op.opcode.as_str(), operands) {
            // A fusion takes arrays. A loop's state is a tuple, whose size would be added up for each of its users.
            ("parameter", _) if op.shape.tuple.is_empty() => value.parameter = Some(op.parameter),
            ("bitcast", [of]) => (value.parameter, value.bytes_written) = (of.parameter, of.bytes_written),
            ("tuple", _) => value.bytes_written = operands.iter().map(|part| part.bytes_written).sum(),
            _ => {}
        }

        let key = names::kernel(&op.name);
        if self.wanted.contains(&key) && self.ops.len() < MAX_INSTRUCTIONS {
            let name = OpName::parse(&metadata.op_name);
            let callers = self.frames.callers(metadata);
            let mut origin = Origin { source: self.frames.source(metadata), ..name.origin(&callers) };
            if origin.pass == Pass::Other && value.follows_gradient && origin.scope.is_some() {
                origin.pass = Pass::Optimizer;
            }
            let bytes = fused.map_or_else(|| cost::bytes(op, &inputs), |fused| fused.bytes);
            let facts = OpFacts {
                origin,
                cost: flops.map(|flops| OpCost { flops, bytes, hbm_bytes: bytes }),
                holds_others: holds_others(op),
                traffic: value
                    .traffic
                    .clone()
                    .map(|traffic| Traffic { op: names::shorten(&op.name), ..traffic }),
            };
            self.ops.push((self.calls.len(), key, facts));
        }
        (value, flops)
    }

    /// An optimizer may sit in a branch or a loop, which is given the gradients by its caller.
    fn finish(self) -> HashMap<String, OpFacts> {
        let mut given_gradients = HashSet::new();
        for (caller, calls) in self.calls.iter().rev() {
            let is_given = given_gradients.contains(caller);
            given_gradients.extend(calls.iter().filter(|call| is_given || call.1).map(|call| call.0));
        }
        let settle = |(computation, key, mut facts): (usize, String, OpFacts)| {
            let is_given = self.calls.get(computation).is_some_and(|(id, _)| given_gradients.contains(id));
            if is_given && facts.origin.pass == Pass::Other && facts.origin.scope.is_some() {
                facts.origin.pass = Pass::Optimizer;
            }
            (key, facts)
        };
        self.ops.into_iter().map(settle).collect()
    }
}

fn holds_others(op: &Instruction) -> bool {
    matches!(op.opcode.as_str(), "while" | "conditional" | "call")
}

/// A collective's size is that of its larger side, as NCCL's tests have it.
fn traffic(op: &Instruction, operands: &[&Value], called: Option<&Computation>) -> Option<Traffic> {
    let (kind, half) = op.opcode.rsplit_once('-').unwrap_or_default();
    let is_half = matches!(half, "start" | "update" | "done");
    let kind = if is_half { kind } else { &op.opcode };
    if is_half && half != "start" {
        return operands.first()?.traffic.clone();
    }
    if !names::is_collective_op(kind) {
        return called.filter(|_| !holds_others(op))?.traffic.clone();
    }
    // The result of a start holds its operands first.
    let result = if is_half && kind == "all-gather" { op.shape.tuple.get(1)? } else { &op.shape };
    let bytes = match kind {
        "all-gather" => result.bytes(),
        "recv" => result.main().bytes(),
        _ => operands.iter().map(|operand| operand.shape.bytes()).sum(),
    };
    Some(Traffic { kind: names::shorten(kind), bytes: Some(bytes as u64), group: None, op: String::new() })
}
