//! Chooses what a step is: a run of the main program, or else a marker.

use super::{Loop, loops, marked, of_runs};
use crate::statistics::{mean, median};
use crate::summary::prepass::Prepass;

const MAX_OTHER_LOOPS: usize = 8;

impl<'s> Loop<'s> {
    /// The loop whose marker or program is called `name`; without a name, the one that takes most of the time.
    pub fn of(prepass: &'s Prepass, name: Option<&str>, recorded_ns: u64) -> Self {
        let by_runs = loops::main_program(prepass, name).map(|main| of_runs::steps(prepass, main, name));
        let mut found = match by_runs {
            // XProf's grouping knows what each marker launched, where the trace does not tell us.
            Some(found) if !marked::grouping_knows_better(prepass) => found,
            _ => marked::on_devices(prepass, name)
                .or_else(|| marked::on_host(prepass, name, recorded_ns))
                .unwrap_or_default(),
        };
        found.steps.retain(|step| step.period_ns > 0);
        found.numbered &= found.steps.is_sorted_by(|a, b| a.number < b.number);
        if found.steps.is_empty() {
            found.source = None;
            // For whoever asked for a loop that is not there.
            let programs = prepass.devices.iter().flat_map(|device| &device.programs);
            let repeating = programs.filter(|program| program.runs.len() > 2).map(|program| &program.name);
            found.loop_stats.other_loops.extend(repeating.cloned());
        }

        let own = found.marker.as_ref().map(|marker| &marker.name).filter(|_| found.source.is_some());
        let loop_stats = &mut found.loop_stats;
        loop_stats.other_loops.splice(..0, prepass.markers.keys().filter(|name| Some(*name) != own).cloned());
        let mut seen = std::collections::HashSet::new();
        loop_stats.other_loops.retain(|name| seen.insert(name.clone()));
        loop_stats.other_loops.truncate(MAX_OTHER_LOOPS);
        loop_stats.recorded_ns = recorded_ns;
        (loop_stats.active_from_ns, loop_stats.active_until_ns) = prepass.activity.0.unwrap_or_default();
        found
    }

    /// The step time to size a window by.
    pub fn period_ns(&self) -> u64 {
        let periods =
            || self.steps.iter().map(|step| step.period_ns.saturating_sub(step.other_loop_ns) as f64);
        let usual = median(periods()).unwrap_or(0.0);
        let without_pauses = mean(periods().filter(|period| !crate::summary::is_long(*period, usual)));
        without_pauses.unwrap_or(usual).max(usual) as u64
    }
}
