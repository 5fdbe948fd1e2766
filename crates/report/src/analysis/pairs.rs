//! Finds which calls on different hosts are one collective, and how late each member came to it.
//!
//! A collective ends on all its members together, so whoever spent least time in it came last. That needs no
//! common clock. Calls are paired by group and number where the traces state them, and else by order. Either way
//! their ends must keep step, which those of two different groups do not.

use std::collections::BTreeMap;

use sliceprof_core::statistics::median;
use sliceprof_trace::summary::Call;

use super::job::Host;

/// A host's calls are tried against so many groups, which keeps the search linear.
const MAX_TRIED: usize = 64;
/// Fewer calls could keep step by chance.
const MIN_BY_ORDER: usize = 3;

/// One member's part in a collective.
pub(super) struct Arrival {
    pub host: usize,
    /// How long after a typical other member it came, as far as that is its own doing and cost them time.
    pub late_ns: f64,
    /// For how long its device was idle on the way, beyond theirs.
    pub idle_ns: f64,
    /// From its call before in the group to this one, on its own clock.
    way_ns: (i64, i64),
}

pub(super) struct Meeting {
    pub arrivals: Vec<Arrival>,
    /// What the collective took once all had come.
    pub transfer_ns: f64,
    /// Lateness to a trace's first collective may only mean that a profiler began later.
    pub is_first: bool,
}

/// One host's calls in one group.
struct Series<'a> {
    host: usize,
    calls: Vec<Turn<'a>>,
}

struct Turn<'a> {
    call: &'a Call,
    /// The time since the group's call before, less the waits in other groups. And the idle part of that.
    own_ns: Option<f64>,
    idle_ns: f64,
    /// When that call began.
    since_ns: i64,
}

pub(super) fn meetings(hosts: &[Host]) -> Vec<Meeting> {
    // Each member with what to add to an index of the first member's to get its own.
    let mut groups = BTreeMap::<Option<u32>, Vec<Vec<(Series, isize)>>>::new();
    for series in hosts.iter().enumerate().flat_map(|(index, host)| series(index, host)) {
        let first = series.calls[0].call;
        let known = groups.entry(first.has_group.then_some(first.channel)).or_default();
        let fits = known.iter().enumerate().rev().take(MAX_TRIED).filter_map(|(index, group)| {
            let is_new = group.last().is_some_and(|(last, _)| last.host != series.host);
            Some((index, fit(hosts, &group.first().filter(|_| is_new)?.0, &series)?))
        });
        match fits.min_by(|a, b| a.1.1.total_cmp(&b.1.1)) {
            Some((index, (lead, _))) => known[index].push((series, lead)),
            None => known.push(vec![(series, 0)]),
        }
    }
    let of_group = |group: &[(Series, isize)]| {
        let members = |index: usize| {
            let turns = group.iter().map(|(series, lead)| {
                Some((series.host, series.calls.get(index.checked_add_signed(*lead)?)?))
            });
            turns.collect::<Option<Vec<_>>>()
        };
        Vec::from_iter((0..group[0].0.calls.len()).filter_map(members).map(|members| meeting(&members)))
    };
    let shared = groups.values().flatten().filter(|group| group.len() > 1);
    let mut meetings: Vec<_> = shared.flat_map(|group| of_group(group)).collect();
    count_once(&mut meetings);
    meetings
}

/// A delay that made a host late in one group makes it late in the next too.
fn count_once(meetings: &mut [Meeting]) {
    let counted = meetings.iter_mut().filter(|meeting| !meeting.is_first);
    let mut arrivals: Vec<_> = counted.flat_map(|meeting| &mut meeting.arrivals).collect();
    arrivals.sort_by_key(|arrival| (arrival.host, arrival.way_ns.1));
    for of_host in arrivals.chunk_by_mut(|a, b| a.host == b.host) {
        // By the time of each arrival: the sum of the delays up to it.
        let mut sums = vec![(i64::MIN, 0.0)];
        for arrival in of_host {
            let before_ns = sums[sums.partition_point(|(at_ns, _)| *at_ns <= arrival.way_ns.0) - 1].1;
            let all_ns = sums[sums.len() - 1].1;
            arrival.late_ns = (arrival.late_ns - (all_ns - before_ns)).max(0.0);
            arrival.idle_ns = arrival.idle_ns.min(arrival.late_ns);
            sums.push((arrival.way_ns.1, all_ns + arrival.late_ns));
        }
    }
}

fn series(index: usize, host: &Host) -> impl Iterator<Item = Series<'_>> {
    // With the sums of all waits and all idle time, up to the end of each one's last call.
    let mut all = BTreeMap::<(bool, u32), (Vec<Turn>, [f64; 2])>::new();
    let (mut waited_ns, mut idled_ns) = (0.0, 0.0);
    for call in &host.summary.calls {
        idled_ns += call.idle_before_ns as f64;
        if call.kind != 0 {
            let (calls, sums) = all.entry((call.has_group, call.channel)).or_default();
            let since = |last: &Turn| {
                (call.start_ns.saturating_sub(last.call.end_ns()) as f64 - (waited_ns - sums[0])).max(0.0)
            };
            calls.push(Turn {
                call,
                own_ns: calls.last().map(since),
                idle_ns: idled_ns - sums[1],
                since_ns: calls.last().map_or(call.start_ns, |last| last.call.start_ns),
            });
            *sums = [waited_ns + call.exposed_ns as f64, idled_ns];
        }
        waited_ns += call.exposed_ns as f64;
    }
    all.into_values().map(move |(calls, _)| Series { host: index, calls })
}

/// What to add to an index of `ours` to get that of the same collective in `theirs`, and how far their ends stray.
fn fit(hosts: &[Host], ours: &Series, theirs: &Series) -> Option<(isize, f64)> {
    let end = |series: &Series, turn: &Turn| hosts[series.host].on_common_clock(turn.call.end_ns());
    let (first, middle) = (ours.calls.first()?.call, ours.calls.len() / 2);
    let nearest = (0..theirs.calls.len())
        .min_by_key(|at| end(theirs, &theirs.calls[*at]).abs_diff(end(ours, &ours.calls[middle])))?;
    let leads = match first.number.zip(theirs.calls[0].call.number).filter(|_| first.has_group) {
        Some(_) => {
            let place = |turn: &Turn| {
                theirs.calls.binary_search_by_key(&turn.call.number, |its| its.call.number).ok()
            };
            vec![
                (0..)
                    .zip(&ours.calls)
                    .find_map(|(at, turn): (isize, _)| Some(place(turn)?.cast_signed() - at))?,
            ]
        }
        // The traces began together, or ended together, or else the clocks must tell.
        None => vec![
            0,
            theirs.calls.len().cast_signed() - ours.calls.len().cast_signed(),
            nearest.cast_signed() - middle.cast_signed(),
        ],
    };
    let stray = |lead: isize| {
        let pair = |(at, turn): (usize, _)| Some((turn, theirs.calls.get(at.checked_add_signed(lead)?)?));
        let pairs: Vec<(&Turn, &Turn)> = ours.calls.iter().enumerate().filter_map(pair).collect();
        let apart = || pairs.iter().map(|(a, b)| a.call.end_ns().saturating_sub(b.call.end_ns()) as f64);
        let clock_ns = median(apart())?;
        let stray_ns = median(apart().map(|ns| (ns - clock_ns).abs()))?;
        let transfer_ns =
            median(pairs.iter().map(|(a, b)| a.call.duration_ns.min(b.call.duration_ns) as f64))?;
        let is_alike = pairs.iter().all(|(a, b)| a.call.kind == b.call.kind);
        let is_enough =
            first.has_group || pairs.len() >= MIN_BY_ORDER.max(ours.calls.len().max(theirs.calls.len()) / 2);
        (is_alike && is_enough && stray_ns <= transfer_ns).then_some((lead, stray_ns))
    };
    leads.into_iter().filter_map(stray).min_by(|a, b| a.1.total_cmp(&b.1))
}

fn meeting(members: &[(usize, &Turn)]) -> Meeting {
    // Of two, the other is the typical one. Of more, the one that is less late than half of them.
    let usual = |part: &dyn Fn(&Turn) -> f64| {
        let mut all: Vec<_> = members.iter().map(|(_, turn)| part(turn)).collect();
        all.sort_by(f64::total_cmp);
        all[(all.len() - 1) / 2]
    };
    let parts: [&dyn Fn(&Turn) -> f64; 4] = [
        &|turn| -(turn.call.duration_ns as f64),
        &|turn| -(turn.call.exposed_ns as f64),
        &|turn| turn.own_ns.unwrap_or(0.0),
        &|turn| turn.idle_ns,
    ];
    let (usual, is_first) = (parts.map(usual), members.iter().any(|(_, turn)| turn.own_ns.is_none()));
    let arrival = |(host, turn): &(usize, &Turn)| {
        let [late, waited_for, own, idle] = [0, 1, 2, 3].map(|part| parts[part](turn) - usual[part]);
        let late_ns = late.min(waited_for).min(if is_first { late } else { own }).max(0.0);
        Arrival { host: *host, late_ns, idle_ns: idle.max(0.0), way_ns: (turn.since_ns, turn.call.start_ns) }
    };
    let transfer_ns = members.iter().map(|(_, turn)| turn.call.duration_ns).min().unwrap_or(0) as f64;
    Meeting { arrivals: members.iter().map(arrival).collect(), transfer_ns, is_first }
}
