//! Finds a program's runs where its ops do not name them, as on a GPU.
//!
//! Some ops occur once in every run. Of those, the one before which the program pauses longest is its first.

use std::collections::HashMap;

use super::runs::MAX_KEPT;
use super::{Program, Run};

/// How many start times, and how many stretches of activity, are kept for one device.
const MAX_STARTS: usize = 16 * MAX_KEPT;
const MAX_STRETCHES: usize = 4 * MAX_KEPT;

pub(super) struct RunsByOp {
    ops: Vec<Occurrences>,
    /// By program, kind of event and op.
    index: HashMap<(u64, i64, u64), usize>,
    starts: usize,
    /// When each program had an op running. Gaps up to `ignored_gap_ns` count as running.
    stretches: Vec<(u64, i64, i64)>,
    ignored_gap_ns: i64,
    last_end_ns: i64,
}

#[derive(Default)]
struct Occurrences {
    program: u64,
    count: u64,
    compute_ns: u64,
    /// The sum of the gaps before it on its own stream.
    gaps_ns: u64,
    first_ns: i64,
    last_ns: i64,
    /// Given up when room runs out.
    starts: Option<Vec<i64>>,
}

impl Default for RunsByOp {
    fn default() -> Self {
        let (ops, index, stretches) = Default::default();
        Self { ops, index, starts: 0, stretches, ignored_gap_ns: 500, last_end_ns: i64::MAX }
    }
}

impl RunsByOp {
    pub fn add(&mut self, key: (u64, i64, u64), start_ns: i64, end_ns: i64, computes: bool) {
        let program = key.0;
        let index = *self.index.entry(key).or_insert(self.ops.len());
        if index == self.ops.len() {
            let (first_ns, last_ns, starts) = (start_ns, start_ns, Some(Vec::new()));
            self.ops.push(Occurrences { program, first_ns, last_ns, starts, ..Occurrences::default() });
        }
        let op = &mut self.ops[index];
        op.count += 1;
        op.compute_ns = op.compute_ns.saturating_add(if computes { end_ns.abs_diff(start_ns) } else { 0 });
        op.gaps_ns =
            op.gaps_ns.saturating_add(start_ns.saturating_sub(self.last_end_ns).max(0).unsigned_abs());
        (op.first_ns, op.last_ns) = (op.first_ns.min(start_ns), op.last_ns.max(start_ns));
        self.last_end_ns = end_ns;
        if let Some(starts) = &mut op.starts {
            starts.push(start_ns);
            self.starts += 1;
        }
        match self.stretches.last_mut() {
            Some((known, from, until))
                if *known == program
                    && (*from..=until.saturating_add(self.ignored_gap_ns)).contains(&start_ns) =>
            {
                *until = end_ns.max(*until);
            }
            _ => self.stretches.push((program, start_ns, end_ns)),
        }
        if self.starts > MAX_STARTS {
            self.forget_starts();
        }
        if self.stretches.len() > MAX_STRETCHES {
            self.coarsen();
        }
    }

    /// Keeps the ops that are likeliest to begin a run.
    fn forget_starts(&mut self) {
        let mut ops: Vec<_> = self.ops.iter_mut().filter(|op| op.starts.is_some()).collect();
        ops.sort_by_key(|op| std::cmp::Reverse(op.gaps_ns / op.count));
        self.starts = 0;
        for op in ops {
            match self.starts + op.count as usize {
                starts if starts <= MAX_STARTS / 2 => self.starts = starts,
                _ => op.starts = None,
            }
        }
    }

    fn coarsen(&mut self) {
        self.join_stretches();
        while self.stretches.len() > MAX_STRETCHES / 2 && self.ignored_gap_ns < i64::MAX {
            self.ignored_gap_ns = self.ignored_gap_ns.saturating_mul(2);
            self.join_stretches();
        }
        self.stretches.truncate(MAX_STRETCHES / 2);
    }

    fn join_stretches(&mut self) {
        self.stretches.sort_unstable();
        self.stretches.dedup_by(|next, kept| {
            let joins = next.0 == kept.0 && next.1 <= kept.2.saturating_add(self.ignored_gap_ns);
            if joins {
                kept.2 = kept.2.max(next.2);
            }
            joins
        });
    }

    pub fn programs(mut self, names: &HashMap<u64, String>) -> Vec<Program> {
        self.join_stretches();
        self.ops.iter_mut().filter_map(|op| op.starts.as_mut()).for_each(|starts| starts.sort_unstable());
        self.ops.sort_by_key(|op| (op.program, op.count));
        let program = |ops: &[Occurrences]| {
            let id = ops[0].program;
            let own = &self.stretches[self.stretches.partition_point(|stretch| stretch.0 < id)..];
            let own = &own[..own.partition_point(|stretch| stretch.0 == id)];
            let name = names.get(&id).cloned().unwrap_or_default();
            Program { id, name, runs: runs(ops, own).unwrap_or_default() }
        };
        self.ops.chunk_by(|a, b| a.program == b.program).map(program).collect()
    }
}

/// `ops` are one program's, rarest first.
fn runs(ops: &[Occurrences], stretches: &[(u64, i64, i64)]) -> Option<Vec<Run>> {
    // The rarest ops may sit in a branch, and the commonest in a loop. The window's edges cut one occurrence.
    let count = ops[ops.len() / 10].count;
    let once: Vec<_> = ops.iter().filter(|op| op.count.abs_diff(count) <= 1).collect();
    let end_before = |start_ns: i64| {
        let before = stretches[..stretches.partition_point(|stretch| stretch.1 < start_ns)].last();
        before.map(|stretch| stretch.2.min(start_ns))
    };
    let pause_before = |starts: &[i64]| {
        let pauses =
            starts.iter().take(64).filter_map(|start| Some(start.abs_diff(end_before(*start)?) as f64));
        sliceprof_core::statistics::median(pauses).unwrap_or(0.0) as u64
    };
    let candidates = once.iter().filter_map(|op| Some((op.starts.as_deref()?, op.first_ns)));
    let (starts, _) =
        candidates.max_by_key(|(starts, first)| (pause_before(starts), std::cmp::Reverse(*first)))?;

    let (from, until) = (stretches.first()?.1, stretches.last()?.2);
    let compute_ns =
        ops.iter().fold(0_u64, |sum, op| sum.saturating_add(op.compute_ns)) / starts.len() as u64;
    let run = |start_ns, end_ns, is_cut| Run { start_ns, end_ns, compute_ns, is_cut, ..Run::default() };
    let (first, last) = (*starts.first()?, *starts.last()?);
    let mut runs = Vec::from_iter(end_before(first).map(|end_ns| run(from, end_ns, true)));
    let inner = starts.windows(2).filter(|pair| pair[0] < pair[1]).take(MAX_KEPT);
    runs.extend(inner.map(|pair| run(pair[0], end_before(pair[1]).unwrap_or(pair[1]), false)));
    if runs.len() < MAX_KEPT {
        runs.push(run(last, until, once.iter().any(|op| op.last_ns < last)));
    }
    Some(runs)
}
