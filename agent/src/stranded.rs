//! Traces that no coordinator has taken. The job's log says where they are, and `fetch` reads them there.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use sliceprof_core::capture::Capture;
use sliceprof_core::link::Origin;
use sliceprof_core::spec::JobRef;
use sliceprof_core::{Manifest, Outcome, TargetResult};
use sliceprof_logdir::Logdir;
use tempfile::TempDir;

use crate::agent::Agent;
use crate::error::TargetError;
use crate::spool::{Key, Spool, SpoolLimits, Spooled};

const CHUNK: u64 = 512 << 10;

impl Agent {
    /// The captures of which the spool holds a trace. A probe is of no use to anybody.
    pub fn spooled_captures(&self) -> BTreeSet<String> {
        let entries = self.spool.entries().borrow().clone();
        entries.into_iter().filter_map(|(key, (_, origin))| origin.map(|_| key.capture)).collect()
    }

    /// Completes when no trace is waiting to be delivered.
    pub async fn spool_emptied(&self) {
        let _ = self.spool.entries().wait_for(|entries| entries.is_empty()).await;
    }

    pub fn is_attached(&self) -> bool {
        self.uplink.is_attached()
    }
}

/// The folder of an agent's traces. The agent holds a lock on it.
pub fn spool_dir(state_dir: &Path) -> PathBuf {
    state_dir.join("spool")
}

/// One capture's traces in the spools of this machine.
#[derive(Default)]
pub struct Stranded {
    traces: Vec<(Key, Origin, Spooled)>,
    /// Those that cannot be read, and why.
    pub problems: Vec<TargetError>,
    links: Vec<TempDir>,
}

impl Stranded {
    pub async fn find(state_dirs: &[PathBuf], capture: &str) -> Self {
        let mut found = Self::default();
        for state_dir in state_dirs {
            if let Err(cause) = found.add(state_dir, capture).await {
                let message = format!("cannot read the spool in {}: {cause}", state_dir.display());
                found.problems.push(TargetError::failed(message));
            }
        }
        let last_round = found.traces.iter().map(|(key, ..)| key.round).max();
        found.traces.retain(|(key, ..)| Some(key.round) == last_round);
        found
    }

    /// An agent may still have the spool. So this opens another, made of hard links to the capture's files.
    async fn add(&mut self, state_dir: &Path, capture: &str) -> io::Result<()> {
        let files = fs::read_dir(spool_dir(state_dir)).into_iter().flatten().flatten();
        let prefix = format!("{capture}.");
        let files: Vec<_> =
            files.filter(|file| file.file_name().to_string_lossy().starts_with(&prefix)).collect();
        if files.is_empty() {
            return Ok(());
        }
        let links = TempDir::with_prefix_in("fetch-", state_dir)?;
        fs::create_dir(spool_dir(links.path()))?;
        for file in files {
            fs::hard_link(file.path(), spool_dir(links.path()).join(file.file_name()))?;
        }
        let spool = Spool::open(links.path(), SpoolLimits::default()).map_err(io::Error::other)?;
        let entries = spool.entries().borrow().clone();
        for (key, (_, origin)) in entries.into_iter().filter(|(key, _)| key.capture == capture) {
            match spool.reopen(&key).await {
                Ok(trace) => self.traces.extend(origin.map(|origin| (key, origin, trace))),
                Err(damage) => self.problems.push(damage),
            }
        }
        self.links.push(links);
        Ok(())
    }

    /// What the traces alone say of their capture, with no target captured yet. `None` if there are none.
    ///
    /// Its session has the same name on every host, and is not the one that the coordinator may still write.
    pub fn manifest(&self) -> Option<Manifest> {
        let (key, origin, _) = self.traces.first()?;
        let job = origin.job.parse().unwrap_or_else(|_| JobRef::Named(origin.job.clone()));
        let capture = Capture::rebuild(key.capture.clone(), key.round, job, origin, origin.window.end());
        let mut manifest = capture.view().manifest;
        manifest.session += "_recovered";
        for target in &mut manifest.targets {
            target.message = Some("it is not on this host; run the same command on its own".into());
        }
        Some(manifest)
    }

    /// Stores the traces that `manifest` lacks in its session, and lists them in it. Says whether there were any.
    pub async fn add_to(&self, manifest: &mut Manifest, logdir: &Logdir) -> io::Result<bool> {
        let mut recovered = Vec::new();
        for (key, origin, trace) in &self.traces {
            let place = manifest.targets.get_mut(origin.index as usize);
            let Some(target) = place.filter(|target| target.outcome != Outcome::Captured) else { continue };
            let file = trace.result.artifacts.file().unwrap_or(&key.target);
            let (mut source, mut upload) = (trace.open(&key.target)?, logdir.upload(&manifest.session, file));
            loop {
                let mut chunk = Vec::new();
                if source.by_ref().take(CHUNK).read_to_end(&mut chunk)? == 0 {
                    break;
                }
                upload.write(chunk.into()).await.map_err(io::Error::other)?;
            }
            let stored = upload.finish(None).await.map_err(io::Error::other)?;
            target.name = key.target.clone();
            recovered.push(TargetResult {
                name: key.target.clone(),
                address: target.address.clone(),
                rank: origin.rank,
                slice: origin.slice,
                artifacts: trace.result.artifacts.clone().stored(stored.bytes, stored.sha256),
                ..trace.result.clone()
            });
        }
        let has_added = !recovered.is_empty();
        if has_added {
            let warnings = manifest.warnings.clone();
            let listed = manifest.clone().with_recovered(manifest.session.clone(), recovered);
            // It stays the same session, so nothing is to be said of a copy.
            *manifest = Manifest { warnings, ..listed };
        }
        Ok(has_added)
    }
}
