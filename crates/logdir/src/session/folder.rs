//! Sorts the files of one folder into traces, hosts that cannot be read, and the manifest.

use std::collections::{HashMap, HashSet};
use std::io;
use std::time::SystemTime;

use sliceprof_core::Manifest;
use sliceprof_core::artifact::Format;
use sliceprof_core::spec::Backend;

use super::files::{TraceFile, Unread, first_few};
use super::path::{Entry, EntryKind, StorePath};
use super::sniff;
use crate::Error;
use crate::manifest::{MAX_MANIFEST_BYTES, manifest_revision};

const MAX_SUBFOLDERS: usize = 16;

#[derive(Debug)]
pub(super) struct Folder {
    /// That of the file, where a single one was named.
    pub path: StorePath,
    pub traces: Vec<TraceFile>,
    pub unread: Vec<Unread>,
    pub notes: Vec<String>,
    pub subfolders: Vec<StorePath>,
    /// When the last of its traces was written.
    pub modified: Option<SystemTime>,
    manifest: Option<Entry>,
}

/// The format of a trace that nothing but its name describes, if it is one that can be read.
fn guess_format(name: &str) -> Option<Format> {
    Some(Format::from_file_name(name.strip_suffix(".gz").unwrap_or(name)))
        .filter(|format| sliceprof_trace::can_read(*format) || *format == Format::Stacks)
}

/// Whether a file of this name is meant as a trace, readable or not.
pub fn is_trace_file(name: &str) -> bool {
    guess_format(name).is_some() || name.ends_with(".xplane.riegeli")
}

/// The host and the rest of the name, for a file that a profiler wrote for one host.
pub(super) fn split_name(name: &str) -> Option<(&str, &str)> {
    let known = guess_format(name).and_then(|format| name.rfind(format.suffix()));
    Some(name.split_at(known.or(name.rfind(".xplane."))?))
}

impl Folder {
    pub async fn list(path: StorePath) -> Result<Self, Error> {
        let entries = path.list().await?;
        Ok(Self::of(path, entries).await)
    }

    /// PyTorch leaves the names of its files to the job. So outside XLA's folders and ours, their content counts.
    pub async fn of(path: StorePath, entries: Vec<Entry>) -> Self {
        let is_laid_out = entries.iter().map(|entry| entry.path.name()).any(|name| {
            name == "plugins"
                || name.contains(".xplane.")
                || matches!(guess_format(&name), Some(Format::Stacks))
        });
        let is_unnamed = |entry: &&Entry| !is_laid_out && split_name(&entry.path.name()).is_none();
        let unnamed = Vec::from_iter(entries.iter().filter(is_unnamed));
        let mut sniffed = sniff::formats(&unnamed).await;
        let is_dump = |format: &Format| *format == Format::FlightRecorder;
        let has_named = entries.iter().any(|entry| split_name(&entry.path.name()).is_some());
        if has_named {
            // JAX's second copy of a trace.
            sniffed.remove("perfetto_trace.json.gz");
        }
        let has_both = sniffed.values().any(is_dump) && (has_named || !sniffed.values().all(is_dump));
        sniffed.retain(|_, format| !(has_both && is_dump(format)));
        let mut folder = Self::new(path, entries, &sniffed);
        let note =
            "The Flight Recorder dumps beside the traces were not read; name those files to read them.";
        folder.notes.extend(has_both.then(|| note.into()));
        folder
    }

    /// `entries` are in order of name, which puts a trace before its gzipped copy.
    fn new(path: StorePath, mut entries: Vec<Entry>, sniffed: &HashMap<String, Format>) -> Self {
        // JAX's JSON stands in only for an XSpace that is not there.
        entries.sort_by_cached_key(|entry| guess_format(&entry.path.name()) == Some(Format::TraceJson));
        // A session is of traces or of stacks. Where both were copied into one folder, the traces count.
        if entries.iter().any(|entry| entry.path.name().contains(Format::XSpace.suffix())) {
            entries.retain(|entry| guess_format(&entry.path.name()) != Some(Format::Stacks));
        }
        let (mut traces, mut unread, mut subfolders) = (Vec::new(), Vec::new(), Vec::new());
        let (mut hosts, mut modified, mut manifest, mut newest) = (HashSet::new(), None, None, None);
        for entry in entries {
            let file = entry.path.name();
            let format = guess_format(&file).or(sniffed.get(&file).copied());
            let Some((host, suffix)) = split_name(&file).or(format.map(|_| sniff::split_name(&file))) else {
                if let Some(revision) = manifest_revision(&file) {
                    if Some(revision) > newest {
                        (manifest, newest) = (Some(entry), Some(revision));
                    }
                } else if let EntryKind::Folder { .. } = entry.kind {
                    subfolders.push(entry.path);
                }
                continue;
            };
            if let EntryKind::File { modified: time, .. } = entry.kind {
                modified = modified.max(Some(time));
            }
            let cause = match (entry.kind, suffix) {
                (EntryKind::File { bytes, .. }, _)
                    if let Some(format) = format
                        && hosts.insert(host.to_owned()) =>
                {
                    traces.push(TraceFile { host: host.into(), format, bytes, path: entry.path });
                    continue;
                }
                (EntryKind::Other(cause), _) => cause,
                (EntryKind::Folder { .. }, _) => "it is a folder, not a file".into(),
                (_, ".xplane.riegeli") => {
                    "sliceprof cannot read Riegeli files; capture without enable_continuous_profiling".into()
                }
                _ => "its format is unknown; unpack or rename it to *.xplane.pb".into(),
            };
            unread.push(Unread { host: host.into(), file, cause });
        }

        // JAX writes a trace.json.gz beside every trace, so only other extra files are worth a word.
        let (extras, mut unread): (Vec<_>, _) =
            unread.into_iter().partition(|file| hosts.contains(&file.host));
        let extras = first_few(extras.into_iter().map(|extra| extra.file).filter(|f| f.contains(".xplane.")));
        let note =
            (!extras.is_empty()).then(|| format!("Not read, as the host has another trace: {extras}."));
        unread.reverse();
        unread.retain(|file| hosts.insert(file.host.clone()));
        unread.reverse();
        Self { path, traces, unread, notes: Vec::from_iter(note), subfolders, modified, manifest }
    }

    pub fn hosts(&self) -> impl Iterator<Item = &String> {
        self.traces.iter().map(|trace| &trace.host).chain(self.unread.iter().map(|file| &file.host))
    }

    pub fn is_session(&self) -> bool {
        self.hosts().next().is_some()
    }

    pub fn is_stacks(&self) -> bool {
        self.traces.iter().any(|file| file.format == Format::Stacks)
    }

    pub fn has_manifest(&self) -> bool {
        self.manifest.is_some()
    }

    pub async fn manifest(&self) -> Result<Option<Manifest>, Error> {
        let Some(Entry { path, kind }) = &self.manifest else { return Ok(None) };
        let refuse = |cause: String| Err(path.failed(&io::Error::other(cause)));
        match kind {
            EntryKind::File { bytes: ..=MAX_MANIFEST_BYTES, .. } => {}
            EntryKind::File { bytes, .. } => {
                return refuse(format!("at {} MiB it is too large to be one", bytes >> 20));
            }
            EntryKind::Folder { .. } => return refuse("it is a folder".into()),
            EntryKind::Other(cause) => return refuse(cause.clone()),
        }
        let manifest: Manifest =
            serde_json::from_slice(&path.read().await?).map_err(|cause| path.failed(&cause))?;
        if manifest.format != Manifest::FORMAT {
            let (found, known) = (manifest.format, Manifest::FORMAT);
            return refuse(format!("it has format {found}, and this sliceprof reads {known}; upgrade"));
        }
        Ok(Some(manifest))
    }

    /// XProf ignores the subfolders of a session, and so do we, but traces in them are worth a word.
    pub async fn subfolder_note(&self) -> Option<String> {
        let mut names = Vec::new();
        for path in self.subfolders.iter().take(MAX_SUBFOLDERS) {
            if path.name() == "plugins"
                || Self::list(path.clone()).await.is_ok_and(|inner| inner.is_session())
            {
                names.push(path.to_string());
            }
        }
        (!names.is_empty()).then(|| format!("Subfolders were not read: {}.", first_few(names)))
    }
}

/// The time that a session's name starts with, as in `2026_12_25_05_01_38`.
pub(super) fn stamp(path: &StorePath) -> Option<jiff::civil::DateTime> {
    let name = path.name();
    let name = name.strip_prefix(Backend::Stacks.session_prefix()).unwrap_or(&name);
    jiff::civil::DateTime::strptime("%Y_%m_%d_%H_%M_%S", name.get(..19)?).ok()
}
