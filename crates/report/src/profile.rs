//! The model's side of a report: its ops, its scopes, its collectives and its chip, over all hosts.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use sliceprof_core::statistics::median;
use sliceprof_trace::summary::{Chip, CollectiveKey, Detail, OpFacts, Origin, Pass, Resource, Total};

use crate::words::{bytes, cell, milliseconds, rate};

const MAX_OPS: usize = 50;
const MAX_COLLECTIVES: usize = 50;
const MAX_UNMODELLED: usize = 10;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct TopOp {
    pub name: String,
    pub module: String,
    pub self_time_us: f64,
    pub occurrences: u64,
    pub scope: Option<String>,
    pub source: Option<String>,
    pub resource: Option<Resource>,
    /// For one execution.
    pub flops: Option<f64>,
    pub bytes_accessed: Option<f64>,
}

/// What a step spends, on an average host, in the ops of one scope, pass and line.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ScopeCost {
    pub scope: String,
    pub pass: Pass,
    pub resource: Resource,
    pub source: Option<String>,
    /// The largest of them, as this build names it.
    pub op: String,
    pub ms_per_step: f64,
}

impl ScopeCost {
    /// So many are kept, the largest first. The rest are added up under one scope.
    pub const MOST: usize = 2000;
    pub const SMALLER: &str = "(smaller ops)";
}

/// The collectives of one kind, group and size.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct CollectiveCost {
    pub kind: String,
    pub group: Option<String>,
    pub group_size: Option<u32>,
    pub bytes: Option<u64>,
    pub calls_per_step: f64,
    /// On the host that waits least.
    pub exposed_ms_per_step: f64,
    /// Its bytes over the time of a call for which nobody is late.
    pub bytes_per_second: Option<f64>,
}

impl CollectiveCost {
    /// Its kind, group, size, calls, exposed time and bandwidth.
    pub fn cells(&self) -> [String; 6] {
        let or_dash = |text: Option<String>| text.unwrap_or("-".into());
        [
            self.kind.clone(),
            or_dash(
                self.group_size.zip(self.group.as_ref()).map(|(size, members)| format!("{size}: {members}")),
            ),
            or_dash(self.bytes.map(bytes)),
            self.calls_per_step.to_string(),
            cell(Some(self.exposed_ms_per_step)),
            or_dash(self.bytes_per_second.map(|speed| rate(speed, "B"))),
        ]
    }
}

/// One device of a typical host, against its peaks.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct ChipUse {
    pub name: Option<String>,
    pub flops_per_second: Option<f64>,
    pub peak_flops_per_second: Option<f64>,
    pub peak_bytes_per_second: Option<f64>,
    /// The largest ops whose FLOPs are unknown, and the part of the time in ops that all such take.
    pub ops_without_cost_model: Vec<String>,
    pub share_without_cost_model: f64,
}

/// What one device ran over the whole trace, which is known even without steps. Largest first.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct DeviceTotals {
    pub programs: Vec<Total>,
    /// Of a TPU's ops.
    pub categories: Vec<Total>,
}

struct OpSum {
    ps: u128,
    occurrences: u64,
    resource: Resource,
    facts: OpFacts,
}

/// The time of some ops, and the largest of them.
#[derive(Default, Clone)]
struct Sum {
    ns: u128,
    largest: (u64, String),
}

impl Sum {
    fn add(&mut self, other: Self) {
        self.ns += other.ns;
        self.largest = std::mem::take(&mut self.largest).max(other.largest);
    }
}

/// Takes each host's detail as it is read, so that memory does not grow with the hosts. Their order has no effect.
#[derive(Default)]
pub(crate) struct Profile {
    hosts: usize,
    hosts_with_scopes: usize,
    /// By name, module, and place among the programs of that name.
    ops: BTreeMap<(String, String, usize), OpSum>,
    scopes: BTreeMap<(Origin, Resource), Sum>,
    /// Calls, exposed time and the time of a transfer.
    collectives: BTreeMap<CollectiveKey, (f64, f64, Option<f64>)>,
    /// With the index of its file.
    first_device: Option<(usize, DeviceTotals)>,
    chip: Chip,
    flop_rates: Vec<f64>,
    /// In millionths.
    unmodelled: BTreeMap<String, u64>,
}

impl Profile {
    pub fn add(&mut self, file: usize, detail: Detail) {
        if self.first_device.as_ref().is_none_or(|(first, _)| file < *first) {
            self.first_device =
                Some((file, DeviceTotals { programs: detail.programs, categories: detail.categories }));
        }
        self.hosts += 1;
        self.hosts_with_scopes += usize::from(!detail.scopes.is_empty());
        // On a CPU or GPU each process numbers its programs itself, so those of one name are matched by their order.
        let programs: BTreeSet<_> = detail.ops.iter().map(|(op, ..)| (&op.module, op.program)).collect();
        for (op, resource, facts) in &detail.ops {
            let nth = programs.range((&op.module, 0)..(&op.module, op.program)).count();
            let known = self.ops.entry((op.name.clone(), op.module.clone(), nth));
            let new = || OpSum { ps: 0, occurrences: 0, resource: *resource, facts: facts.clone() };
            let sum = known.or_insert_with(new);
            sum.ps += u128::from(op.self_ps);
            sum.occurrences += op.occurrences;
        }
        for time in detail.scopes {
            let ns = time.ns_per_step as u64;
            let sum = self.scopes.entry((time.origin, time.resource)).or_default();
            sum.add(Sum { ns: ns.into(), largest: (ns, time.op) });
        }
        for time in detail.collectives {
            let (calls, exposed_ns, transfer_ns) =
                self.collectives.entry(time.key).or_insert((0.0, f64::MAX, None));
            *calls = calls.max(time.calls_per_step);
            *exposed_ns = exposed_ns.min(time.exposed_ns_per_step);
            *transfer_ns = transfer_ns.iter().copied().chain(time.transfer_ns).reduce(f64::min);
        }
        for (name, share) in detail.unmodelled {
            *self.unmodelled.entry(name).or_default() += (share * 1e6) as u64;
        }
        self.flop_rates.extend(detail.flops_per_second);
        if detail.chip > self.chip {
            self.chip = detail.chip;
        }
    }

    pub fn first_device(&self) -> DeviceTotals {
        self.first_device.clone().unwrap_or_default().1
    }

    pub fn top_ops(&self) -> Vec<TopOp> {
        let mut ops: Vec<_> = self.ops.iter().collect();
        ops.sort_by_key(|(_, sum)| Reverse(sum.ps));
        let top = ops.into_iter().take(MAX_OPS).map(
            |((name, module, _), OpSum { ps, occurrences, resource, facts })| TopOp {
                name: name.clone(),
                module: module.clone(),
                self_time_us: (*ps as f64 / 1e3).round() / 1e3,
                occurrences: *occurrences,
                scope: facts.origin.scope.clone(),
                source: facts.origin.source.clone(),
                resource: Some(*resource),
                flops: facts.cost.map(|cost| cost.flops),
                bytes_accessed: facts.cost.map(|cost| cost.bytes),
            },
        );
        top.collect()
    }

    /// Numbered blocks, such as `layers_0` and `layers_1`, are added up as `layers_*`.
    pub fn scopes(&self) -> Vec<ScopeCost> {
        let layers = self.scopes.keys().filter_map(|(origin, _)| origin.layer());
        let blocks: BTreeSet<_> =
            layers.flat_map(|layer| layer.rsplit('/').skip(1).filter_map(unnumbered)).collect();
        let general = |part: &str| match unnumbered(part) {
            Some(block) if blocks.contains(block) => format!("{block}_*"),
            _ => part.into(),
        };
        let mut sums = BTreeMap::<_, Sum>::new();
        for ((origin, resource), sum) in &self.scopes {
            let scope: Vec<_> = origin.scope.iter().flat_map(|scope| scope.split('/')).map(general).collect();
            sums.entry((scope.join("/"), origin.pass, *resource, origin.source.clone()))
                .or_default()
                .add(sum.clone());
        }
        let mut sums: Vec<_> = sums.into_iter().filter(|(_, sum)| sum.ns > 0).collect();
        sums.sort_by_key(|(_, sum)| Reverse(sum.ns));
        let mut smaller = BTreeMap::<_, Sum>::new();
        for ((_, pass, resource, _), sum) in sums.drain(sums.len().min(ScopeCost::MOST)..) {
            smaller.entry((ScopeCost::SMALLER.into(), pass, resource, None)).or_default().add(sum);
        }
        let cost = |((scope, pass, resource, source), Sum { ns, largest: (_, op) })| {
            let ms_per_step = milliseconds(ns as f64 / self.hosts_with_scopes as f64);
            ScopeCost { scope, pass, resource, source, op, ms_per_step }
        };
        sums.into_iter().chain(smaller).map(cost).collect()
    }

    /// Most exposed first.
    pub fn collectives(&self) -> Vec<CollectiveCost> {
        let costs = self.collectives.iter().map(|(key, (calls, exposed_ns, transfer_ns))| CollectiveCost {
            kind: key.kind.clone(),
            group: key.group.as_ref().map(|(_, members)| members.clone()),
            group_size: key.group.as_ref().map(|(size, _)| *size),
            bytes: key.bytes,
            calls_per_step: (calls * 100.0).round() / 100.0,
            exposed_ms_per_step: milliseconds(*exposed_ns),
            bytes_per_second: key
                .bytes
                .zip(*transfer_ns)
                .map(|(bytes, ns)| (1e9 * bytes as f64 / ns).round()),
        });
        let mut costs: Vec<_> = costs.collect();
        costs.sort_by(|a, b| b.exposed_ms_per_step.total_cmp(&a.exposed_ms_per_step));
        costs.truncate(MAX_COLLECTIVES);
        costs
    }

    pub fn chip_use(&self) -> ChipUse {
        let mut unmodelled: Vec<_> = self.unmodelled.iter().collect();
        unmodelled.sort_by_key(|(_, share)| Reverse(**share));
        let share = self.unmodelled.values().sum::<u64>() as f64 / self.hosts.max(1) as f64;
        ChipUse {
            name: self.chip.name.clone(),
            flops_per_second: median(self.flop_rates.iter().copied()).map(f64::round),
            peak_flops_per_second: self.chip.flops_per_second,
            peak_bytes_per_second: self.chip.bytes_per_second,
            ops_without_cost_model: unmodelled
                .iter()
                .take(MAX_UNMODELLED)
                .map(|(name, _)| (*name).clone())
                .collect(),
            share_without_cost_model: (share / 100.0).round() / 1e4,
        }
    }
}

/// `layers` of `layers_12`.
fn unnumbered(layer: &str) -> Option<&str> {
    layer.rsplit_once('_').filter(|(_, number)| number.parse::<u32>().is_ok()).map(|(name, _)| name)
}
