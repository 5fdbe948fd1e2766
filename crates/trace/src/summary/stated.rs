//! What the events of a TPU or a GPU state of an op, beside its HLO.

use prost::Message;

use super::detail::{OpCost, OpFacts, Origin, Traffic};
use super::scope::OpName;
use crate::events::{Event, EventMetadata, IdMap, Value};
use crate::names;

const HBM: u64 = 1;

#[derive(Clone, PartialEq, Message)]
struct Accesses {
    #[prost(message, repeated, tag = "1")]
    list: Vec<Access>,
}

#[derive(Clone, Copy, PartialEq, Message)]
struct Access {
    #[prost(uint64, tag = "2")]
    memory_space: u64,
    #[prost(uint64, tag = "3")]
    bytes: u64,
}

/// `ids` are those of `hlo_op` and `name`. In a graph, both are the whole graph's.
pub(super) fn kernel_origin(kernel: &Event, stats: &IdMap<String>, ids: [Option<i64>; 2]) -> Origin {
    match kernel.stats.pick(ids).map(|value| value?.text(stats)) {
        [Some(op), Some(name)] if !names::is_graph(op) => OpName::parse(name).origin(&[]),
        _ => Origin::default(),
    }
}

/// Of a TPU's plane.
pub(super) struct StatIds([Option<i64>; 7]);

impl StatIds {
    pub fn new(stats: &IdMap<String>) -> Self {
        let names = [
            "hlo_category",
            "tf_op",
            "source",
            "model_flops",
            "flops",
            "bytes_accessed",
            "memory_access_breakdown",
        ];
        Self(names.map(|name| stats.id_of(name)))
    }

    pub fn facts(&self, op: &EventMetadata, stats: &IdMap<String>) -> OpFacts {
        let [category, name, source, model_flops, flops, bytes, accesses] = op.stats.pick(self.0);
        let [category, name, source] = [category, name, source].map(|value| value?.text(stats));
        let [flops, bytes] =
            [model_flops.or(flops), bytes].map(|value| Some(value?.integer()?.max(0) as f64));
        let hbm_bytes = match accesses {
            Some(Value::Bytes(encoded)) => Accesses::decode(encoded).ok().map(|accesses| {
                accesses.list.iter().filter(|one| one.memory_space == HBM).map(|one| one.bytes as f64).sum()
            }),
            _ => None,
        };
        // A kernel that gives no estimate of its own is stated to cost nothing.
        let flops = flops.filter(|flops| *flops > 0.0 || category != Some("custom-call"));
        let source = source.filter(|source| !source.is_empty()).map(names::shorten_path);
        OpFacts {
            origin: Origin { source, ..OpName::parse(name.unwrap_or("")).origin(&[]) },
            cost: flops.zip(bytes).map(|(flops, bytes)| OpCost {
                flops,
                bytes,
                hbm_bytes: hbm_bytes.unwrap_or(bytes),
            }),
            holds_others: category.is_some_and(names::is_control_flow),
            traffic: category.filter(|category| names::is_collective_op(category)).map(|category| Traffic {
                kind: names::shorten(names::collective_kind(category)),
                bytes: None,
                group: None,
                op: String::new(),
            }),
        }
    }
}
