//! Makes steps of what the survey found.
//!
//! JAX dispatches ahead of its devices, so a marker times the dispatch, and the pace comes from the runs of
//! the main program. A step lasts from the end of one run to the end of the next. Markers lend their names
//! and numbers, and join the runs that they launched into one step.

mod groups;
mod host_need;
mod launches;
mod loops;
mod marked;
mod of_runs;
#[cfg(test)]
mod tests;

use super::survey::{Program, Survey};
use super::{Marker, Pace, Step, StepSource, names};
use crate::statistics::{mean, median};

const MAX_OTHER_LOOPS: usize = 8;
/// A marker is recorded only whole. So a short trace may show the runs within a step and nothing of the step.
/// These are how long it must be without a marker, and with a loop whose name sounds like a part or an aside.
const UNMARKED_TRACE_NS: u64 = 1_500_000_000;
const DOUBTFUL_TRACE_NS: u64 = 4_000_000_000;

/// The loop of a trace that is analysed.
#[derive(Default)]
pub(super) struct Loop<'s> {
    pub source: Option<StepSource>,
    /// Every whole step, in order.
    pub steps: Vec<Step>,
    /// See [`super::Facts::numbered`].
    pub numbered: bool,
    pub marker: Option<Marker>,
    /// The device that sets the pace, and its main program.
    pub main: Option<(usize, &'s Program)>,
    pub pace: Pace,
}

impl<'s> Loop<'s> {
    /// The loop whose marker or program is called `name`; without a name, the one that takes most of the time.
    pub fn of(survey: &'s Survey, name: Option<&str>, recorded_ns: u64) -> Self {
        let by_runs = loops::main_program(survey, name).map(|main| of_runs::steps(survey, main, name));
        let mut found = match by_runs {
            // XProf's grouping knows what each marker launched, where the trace does not tell us.
            Some(found) if !marked::grouping_knows_better(survey) => found,
            _ => marked::on_devices(survey, name)
                .or_else(|| marked::on_host(survey, name, recorded_ns))
                .unwrap_or_default(),
        };
        found.steps.retain(|step| step.period_ns > 0);
        found.numbered &= found.steps.is_sorted_by(|a, b| a.number < b.number);
        if found.steps.is_empty() {
            found.source = None;
            // For whoever asked for a loop that is not there.
            let programs = survey.devices.iter().flat_map(|device| &device.programs);
            let repeating = programs.filter(|program| program.runs.len() > 2).map(|program| &program.name);
            found.pace.other_loops.extend(repeating.cloned());
        }

        let own = found.marker.as_ref().map(|marker| &marker.name).filter(|_| found.source.is_some());
        let pace = &mut found.pace;
        pace.other_loops.splice(..0, survey.markers.keys().filter(|name| Some(*name) != own).cloned());
        let mut seen = std::collections::HashSet::new();
        pace.other_loops.retain(|name| seen.insert(name.clone()));
        pace.other_loops.truncate(MAX_OTHER_LOOPS);
        pace.recorded_ns = recorded_ns;
        (pace.active_from_ns, pace.active_until_ns) = survey.activity.0.unwrap_or_default();
        found
    }

    fn may_miss_the_step(&self) -> bool {
        let marker = self.marker.as_ref().map(|marker| &marker.name).filter(|name| !name.is_empty());
        let name = marker.unwrap_or(&self.pace.program);
        let is_part = names::is_microstep(name) || marker.is_none() && names::has_word(name, &["grad"]);
        let least_ns = match marker {
            _ if names::is_evaluation(name) || is_part && self.pace.runs_per_step < 2 => DOUBTFUL_TRACE_NS,
            None => UNMARKED_TRACE_NS,
            Some(_) => 0,
        };
        (1..least_ns).contains(&self.pace.recorded_ns)
    }

    /// The step time to size a window by.
    pub fn period_ns(&self) -> u64 {
        if self.may_miss_the_step() {
            return 0;
        }
        let periods =
            || self.steps.iter().map(|step| step.period_ns.saturating_sub(step.other_loop_ns) as f64);
        let usual = median(periods()).unwrap_or(0.0);
        let without_pauses = mean(periods().filter(|period| !super::is_long(*period, usual)));
        without_pauses.unwrap_or(usual).max(usual) as u64
    }
}
