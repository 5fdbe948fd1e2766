//! Divides a step among the model's scopes, its collectives, and the resources that its ops wait for.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use super::detail::{
    Chip, CollectiveKey, CollectiveTime, Detail, Op, OpFacts, Origin, Pass, Resource, ScopeTime,
};
use super::hlo::Collectives;
use super::op_times::OpTimes;
use super::{CostCategory, Device, Part, Summary};
use crate::names;

const MAX_OPS: usize = 64;
const MAX_UNMODELLED: usize = 16;

/// The ops of a trace, with all that is known of them. Both lists are by activity.
pub(super) struct Model<'a> {
    pub ops: &'a [Op],
    pub facts: Vec<OpFacts>,
    /// By program.
    pub groups: HashMap<u64, Collectives>,
    pub chip: Chip,
    pub device: Device,
}

impl Model<'_> {
    /// Gives the summary what its findings need of the detail. `device_ns` is the time that all devices were watched.
    pub fn divide(&self, times: &OpTimes, device_ns: f64, summary: &mut Summary) -> Detail {
        let step = self.own_times(times);
        let collectives = self.collectives(times, &step);
        summary.parts = self.parts(&step, &collectives);
        self.place_costs(&step, summary);

        let mut largest: Vec<_> = (0..self.ops.len()).filter(|op| self.ops[*op].occurrences > 0).collect();
        largest.sort_by_key(|op| Reverse(self.ops[*op].self_ps));
        let whole: Vec<_> = largest.iter().map(|op| (*op, self.ops[*op].self_ps as f64)).collect();
        let described = |&op: &usize| (self.ops[op].clone(), self.resource(op), self.facts[op].clone());
        Detail {
            ops: largest.iter().take(MAX_OPS).map(described).collect(),
            scopes: self.scopes(&step),
            collectives,
            chip: self.chip.clone(),
            flops_per_second: self.flops_per_second(times, device_ns),
            unmodelled: self.unmodelled(if step.is_empty() { &whole } else { &step }),
            ..Detail::default()
        }
    }

    fn holds_others(&self, op: usize) -> bool {
        self.facts[op].holds_others || names::is_control_flow(&self.ops[op].name)
    }

    /// Each op's own time in a step. Ops that overlap, as a CPU's threads and a GPU's streams let them, share it.
    fn own_times(&self, times: &OpTimes) -> Vec<(usize, f64)> {
        let own = || times.ops.iter().filter(|time| !self.holds_others(time.op));
        let scale = |is_collective: bool, most_ns: f64| {
            let alike = own().filter(|time| self.ops[time.op].is_collective == is_collective);
            let scale = most_ns / alike.map(|time| time.ns).sum::<f64>().max(1.0);
            // On a GPU the time of a collective is only an estimate of its part of the wait.
            if is_collective && self.device == Device::Gpu { scale } else { scale.min(1.0) }
        };
        let scales = [scale(false, times.compute_ns), scale(true, times.wait_ns)];
        own().map(|time| (time.op, time.ns * scales[usize::from(self.ops[time.op].is_collective)])).collect()
    }

    fn resource(&self, op: usize) -> Resource {
        let peaks = self.chip.flops_per_second.zip(self.chip.bytes_per_second);
        match (self.facts[op].cost, peaks) {
            _ if self.ops[op].is_collective => Resource::Communication,
            (None, _) if names::is_copy(&self.ops[op].name) => Resource::Copies,
            (Some(cost), _) if cost.flops == 0.0 => Resource::Copies,
            (Some(cost), Some((flops, bytes))) if cost.hbm_bytes / bytes > cost.flops / flops => {
                Resource::Memory
            }
            _ => Resource::Compute,
        }
    }

    fn scopes(&self, step: &[(usize, f64)]) -> Vec<ScopeTime> {
        if step.iter().all(|(op, _)| self.facts[*op].origin.scope.is_none()) {
            return Vec::new();
        }
        let scope = |&(op, ns_per_step): &(usize, f64)| {
            let (Op { name, module, .. }, mut origin) = (&self.ops[op], self.facts[op].origin.clone());
            let is_optax = origin.source.as_ref().is_some_and(|source| source.contains("/optax/"));
            if origin.pass == Pass::Other && (is_optax || names::is_optimizer(module)) {
                origin.pass = Pass::Optimizer;
            }
            // XLA rematerialises too, when memory is short.
            if name.contains(".remat") {
                origin.pass = Pass::Rematerialisation;
            }
            origin.scope.get_or_insert_with(|| format!("{}/{}", Origin::NO_SCOPE, names::stem(name)));
            ScopeTime { op: name.clone(), origin, resource: self.resource(op), ns_per_step }
        };
        step.iter().map(scope).collect()
    }

    /// Most exposed first.
    fn collectives(&self, times: &OpTimes, step: &[(usize, f64)]) -> Vec<CollectiveTime> {
        let exposed: HashMap<_, _> = step.iter().copied().collect();
        // With the time of all their calls, for as long as that is known.
        let mut sums = BTreeMap::<CollectiveKey, (f64, f64, Option<f64>)>::new();
        for time in times.ops.iter().filter(|time| self.ops[time.op].is_collective) {
            let (op, traffic) = (&self.ops[time.op], self.facts[time.op].traffic.as_ref());
            let key = CollectiveKey {
                kind: traffic
                    .map_or_else(|| names::collective_kind(&op.name).into(), |traffic| traffic.kind.clone()),
                group: traffic.and_then(|traffic| {
                    traffic.group.clone().or_else(|| self.groups.get(&op.program)?.first_group(&traffic.op))
                }),
                bytes: traffic.and_then(|traffic| traffic.bytes),
            };
            let (exposed_ns, calls, all_ns) = sums.entry(key).or_insert((0.0, 0.0, Some(0.0)));
            *exposed_ns += exposed.get(&time.op).unwrap_or(&0.0);
            // On a TPU, a start only sets the transfer going, and a done waits for what is left of it.
            let call_ns = match (self.device, names::stem(&op.name).rsplit('-').next(), op.in_flight) {
                (Device::Tpu, Some("done" | "update"), _) => continue,
                (Device::Tpu, Some("start"), (count, ns)) => (count > 0).then(|| ns as f64 / count as f64),
                _ => time.quick_ns,
            };
            *calls += time.calls;
            *all_ns = all_ns.zip(call_ns).map(|(sum, ns)| sum + ns * time.calls);
        }
        let time = |(key, (exposed_ns_per_step, calls_per_step, all_ns)): (_, (f64, f64, Option<f64>))| {
            let transfer_ns = all_ns.filter(|ns| *ns > 0.0).map(|ns| ns / calls_per_step);
            CollectiveTime { key, calls_per_step, exposed_ns_per_step, transfer_ns }
        };
        let mut collectives: Vec<_> = sums.into_iter().map(time).collect();
        collectives.sort_by(|a, b| b.exposed_ns_per_step.total_cmp(&a.exposed_ns_per_step));
        collectives
    }

    fn parts(&self, step: &[(usize, f64)], collectives: &[CollectiveTime]) -> Vec<Part> {
        let mut places = BTreeMap::<Resource, BTreeMap<String, f64>>::new();
        for &(op, ns) in step.iter().filter(|(op, _)| !self.ops[*op].is_collective) {
            let place = match (self.facts[op].origin.layer(), &self.facts[op].origin.source) {
                (Some(layer), _) => names::innermost(layer, 2).into(),
                (None, Some(source)) => {
                    format!("{} ({})", names::stem(&self.ops[op].name), names::innermost(source, 1))
                }
                (None, None) => names::stem(&self.ops[op].name).into(),
            };
            *places.entry(self.resource(op)).or_default().entry(place).or_default() += ns;
        }
        for CollectiveTime { key, exposed_ns_per_step, .. } in collectives {
            let among =
                key.group.as_ref().map(|(size, _)| format!(" among {size} devices")).unwrap_or_default();
            let places = places.entry(Resource::Communication).or_default();
            *places.entry(format!("{}{among}", key.kind)).or_default() += exposed_ns_per_step;
        }
        let part = |(resource, places): (Resource, BTreeMap<String, f64>)| Part {
            resource: resource.into(),
            ns_per_step: places.values().sum::<f64>() as u64,
            most_in: places
                .into_iter()
                .max_by(|a, b| a.1.total_cmp(&b.1))
                .map(|(place, _)| place)
                .unwrap_or_default(),
        };
        places.into_iter().map(part).collect()
    }

    /// A cost goes by its name alone, and takes the origin of the largest op of that name.
    fn place_costs(&self, step: &[(usize, f64)], summary: &mut Summary) {
        let on_device = |category| matches!(category, CostCategory::Device | CostCategory::Collective);
        for cost in summary.costs.iter_mut().filter(|cost| on_device(cost.category())) {
            let named = step.iter().filter(|(op, _)| self.ops[*op].name == cost.name);
            if let Some((op, _)) = named.max_by(|a, b| a.1.total_cmp(&b.1)) {
                let Origin { scope, source, .. } = &self.facts[*op].origin;
                cost.scope = scope.as_deref().map(|scope| names::innermost(scope, 3).into());
                cost.source = source.as_deref().map(|source| names::innermost(source, 1).into());
            }
        }
    }

    fn flops_per_second(&self, times: &OpTimes, device_ns: f64) -> Option<f64> {
        let flops = |op: usize, executions: f64| {
            Some(self.facts[op].cost.filter(|_| !self.holds_others(op))?.flops * executions)
        };
        let sum = |all: &mut dyn Iterator<Item = Option<f64>>| all.flatten().reduce(|a, b| a + b);
        let per_ns = if times.period_ns > 0.0 {
            let per_call = |op: &Op| op.executions as f64 / op.occurrences.max(1) as f64;
            sum(&mut times.ops.iter().map(|time| flops(time.op, time.calls * per_call(&self.ops[time.op]))))?
                / times.period_ns
        } else {
            sum(&mut self.ops.iter().enumerate().map(|(index, op)| flops(index, op.executions as f64)))?
                / device_ns
        };
        Some(1e9 * per_ns).filter(|rate| rate.is_finite())
    }

    fn unmodelled(&self, times: &[(usize, f64)]) -> Vec<(String, f64)> {
        let own = || times.iter().filter(|(op, _)| !self.holds_others(*op) && !self.ops[*op].is_collective);
        let all = own().map(|(_, time)| time).sum::<f64>().max(1.0);
        let mut shares = BTreeMap::<&str, f64>::new();
        for (op, time) in own().filter(|(op, _)| self.facts[*op].cost.is_none()) {
            if self.resource(*op) != Resource::Copies {
                *shares.entry(names::stem(&self.ops[*op].name)).or_default() += time / all;
            }
        }
        let mut shares: Vec<_> = shares.into_iter().map(|(name, share)| (name.to_owned(), share)).collect();
        shares.sort_by(|a, b| b.1.total_cmp(&a.1));
        // The last stands for all that follow it.
        let rest: f64 = shares.drain(shares.len().min(MAX_UNMODELLED)..).map(|(_, share)| share).sum();
        shares.last_mut().into_iter().for_each(|(_, share)| *share += rest);
        shares
    }
}
