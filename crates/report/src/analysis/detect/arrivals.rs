//! `slow_host`, in traces of too few steps for the table: a host comes late to one collective after another.

use sliceprof_core::statistics::binomial_tail;
use sliceprof_trace::summary::MIN_PAUSE_NS;

use super::late::FALSE_ALARMS;
use super::{Detections, SENSITIVITY, slow_host};
use crate::analysis::align::Grid;
use crate::analysis::cause::{Cause, TypicalHost, sample};
use crate::analysis::pairs::{self, Meeting};
use crate::analysis::{Finding, FindingKind, Host, Side, Straggler};
use crate::words::{clip, count, percent, time};

#[derive(Clone, Default)]
struct Tally {
    meetings: usize,
    /// The collectives that some member held up, the share of them that chance would give it, and its own.
    held_up: usize,
    expected: f64,
    late: usize,
    late_ns: f64,
    idle_ns: f64,
}

pub(super) fn detect(hosts: &[Host], grid: &Grid, found: &mut Detections) {
    let meetings = pairs::meetings(hosts);
    found.notes.extend(on_first(hosts, &meetings));
    let tallies = tally(hosts.len(), &meetings);
    let share = |host: usize| (tallies[host].late_ns / watched_ns(&hosts[host])).min(1.0);
    let is_slow = |host: &usize| {
        let Tally { held_up, expected, late, late_ns, .. } = tallies[*host];
        let is_beyond_chance =
            || binomial_tail(late, held_up, expected / held_up as f64) * (hosts.len() as f64) < FALSE_ALARMS;
        // One long delay is evidence enough, unless the others cause their own.
        let dwarfs =
            || late_ns >= MIN_PAUSE_NS.max(0.7 * tallies.iter().map(|tally| tally.late_ns).sum::<f64>());
        late > 0 && share(*host) >= SENSITIVITY && (is_beyond_chance() || dwarfs())
    };
    let (mut slow, others): (Vec<_>, Vec<_>) = (0..hosts.len()).partition(is_slow);
    slow.sort_by(|a, b| tallies[*b].late_ns.total_cmp(&tallies[*a].late_ns));
    let Some(&worst) = slow.first() else { return };

    let peers: Vec<_> = sample(&others).into_iter().map(|host| &hosts[host].summary).collect();
    let (usual, step_ns) = (TypicalHost::without_steps(&peers), grid.times.step_ns.unwrap_or(0.0));
    let cause = |host: usize| -> Cause {
        let side =
            if 2.0 * tallies[host].idle_ns > tallies[host].late_ns { Side::Host } else { Side::Device };
        let summary = &hosts[host].summary;
        usual.cause_on(summary, side, share(host) * step_ns, (summary.steps.len(), step_ns))
    };
    found.stragglers.extend(slow.iter().map(|&host| {
        let lost_ns = share(host) * step_ns;
        Straggler::new(hosts, host, &cause(host), lost_ns, Some(lost_ns), hosts[host].summary.steps.len())
    }));

    let (cause, tally) = (cause(worst), &tallies[worst]);
    let name = |host: usize| clip(&hosts[host].name, 64);
    let why = match (&cause.event, cause.side) {
        (Some(_), _) => format!("in {}", cause.quoted()),
        (None, Side::Host) => "while its device waits for its host".into(),
        (None, Side::Device) => "while its device computes".into(),
    };
    let also = match slow[1..] {
        [] => String::new(),
        [next] => format!(" So does {} ({}).", name(next), time(tallies[next].late_ns)),
        [next, ..] => format!(" So do {} and {} more.", name(next), slow.len() - 2),
    };
    let (who, late, share) = (name(worst), time(tally.late_ns), share(worst));
    found.findings.push(Finding {
        summary: format!(
            "{who} holds the job up: it comes late to {} of {}, by {late} in all ({} of the time), {why}.{also}",
            tally.late,
            count(tally.meetings, "collective"),
            percent(share),
        ),
        title: format!("{who} comes late to collectives"),
        cause: cause.name(),
        origin: cause.origin(),
        advice: cause.advice(&slow_host::advice(&cause, hosts[worst].summary.annotation())),
        step: grid.numbers.first().copied(),
        column: grid.numbers.first().map(|_| 0),
        ..Finding::against(FindingKind::SlowHost, hosts, slow, share, share * step_ns)
    });
    found.notes.push("With so few steps, hosts were compared by when they came to each collective.".into());
}

fn tally(hosts: usize, meetings: &[Meeting]) -> Vec<Tally> {
    let mut tallies = vec![Tally::default(); hosts];
    for meeting in meetings {
        // A delay that is shorter than the transfer is within what the members' ends differ by.
        let latest_ns = meeting.arrivals.iter().map(|arrival| arrival.late_ns).fold(0.0, f64::max);
        let is_held_up = !meeting.is_first && latest_ns > meeting.transfer_ns;
        let is_late = |late_ns: f64| late_ns > meeting.transfer_ns.max(latest_ns / 2.0);
        let late = meeting.arrivals.iter().filter(|arrival| is_late(arrival.late_ns)).count();
        for arrival in &meeting.arrivals {
            let tally = &mut tallies[arrival.host];
            tally.meetings += 1;
            if is_held_up {
                tally.held_up += 1;
                tally.expected += late as f64 / meeting.arrivals.len() as f64;
            }
            if is_held_up && is_late(arrival.late_ns) {
                tally.late += 1;
                tally.late_ns += arrival.late_ns;
                tally.idle_ns += arrival.idle_ns;
            }
        }
    }
    tallies
}

/// The time that a host's steps cover. Without steps, or with only some calls, from its first call to its last.
fn watched_ns(host: &Host) -> f64 {
    let (calls, stats) = (&host.summary.calls, host.summary.loop_stats());
    let span =
        calls.first().zip(calls.last()).map_or(0, |(first, last)| last.end_ns().abs_diff(first.start_ns));
    let steps = if stats.has_all_calls { stats.until_ns.abs_diff(stats.from_ns) } else { 0 };
    span.max(steps).max(1) as f64
}

fn on_first(hosts: &[Host], meetings: &[Meeting]) -> Option<String> {
    let firsts = meetings.iter().filter(|meeting| meeting.is_first).flat_map(|meeting| &meeting.arrivals);
    let last = firsts.max_by(|a, b| a.late_ns.total_cmp(&b.late_ns))?;
    let host = &hosts[last.host];
    (last.late_ns >= SENSITIVITY * watched_ns(host)).then(|| {
        format!(
            "{} came {} late to the first collective. That is not counted, as its profiler may only have begun later.",
            clip(&host.name, 64),
            time(last.late_ns)
        )
    })
}
