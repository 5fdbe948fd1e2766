//! Chooses what a step is: a run of the main program, or else a marker.

use super::{Loop, loops, marked, of_runs};
use crate::summary::prepass::Prepass;
use crate::summary::sample::period_ns;

const MAX_OTHER_LOOPS: usize = 8;

impl<'s> Loop<'s> {
    /// The loop whose marker or program is called `name`; without a name, the one that takes most of the time.
    pub fn of(prepass: &'s Prepass, name: Option<&str>, zero_ns: i64, recorded_ns: u64) -> Self {
        let by_runs =
            loops::main_program(prepass, name).map(|main| of_runs::steps(prepass, main, name, zero_ns));
        let mut found = match by_runs {
            // XProf's grouping knows what each marker launched, where the trace does not tell us.
            Some(found) if !marked::grouping_knows_better(prepass) => found,
            _ => marked::on_devices(prepass, name)
                .or_else(|| marked::on_host(prepass, name, recorded_ns))
                .unwrap_or_default(),
        };
        let is_marked = found.marker.as_ref().is_some_and(|marker| marker.given_name().is_some());
        if name.is_none()
            && !is_marked
            && is_one_burst(prepass, period_ns(&found.steps), zero_ns, recorded_ns)
        {
            found = Self::default();
        }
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
}

/// Whether the job was silent as the window opened, and for most of it. What it then did is one turn of a loop that
/// waits for its host, and the runs within that do not tell its pace.
fn is_one_burst(prepass: &Prepass, period_ns: u64, zero_ns: i64, recorded_ns: u64) -> bool {
    let Some((from, until)) = prepass.activity.0.filter(|_| recorded_ns > 0) else { return false };
    let end_ns = zero_ns.saturating_add_unsigned(recorded_ns);
    let silences =
        [from.saturating_sub(zero_ns), end_ns.saturating_sub(until)].map(|ns| ns.max(0).unsigned_abs());
    let burst = until.abs_diff(from);
    // A device tracer that is slow to start and stop misses no launch, and leaves no such silences around a moment.
    let is_a_moment =
        !prepass.launches.is_empty() && burst < (recorded_ns / 10).min(silences[0]).min(silences[1]);
    let [before, after] = silences.map(|ns| ns.saturating_sub(prepass.device.tracer_delay_ns()));
    is_a_moment || before / 3 > period_ns && burst < before.saturating_add(after)
}
