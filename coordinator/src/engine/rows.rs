//! Writes each rank's rows of a job's ledger to the logdir.
//!
//! A row holds sums since its process began, so old ones can be thinned and nothing is lost. A file's name is its
//! place in the hour, the day or the month, and is used again: that bounds them with nothing to remember or delete.

use std::time::Duration;

use sliceprof_core::ledger::{Ledger, News};
use sliceprof_core::spec::JobRef;
use sliceprof_core::{ApiError, RefInstant, Spec};
use tokio::time::timeout;

use crate::roots::Roots;

const MINUTE: Duration = Duration::from_secs(60);
const ATTEMPTS: u32 = 100;

#[derive(Default)]
pub(super) struct Rows {
    /// Since the epoch, at the last look.
    minute: Option<u64>,
}

impl Rows {
    pub fn keep(&mut self, roots: &Roots, job: &JobRef, ledger: &Ledger, news: &[News], now: RefInstant) {
        let minute = now.since(RefInstant(0)).as_secs() / MINUTE.as_secs();
        let is_due = self.minute.replace(minute).is_some_and(|last| last != minute);
        let file = match news.last().filter(|_| ledger.has_ended()) {
            Some(News::AttemptEnded(attempt)) => format!("attempt-{:02}.csv", attempt.number % ATTEMPTS),
            _ if is_due && !ledger.has_ended() && ledger.has_live_ranks(now) => {
                match (minute / 60 % 24, minute % 60) {
                    (0, 0) => format!("day-{:02}.csv", minute / (24 * 60) % 30),
                    (hour, 0) => format!("hour-{hour:02}.csv"),
                    (_, minute) => format!("minute-{minute:02}.csv"),
                }
            }
            _ => return,
        };
        let (Some(rows), roots, job) = (ledger.rows(), roots.clone(), job.clone()) else {
            return;
        };
        tokio::spawn(timeout(MINUTE, async move {
            let written = async {
                let logdir = roots.open(&roots.logdir_for(&Spec::new(job.clone()))?.to_string())?;
                Ok::<_, ApiError>(logdir.write_rows(&job.to_string(), &file, rows).await?)
            };
            if let Err(cause) = written.await {
                tracing::warn!(%job, "cannot write the ledger's rows: {cause}");
            }
        }));
    }
}
