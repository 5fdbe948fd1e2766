//! Tells, for each event of PyTorch's, what kind of time it stands for.

use super::collective::{Collective, StatIds};
use super::kinds::{self, Class};
use crate::events::{IdMap, Line, Plane, Trace};
use crate::summary::span_reader::{HookLine, SpanReader};
use crate::summary::span_types::{Span, SpanKind};
use crate::summary::{Device, Traffic, hook};
use crate::{Error, names};

/// Python needs up to this long between two eager ops. On a CPU that is part of the computing.
const DISPATCH_NS: i64 = 200_000;
/// Sizes can differ from call to call. Beyond so many names, those of a collective are not told apart.
const MAX_SIZED: usize = 4096;

impl SpanReader {
    pub(in crate::summary) fn torch_plane(
        &mut self,
        trace: &mut Trace,
        plane: &Plane,
        visit: &mut impl FnMut(&Line, Span, Option<&Collective>),
    ) -> Result<(), Error> {
        let (kinds, stats) = kinds::read(trace, plane)?;
        let (collective_stats, hook_stats) = (StatIds::new(&stats), hook::StatIds::new(&stats));
        let (mut activities, on_cpu) = (IdMap::default(), self.device == Device::Cpu);
        for (id, kind) in kinds.iter().filter(|(_, kind)| kind.class != Class::Nothing) {
            activities.insert(id, (self.intern(None, kind.name.clone()), kind));
        }
        for line in &plane.lines {
            let (mut open_ops, mut open_on_host, mut samples) =
                (Vec::new(), Default::default(), HookLine::default());
            let (mut computed_until, mut loading_until) = (i64::MIN, i64::MIN);
            let mut events = trace.events(line);
            while let Some(event) = events.read()? {
                let Some(&(activity, kind)) = activities.get(event.metadata_id) else { continue };
                let (start_ns, end_ns) = (event.start_ns, event.end_ns);
                let span = |kind| Span { activity, kind, start_ns, end_ns };
                match kind.class {
                    Class::Sample => {
                        let complete = self.sample(activity, &event, &hook_stats, &mut samples);
                        complete.into_iter().for_each(|span| visit(line, span, None));
                    }
                    // Beside a GPU, the host waits in Gloo only while the device is idle.
                    Class::Collective if !on_cpu && !names::is_collective_kernel(&kind.name) => {
                        visit(line, span(SpanKind::Barrier), None);
                    }
                    Class::Collective => {
                        let call = collective_stats.read(&kind.name, &event, &stats, self.has_point_to_point);
                        let activity = self.collective(&kind.name, &call);
                        self.count_nested(activity, &event, [None; 2], &mut Vec::new());
                        visit(line, Span { activity, ..span(SpanKind::Collective) }, Some(&call));
                    }
                    Class::Kernel => {
                        open_ops.clear();
                        self.count_nested(activity, &event, [None; 2], &mut open_ops);
                        visit(line, span(SpanKind::Compute), None);
                    }
                    Class::Op if on_cpu && start_ns >= loading_until => {
                        self.count_nested(activity, &event, [None; 2], &mut open_ops);
                        if (1..=DISPATCH_NS).contains(&start_ns.saturating_sub(computed_until)) {
                            let between = Span {
                                start_ns: computed_until,
                                end_ns: start_ns,
                                ..span(SpanKind::Program)
                            };
                            visit(line, between, None);
                        }
                        // Only the outermost ops divide a step.
                        if end_ns > computed_until {
                            computed_until = end_ns;
                            visit(line, span(SpanKind::Compute), None);
                        }
                    }
                    _ => {
                        if kind.class == Class::Loader {
                            loading_until = loading_until.max(end_ns);
                        }
                        self.depths.add(&mut open_on_host, activity, &event);
                        visit(line, span(SpanKind::Host), None);
                    }
                }
            }
            samples.finish().for_each(|span| visit(line, span, None));
            self.events += events.seen();
        }
        Ok(())
    }

    /// One activity for each kind, group and size.
    fn collective(&mut self, name: &str, call: &Collective) -> usize {
        let key = |bytes: Option<u64>| {
            names::hash(call.kind.as_bytes())
                ^ call.group_key.unwrap_or(0)
                ^ bytes.unwrap_or(0).rotate_left(17)
        };
        let is_known = || self.index.contains_key(&(Some(key(call.bytes)), name.into()));
        let bytes = call.bytes.filter(|_| self.activities.len() < MAX_SIZED || is_known());
        let activity = self.intern(Some(key(bytes)), name.into());
        let op = &mut self.activities[activity];
        if !op.is_collective {
            (op.is_collective, op.program) = (true, 0);
            let (kind, group) = (call.kind.into(), call.group.clone());
            self.stated[activity].traffic = Some(Traffic { kind, bytes, group, op: String::new() });
        }
        activity
    }
}
