//! What a trace says of the model: each op's origin and cost, and a step's time by scope and by collective.
//!
//! It grows with the model, so it does not travel with the summary. `report` reads it from the traces.

use prost::Enumeration;
use serde::{Deserialize, Serialize};

#[derive(Debug, Default)]
pub struct Detail {
    /// Largest first.
    pub ops: Vec<(Op, Resource, OpFacts)>,
    /// Of the busiest device. Both are empty without steps, and the first also where no op has a scope.
    pub scopes: Vec<ScopeTime>,
    pub collectives: Vec<CollectiveTime>,
    pub chip: Chip,
    /// Of one device, over its steps, or without any over the time in which it ran ops.
    pub flops_per_second: Option<f64>,
    /// The ops that have no cost model, each with its part of the time in ops. Largest first.
    pub unmodelled: Vec<(String, f64)>,
    /// The runs of the first device by program, and its ops by category, over the whole trace. Largest first.
    pub programs: Vec<Total>,
    pub categories: Vec<Total>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Total {
    pub name: String,
    pub count: u64,
    pub time_us: f64,
}

/// An HLO op over the whole trace and all devices, as XProf counts it. Or else any other event that has a name.
#[derive(Debug, Clone, Default)]
pub struct Op {
    pub name: String,
    pub module: String,
    pub program: u64,
    /// As a TPU states it, such as `convolution fusion`. Else empty.
    pub category: String,
    pub self_ps: u64,
    /// Of its events. On a GPU an op may launch several kernels each time that it is executed.
    pub occurrences: u64,
    pub executions: u64,
    /// Of a TPU's asynchronous collective: how often it was started, and its time until it was done.
    pub in_flight: (u64, u64),
    pub is_collective: bool,
}

#[derive(Debug, Clone, Default)]
pub struct OpFacts {
    pub origin: Origin,
    /// For one execution.
    pub cost: Option<OpCost>,
    /// Whether it is a loop, a branch or a call.
    pub holds_others: bool,
    pub traffic: Option<Traffic>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Origin {
    /// Its layers and its primitive, as in `decoder/mlp/wi/dot_general`.
    pub scope: Option<String>,
    pub pass: Pass,
    /// `FILE:LINE`
    pub source: Option<String>,
}

#[derive(Debug, Clone, Copy)]
pub struct OpCost {
    pub flops: f64,
    pub bytes: f64,
    /// Without those in a TPU's own memories.
    pub hbm_bytes: f64,
}

/// What a collective sends.
#[derive(Debug, Clone)]
pub struct Traffic {
    /// Its opcode, such as `all-gather`.
    pub kind: String,
    pub bytes: Option<u64>,
    /// Where the event states it. See [`CollectiveKey::group`].
    pub group: Option<(u32, String)>,
    /// The instruction's name, which a kernel's need not be.
    pub op: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pass {
    Forward,
    Backward,
    Rematerialisation,
    /// Whatever is computed from the gradients.
    Optimizer,
    #[default]
    Other,
}

/// What a part of a step waits for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Enumeration, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resource {
    /// Arithmetic, and any op of which too little is known to say otherwise.
    Compute = 0,
    /// Ops whose bytes take longer than their FLOPs, both at the chip's peak.
    Memory = 1,
    /// Ops that only move data.
    Copies = 2,
    Communication = 3,
    Host = 4,
}

#[derive(Debug, Clone)]
pub struct ScopeTime {
    pub op: String,
    pub origin: Origin,
    pub resource: Resource,
    pub ns_per_step: f64,
}

/// The collectives of one kind, group and size.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CollectiveKey {
    pub kind: String,
    /// The size and the members of its first replica group, as in `{0,2,4,6}`.
    pub group: Option<(u32, String)>,
    pub bytes: Option<u64>,
}

#[derive(Debug, Clone, Default)]
pub struct CollectiveTime {
    pub key: CollectiveKey,
    pub calls_per_step: f64,
    /// The time that no computing hides.
    pub exposed_ns_per_step: f64,
    /// What one call takes when no member is late.
    pub transfer_ns: Option<f64>,
}

/// One device, at its peak.
#[derive(Debug, Clone, Default, PartialEq, PartialOrd)]
pub struct Chip {
    pub name: Option<String>,
    pub flops_per_second: Option<f64>,
    pub bytes_per_second: Option<f64>,
}

impl Origin {
    /// For an op that the compiler added.
    pub const NO_SCOPE: &str = "(no scope)";

    /// Its scope without the primitive.
    pub fn layer(&self) -> Option<&str> {
        Some(self.scope.as_deref()?.rsplit_once('/')?.0)
    }
}
