//! Estimates how fast a host's own loop could go.
//!
//! A host that runs ahead shows no idle device, however long its input takes. Yet that time bounds what
//! mending another host would gain. Waiting for a result leaves no event, so the launches have to tell.

use super::launches::Launches;
use crate::summary::LoopStats;
use crate::summary::prepass::{Prepass, Program};
use sliceprof_core::statistics::{median, spread};

/// A launch this soon after another thread's batch was waiting for it.
const HANDOVER_NS: u64 = 3_000_000;

pub(super) fn estimate(
    prepass: &Prepass,
    programs: &[Program],
    launches: &Launches,
    step_ns: i64,
    loop_stats: &mut LoopStats,
) {
    let runs = f64::from(loop_stats.runs_per_step.max(1));
    let period = step_ns as f64 / runs;
    // A result can wake the loop a little before its run is recorded as ended.
    let early_ns = (period / 50.0) as i64;
    let mut ends: Vec<_> = programs.iter().flat_map(|program| &program.runs).map(|run| run.end_ns).collect();
    ends.sort_unstable();
    // A dispatch blocks while the device's queue is full.
    let dispatches = prepass.launches.values().flat_map(|launches| &launches.marks);
    let mut returns: Vec<_> =
        dispatches.filter(|mark| mark.length() as f64 > period / 4.0).map(|mark| mark.end_ns).collect();
    returns.sort_unstable();
    let latest =
        |times: &[i64], at_ns: i64| times[..times.partition_point(|time| *time <= at_ns)].last().copied();

    let unblocked = |pair: &[i64]| (latest(&returns, pair[1]).map_or(pair[0], |at| at.max(pair[0])), pair[1]);
    let pairs = || launches.all.windows(2).map(unblocked);
    let intervals: Vec<_> = pairs().map(|(before, launch)| launch.abs_diff(before) as f64).collect();
    let since_result = |(before, launch): (i64, i64)| {
        let woken = latest(&ends, launch.saturating_add(early_ns)).filter(|end| *end > before);
        launch.saturating_sub(woken.unwrap_or(before)).max(0) as f64
    };
    let since_results: Vec<_> = pairs().map(since_result).collect();
    let Some((interval, since_result)) =
        median(intervals.iter().copied()).zip(median(since_results.iter().copied()))
    else {
        return;
    };

    let mostly = |holds: &dyn Fn(i64, i64) -> bool| {
        pairs().filter(|pair| holds(pair.0, pair.1)).count() * 2 > intervals.len()
    };
    let puts = prepass.puts.iter().filter(|(_, line)| Some(*line) != launches.line_id);
    let puts: Vec<_> = puts.map(|(at_ns, _)| *at_ns).collect();
    let near = HANDOVER_NS.min(since_result as u64 / 4);
    let starved = mostly(&|_, launch| latest(&puts, launch).is_some_and(|put| launch.abs_diff(put) < near));
    // It read an older result and went on, while the device was still at work.
    let goes_on = mostly(&|before, launch| {
        latest(&prepass.fetches, launch)
            .is_some_and(|fetch| fetch > before && Some(fetch) < latest(&ends, launch))
    });
    // A loop that results wake inherits their jitter. One with its own pace does not.
    let leeway = match (starved, goes_on) {
        (true, _) => 3.0,
        (false, true) => 1.5,
        (false, false) => 0.4,
    };
    let steadier =
        if intervals.len() > 3 { spread(&intervals) < leeway * spread(&since_results) } else { starved };
    loop_stats.self_paced =
        steadier && since_result > if starved { HANDOVER_NS as f64 / 2.0 } else { period / 20.0 };

    let all_puts: Vec<_> = prepass.puts.iter().map(|(at_ns, _)| *at_ns).collect();
    let leads = pairs().map(|(before, launch)| {
        latest(&all_puts, launch).filter(|put| *put > before).map(|put| launch.abs_diff(put) as f64)
    });
    let leads: Vec<_> = leads.flatten().collect();
    loop_stats.batch_lead_ns =
        median(leads.iter().copied()).filter(|_| leads.len() * 2 > intervals.len()).map(|ns| ns as u64);

    let runs_ahead = interval < 0.9 * period;
    loop_stats.host_need_ns =
        (runs * if loop_stats.self_paced || runs_ahead { interval } else { since_result }) as u64;
}
