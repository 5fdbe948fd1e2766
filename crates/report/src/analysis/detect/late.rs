//! Finds the hosts that the others wait for: on most steps, on some, or once.

use sliceprof_core::statistics::{binomial_tail, median, median_error, quantile, spread};
use sliceprof_trace::summary::MIN_PAUSE_NS;

use super::{LateHost, SENSITIVITY, barrier};
use crate::analysis::cause::TypicalHost;
use crate::analysis::table::{FLOOR, StepTable};

/// The chance that each test has of naming some host of a healthy job.
pub(super) const FALSE_ALARMS: f64 = 0.001;
/// In place of [`FLOOR`], where steps vary.
const NOISY_FLOOR: f64 = 0.07;
const MIN_SLOW_STEPS: usize = 3;
/// A pause of this length is worth a finding in however long a window.
const LONG_PAUSE_NS: f64 = 500e6;

/// Each list is worst first.
#[derive(Default)]
pub(super) struct Late {
    pub slow: Vec<LateHost>,
    pub paused: Vec<LateHost>,
    /// Whether the others wait for the slow hosts on the host, where the table shows only idle time.
    pub at_barrier: bool,
    pub is_noisy: bool,
}

/// A row, what it costs, and the steps on which it is late.
type Candidate = (usize, f64, Vec<usize>);

pub(super) fn detect(table: &StepTable) -> Late {
    let (mut slow, is_noisy) = steady(table);
    let (often, mut paused): (Vec<_>, Vec<_>) =
        intermittent(table, &slow).into_iter().partition(|(.., steps)| steps.len() * 2 > table.steps().len());
    slow.extend(often);
    // A host whose steps are merely longer, and for which nobody waits, holds nobody up.
    let wait = |row: usize| table.per_step(|step| table.cell(row, step).wait_ns as f64);
    let usual_wait = |rows: &Vec<usize>| quantile(rows.iter().map(|row| wait(*row)), 0.75).unwrap_or(0.0);
    let overall = usual_wait(&table.rows().collect());
    let usual_waits: Vec<_> =
        table.members.iter().map(|rows| if rows.len() > 1 { usual_wait(rows) } else { overall }).collect();
    let waits_less = |row: usize| match table.baseline.get(row) {
        Some(_) => f64::MAX,
        None => usual_waits[table.roles[row]] - wait(row),
    };
    slow.retain(|(row, lost_ns, _)| waits_less(*row) > lost_ns / 4.0);
    // Beside a very slow host, the waits that a trace misses would make its victims look a little slow.
    let worst = slow.iter().map(|(_, lost_ns, _)| *lost_ns).fold(0.0, f64::max);
    slow.retain(|(_, lost_ns, _)| *lost_ns >= (worst / 4.0).min(SENSITIVITY * table.step_ns));
    for pause in long_pauses(table, &slow) {
        if paused.iter().all(|known| known.0 != pause.0) {
            paused.push(pause);
        }
    }

    let is_late = table.flags(slow.iter().chain(&paused).map(|(row, ..)| *row));
    let usual = |peers: &Vec<usize>| {
        TypicalHost::of(table, &Vec::from_iter(peers.iter().copied().filter(|peer| !is_late[*peer])))
    };
    let usual: Vec<_> = table.peers.iter().map(usual).collect();
    let explain = |suspects: Vec<Candidate>| {
        let explain = |(row, lost_ns, steps): Candidate| LateHost {
            cause: usual[table.roles[row]].explain(table, row, &steps, lost_ns),
            row,
            lost_ns,
            steps,
        };
        let mut hosts: Vec<_> = suspects.into_iter().map(explain).collect();
        hosts.sort_by(|a, b| b.lost_ns.total_cmp(&a.lost_ns));
        hosts
    };
    let mut late = Late { slow: explain(slow), paused: explain(paused), at_barrier: false, is_noisy };
    if late.slow.is_empty() {
        late.slow = barrier::detect(table, &usual);
        late.at_barrier = !late.slow.is_empty();
    }
    late
}

/// The hosts whose median excess stands clear of the noise, and whether noise could hide one.
fn steady(table: &StepTable) -> (Vec<Candidate>, bool) {
    let (excess_ns, steps) = (&table.excess_ns, table.steps().len());
    let centres: Vec<_> = excess_ns.iter().map(|row| median(row.iter().copied()).unwrap_or(0.0)).collect();
    let residuals =
        excess_ns.iter().zip(&centres).flat_map(|(row, centre)| row.iter().map(move |e| e - centre));
    // One residual of each row is zero by construction, which matters when there are few.
    let pooled = spread(&residuals.collect::<Vec<_>>()) * steps as f64 / (steps as f64 - 1.5).max(1.0);
    let sigmas = (2.0 * (excess_ns.len() as f64 / FALSE_ALARMS).ln()).sqrt();

    let mut slow = Vec::new();
    for (row, (excess, &centre)) in excess_ns.iter().zip(&centres).enumerate() {
        let noise = pooled.max(spread(excess));
        // Hosts that jitter also differ a little for good, by who shares a core or who logs.
        let least = (10.0 * noise).clamp(FLOOR * table.step_ns, NOISY_FLOOR * table.step_ns);
        if centre >= least && centre > sigmas * median_error(noise, steps) {
            let late: Vec<_> = table.steps().filter(|step| excess[*step] > centre / 2.0).collect();
            // A host that is slow on most steps but at ease on the others costs less than its median.
            let at_ease = excess.iter().filter(|excess| excess.abs() < centre / 4.0).count();
            slow.push(match at_ease * 6 > steps {
                true => (row, centre * late.len() as f64 / steps as f64, late),
                false => (row, centre, table.steps().collect()),
            });
        }
    }
    let least = SENSITIVITY * table.step_ns;
    (slow, sigmas * median_error(pooled, steps) > least || centres.iter().any(|centre| *centre >= least))
}

/// Any host has a bad step now and then. One is named when more of the job's bad steps are its own
/// than chance would give it, or when its bad steps dwarf everyone else's.
fn intermittent(table: &StepTable, steady: &[Candidate]) -> Vec<Candidate> {
    const SIZES: i32 = 8;
    let mut found: Vec<Option<Candidate>> = table.rows().map(|_| None).collect();
    let is_steady = table.flags(steady.iter().map(|(row, ..)| *row));
    let (floor, masked) = (FLOOR * table.step_ns, masked(table, steady));
    let excess = |row: usize, step: usize| table.excess_ns[row][step] - masked[step];
    let over = |row: usize, size: f64| table.steps().filter(move |step| excess(row, *step) > size);
    // Only peers have the same chance of a bad step.
    for rows in &table.members {
        let rows: Vec<_> = rows.iter().copied().filter(|row| !is_steady[*row]).collect();
        for size in (1..=SIZES).map(|power| floor * 2_f64.powi(power)) {
            let mut counts: Vec<_> = rows.iter().map(|&row| (over(row, size).count(), row)).collect();
            counts.sort_unstable_by(|a, b| b.cmp(a));
            let mut theirs: usize = counts.iter().map(|(count, _)| count).sum();
            let mut named = 0;
            for (rank, &(count, _)) in counts.iter().enumerate().take(counts.len() / 2) {
                if count < MIN_SLOW_STEPS {
                    break;
                }
                theirs -= count;
                let others = &counts[rank + 1..];
                let chance = binomial_tail(count, count + theirs, 1.0 / (others.len() + 1) as f64);
                let choices = f64::from(SIZES) * (counts.len() as f64).powi(if rank == 0 { 1 } else { 2 });
                let dwarfs =
                    || theirs == 0 && others.iter().all(|&(_, row)| over(row, size / 3.0).next().is_none());
                if chance * choices < FALSE_ALARMS || dwarfs() {
                    named = rank + 1;
                }
            }
            let total = |row: usize| {
                table.per_step(|step| Some(excess(row, step)).filter(|ns| *ns > size).unwrap_or(0.0))
            };
            let usual = median(counts[named..].iter().take(64).map(|&(_, row)| total(row))).unwrap_or(0.0);
            for &(_, row) in counts[..named].iter().filter(|(_, row)| total(*row) - usual >= floor) {
                found[row].get_or_insert_with(|| (row, total(row) - usual, over(row, size).collect()));
            }
        }
    }
    found.into_iter().flatten().collect()
}

/// A slow host masks others only up to its usual excess: what it has beyond that is a pause of its own.
fn masked(table: &StepTable, slow: &[Candidate]) -> Vec<f64> {
    let usual = |(row, lost_ns, steps): &Candidate| {
        (*row, lost_ns * table.steps().len() as f64 / steps.len().max(1) as f64)
    };
    table.masked_ns(slow.iter().map(usual))
}

/// A checkpoint may come once in a window. It is named if it is long, and if others seldom do the like.
fn long_pauses(table: &StepTable, slow: &[Candidate]) -> Vec<Candidate> {
    let masked = masked(table, slow);
    let longer =
        |step: usize| if step < table.steps().len() { table.period_ns(step) - table.step_ns } else { 0.0 };
    let least = MIN_PAUSE_NS.max(table.step_ns / 2.0);
    let (mut pauses, mut total) = (vec![Vec::new(); table.rows().len()], 0.0);
    for step in table.steps() {
        let excess = |row: usize| table.excess_ns[row][step] - masked[step];
        let worst = table.rows().map(excess).fold(0.0, f64::max);
        // The job must have waited, in this step or the next, and mostly for this host.
        if worst >= least && worst >= longer(step) / 2.0 && longer(step).max(longer(step + 1)) >= worst / 3.0
        {
            total += worst;
            table.rows().filter(|row| excess(*row) >= 0.8 * worst).for_each(|row| pauses[row].push(step));
        }
    }
    let suspect = |(row, steps): (usize, Vec<usize>)| {
        let length =
            |step: usize| if steps.contains(&step) { table.excess_ns[row][step] - masked[step] } else { 0.0 };
        let (lengths, lost_ns) = (steps.iter().map(|step| length(*step)), table.per_step(length));
        let matters =
            table.share(lost_ns) >= 0.05 || lengths.clone().any(|ns| ns >= LONG_PAUSE_NS.max(table.step_ns));
        (matters && lengths.sum::<f64>() >= (0.7 * total).max(1.5 * MIN_PAUSE_NS))
            .then_some((row, lost_ns, steps))
    };
    pauses.into_iter().enumerate().filter(|(_, steps)| !steps.is_empty()).filter_map(suspect).collect()
}
