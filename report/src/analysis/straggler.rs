//! Finds the hosts that the others wait for.
//!
//! In a synchronous job every host's step takes equally long. What differs is the part of it spent
//! outside collectives. A host's *excess* on a step is that part, less what its peers needed.

use super::align::Grid;
use crate::statistics::{binomial_tail, mean, median, median_error, quantile, spread};

/// A smaller share of a step is not worth an alarm, however sure it is.
const FLOOR: f64 = 0.04;
/// The job is called healthy only if a host this much slower would have been found.
const SENSITIVITY: f64 = 0.10;
/// The chance that each test has of naming some host of a healthy job.
const FALSE_ALARMS: f64 = 0.001;
const FEWEST_SLOW_STEPS: usize = 3;

pub(crate) struct Slow {
    pub row: usize,
    /// Averaged over all steps, slow or not.
    pub lost_ns: f64,
    pub slow_steps: usize,
}

#[derive(Default)]
pub(crate) struct Detection {
    /// By row, then by step.
    pub excess_ns: Vec<Vec<f64>>,
    /// The rows that set the pace of a healthy host.
    pub peers: Vec<usize>,
    /// Worst first.
    pub slow: Vec<Slow>,
    /// Whether noise could hide a slow host.
    pub noisy: bool,
}

/// The grid must hold two hosts and one step, or more.
pub(crate) fn detect(grid: &Grid) -> Detection {
    let busy: Vec<Vec<f64>> =
        grid.rows.iter().map(|row| row.steps.iter().map(|step| step.busy_ns() as f64).collect()).collect();
    let period = median(grid.rows.iter().flat_map(|row| &row.steps).map(|step| step.period_ns as f64));
    let period = period.unwrap_or(0.0).max(1.0);
    let floor = FLOOR * period;
    let peers = peers(&busy, floor);
    let excess_ns = excess(&busy, &peers);

    let steps = grid.numbers.len();
    let centres: Vec<_> = excess_ns.iter().map(|row| median(row.iter().copied()).unwrap_or(0.0)).collect();
    let residuals =
        excess_ns.iter().zip(&centres).flat_map(|(row, centre)| row.iter().map(move |e| e - centre));
    // One residual of each row is zero by construction, which matters when there are few.
    let pooled = spread(&residuals.collect::<Vec<_>>()) * steps as f64 / (steps as f64 - 1.5).max(1.0);
    let sigmas = (2.0 * (busy.len() as f64 / FALSE_ALARMS).ln()).sqrt();
    let margin = |row: &[f64]| sigmas * median_error(pooled.max(spread(row)), steps);

    let mut slow = Vec::new();
    for (row, (excess, &centre)) in excess_ns.iter().zip(&centres).enumerate() {
        if centre >= floor && centre > margin(excess) {
            let slow_steps = excess.iter().filter(|excess| **excess > centre / 2.0).count();
            let share = slow_steps as f64 / steps as f64;
            // A host that is slow on most steps but at ease on the others costs less than its median.
            let at_ease = excess.iter().filter(|excess| excess.abs() < centre / 4.0).count();
            let lost_ns = if at_ease * 6 > steps { centre * share } else { centre };
            slow.push(Slow {
                row,
                lost_ns,
                slow_steps: if at_ease * 6 > steps { slow_steps } else { steps },
            });
        }
    }
    let mut steady = vec![false; busy.len()];
    slow.iter().for_each(|slow| steady[slow.row] = true);
    slow.extend(intermittent(&excess_ns, &steady, floor));

    // A host whose steps are merely longer, and for which nobody waits, holds nobody up.
    let wait = |row: usize| mean(grid.rows[row].steps.iter().map(|step| step.wait_ns as f64)).unwrap_or(0.0);
    let usual_wait = quantile((0..busy.len()).map(wait), 0.75).unwrap_or(0.0);
    slow.retain(|slow| usual_wait - wait(slow.row) > slow.lost_ns / 4.0);
    slow.sort_by(|a, b| b.lost_ns.total_cmp(&a.lost_ns));

    let hidden = sigmas * median_error(pooled, steps) > SENSITIVITY * period;
    let noisy = hidden || centres.iter().any(|centre| *centre >= SENSITIVITY * period);
    Detection { excess_ns, peers, slow, noisy }
}

fn column(table: &[Vec<f64>], rows: &[usize], step: usize) -> Vec<f64> {
    rows.iter().map(|row| table[*row][step]).collect()
}

/// The hosts no slower than the one two fifths up from the fastest: half of a job may be slow.
fn peers(busy: &[Vec<f64>], floor: f64) -> Vec<usize> {
    let all: Vec<_> = (0..busy.len()).collect();
    let steps = busy.first().map_or(0, Vec::len);
    let usual: Vec<_> = (0..steps).map(|step| median(column(busy, &all, step)).unwrap_or(0.0)).collect();
    let level =
        |row: &Vec<f64>| median(row.iter().zip(&usual).map(|(busy, usual)| busy - usual)).unwrap_or(0.0);
    let levels: Vec<_> = busy.iter().map(level).collect();
    let mut sorted = levels.clone();
    sorted.sort_by(f64::total_cmp);
    let baseline = sorted.get(sorted.len().saturating_sub(1) * 2 / 5).copied().unwrap_or(0.0);
    all.into_iter().filter(|row| levels[*row] <= baseline + floor).collect()
}

/// A peer is measured against the other peers, so that its own bad step does not raise the bar.
fn excess(busy: &[Vec<f64>], peers: &[usize]) -> Vec<Vec<f64>> {
    let mut excess = busy.to_vec();
    for step in 0..busy.first().map_or(0, Vec::len) {
        let mut sorted = column(busy, peers, step);
        sorted.sort_by(f64::total_cmp);
        for (row, excess) in excess.iter_mut().enumerate() {
            let own = excess[step];
            let is_peer = sorted.len() > 1 && peers.binary_search(&row).is_ok();
            let others = sorted.len() - usize::from(is_peer);
            let nth = |nth: usize| sorted[nth + usize::from(is_peer && sorted[nth] >= own)];
            // Of two others one may be having a bad step, so the faster is taken.
            excess[step] -=
                if others == 2 { nth(0) } else { f64::midpoint(nth((others - 1) / 2), nth(others / 2)) };
        }
    }
    excess
}

/// Any host has a bad step now and then. One is named when more of the job's bad steps are its own
/// than chance would give it, or when its bad steps dwarf everyone else's.
fn intermittent(excess_ns: &[Vec<f64>], steady: &[bool], floor: f64) -> Vec<Slow> {
    const SIZES: i32 = 8;
    let rows: Vec<_> = (0..excess_ns.len()).filter(|row| !steady[*row]).collect();
    let over = |row: usize, size: f64| excess_ns[row].iter().copied().filter(move |excess| *excess > size);
    let mut found: Vec<Option<Slow>> = excess_ns.iter().map(|_| None).collect();
    for size in (1..=SIZES).map(|power| floor * 2_f64.powi(power)) {
        let mut counts: Vec<_> = rows.iter().map(|&row| (over(row, size).count(), row)).collect();
        counts.sort_unstable_by(|a, b| b.cmp(a));
        let mut theirs: usize = counts.iter().map(|(count, _)| count).sum();
        let mut named = 0;
        for (rank, &(count, _)) in counts.iter().enumerate().take(counts.len() / 2) {
            if count < FEWEST_SLOW_STEPS {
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
        let total = |row: usize| over(row, size).sum::<f64>() / excess_ns[row].len() as f64;
        let usual = median(counts[named..].iter().map(|&(_, row)| total(row))).unwrap_or(0.0);
        for &(slow_steps, row) in &counts[..named] {
            let lost_ns = total(row) - usual;
            if lost_ns >= floor / 2.0 {
                found[row].get_or_insert(Slow { row, lost_ns, slow_steps });
            }
        }
    }
    found.into_iter().flatten().collect()
}
