//! A session's traces, summarised and put on one clock.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures::{StreamExt, stream};
use sliceprof_core::artifact::Format;
use sliceprof_core::{Manifest, TargetResult};
use sliceprof_logdir::{Session, TraceFile};
use sliceprof_trace::events::{Contents, Trace};
use sliceprof_trace::{Error as TraceError, Summary, summary};

use crate::analysis::{Analysis, Hints};
use crate::captures::{self, Recording};
use crate::profile::Profile;
use crate::words::{clip, natural_order};
use crate::{Error, Host, Job, Unreadable};

/// Reads from a bucket wait for the network, not for a core.
const BUCKET_READERS: usize = 16;
/// A line timestamp above this (1973) is Unix time, not time since the trace began.
const UNIX_TIME_NS: i64 = 100_000_000_000_000_000;

/// Every readable host of a session, in order of rank.
pub struct SessionSummary {
    pub(crate) session: Arc<Session>,
    pub(crate) hosts: Vec<Host>,
    /// For each host, the index of its file in the session.
    pub(crate) files: Vec<usize>,
    pub(crate) profile: Profile,
    pub(crate) hints: Hints,
    pub(crate) unreadable: Vec<Unreadable>,
    /// Traces of other captures, and second ones of a rank.
    pub(crate) set_aside: Vec<Unreadable>,
    /// Sentences on which folders were chosen, read together or left out.
    pub(crate) notes: Vec<String>,
}

impl SessionSummary {
    /// Summarises the hosts in parallel. One that cannot be read is set aside and named.
    ///
    /// `step_name` chooses among several loops, by the name of a step marker or of a program.
    pub async fn read(session: Session, step_name: Option<&str>) -> Result<Self, Error> {
        let session = Arc::new(session);
        let (mut read, mut profile) = summarize(&session, in_rank_order(&session), step_name).await;
        let recordings = read.iter().filter_map(|(file, read)| Some((*file, read.as_ref().ok()?.1?)));
        let set_aside = captures::set_aside(&session, recordings.collect());
        if !set_aside.is_empty() {
            // The profile has taken in every trace, and cannot give one back.
            let kept = read.iter().map(|(file, _)| *file).filter(|file| !set_aside.contains_key(file));
            (read, profile) = summarize(&session, kept.collect(), step_name).await;
        }
        let (summaries, mut unreadable) = split_unreadable(&session, read)?;
        let mut summaries: Vec<_> =
            summaries.into_iter().map(|(file, (summary, _))| (file, summary)).collect();
        unreadable.extend(unopened(&session));
        if manifest(&session).is_none() {
            summaries.sort_by_key(|(_, summary)| summary.rank);
        }

        let clocks = summaries.iter().map(|(file, summary)| Clock {
            file: *file,
            start_time_ns: summary.start_time_ns,
            first_line_ns: summary.first_line_ns,
        });
        let shifts_ns = shifts(&session, &clocks.collect::<Vec<_>>());
        let targets = targets(&session);
        let host = |((file, summary), shift_ns): ((usize, Summary), i64)| {
            let name = session.traces()[file].host.clone();
            let target = targets.get(name.as_str());
            let rank = target.map(|target| target.rank).or(summary.rank);
            let slice = target.and_then(|target| target.slice);
            (file, Host { name, rank, slice, shift_ns, summary })
        };
        let (files, hosts) = summaries.into_iter().zip(shifts_ns).map(host).unzip();
        let (hints, notes) = (Hints::default(), session.notes().to_vec());
        let set_aside = set_aside.into_values().collect();
        let summaries =
            Self { hosts, files, profile, hints, unreadable, set_aside, notes, session: session.clone() };
        step_name.map_or(Ok(()), |name| summaries.check_loop(name))?;
        Ok(summaries)
    }

    fn check_loop(&self, name: &str) -> Result<(), Error> {
        let summary = || self.hosts.iter().map(|host| &host.summary);
        if summary().any(|summary| summary.source.is_some()) {
            return Ok(());
        }
        let known: BTreeSet<_> = summary()
            .flat_map(|summary| &summary.loop_stats().other_loops)
            .map(|known| clip(known, 64))
            .collect();
        let others = match known.into_iter().take(12).collect::<Vec<_>>().join(", ") {
            known if known.is_empty() => "It has no step marker and no repeating program".into(),
            known => format!("Its markers and programs are: {known}"),
        };
        Err(Error::NoSuchLoop { session: self.session.path().into(), name: name.into(), others })
    }

    pub(crate) fn analysis(&self) -> Analysis<'_> {
        let manifest = manifest(&self.session);
        let window =
            manifest.and_then(|manifest| Some(Duration::from_millis(manifest.window.as_ref()?.duration_ms)));
        let read: HashSet<_> = self.hosts.iter().map(|host| host.name.as_str()).collect();
        let expected = manifest.iter().flat_map(|manifest| &manifest.targets).map(host_of);
        let mut seen = HashSet::new();
        let unread = expected.chain(self.unreadable.iter().map(|file| file.host.as_str()));
        let unread =
            unread.filter(|host| !read.contains(host) && seen.insert(*host)).map(String::from).collect();
        let was_stopped_on_a_host =
            manifest.iter().flat_map(|manifest| &manifest.targets).any(|target| target.stopped_on_host);
        Analysis::of(&self.hosts, &Job { unread, window, was_stopped_on_a_host }, &self.hints)
    }
}

type Summarized = (usize, Result<(Summary, Option<Recording>), TraceError>);

async fn summarize(
    session: &Arc<Session>,
    files: Vec<usize>,
    step_name: Option<&str>,
) -> (Vec<Summarized>, Profile) {
    let (profile, name) = (Arc::new(Mutex::new(Profile::default())), step_name.map(String::from));
    let shared = profile.clone();
    let summarize = move |file, trace: &mut Trace, contents: &_| {
        let (summary, detail) = summary::build(trace, contents, name.as_deref())?;
        shared.lock().unwrap_or_else(PoisonError::into_inner).add(file, detail);
        Ok((summary, Recording::of(contents)))
    };
    let read = read_each(session, files, summarize).await;
    (read, std::mem::take(&mut *profile.lock().unwrap_or_else(PoisonError::into_inner)))
}

/// The session's manifest, if it has one that can be read.
pub(crate) fn manifest(session: &Session) -> Option<&Manifest> {
    session.manifest().ok().flatten()
}

/// The manifest's targets, by the host name that a session gives their files.
pub(crate) fn targets(session: &Session) -> HashMap<&str, &TargetResult> {
    let targets = manifest(session).into_iter().flat_map(|manifest| &manifest.targets);
    targets.map(|target| (host_of(target), target)).collect()
}

pub(crate) fn host_of(target: &TargetResult) -> &str {
    let stem =
        target.artifacts.in_session().and_then(|trace| trace.file()?.strip_suffix(trace.format.suffix()));
    stem.unwrap_or(&target.name)
}

pub(crate) fn in_rank_order(session: &Session) -> Vec<usize> {
    let targets = targets(session);
    let mut files: Vec<_> = (0..session.traces().len()).collect();
    files.sort_by_cached_key(|file| {
        let host = session.traces()[*file].host.as_str();
        (targets.get(host).map(|target| target.rank), natural_order(host))
    });
    files
}

/// Files that are no traces that we can open, and traces that the manifest lists and the folder lacks.
pub(crate) fn unopened(session: &Session) -> Vec<Unreadable> {
    let unread = session.unread().iter().cloned();
    let unread =
        unread.map(|unread| Unreadable { host: unread.host, error: unread.cause, file: unread.file });
    let named: HashSet<_> = session.unread().iter().map(|unread| unread.host.as_str()).collect();
    let captured = manifest(session).into_iter().flat_map(|manifest| manifest.captured());
    let gone = captured.filter_map(|target| {
        let (host, file) = (host_of(target), target.artifacts.file()?);
        let is_there = session.traces().binary_search_by_key(&host, |trace| &trace.host).is_ok();
        let error = "the manifest lists it, but it is not there; fetch or copy the session again";
        (!is_there && !named.contains(host)).then(|| Unreadable {
            host: host.into(),
            error: error.into(),
            file: file.into(),
        })
    });
    unread.chain(gone).collect()
}

/// Runs `read` on each of these files, several at a time, and keeps their order.
pub(crate) async fn read_each<T: Send + 'static>(
    session: &Arc<Session>,
    files: Vec<usize>,
    read: impl Fn(usize, &mut Trace, &Contents) -> Result<T, TraceError> + Clone + Send + 'static,
) -> Vec<(usize, Result<T, TraceError>)> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let at_once = if session.path().contains("://") { cores.max(BUCKET_READERS) } else { cores };
    let targets = targets(session);
    let start = |(order, file): (usize, usize)| {
        let shifted_ns = shifted_ns(&session.traces()[file], &targets);
        let (session, read) = (session.clone(), read.clone());
        async move {
            let task = tokio::task::spawn_blocking(move || {
                let (mut trace, mut contents) = session.traces()[file].open()?;
                contents.times.shifted_ns = shifted_ns;
                read(file, &mut trace, &contents)
            });
            let result = task.await.unwrap_or_else(|failure| Err(io::Error::other(failure).into()));
            (order, (file, result))
        }
    };
    let mut results: Vec<_> =
        stream::iter(files.into_iter().enumerate()).map(start).buffer_unordered(at_once).collect().await;
    results.sort_by_key(|(order, _)| *order);
    results.into_iter().map(|(_, result)| result).collect()
}

type Sorted<T> = (Vec<(usize, T)>, Vec<Unreadable>);

/// Separates what was read from what was not. It is an error only if nothing was.
pub(crate) fn split_unreadable<T>(
    session: &Session,
    results: Vec<(usize, Result<T, TraceError>)>,
) -> Result<Sorted<T>, Error> {
    let (mut read, mut unreadable) = (Vec::new(), Vec::new());
    for (file, result) in results {
        match result {
            Ok(value) => read.push((file, value)),
            Err(error) => unreadable.push(Unreadable::new(&session.traces()[file], &error)),
        }
    }
    if read.is_empty() {
        return Err(Error::NothingReadable { session: session.path().into(), files: unreadable });
    }
    Ok((read, unreadable))
}

/// What a trace says of when it began.
pub(crate) struct Clock {
    pub file: usize,
    pub start_time_ns: Option<i64>,
    pub first_line_ns: i64,
}

impl Clock {
    fn is_absolute(&self) -> bool {
        self.first_line_ns > UNIX_TIME_NS
    }

    /// Where the trace begins, in its own times.
    pub fn zero_ns(&self) -> i64 {
        if self.is_absolute() { self.first_line_ns } else { self.first_line_ns.min(0) }
    }
}

/// What the capture has added to the times in this file.
fn shifted_ns(trace: &TraceFile, targets: &HashMap<&str, &TargetResult>) -> i64 {
    let target = targets.get(trace.host.as_str()).filter(|_| trace.format == Format::XSpace);
    target.and_then(|target| target.shift_ns).unwrap_or(0)
}

/// What to add to each trace's times to put them all on one clock.
///
/// A capture has shifted its XSpaces already, but for one that began before the window. Another
/// tool's traces each count from their own start, which only the host's wall clock can place.
pub(crate) fn shifts(session: &Session, clocks: &[Clock]) -> Vec<i64> {
    if !matches!(session.manifest(), Ok(None)) {
        let targets = targets(session);
        let shift = |clock: &Clock| {
            let trace = &session.traces()[clock.file];
            let delay_us = targets.get(trace.host.as_str())?.start_delay_us;
            delay_us.filter(|_| shifted_ns(trace, &targets) == 0)?.checked_mul(1000)
        };
        return clocks.iter().map(|clock| shift(clock).unwrap_or(0)).collect();
    }
    let start = |clock: &Clock| clock.start_time_ns.or(clock.is_absolute().then_some(clock.first_line_ns));
    let origin = clocks.iter().filter_map(start).min().unwrap_or(0);
    let zero = |clock: &Clock| if clock.is_absolute() { 0 } else { clock.start_time_ns.unwrap_or(origin) };
    clocks.iter().map(|clock| zero(clock).saturating_sub(origin)).collect()
}
