//! Decides which folder a path means: itself, or the newest session in or under it.

use std::cmp::Reverse;
use std::collections::VecDeque;

use super::files::first_few;
use super::folder::{Folder, split_name, stamp};
use super::path::{EntryKind, StorePath};
use crate::Error;

/// The search under a parent of logdirs lists at most this many folders.
const MAX_DISK_LISTINGS: usize = 20_000;
const MAX_BUCKET_LISTINGS: usize = 300;

/// Which sessions of a logdir count.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Wanted {
    Any,
    /// One of stacks is found only where there is no other.
    Traces,
}

pub(super) async fn folder(
    path: StorePath,
    wanted: Wanted,
    notes: &mut Vec<String>,
) -> Result<Folder, Error> {
    if !path.is_bucket() || split_name(&path.name()).is_some() {
        let entry = path.entry().await?;
        if !matches!(entry.kind, EntryKind::Folder { .. }) {
            let file = Folder::of(path, vec![entry]).await;
            return if file.is_session() { Ok(file) } else { Err(Error::NotATrace(file.path.to_string())) };
        }
    }
    let entries = path.list().await?;
    if entries.is_empty() && path.is_bucket() {
        return Err(Error::NotFound(path.to_string()));
    }
    let here = Folder::of(path.clone(), entries).await;
    if here.is_session() {
        return Ok(here);
    }
    let own = if path.name() == "profile" { path.clone() } else { path.join("plugins").join("profile") };
    if let Some(newest) = newest(own.subfolders().await?, wanted, notes).await? {
        return Ok(newest);
    }

    let (logdirs, is_complete) = search(&path).await;
    let mut sessions = if logdirs.is_empty() { here.subfolders } else { Vec::new() };
    for logdir in &logdirs {
        sessions.extend(logdir.subfolders().await?);
    }
    let Some(newest) = newest(sessions, wanted, notes).await? else {
        return Err(if is_complete {
            Error::NoSession(path.to_string())
        } else {
            Error::TooWide(path.to_string())
        });
    };
    notes.push(format!("Found {} under {path}.", newest.path));
    let others = logdirs.iter().filter(|logdir| Some(*logdir) != newest.path.parent().as_ref());
    let others = first_few(others.filter_map(|logdir| Some(logdir.parent()?.parent()?.to_string())));
    if !others.is_empty() {
        notes.push(format!(
            "Other logdirs were not read: {others}. If they hold hosts of this capture, name them all."
        ));
    }
    if !is_complete {
        notes
            .push(format!("{path} has too many folders to search, so a newer session may have been missed."));
    }
    Ok(newest)
}

/// Every `plugins/profile` under `root`, as XProf finds them, and whether the search got to the end.
async fn search(root: &StorePath) -> (Vec<StorePath>, bool) {
    let limit = if root.is_bucket() { MAX_BUCKET_LISTINGS } else { MAX_DISK_LISTINGS };
    let (mut found, mut queue) = (Vec::new(), VecDeque::from([root.clone()]));
    for _ in 0..limit {
        let Some(folder) = queue.pop_front() else { break };
        // A folder that may not be listed, such as lost+found, hides no logdir that could be read.
        for entry in folder.list().await.unwrap_or_default() {
            let EntryKind::Folder { is_link } = entry.kind else { continue };
            match entry.path.name().as_str() {
                "profile" if folder.name() == "plugins" => found.push(entry.path),
                "plugins" if folder.name() != "plugins" => queue.push_front(entry.path),
                _ if !is_link && queue.len() < limit => queue.push_back(entry.path),
                _ => {}
            }
        }
    }
    (found, queue.is_empty())
}

/// Names outlive copying, which file times do not. Times decide within a second, and among other names.
async fn newest(
    mut paths: Vec<StorePath>,
    wanted: Wanted,
    notes: &mut Vec<String>,
) -> Result<Option<Folder>, Error> {
    let all_stamped = paths.iter().all(|path| stamp(path).is_some());
    let rank = |path: &StorePath| stamp(path).filter(|_| all_stamped);
    paths.sort_by_cached_key(|path| Reverse(rank(path)));

    let (mut newest, mut stacks, mut empty) = (None::<Folder>, None, Vec::new());
    for path in &paths {
        if newest.as_ref().is_some_and(|best| rank(&best.path) > rank(path)) {
            break;
        }
        let folder = Folder::list(path.clone()).await?;
        if !folder.is_session() {
            empty.push(path);
        } else if wanted == Wanted::Traces && folder.is_stacks() {
            empty.push(path);
            stacks.get_or_insert(folder);
        } else if newest.as_ref().is_none_or(|best| folder.modified > best.modified) {
            newest = Some(folder);
        }
    }
    let Some(newest) = newest else { return Ok(stacks) };
    if paths.len() - empty.len() > 1 {
        let (name, count) = (newest.path.name(), paths.len() - empty.len());
        notes.push(format!("{name} is the newest of {count} session folders."));
    }
    let is_newer = |path: &&StorePath| stamp(&newest.path).is_some_and(|read| stamp(path) > Some(read));
    let newer = first_few(empty.into_iter().filter(is_newer).map(StorePath::name));
    if !newer.is_empty() {
        notes.push(format!("Newer folders hold no trace: {newer}."));
    }
    Ok(Some(newest))
}
