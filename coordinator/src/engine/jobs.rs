//! The monitored jobs, as loaded from the store.

use std::collections::HashMap;

use parking_lot::Mutex;
use sliceprof_core::ledger::{JobLog, JobMonitor};
use sliceprof_core::spec::JobRef;
use sliceprof_core::{ApiError, RefInstant};

use crate::now;
use crate::store::{Store, decode};

pub(super) const KEYS: &str = "jobs/";

#[derive(Default)]
pub(super) struct Monitors(pub Mutex<HashMap<JobRef, Monitored>>);

impl Monitors {
    pub async fn load(store: &dyn Store) -> Result<Self, ApiError> {
        let mut jobs = HashMap::new();
        for (key, bytes) in store.list(KEYS).await? {
            let monitor = JobMonitor::restore(decode::<JobLog>(&key, &bytes)?);
            jobs.insert(key[KEYS.len()..].parse()?, Monitored { monitor, saved: now(), is_urgent: false });
        }
        Ok(Self(Mutex::new(jobs)))
    }
}

#[derive(Default)]
pub(super) struct Monitored {
    pub monitor: JobMonitor,
    pub saved: RefInstant,
    pub is_urgent: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_of_state_format_1_opens_whole() {
        let stored = include_str!("../../fixtures/job-log-1.json");
        let log: JobLog = decode("jobs/train", stored.as_bytes()).unwrap();
        assert_eq!(serde_json::to_string(&log).unwrap(), stored);
    }
}
