//! Reads a session that exists, ours or another tool's.

mod files;
mod find;
mod folder;
mod merge;
mod path;
mod reader;
mod sniff;

use std::collections::HashMap;

use sliceprof_core::Manifest;
use sliceprof_core::artifact::Format;

use self::files::first_few;
pub use self::files::{TraceFile, Unread};
use self::find::Wanted;
use self::folder::Folder;
pub use self::folder::is_trace_file;
use self::path::StorePath;
pub use self::sniff::holds_trace;
use crate::Error;

/// The traces of one capture, from one folder or several.
#[derive(Debug)]
pub struct Session {
    path: String,
    traces: Vec<TraceFile>,
    unread: Vec<Unread>,
    notes: Vec<String>,
    manifest: Result<Option<Manifest>, Error>,
}

impl Session {
    /// Opens a session folder, a single trace file, or the newest session in or under a logdir.
    /// Folders beside it that hold other hosts of the same capture are read with it.
    pub async fn find(path: &str) -> Result<Self, Error> {
        Self::find_all(&[path]).await
    }

    /// Opens each path as [`Session::find`] does, and reads them all as one capture.
    pub async fn find_all(paths: &[impl AsRef<str>]) -> Result<Self, Error> {
        Self::open(paths, Wanted::Any).await
    }

    /// As [`Session::find_all`], but passes over a logdir's sessions of stacks, and refuses one that is named.
    pub async fn find_traces(paths: &[impl AsRef<str>]) -> Result<Self, Error> {
        let session = Self::open(paths, Wanted::Traces).await?;
        match session {
            _ if session.is_stacks() => Err(Error::OnlyStacks(session.path)),
            _ if session.is_flight_recorder() => Err(Error::OnlyDumps(session.path)),
            _ => Ok(session),
        }
    }

    async fn open(paths: &[impl AsRef<str>], wanted: Wanted) -> Result<Self, Error> {
        let (mut folders, mut notes) = (Vec::<Folder>::new(), Vec::new());
        for path in paths {
            let folder = find::folder(StorePath::parse(path.as_ref())?, wanted, &mut notes).await?;
            if folders.iter().all(|known| known.path != folder.path) {
                folders.push(folder);
            }
        }
        if let Some(stacks) = folders.iter().find(|folder| folder.is_stacks())
            && let Some(traces) = folders.iter().find(|folder| !folder.is_stacks())
        {
            return Err(Error::StacksAndTraces {
                stacks: stacks.path.to_string(),
                traces: traces.path.to_string(),
            });
        }
        let manifest = merge::check_named(&mut folders).await?;
        if let [first, rest @ ..] = &folders[..]
            && !rest.is_empty()
        {
            let rest = first_few(rest.iter().map(|folder| folder.path.to_string()));
            notes.push(format!("{} was read together with {rest}.", first.path));
        }
        if matches!(manifest, Ok(None)) && !folders.iter().any(Folder::is_stacks) {
            merge::add_siblings(&mut folders, &mut notes).await;
        }
        let path = folders.first().map(|folder| folder.path.to_string()).unwrap_or_default();
        let mut session = Self { path, traces: Vec::new(), unread: Vec::new(), notes, manifest };
        for folder in folders {
            session.notes.extend(folder.subfolder_note().await);
            session.traces.extend(folder.traces);
            session.unread.extend(folder.unread);
            session.notes.extend(folder.notes);
        }
        session.take_formats_from_manifest();
        session.traces.sort_by(|a, b| a.host.cmp(&b.host));
        if session.traces.is_empty() {
            let files = session.unread.iter().map(|unread| format!("{}: {}", unread.file, unread.cause));
            return Err(Error::NoTrace { session: session.path, causes: first_few(files) });
        }
        Ok(session)
    }

    /// A file's name tells its format only where no manifest does.
    fn take_formats_from_manifest(&mut self) {
        let targets = self.manifest.iter().flatten().flat_map(|manifest| &manifest.targets);
        let artifacts = targets.flat_map(|target| target.artifacts.iter());
        let formats: HashMap<_, _> =
            artifacts.filter_map(|artifact| Some((artifact.file()?, artifact.format))).collect();
        for trace in &mut self.traces {
            trace.format = formats.get(trace.file().as_str()).copied().unwrap_or(trace.format);
        }
    }

    /// The folder or URL of the session, or of its first part.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Sorted by host; never empty.
    pub fn traces(&self) -> &[TraceFile] {
        &self.traces
    }

    /// Whether its files are stacks, in place of traces.
    pub fn is_stacks(&self) -> bool {
        self.traces.iter().any(|file| file.format == Format::Stacks)
    }

    /// Whether its files are dumps of PyTorch's Flight Recorder.
    pub fn is_flight_recorder(&self) -> bool {
        self.traces.iter().all(|file| file.format == Format::FlightRecorder)
    }

    pub fn unread(&self) -> &[Unread] {
        &self.unread
    }

    /// Sentences on what was chosen, read together or left out.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// `None` for another tool's session; an error for a manifest that is there but cannot be read.
    pub fn manifest(&self) -> Result<Option<&Manifest>, &Error> {
        self.manifest.as_ref().map(Option::as_ref)
    }
}
