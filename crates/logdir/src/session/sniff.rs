//! Tells by its first bytes whether a file is a JSON trace or a Flight Recorder dump.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;

use sliceprof_core::artifact::Format;
use sliceprof_trace::{flight, json};

use super::path::{Entry, EntryKind, StorePath};
use super::reader;
use crate::manifest::manifest_revision;

const BEGINNING_BYTES: u64 = 4096;
/// Files whose names differ only in their digits are a series, and of one format. So many of each are tried.
const MAX_TRIED: usize = 4;
const MAX_SERIES: usize = 1024;

/// The name without its extensions, and those.
pub(super) fn split_name(name: &str) -> (&str, &str) {
    let unpacked = name.strip_suffix(".gz").unwrap_or(name);
    let stem = [".json", ".pkl", ".pickle", Format::FlightRecorder.suffix()]
        .iter()
        .find_map(|it| unpacked.strip_suffix(it));
    name.split_at(stem.unwrap_or(unpacked).len())
}

/// By name. A damaged file takes the format of its series, so that it is named as unread and not passed over.
pub(super) async fn formats(entries: &[&Entry]) -> HashMap<String, Format> {
    let mut series = BTreeMap::<String, Vec<(StorePath, Option<u64>)>>::new();
    for Entry { path, kind } in entries.iter().filter(|entry| !matches!(entry.kind, EntryKind::Folder { .. }))
    {
        let name = path.name();
        let (stem, extensions) = split_name(&name);
        // A dump's name ends in its rank.
        if (extensions.contains(".json") || stem.ends_with(|c: char| c.is_ascii_digit()))
            && manifest_revision(&name).is_none()
        {
            let bytes = if let EntryKind::File { bytes, .. } = kind { Some(*bytes) } else { None };
            let pattern = name.replace(|c: char| c.is_ascii_digit(), "");
            series.entry(pattern).or_default().push((path.clone(), bytes));
        }
    }
    if series.is_empty() {
        return HashMap::new();
    }
    let sniff = move || {
        let mut formats = HashMap::new();
        for files in series.values().take(MAX_SERIES) {
            let readable =
                files.iter().filter_map(|(path, bytes)| Some((path, bytes.filter(|bytes| *bytes > 0)?)));
            if let Some(format) = readable.take(MAX_TRIED).find_map(|(path, bytes)| format(path, bytes)) {
                formats.extend(files.iter().map(|(path, _)| (path.name(), format)));
            }
        }
        formats
    };
    tokio::task::spawn_blocking(sniff).await.unwrap_or_default()
}

/// For a file on disk whose name does not say.
pub fn holds_trace(path: &std::path::Path) -> bool {
    let file = path.metadata().ok().filter(|metadata| metadata.is_file());
    file.is_some_and(|file| format(&StorePath::Disk(path.into()), file.len()).is_some())
}

fn format(path: &StorePath, bytes: u64) -> Option<Format> {
    let mut beginning = Vec::new();
    // What was read of a file that is cut short still tells its format.
    _ = reader::stream(path, bytes).ok()?.take(BEGINNING_BYTES).read_to_end(&mut beginning);
    match json::is_trace(&beginning) {
        true => Some(Format::TraceJson),
        false => flight::is_dump(&beginning).then_some(Format::FlightRecorder),
    }
}
