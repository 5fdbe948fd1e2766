//! Reads the planes of a trace into a [`Prepass`].

use std::collections::HashSet;

use super::{Mark, Prepass, devices, runs, threads};
use crate::events::{Contents, Trace};
use crate::summary::Device;
use crate::{Error, names};

impl Prepass {
    /// A loop may run thousands of small programs in each step. If they use up most of the room, the trace is read again
    /// without them. `step_name` is never one of them.
    pub fn of(
        trace: &mut Trace,
        contents: &Contents,
        device: Device,
        step_name: Option<&str>,
    ) -> Result<Self, Error> {
        let prepass = Self::read(trace, contents, device, HashSet::new())?;
        if prepass.overflow_ns.is_none() {
            return Ok(prepass);
        }
        let mut kept: HashSet<_> = step_name.map(names::function).into_iter().collect();
        let (mut minor, mut excess_runs) = (HashSet::new(), 0);
        for programs in prepass.devices.iter().map(|device| &device.programs) {
            for (program, is_minor) in programs.iter().zip(runs::are_minor(programs)) {
                let functions = if is_minor { &mut minor } else { &mut kept };
                excess_runs += program.runs.len().cast_signed() * if is_minor { 1 } else { -1 };
                functions.insert(names::function(&program.name));
            }
        }
        let ignored = &minor - &kept;
        if ignored.is_empty() || excess_runs <= 0 {
            Ok(prepass)
        } else {
            Self::read(trace, contents, device, ignored)
        }
    }

    fn read(
        trace: &mut Trace,
        contents: &Contents,
        device: Device,
        ignored: HashSet<String>,
    ) -> Result<Self, Error> {
        let mut prepass = Self { device, ignored, ..Self::default() };
        for plane in &contents.planes {
            devices::read(trace, plane, &mut prepass)?;
        }
        threads::read(trace, contents, &mut prepass)?;

        if let Some((from, until)) = prepass.ops.0 {
            prepass.activity.add(from, until);
        }
        let limit = prepass.overflow_ns.unwrap_or(i64::MAX);
        for marks in prepass.markers.values_mut().chain(prepass.launches.values_mut()) {
            marks.marks.retain(|mark| mark.end_ns <= limit);
            outermost(&mut marks.marks);
        }
        for device in &mut prepass.devices {
            outermost(&mut device.steps);
            device.programs.iter_mut().for_each(|program| program.runs.retain(|run| run.end_ns <= limit));
            device.programs = runs::tidy(std::mem::take(&mut device.programs));
            let runs = device.programs.iter_mut().flat_map(|program| &mut program.runs);
            // A TPU's runs are told to be cut by their length, which the first one's wait for its peers upsets.
            let was_idle =
                prepass.drained_ns.zip(prepass.ops.0).is_some_and(|(drained, (from, _))| drained < from);
            runs.filter(|run| was_idle && run.id.is_some() && run.ops == 0)
                .for_each(|run| run.is_cut = false);
        }
        prepass.fetches.sort_unstable();
        prepass.puts.sort_unstable();
        Ok(prepass)
    }

    pub(super) fn overflow(&mut self, at_ns: i64) {
        self.overflow_ns = Some(self.overflow_ns.map_or(at_ns, |known| known.min(at_ns)));
    }
}

/// JAX records a dispatch twice, one inside the other, and several threads may mark one step.
fn outermost(marks: &mut Vec<Mark>) {
    marks.sort_by_key(|mark| (mark.start_ns, std::cmp::Reverse(mark.end_ns)));
    marks.dedup_by(|next, kept| {
        let overlaps = next.number.is_some() && next.number == kept.number && next.start_ns < kept.end_ns;
        let is_same = next.end_ns <= kept.end_ns || overlaps;
        if is_same {
            kept.end_ns = kept.end_ns.max(next.end_ns);
        }
        is_same
    });
}
