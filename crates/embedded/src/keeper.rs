//! Takes a name for the job, continues that name's record, and saves it.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use sliceprof_agent::numbered;
use tokio::time::{Instant, sleep};

use crate::folder::{JobFolder, Lease};
use crate::record::{Header, Record};
use crate::{POLL, SETTLE_TIMEOUT};

/// A command that looks at a lock holds it for an instant, and an agent takes a moment to see its job end.
const LOCK_GRACE: Duration = Duration::from_millis(150);

pub struct Keeper {
    pub folder: JobFolder,
    /// This agent's public key.
    writer: String,
    lease: Mutex<Option<Lease>>,
}

impl Keeper {
    /// The first job keeps `name`, and one that runs at the same time gets a number after it.
    pub async fn claim(jobs: &Path, name: &str, writer: &str) -> io::Result<Self> {
        let mut number = 1;
        loop {
            let (folder, began) = (JobFolder::new(jobs, &numbered(name, number)), Instant::now());
            loop {
                if let Some(lease) = folder.lease()? {
                    return Ok(Self { folder, writer: writer.into(), lease: Mutex::new(Some(lease)) });
                }
                let patience = match number {
                    _ if folder.is_ending() => SETTLE_TIMEOUT * 2,
                    1 => LOCK_GRACE,
                    _ => Duration::ZERO,
                };
                if began.elapsed() >= patience {
                    break;
                }
                sleep(POLL).await;
            }
            number += 1;
        }
    }

    /// What earlier attempts have left.
    pub fn load(&self) -> io::Result<BTreeMap<String, Bytes>> {
        self.folder.latest().map_or(Ok(BTreeMap::new()), |(file, _)| Ok(Record::open(&file)?.entries))
    }

    /// Keeps a record that cannot be continued from being overwritten. Gives where it is now.
    pub fn set_aside(&self) -> String {
        let Some((file, _)) = self.folder.latest() else { return String::new() };
        let aside = file.with_extension("unread");
        let _ = std::fs::rename(file, &aside);
        aside.display().to_string()
    }

    /// Once the name is released, it saves only until another job takes that.
    pub fn save(&self, record: &Record) -> io::Result<()> {
        let lease = self.lease.lock();
        let borrowed = if lease.is_none() { self.lease_if_still_ours() } else { None };
        borrowed.iter().for_each(|lease| lease.mark_ending(true));
        if lease.is_none() && borrowed.is_none() {
            return Ok(());
        }
        self.folder.replace(&self.folder.record(), |file| record.write(file))
    }

    pub fn mark_ending(&self) {
        self.lease.lock().iter().for_each(|lease| lease.mark_ending(true));
    }

    pub fn release(&self) {
        self.lease.lock().take();
    }

    /// For another attempt under the same agent. False if another job has taken the name meanwhile.
    pub fn retake(&self) -> bool {
        let mut lease = self.lease.lock();
        *lease = lease.take().or_else(|| self.lease_if_still_ours());
        lease.as_ref().inspect(|lease| lease.mark_ending(false)).is_some()
    }

    fn lease_if_still_ours(&self) -> Option<Lease> {
        let is_ours = || Header::of(&self.folder.record()).is_ok_and(|header| header.writer == self.writer);
        is_ours().then(|| self.folder.lease().ok()?)?.filter(|_| is_ours())
    }
}
