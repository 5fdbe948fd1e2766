//! The jobs' ledgers, as loaded from the store.

use std::collections::HashMap;

use parking_lot::Mutex;
use sliceprof_core::ledger::{JobLog, Ledger};
use sliceprof_core::spec::JobRef;
use sliceprof_core::{ApiError, RefInstant};

use super::rows::Rows;
use crate::now;
use crate::store::{Store, decode};

pub(super) const KEYS: &str = "jobs/";

#[derive(Default)]
pub(super) struct Jobs(pub Mutex<HashMap<JobRef, Watched>>);

impl Jobs {
    pub async fn load(store: &dyn Store) -> Result<Self, ApiError> {
        let mut jobs = HashMap::new();
        for (key, bytes) in store.list(KEYS).await? {
            let ledger = Ledger::restore(decode::<JobLog>(&key, &bytes)?);
            jobs.insert(key[KEYS.len()..].parse()?, Watched { ledger, saved: now(), ..Watched::default() });
        }
        Ok(Self(Mutex::new(jobs)))
    }
}

#[derive(Default)]
pub(super) struct Watched {
    pub ledger: Ledger,
    pub saved: RefInstant,
    pub rows: Rows,
    /// Its one rank is a client, whose own trace would show none of its devices.
    pub is_pathways: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_of_state_format_1_opens_whole() {
        let stored = include_str!("../../fixtures/job-log-1.json");
        let log: JobLog = decode("jobs/train", stored.as_bytes()).unwrap();
        assert!(serde_json::to_string(&log).unwrap().starts_with(stored.trim_end_matches('}')));
    }
}
