//! Makes one incident of the pauses that ranks report of the same moment.

use std::collections::BTreeMap;
use std::time::Duration;

use super::incident::Diagnosis;
use super::report::Pause;
use crate::RefInstant;

const MAX_OPEN: usize = 64;

/// A pause of the job.
pub(super) struct Settled {
    pub began: RefInstant,
    pub duration: Duration,
    /// No rank's own work explains it.
    pub is_wait: bool,
    pub diagnosis: Diagnosis,
}

/// The pauses that more ranks may still report.
#[derive(Default)]
pub(super) struct Pauses(Vec<Merged>);

struct Merged {
    began: RefInstant,
    ended: RefInstant,
    is_wait: bool,
    /// By rank, its longest.
    reports: BTreeMap<u32, Pause>,
}

impl Pauses {
    pub fn add(&mut self, now: RefInstant, rank: u32, pause: Pause) {
        let (began, ended) = (now - pause.age - pause.duration, now - pause.age);
        // One rank's pauses in a row are several, however well they fit together.
        let is_wait = pause.is_wait;
        let is_same = |open: &Merged| {
            open.is_wait == is_wait
                && began < open.ended
                && open.began < ended
                && !open.reports.contains_key(&rank)
        };
        let room = if pause.is_slight { MAX_OPEN / 2 } else { MAX_OPEN };
        match self.0.iter().position(is_same) {
            Some(index) => {
                let open = &mut self.0[index];
                (open.began, open.ended) = (open.began.min(began), open.ended.max(ended));
                open.reports.insert(rank, pause);
            }
            None if self.0.len() < room => {
                self.0.push(Merged { began, ended, is_wait, reports: [(rank, pause)].into() })
            }
            None => {}
        }
    }

    /// Those that all of the job's `heard` ranks have had time to report. Any sooner, the first would be blamed.
    pub fn take_settled(&mut self, now: RefInstant, interval: Duration, heard: usize) -> Vec<Settled> {
        // A wait is an incident only where no rank's own pause explains it.
        let own: Vec<_> = self
            .0
            .iter()
            .filter(|open| !open.is_wait && open.longest().is_some())
            .map(|open| open.began..=open.ended)
            .collect();
        let middle = |open: &Merged| open.began + open.ended.since(open.began) / 2;
        self.0.retain(|open| !(open.is_wait && own.iter().any(|own| own.contains(&middle(open)))));
        // Ranks that pause in the same function can pause for different lengths.
        let is_settled =
            |open: &mut Merged| now.since(open.ended) > interval * 3 + open.ended.since(open.began);
        let settle = |open: Merged| {
            let Merged { began, ended, is_wait, .. } = open;
            Some(Settled { began, duration: ended.since(began), is_wait, diagnosis: open.diagnosis(heard)? })
        };
        self.0.extract_if(.., is_settled).filter_map(settle).collect()
    }
}

impl Merged {
    fn longest(&self) -> Option<&Pause> {
        self.reports.values().filter(|pause| !pause.is_slight).max_by_key(|pause| pause.duration)
    }

    fn diagnosis(&self, heard: usize) -> Option<Diagnosis> {
        let longest = self.longest()?;
        if self.is_wait {
            let (count, place) = (self.reports.len(), &longest.place);
            let cause = format!(
                "cannot tell: {count} of {} ranks waited for their devices in {place}",
                heard.max(count)
            );
            return Some(Diagnosis::new(false, &[], &cause));
        }
        // A rank that paused for much less than the longest spent the rest waiting for that one.
        let at_fault = self.reports.iter().filter(|(_, pause)| pause.duration >= longest.duration / 2);
        let ranks: Vec<_> = at_fault.map(|(rank, _)| *rank).collect();
        Some(match ranks.len() {
            count if count * 2 <= heard || count == 1 && heard == 1 => {
                Diagnosis::new(false, &ranks, &longest.place)
            }
            count if count >= heard => Diagnosis::new(false, &[], &format!("every rank: {}", longest.place)),
            count => Diagnosis::new(false, &[], &format!("{count} of {heard} ranks: {}", longest.place)),
        })
    }
}
