//! The arithmetic and the memory traffic of one HLO instruction, counted as XLA's cost analysis counts them.

use super::instruction::{Instruction, Shape, WindowDimension};
use crate::summary::Device;

/// Over so many positions, those of a window that lie in the padding are too few to count one by one.
const MAX_POSITIONS: i64 = 1 << 14;

/// The clock cycles that a GPU takes for one element, in 32 and in 16 bits. XLA counts each cycle as a FLOP.
const GPU_CYCLES: [(&str, f64, f64); 13] = [
    ("atan2", 486.0, 482.0),
    ("cbrt", 867.0, 925.0),
    ("cosine", 662.0, 691.0),
    ("exponential", 86.0, 108.0),
    ("exponential-minus-one", 381.0, 396.0),
    ("log", 244.0, 266.0),
    ("log-plus-one", 262.0, 284.0),
    ("logistic", 176.0, 226.0),
    ("power", 925.0, 975.0),
    ("rsqrt", 75.0, 97.0),
    ("sine", 662.0, 3.0),
    ("sqrt", 75.0, 97.0),
    ("tanh", 190.0, 212.0),
];
const USUAL_GPU_CYCLES: f64 = 3.0;

/// `called` is what one call of the instruction's computation takes. `None` where there is no model.
pub(super) fn flops(op: &Instruction, inputs: &[&Shape], called: Option<f64>, device: Device) -> Option<f64> {
    let (results, input) = (op.shape.elements(), |index: usize| inputs.get(index).copied());
    let window = || op.window.dimensions.iter().map(|along| f64::from(along.size)).product::<f64>();
    match op.opcode.as_str() {
        "parameter"
        | "constant"
        | "iota"
        | "tuple"
        | "get-tuple-element"
        | "bitcast"
        | "bitcast-convert"
        | "reshape"
        | "transpose"
        | "reverse"
        | "broadcast"
        | "pad"
        | "concatenate"
        | "slice"
        | "dynamic-slice"
        | "dynamic-update-slice"
        | "gather"
        | "copy"
        | "copy-start"
        | "copy-done"
        | "partition-id"
        | "replica-id"
        | "after-all"
        | "opt-barrier" => Some(0.0),
        "fusion" => called,
        "dot" => product(input(0)?, &op.dot.lhs_contracting, results),
        "convolution" => convolution(op, input(0)?, &op.shape),
        "reduce" => Some((input(0)?.elements() - results).max(0.0) * called?),
        "reduce-window" => Some(results * (window() - 1.0).max(0.0) * called?),
        "select-and-scatter" => Some(input(1)?.elements() * window()),
        "scatter" => Some(inputs.last()?.elements() * called?),
        "sort" => Some(results * results.max(1.0).log2().ceil()),
        "custom-call" if op.target.starts_with("__cublas") => product(input(0)?, &contracted(op)?, results),
        "custom-call" if op.target.starts_with("__cudnn$conv") => match &op.target["__cudnn$conv".len()..] {
            "BackwardInput" => convolution(op, op.shape.main(), input(0)?),
            "BackwardFilter" => convolution(op, input(0)?, input(1)?),
            _ => convolution(op, input(0)?, op.shape.main()),
        },
        // Whatever takes arrays of the result's size, and calls nothing, works element by element.
        "custom-call" | "fft" | "cholesky" | "triangular-solve" | "rng" | "rng-bit-generator" => None,
        opcode => {
            let is_alike =
                |shape: &&Shape| shape.dimensions == op.shape.dimensions || shape.dimensions.is_empty();
            let is_elementwise =
                op.calls.is_empty() && op.shape.tuple.is_empty() && inputs.iter().all(is_alike);
            (is_elementwise && !opcode.ends_with("-dot") && !opcode.ends_with("-done"))
                .then(|| results * per_element(op, device))
        }
    }
}

/// What an op that is no fusion reads and writes.
pub(super) fn bytes(op: &Instruction, inputs: &[&Shape]) -> f64 {
    let read = inputs.iter().enumerate().map(|(index, input)| bytes_read(op, index, input));
    read.sum::<f64>() + bytes_written(op, inputs)
}

pub(super) fn bytes_read(op: &Instruction, operand: usize, shape: &Shape) -> f64 {
    match (op.opcode.as_str(), operand) {
        ("slice" | "dynamic-slice" | "gather", 0) => op.shape.bytes(),
        ("dynamic-update-slice", 0) => 0.0,
        _ => shape.bytes(),
    }
}

pub(super) fn bytes_written(op: &Instruction, inputs: &[&Shape]) -> f64 {
    match (op.opcode.as_str(), inputs) {
        ("dynamic-update-slice", [_, update, ..]) => update.bytes(),
        // A library's last result is its scratch space.
        ("custom-call", _) => op.shape.main().bytes(),
        _ => op.shape.bytes(),
    }
}

fn per_element(op: &Instruction, device: Device) -> f64 {
    let cycles = GPU_CYCLES.iter().find(|(opcode, ..)| *opcode == op.opcode);
    match (device, cycles, op.shape.element_type) {
        (Device::Gpu, Some((_, cycles, _)), Shape::F32) | (Device::Gpu, Some((.., cycles)), Shape::F16) => {
            *cycles
        }
        (Device::Gpu, ..) => USUAL_GPU_CYCLES,
        _ => 1.0,
    }
}

fn product(lhs: &Shape, contracted: &[i64], results: f64) -> Option<f64> {
    contracted.iter().try_fold(2.0 * results, |flops, dimension| Some(flops * lhs.size(*dimension)?))
}

/// A call of cuBLAS or hipBLAS has its dimensions in JSON, where a 64-bit number is a string.
fn contracted(op: &Instruction) -> Option<Vec<i64>> {
    let config: serde_json::Value = serde_json::from_str(&op.config).ok()?;
    let list = config.pointer("/gemm_backend_config/dot_dimension_numbers/lhs_contracting_dimensions")?;
    list.as_array()?.iter().map(|dimension| dimension.as_str()?.parse().ok()).collect()
}

fn convolution(op: &Instruction, input: &Shape, output: &Shape) -> Option<f64> {
    let numbers = &op.convolution;
    let features = input.size(numbers.input_feature)? / op.feature_groups.max(1) as f64;
    let batch = input.size(numbers.input_batch)? / op.batch_groups.max(1) as f64;
    let flops = 2.0 * features * batch * output.size(numbers.output_feature)?;
    let mut spatial =
        op.window.dimensions.iter().zip(numbers.input_spatial.iter().zip(&numbers.output_spatial));
    spatial.try_fold(flops, |flops, (along, (from, to))| {
        Some(flops * positions(along, input.size(*from)? as i64, output.size(*to)? as i64))
    })
}

/// How often the window meets an element of the input along one dimension, and not padding or a hole.
fn positions(window: &WindowDimension, inputs: i64, outputs: i64) -> f64 {
    let [size, stride, spread, holes] =
        [window.size, window.stride, window.window_dilation, window.base_dilation]
            .map(|n| i64::from(n.max(1)));
    if size.saturating_mul(outputs.max(1)) > MAX_POSITIONS {
        return size as f64 * outputs as f64 / holes as f64;
    }
    let places = (0..outputs).flat_map(|output| {
        (0..size).map(move |tap| output * stride + tap * spread - i64::from(window.padding_low))
    });
    places.filter(|place| place % holes == 0 && (0..inputs).contains(&(place / holes))).count() as f64
}
