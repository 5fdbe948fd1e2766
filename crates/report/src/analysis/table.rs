//! The table of hosts by steps that every detector reads.
//!
//! In a synchronous job every host's step takes equally long. What differs is the part of it spent
//! outside collectives. A host's *excess* on a step is that part, less what its peers needed.

use sliceprof_core::statistics::median;
use sliceprof_trace::names;
use sliceprof_trace::summary::{Cost, CostCategory, MIN_PAUSE_NS, Step, Summary, is_long};

use super::align::{Grid, MIN_STEPS};
use super::job::{BaselineStep, Host};

/// A smaller share of a step is not worth naming a host for, however sure it is.
pub(super) const FLOOR: f64 = 0.04;

/// Its steps are the grid's, less those in which another loop ran.
pub(super) struct StepTable<'a> {
    pub hosts: &'a [Host],
    pub grid: &'a Grid<'a>,
    /// For each step: its column in the grid, and how many of the job's steps it stands for.
    pub columns: Vec<usize>,
    weights: Vec<f64>,
    pub step_ns: f64,
    /// The time of all the job's steps, with other loops.
    total_ns: f64,
    /// By row.
    pub roles: &'a [usize],
    /// The rows of each role.
    pub members: Vec<Vec<usize>>,
    /// By row, or empty.
    pub baseline: Vec<BaselineStep>,
    /// For each role, the rows that set the pace of a healthy host.
    pub peers: Vec<Vec<usize>>,
    /// By row, then by step: no more than mending the host would gain.
    pub excess_ns: Vec<Vec<f64>>,
}

impl<'a> StepTable<'a> {
    /// None with too few steps.
    pub fn new(hosts: &'a [Host], grid: &'a Grid, roles: &'a [usize], base: &[BaselineStep]) -> Option<Self> {
        let columns: Vec<_> =
            (0..grid.numbers.len()).filter(|column| !grid.times.interrupted[*column]).collect();
        let step_ns = grid.times.step_ns.filter(|ns| *ns > 0.0 && columns.len() >= MIN_STEPS)?;
        let weights = weights(&hosts[grid.rows.first()?.host].summary, &grid.times.periods_ns);
        let mut members = vec![Vec::new(); roles.iter().max().map_or(0, |last| last + 1)];
        (0..).zip(roles).for_each(|(row, role)| members[*role].push(row));
        let mut table = Self {
            hosts,
            grid,
            members,
            total_ns: weights.iter().zip(&grid.times.periods_ns).map(|(weight, ns)| weight * ns).sum(),
            weights: columns.iter().map(|column| weights[*column]).collect(),
            columns,
            step_ns,
            roles,
            baseline: grid.rows.iter().filter_map(|row| base.get(row.host).copied()).collect(),
            peers: Vec::new(),
            excess_ns: vec![Vec::new(); grid.rows.len()],
        };
        table.compare();
        table.cap();
        table.see_behind_barriers();
        Some(table)
    }

    pub fn rows(&self) -> std::ops::Range<usize> {
        0..self.grid.rows.len()
    }

    pub fn steps(&self) -> std::ops::Range<usize> {
        0..self.columns.len()
    }

    pub fn cell(&self, row: usize, step: usize) -> &Step {
        self.grid.rows[row].steps[self.columns[step]]
    }

    pub fn host(&self, row: usize) -> &'a Host {
        &self.hosts[self.grid.rows[row].host]
    }

    pub fn summary(&self, row: usize) -> &'a Summary {
        &self.host(row).summary
    }

    pub fn period_ns(&self, step: usize) -> f64 {
        self.grid.times.periods_ns[self.columns[step]]
    }

    pub fn number(&self, step: usize) -> i64 {
        self.grid.numbers[self.columns[step]]
    }

    /// The median of a row.
    pub fn typical(&self, row: usize, part: fn(&Step) -> u64) -> f64 {
        median(self.steps().map(|step| part(self.cell(row, step)) as f64)).unwrap_or(0.0)
    }

    /// The mean over the job's steps.
    pub fn per_step(&self, ns: impl Fn(usize) -> f64) -> f64 {
        self.steps().map(|step| self.weights[step] * ns(step)).sum::<f64>() / self.weights.iter().sum::<f64>()
    }

    /// The part of the job's time that this much in every step comes to.
    pub fn share(&self, ns_per_step: f64) -> f64 {
        (ns_per_step * self.weights.iter().sum::<f64>() / self.total_ns).clamp(0.0, 1.0)
    }

    /// The same, if it is also lost in the steps that another loop stretches.
    pub fn share_of_all(&self, ns_per_step: f64) -> f64 {
        (self.share(ns_per_step) * self.grid.numbers.len() as f64 / self.columns.len() as f64).min(1.0)
    }

    /// By row: whether it is one of these.
    pub fn flags(&self, rows: impl IntoIterator<Item = usize>) -> Vec<bool> {
        let mut flags = vec![false; self.rows().len()];
        rows.into_iter().for_each(|row| flags[row] = true);
        flags
    }

    /// By step: how late a host can be at no cost, because the job waits for a slow one anyway. Each slow row
    /// comes with the most of its excess that counts.
    pub fn masked_ns(&self, slow: impl Iterator<Item = (usize, f64)> + Clone) -> Vec<f64> {
        let on = |step: usize| {
            slow.clone().map(|(row, most)| self.excess_ns[row][step].min(most)).fold(0.0, f64::max)
        };
        self.steps().map(on).collect()
    }

    /// By row, then by column of the grid.
    pub fn into_excess(self) -> Vec<Vec<f64>> {
        let widen = |excess: Vec<f64>| {
            let mut all = vec![0.0; self.grid.numbers.len()];
            self.columns.iter().zip(excess).for_each(|(column, ns)| all[*column] = ns);
            all
        };
        if self.excess_ns.len() < 2 { Vec::new() } else { self.excess_ns.into_iter().map(widen).collect() }
    }

    fn compare(&mut self) {
        let everyone: Vec<_> = self.rows().collect();
        let members = self.members.clone();
        if !self.baseline.is_empty() {
            // A host that has become faster must not make those that have not look slow.
            let usual = |row: usize| self.baseline[row].busy_ns().min(self.typical(row, Step::busy_ns));
            let usual: Vec<_> = self.rows().map(usual).collect();
            let (_, excess) = self.against_peers(&everyone, |row, step| step.busy_ns() as f64 - usual[row]);
            (self.peers, self.excess_ns) = (members, excess);
            return;
        }
        // The devices of a host that is alone in its role have no match. Its own time has.
        let alone = members.iter().any(|rows| rows.len() == 1);
        let (_, mut resting) =
            self.against_peers(if alone { &everyone } else { &[] }, |_, step| step.rest_ns() as f64);
        if let [only] = &mut resting[..] {
            let usual = self.typical(0, Step::rest_ns);
            *only = self.steps().map(|step| self.cell(0, step).rest_ns() as f64 - usual).collect();
        }
        for rows in members {
            let (peers, excess) = match rows[..] {
                [only] => (Vec::new(), vec![std::mem::take(&mut resting[only])]),
                _ => self.against_peers(&rows, |_, step| step.busy_ns() as f64),
            };
            rows.iter().zip(excess).for_each(|(row, excess)| self.excess_ns[*row] = excess);
            self.peers.push(peers);
        }
    }

    fn against_peers(
        &self,
        rows: &[usize],
        need: impl Fn(usize, &Step) -> f64,
    ) -> (Vec<usize>, Vec<Vec<f64>>) {
        let of = |row: &usize| self.steps().map(|step| need(*row, self.cell(*row, step))).collect();
        let busy: Vec<Vec<f64>> = rows.iter().map(of).collect();
        let peers = peers(&busy, FLOOR * self.step_ns);
        (peers.iter().map(|peer| rows[*peer]).collect(), excess(busy, &peers))
    }

    /// At a barrier that leaves no event, a pause makes every host look idle. But the others are in their next
    /// step's marker by then, and the one that pauses is not.
    fn see_behind_barriers(&mut self) {
        let is_marked = |row: usize| self.summary(row).marker_name().is_some();
        if self.rows().len() < 3 || !self.rows().all(is_marked) {
            return;
        }
        for step in self.steps() {
            let longer_ns = self.period_ns(step) - self.step_ns;
            let delay = |row: usize| {
                let mut starts = self.summary(row).loop_stats().late_starts.iter();
                let start = starts.find(|start| start.begin_ns == self.cell(row, step).begin_ns())?;
                Some((row, start.delay_ns as f64)).filter(|(_, ns)| *ns > 0.3 * longer_ns)
            };
            if longer_ns >= MIN_PAUSE_NS
                && let [(row, delay_ns)] = self.rows().filter_map(delay).take(2).collect::<Vec<_>>()[..]
                && delay_ns >= 0.7 * longer_ns
                && self.excess_ns.iter().all(|excess| excess[step] < longer_ns / 4.0)
            {
                self.excess_ns[row][step] = delay_ns.min(longer_ns);
            }
        }
    }

    /// The annotations of input that keep a thread of the idlest host busy for nearly all of the step.
    fn saturated_readers(&self) -> Vec<&'a str> {
        let idlest = self.rows().max_by_key(|row| self.typical(*row, Step::rest_ns) as u64);
        let costs = idlest.into_iter().flat_map(|row| other_threads(self.summary(row)));
        let readers =
            costs.filter(|cost| names::is_input(&cost.name) && cost.ns_per_step as f64 >= 0.8 * self.step_ns);
        readers.map(|cost| cost.name.as_str()).collect()
    }

    /// With one host mended, a step can get no shorter than the other hosts' own loops allow.
    fn cap(&mut self) {
        let readers = self.saturated_readers();
        let need = |row: &usize| {
            let summary = self.summary(*row);
            // A queue that is not yet empty hides a slow reader.
            let reading = |name: &&str| {
                other_threads(summary).find(|cost| cost.name == *name).map_or(0, |cost| cost.ns_per_step)
            };
            let reader_ns = readers.iter().map(reading).min().unwrap_or(0);
            // A loop that waits at a barrier needs that time only if it would wait for its input instead.
            let barriers = summary
                .costs
                .iter()
                .filter(|cost| names::is_barrier(&cost.name) && !summary.loop_stats().self_paced);
            summary
                .loop_stats()
                .host_need_ns
                .saturating_sub(barriers.map(|cost| cost.ns_per_step).max().unwrap_or(0))
                .max(reader_ns) as f64
        };
        let need = median(self.peers.iter().flatten().map(need)).unwrap_or(0.0);
        for (row, excess) in self.grid.rows.iter().zip(&mut self.excess_ns) {
            for (step, excess) in self.columns.iter().map(|column| row.steps[*column]).zip(excess) {
                let period = step.period_ns as f64;
                // Devices that are never idle set the pace. Loops that seem to need all of it are only blocked.
                if need < 0.9 * period || step.rest_ns() as f64 > period / 20.0 {
                    *excess = excess.min((period - need).max(0.0));
                }
            }
        }
    }
}

fn other_threads(summary: &Summary) -> impl Iterator<Item = &Cost> {
    summary.costs.iter().filter(|cost| cost.category() == CostCategory::OtherThread)
}

/// A sample holds more than its share of the long steps.
fn weights(summary: &Summary, periods_ns: &[f64]) -> Vec<f64> {
    if !summary.is_sampled() {
        return vec![1.0; periods_ns.len()];
    }
    let usual = median(periods_ns.iter().copied()).unwrap_or(0.0);
    let kept = periods_ns.iter().filter(|period| is_long(**period, usual)).count();
    let all = summary.loop_stats().long_steps;
    let weight = |period: &f64| match is_long(*period, usual) {
        true => all as f64 / kept as f64,
        false => summary.step_count.saturating_sub(all) as f64 / (periods_ns.len() - kept) as f64,
    };
    periods_ns.iter().map(weight).map(|weight| weight.max(1.0)).collect()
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
fn excess(busy: Vec<Vec<f64>>, peers: &[usize]) -> Vec<Vec<f64>> {
    let mut excess = busy;
    for step in 0..excess.first().map_or(0, Vec::len) {
        let mut sorted = column(&excess, peers, step);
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
