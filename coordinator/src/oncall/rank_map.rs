//! Which ranks kept their devices waiting, over a job's whole life, in bounded space. It is stored: see `notes`.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sliceprof_core::RefInstant;
use sliceprof_core::ledger::RankStatus;

const MAX_ROWS: u32 = 128;
const MAX_COLUMNS: usize = 128;
pub const FIRST_INTERVAL: Duration = Duration::from_secs(2);
/// The level of a rank that did not report. Any other is a percentage.
const SILENT: u8 = 255;

/// The highest level among a row's ranks, and that rank's place in the row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cell(u8, u16);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankMap {
    pub began: RefInstant,
    /// Of a column. It doubles whenever the map is full.
    pub interval: Duration,
    pub ranks: u32,
    /// One is empty where the job did not train.
    pub columns: Vec<Vec<Cell>>,
}

impl RankMap {
    pub fn new(began: RefInstant, ranks: u32) -> Self {
        Self { began, interval: FIRST_INTERVAL, ranks, columns: Vec::new() }
    }

    pub fn ranks_per_row(&self) -> u32 {
        self.ranks.div_ceil(MAX_ROWS).max(1)
    }

    pub fn add(&mut self, now: RefInstant, ranks: &[RankStatus]) {
        let index = loop {
            let index = now.since(self.began).div_duration_f64(self.interval) as usize;
            if index < MAX_COLUMNS {
                break index;
            }
            let join =
                |pair: &[Vec<Cell>]| pair.iter().fold(Vec::new(), |worst, column| worse(worst, column));
            (self.columns, self.interval) = (self.columns.chunks(2).map(join).collect(), self.interval * 2);
        };
        let per_row = self.ranks_per_row();
        let mut column = vec![None; self.ranks.div_ceil(per_row) as usize];
        for rank in ranks {
            let level = if rank.is_gone { SILENT } else { (rank.host_share * 100.0).round() as u8 };
            if let Some(cell) = column.get_mut((rank.rank / per_row) as usize) {
                *cell = Some(Cell(level, (rank.rank % per_row) as u16)).max(*cell);
            }
        }
        let column = Vec::from_iter(column.into_iter().map(|cell| cell.unwrap_or(Cell(SILENT, 0))));
        self.columns.resize(self.columns.len().max(index + 1), Vec::new());
        self.columns[index] = worse(column, &self.columns[index]);
    }
}

fn worse(mut cells: Vec<Cell>, others: &[Cell]) -> Vec<Cell> {
    cells.resize(cells.len().max(others.len()), Cell::default());
    cells.iter_mut().zip(others).for_each(|(cell, other)| *cell = *other.max(cell));
    cells
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_minute_of_one_rank_among_thousands_still_shows_after_a_week() {
        let job = |slow| {
            let (host, step, step_time, idle, is_gone) = Default::default();
            let well = RankStatus { rank: 0, host, step, step_time, idle, is_gone, host_share: 0.02 };
            let share = |rank| if Some(rank) == slow { 0.4 } else { 0.02 };
            Vec::from_iter((0..9216).map(|rank| RankStatus { rank, host_share: share(rank), ..well.clone() }))
        };
        let hour = |hours: u64| RefInstant::default() + Duration::from_secs(hours * 3600);
        let mut map = RankMap::new(hour(0), 9216);

        (0..168).step_by(6).for_each(|at| map.add(hour(at), &job((at == 30).then_some(5000))));

        let cells =
            map.columns.iter().enumerate().flat_map(|(x, rows)| (0..).zip(rows).map(move |cell| (x, cell)));
        let hot = Vec::from_iter(cells.filter(|(_, (_, cell))| cell.0 != 2));
        let [(x, (row, Cell(40, place)))] = hot[..] else { unreachable!("{hot:?}") };
        assert_eq!(row * map.ranks_per_row() + u32::from(*place), 5000);
        assert!((map.interval * x as u32..map.interval * (x as u32 + 1)).contains(&hour(30).since(hour(0))));
        assert!(map.columns.len() <= MAX_COLUMNS);
    }
}
