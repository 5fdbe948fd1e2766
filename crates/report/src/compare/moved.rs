//! What moved between two reports, the cause before the waits that it produces.

use std::collections::BTreeMap;

use serde::Serialize;
use sliceprof_core::statistics::mean;
use sliceprof_trace::names;
use sliceprof_trace::summary::{CostCategory, Cutoffs};

use super::likeness;
use super::scopes::{self, Growth, MovedLayer, MovedOp};
use crate::Report;
use crate::analysis::UNANNOTATED;
use crate::report::{HostReport, StepCost};
use crate::words::{clip, milliseconds, place, time};

/// An op or a host is listed when it moved by this share of a step.
pub(super) const WORTH_LISTING: f64 = 0.01;
const MAX_LISTED: usize = 10;

/// The time per step that a host spends outside collectives.
#[derive(Debug, Serialize)]
pub(super) struct MovedHost {
    pub host: String,
    pub base_host: String,
    pub base_ms: f64,
    pub new_ms: f64,
}

pub(super) struct Moved {
    pub cause: Option<String>,
    pub layers: Vec<MovedLayer>,
    pub ops: Vec<MovedOp>,
    pub hosts: Vec<MovedHost>,
}

type Pair<'a> = (&'a HostReport, &'a HostReport);

/// `added_ms` is set where steps have become slower by enough to ask why.
pub(super) fn between(base: &Report, new: &Report, step_ms: f64, added_ms: Option<f64>) -> Moved {
    let twins = likeness::twins(base, new).into_iter().zip(&new.hosts);
    let pairs: Vec<Pair> = twins.filter_map(|(twin, host)| Some((twin?, host))).collect();
    let least = WORTH_LISTING * step_ms;
    let (mut ops, mut layer) = (ops(base, new), None);
    if scopes::are_known(base, new) {
        ops.retain(MovedOp::is_on_host);
        ops.extend(scopes::ops(base, new));
        layer = scopes::growth(base, new, 0.0);
    }
    ops.retain(|op| op.change().abs() >= least);
    ops.sort_by(|a, b| b.change().abs().total_cmp(&a.change().abs()));
    ops.sort_by_key(|op| (op.category == CostCategory::Collective, added_ms.is_some() && op.change() < 0.0));
    let cause = added_ms.and_then(|added_ms| cause(&pairs, &mut ops, layer, added_ms));
    ops.truncate(MAX_LISTED);

    let host = |(twin, host): &Pair| {
        let [base_ms, new_ms] = [twin.busy_ms()?, host.busy_ms()?].map(|ms| milliseconds(ms * 1e6));
        Some(MovedHost { host: host.host.clone(), base_host: twin.host.clone(), base_ms, new_ms })
    };
    let change = |host: &MovedHost| (host.new_ms - host.base_ms).abs();
    let mut hosts: Vec<_> = pairs.iter().filter_map(host).filter(|host| change(host) >= least).collect();
    hosts.sort_by(|a, b| change(b).total_cmp(&change(a)));
    hosts.truncate(MAX_LISTED);
    Moved { cause, layers: scopes::layers(base, new, least), ops, hosts }
}

impl MovedOp {
    fn change(&self) -> f64 {
        self.new_ms - self.base_ms
    }

    /// An op's own name says least, and changes from build to build.
    pub fn placed_name(&self) -> String {
        place(self.scope.as_deref(), self.source.as_deref()).unwrap_or_else(|| self.name.clone())
    }

    fn is_on_host(&self) -> bool {
        matches!(self.category, CostCategory::StepThread | CostCategory::OtherThread)
    }
}

/// Host events that only wait for the devices are left out: they move with whatever else does.
fn ops(base: &Report, new: &Report) -> Vec<MovedOp> {
    let mut costs = BTreeMap::<_, [Option<&StepCost>; 2]>::new();
    for (side, report) in [base, new].into_iter().enumerate() {
        for cost in &report.step_costs {
            costs.entry((cost.category, &cost.name)).or_default()[side] = Some(cost);
        }
    }
    let may_hide = [base, new].map(may_hide);
    costs.retain(|_, sides| match *sides {
        [None, Some(cost)] => !may_hide[0](cost),
        [Some(cost), None] => !may_hide[1](cost),
        _ => true,
    });
    let times =
        |cost: Option<&StepCost>| cost.map_or((0.0, Some(0.0)), |c| (c.ms_per_step, c.idle_ms_per_step));
    let moved = costs.into_iter().filter_map(|((category, name), sides)| {
        let [(base_ms, base_idle), (new_ms, new_idle)] = sides.map(times);
        let (scope, source) =
            sides[1].map(|cost| (cost.scope.clone(), cost.source.clone())).unwrap_or_default();
        let op = MovedOp { name: name.clone(), category, scope, source, base_ms, new_ms };
        let idles = base_idle.zip(new_idle).map(|(before, after)| (after - before) / op.change() >= 0.1);
        (!op.is_on_host() || idles.unwrap_or(!names::is_wait(name))).then_some(op)
    });
    moved.collect()
}

/// Whether a cost that the report lacks may only have been too small for it.
fn may_hide(report: &Report) -> impl Fn(&StepCost) -> bool {
    let costs = &report.step_costs;
    let cutoffs = Cutoffs::of(costs.iter().map(|cost| (cost.category, cost.ms_per_step)));
    let last_ms = costs.get(StepCost::MOST - 1).map_or(0.0, |last| last.ms_per_step);
    move |cost| cutoffs.may_hide(cost.category, cost.ms_per_step) || cost.ms_per_step < 2.0 * last_ms
}

/// Says where the host that moved most spends the added time, and puts that op first. `layer` is the
/// part of the model that computes for longer.
fn cause(pairs: &[Pair], ops: &mut Vec<MovedOp>, layer: Option<Growth>, added_ms: f64) -> Option<String> {
    let change = |(twin, host): &Pair, part: fn(&HostReport) -> Option<f64>| {
        part(host).zip(part(twin)).map_or(0.0, |(a, b)| a - b)
    };
    let busy = |pair: &Pair| change(pair, HostReport::busy_ms);
    let worst = pairs.iter().max_by(|a, b| busy(a).total_cmp(&busy(b)))?;
    let alike = pairs.iter().filter(|pair| busy(pair) >= busy(worst) / 2.0).count();
    let whose = match alike {
        _ if alike == pairs.len() => "on every host".into(),
        1 => format!("on {}", clip(&worst.1.host, 64)),
        _ => format!("on {alike} hosts, most on {}", clip(&worst.1.host, 64)),
    };
    let compute = change(worst, |host| host.compute_ms);
    let wait = change(worst, |host| host.collective_wait_ms);
    let other = change(worst, |host| host.other_ms);
    let mut lead = |is_cause: &dyn Fn(&MovedOp) -> bool| {
        let index = ops.iter().position(|op| op.change() > 0.0 && is_cause(op))?;
        ops[..=index].rotate_right(1);
        Some(clip(&ops[0].placed_name(), 96))
    };
    let most_in =
        |name: Option<String>| name.map(|name| format!(", most of all in {name}")).unwrap_or_default();
    if compute.max(wait).max(other) < added_ms / 4.0 {
        // A typical step is as it was.
        Some(format!(
            "a few steps take much longer{}",
            most_in(lead(&|op| op.category != CostCategory::Collective))
        ))
    } else if wait > compute.max(other) {
        let op = most_in(lead(&|op| op.category == CostCategory::Collective));
        Some(format!("collectives take {} more a step with no host late{op}", time(wait * 1e6)))
    } else if compute > other {
        let is_within = |op: &MovedOp| {
            layer
                .as_ref()
                .is_none_or(|layer| op.scope.as_ref().is_some_and(|scope| scope.starts_with(&layer.scope)))
        };
        let op = lead(&|op| {
            op.category == CostCategory::Device && !names::is_control_flow(&op.name) && is_within(op)
        });
        let op = most_in(op);
        let more = time(compute * 1e6);
        Some(match layer {
            Some(Growth { words, .. }) => {
                let average = if alike == pairs.len() { "" } else { "on an average host " };
                format!("{average}{words}{op}. In all, the devices compute for {more} more {whose}")
            }
            None => format!("the devices compute for {more} more a step {whose}{op}"),
        })
    } else {
        let average = |idle: &dyn Fn(&Pair) -> Option<f64>| {
            milliseconds(1e6 * mean(pairs.iter().filter_map(idle)).unwrap_or(0.0))
        };
        let (base_ms, new_ms) = (average(&|pair| pair.0.other_ms), average(&|pair| pair.1.other_ms));
        let explains =
            |op: &MovedOp, category| op.category == category && op.change() >= 0.3 * (new_ms - base_ms);
        let event = lead(&|op| explains(op, CostCategory::StepThread))
            .or_else(|| lead(&|op| explains(op, CostCategory::OtherThread)));
        let event = event.unwrap_or_else(|| {
            let (name, category) = (UNANNOTATED.into(), CostCategory::StepThread);
            ops.insert(0, MovedOp { name, category, scope: None, source: None, base_ms, new_ms });
            format!("{UNANNOTATED}, which is most often the wait for input")
        });
        Some(format!("the devices are idle for {} more a step {whose}, in {event}", time(other * 1e6)))
    }
}
