//! Puts together the folders of one capture, and keeps different captures apart.
//!
//! JAX names a session after the second at which each host saves its trace, so one capture often
//! lands in several folders. Only the traces' own start and stop times can prove that.

use std::collections::HashSet;

use jiff::SignedDuration;
use sliceprof_core::Manifest;
use sliceprof_core::artifact::Format;

use super::files::{TraceFile, Unread, first_few};
use super::folder::{Folder, stamp};
use crate::Error;

const MAX_STAMP_GAP: SignedDuration = SignedDuration::from_secs(120);
/// How many traces of a folder are tried for its times.
const MAX_TRIED: usize = 3;

/// When a trace was recorded, in Unix nanoseconds.
#[derive(Clone, Copy, PartialEq)]
struct Interval {
    start: i64,
    stop: i64,
}

impl Interval {
    /// Negative for a gap.
    fn overlap(self, other: Self) -> i64 {
        self.stop.min(other.stop).saturating_sub(self.start.max(other.start))
    }

    /// Captures taken back to back can touch, because hosts start late and their clocks differ.
    fn is_same_capture(self, other: Self) -> bool {
        self.overlap(other) >= self.overlap(self).min(other.overlap(other)) / 2
    }
}

/// Refuses named folders that are different captures, and gives the manifest of the rest, if any.
pub(super) async fn check_named(folders: &mut [Folder]) -> Result<Result<Option<Manifest>, Error>, Error> {
    let Some(first) = folders.iter().find(|folder| folder.has_manifest()).or(folders.first()) else {
        return Err(Error::NoSession("an empty list of paths".into()));
    };
    let manifest = first.manifest().await;
    if folders.len() == 1 {
        return Ok(manifest);
    }
    let ours = manifest.as_ref().ok().and_then(Option::as_ref);
    let listed: HashSet<_> =
        ours.iter().flat_map(|manifest| &manifest.targets).map(|target| &target.name).collect();
    let (recorded, mut hosts, mut repeats) =
        (window(first).await, first.hosts().collect::<HashSet<_>>(), false);
    for folder in folders.iter().filter(|folder| folder.path != first.path) {
        let refuse = |cause: String| {
            Err(Error::DifferentCaptures {
                first: first.path.to_string(),
                second: folder.path.to_string(),
                cause,
            })
        };
        let both = recorded.zip(window(folder).await);
        if let Some(gap @ ..0) = both.map(|(a, b)| a.overlap(b)) {
            return refuse(format!("they were recorded {:.1} s apart", gap.unsigned_abs() as f64 / 1e9));
        }
        if let (Some(ours), Ok(Some(theirs))) = (ours, folder.manifest().await)
            && ours.id != theirs.id
        {
            return refuse("each has its own manifest".into());
        }
        for host in folder.hosts() {
            if ours.is_some() && !listed.contains(host) {
                return refuse(format!("the first one's manifest does not list {host}"));
            }
            // Processes of one machine share its name, but never start in the same nanosecond.
            if !hosts.insert(host) {
                if ours.is_some() || both.is_none_or(|(a, b)| a == b) {
                    return refuse(format!("both hold {host}"));
                }
                repeats = true;
            }
        }
    }
    if repeats {
        name_hosts_by_folder(folders);
    }
    Ok(manifest)
}

/// Puts before each host's name the shortest part of its path that tells the folders apart.
fn name_hosts_by_folder(folders: &mut [Folder]) {
    let paths: Vec<_> = folders.iter().map(|folder| folder.path.to_string()).collect();
    let parts: Vec<Vec<_>> = paths.iter().map(|path| path.split('/').collect()).collect();
    let distinct = |at: &usize| parts.iter().filter_map(|parts| parts.get(*at)).collect::<HashSet<_>>().len();
    let at = (0..parts[0].len()).find(|at| distinct(at) == parts.len());
    let shared = (0..parts[0].len()).take_while(|at| distinct(at) == 1).count();
    for (folder, parts) in folders.iter_mut().zip(&parts) {
        let label = at.map_or_else(|| parts[shared.min(parts.len())..].join("/"), |at| parts[at].into());
        let traces = folder.traces.iter_mut().map(|trace| &mut trace.host);
        for host in traces.chain(folder.unread.iter_mut().map(|file| &mut file.host)) {
            *host = format!("{label}/{host}");
        }
    }
}

/// Adds the folders beside the first that hold other hosts of its capture, and names those that might.
pub(super) async fn add_siblings(folders: &mut Vec<Folder>, notes: &mut Vec<String>) {
    let siblings = siblings(folders, notes).await;
    if siblings.is_empty() {
        return;
    }
    let mut recorded = None;
    for folder in folders.iter() {
        if recorded.is_none() {
            recorded = window(folder).await;
        }
    }
    let mut hosts: HashSet<_> = folders.iter().flat_map(Folder::hosts).cloned().collect();
    let (mut joined, mut repeated, mut apart, mut unknown) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for sibling in siblings {
        let name = sibling.path.name();
        let is_disjoint = sibling.hosts().all(|host| !hosts.contains(host));
        match (recorded.zip(window(&sibling).await).map(|(a, b)| a.is_same_capture(b)), is_disjoint) {
            (Some(true), true) => {
                hosts.extend(sibling.hosts().cloned());
                joined.push(name);
                folders.push(sibling);
            }
            (Some(true), false) => repeated.push(name),
            (Some(false), true) => apart.push(sibling),
            (None, true) => unknown.push(sibling),
            (_, false) => {}
        }
    }
    for sibling in unknown {
        let name = sibling.path.name();
        let cause =
            "nothing shows whether it is part of this capture; name both folders to read them together";
        let traces = sibling.traces.into_iter().map(|trace| Unread {
            file: trace.file(),
            host: trace.host,
            cause: cause.into(),
        });
        let files = traces.chain(sibling.unread).filter(|file| hosts.insert(file.host.clone()));
        folders[0].unread.extend(files.map(|file| Unread { file: format!("{name}/{}", file.file), ..file }));
    }
    apart.retain(|sibling| sibling.hosts().any(|host| !hosts.contains(host)));
    let apart = apart.iter().map(|sibling| sibling.path.name()).collect();
    for (names, before, after) in [
        (joined, "Read together with", "where other hosts saved the same capture"),
        (
            repeated,
            "Did not read",
            "recorded at the same time under the same host names; name the folders to read them together",
        ),
        (apart, "Did not read", "where other hosts saved a capture of another time"),
    ] {
        if !names.is_empty() {
            notes.push(format!("{before} {}, {after}.", first_few(names)));
        }
    }
}

/// Other tools' sessions beside these folders, named within two minutes of one, nearest first.
async fn siblings(folders: &[Folder], notes: &mut Vec<String>) -> Vec<Folder> {
    let (mut near, mut parents) = (Vec::new(), Vec::new());
    for folder in folders {
        let Some((time, parent)) = stamp(&folder.path).zip(folder.path.parent()) else { continue };
        if parents.contains(&parent) {
            continue;
        }
        let paths = parent.subfolders().await.unwrap_or_else(|error| {
            notes.push(format!("Other folders of this capture were not looked for: {error}."));
            Vec::new()
        });
        let gaps =
            paths.into_iter().filter_map(|path| Some((stamp(&path)?.duration_since(time).abs(), path)));
        near.extend(
            gaps.filter(|(gap, path)| *gap <= MAX_STAMP_GAP && folders.iter().all(|f| f.path != *path)),
        );
        parents.push(parent);
    }
    near.sort_by_key(|(gap, _)| *gap);
    let mut siblings = Vec::new();
    for (_, path) in near {
        match Folder::list(path).await {
            Ok(folder) if folder.is_session() && !folder.is_stacks() && !folder.has_manifest() => {
                siblings.push(folder)
            }
            Ok(_) => {}
            Err(error) => {
                notes.push(format!("A folder that may be part of this capture was not read: {error}."))
            }
        }
    }
    siblings
}

async fn window(folder: &Folder) -> Option<Interval> {
    let traces: Vec<_> = folder.traces.iter().take(MAX_TRIED).cloned().collect();
    tokio::task::spawn_blocking(move || traces.iter().find_map(trace_window)).await.ok()?
}

/// A JSON trace would have to be read whole for its times. The report sorts those into captures.
fn trace_window(trace: &TraceFile) -> Option<Interval> {
    if trace.format != Format::XSpace {
        return None;
    }
    let times = trace.open().ok()?.1.times;
    let (start, stop) = times.start_ns.zip(times.stop_ns)?;
    (start <= stop).then_some(Interval { start, stop })
}
