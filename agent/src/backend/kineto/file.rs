//! Copies Kineto's JSON to the spool, on the coordinator's clock and with the hook's samples.
//!
//! HTA and Perfetto read each event's `ts` and ignore the file's base time, so every `ts` is corrected.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use sliceprof_core::{Outcome, RefInstant};

use crate::backend::{NO_EVENTS, Recorded, Result};
use crate::error::TargetError;
use crate::spool::Spool;

const BUFFER: usize = 256 << 10;
const SAMPLE_BYTES: usize = 400;
const BASE: &str = "\"baseTimeNanoseconds\":";
const EVENTS: &str = "\"traceEvents\": [";
const TIME: &str = "\"ts\": ";
const CPU_PERIOD: &str = "sliceprof: CPU";
/// No thread of Linux has this id.
const SAMPLES_TID: u32 = 1 << 23;

/// What the hook leaves beside the trace, last of all. It may do so as its process exits.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Note {
    pub error: Option<String>,
    pub cut_by: Option<String>,
    /// The step within which the trace ends. Its marker is renamed, so that no reader takes it for a short step.
    unfinished: Option<i64>,
    pid: u32,
    samples: Vec<Sample>,
}

/// An event of the hook's own, on its host's wall clock.
#[derive(Deserialize)]
struct Sample {
    name: String,
    start_ns: i64,
    end_ns: i64,
    args: Map<String, Value>,
}

/// Blocks. `offset_ns` is the host's clock minus the coordinator's. Also gives warnings.
pub fn spool_trace(
    path: &Path,
    note: &Note,
    offset_ns: i64,
    spool: &Spool,
) -> Result<(Recorded, Vec<String>)> {
    let damaged = |cause: &dyn std::fmt::Display| {
        TargetError::failed(format!(
            "PyTorch left no whole trace in the job's TMPDIR: {cause}; check that disk's room"
        ))
    };
    let file = File::open(path).map_err(|cause| damaged(&cause))?;
    let bytes = file.metadata().map_err(|cause| damaged(&cause))?.len();
    let draft = spool.draft(bytes + (note.samples.len() * SAMPLE_BYTES) as u64)?;
    let mut out = BufWriter::with_capacity(BUFFER, draft.file.as_file());
    let copied = copy(BufReader::with_capacity(BUFFER, file), &mut out, note, offset_ns);
    copied.and_then(|()| out.flush()).map_err(|cause| spool.unwritable(&cause))?;
    drop(out);

    let copy = File::open(draft.file.path()).map_err(|cause| spool.unwritable(&cause))?;
    let info = sliceprof_trace::json::scan(copy).map_err(|cause| damaged(&cause))?;
    match info.start.filter(|_| info.events > 0) {
        Some(start) => Ok((Recorded::Corrected { draft, start: RefInstant(start.0) }, info.notes)),
        None => Err(TargetError::new(Outcome::Empty, NO_EVENTS)),
    }
}

/// Kineto writes its base time before its events, and never more than one `ts` on a line.
fn copy(trace: impl BufRead, out: &mut impl Write, note: &Note, offset_ns: i64) -> io::Result<()> {
    let (mut base_ns, mut has_samples) = (0, false);
    let unfinished =
        note.unfinished.map(|step| (format!("\"ProfilerStep#{step}\""), format!("\"Part of step {step}\"")));
    for line in trace.split(b'\n') {
        let line = line?;
        // HTA refuses a file with a name that is not UTF-8.
        let mut line = String::from_utf8_lossy(&line);
        if let Some((marker, name)) = unfinished.as_ref().filter(|(marker, _)| line.contains(marker)) {
            line = line.replace(marker, name).into();
        }
        if has_samples {
            match split_time(&line).filter(|_| offset_ns != 0) {
                Some((before, ns, after)) => {
                    writeln!(out, "{before}{TIME}{}{after}", microseconds(ns.saturating_sub(offset_ns)))?;
                }
                None => writeln!(out, "{line}")?,
            }
            continue;
        }
        if let Some((_, rest)) = line.split_once(BASE) {
            base_ns = rest.split(',').next().and_then(|number| number.trim().parse().ok()).unwrap_or(0);
        }
        let Some((before, after)) = line.split_once(EVENTS) else {
            writeln!(out, "{line}")?;
            continue;
        };
        writeln!(out, "{before}{EVENTS}")?;
        write_samples(out, note, offset_ns.saturating_add(base_ns))?;
        writeln!(out, "{after}")?;
        has_samples = true;
    }
    Ok(())
}

fn write_samples(out: &mut impl Write, Note { pid, samples, .. }: &Note, zero_ns: i64) -> io::Result<()> {
    let mut named = HashSet::new();
    for Sample { name, start_ns, end_ns, args } in samples {
        // Events on one thread must nest, and these do not keep step with the others.
        let tid = SAMPLES_TID + u32::from(name == CPU_PERIOD);
        let (ts, dur) =
            (microseconds(start_ns.saturating_sub(zero_ns)), microseconds(end_ns.saturating_sub(*start_ns)));
        let (name, args, place) =
            (json!(name), json!(args), format!(r#""pid": {pid}, "tid": {tid}, "ts": {ts}"#));
        if named.insert(tid) {
            writeln!(
                out,
                r#"  {{"ph": "M", "name": "thread_name", {place}, "args": {{"name": "sliceprof"}}}},"#
            )?;
        }
        writeln!(
            out,
            r#"  {{"ph": "X", "cat": "user_annotation", "name": {name}, {place}, "dur": {dur}, "args": {args}}},"#
        )?;
    }
    Ok(())
}

/// What precedes a line's `ts`, its value in nanoseconds, and what follows. A float would lose digits.
fn split_time(line: &str) -> Option<(&str, i64, &str)> {
    let (before, rest) = line.split_once(TIME)?;
    let (number, after) =
        rest.split_at(rest.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(rest.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let ns: i64 = format!("{whole}{fraction:0<3.3}").parse().ok()?;
    // CUPTI gives zero to a kernel that it failed to time.
    (ns > 0).then_some((before, ns, after))
}

fn microseconds(ns: i64) -> String {
    let (sign, ns) = (if ns < 0 { "-" } else { "" }, ns.unsigned_abs());
    format!("{sign}{}.{:03}", ns / 1000, ns % 1000)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRACE: &[u8] = b"{\n \"baseTimeNanoseconds\": 1000000000,\n \"traceEvents\": [\n\
        {\"name\": \"a \\\"ts\\\": 5 \xff\",\n \"ts\": 99381708141.904, \"dur\": 2.5},\n\
        {\"ts\": 0, \"dur\": 1},\n {\"ts\": 7\n}\n ]}";

    #[test]
    fn every_time_is_corrected_and_the_samples_share_the_base() {
        let (name, args) = ("sliceprof: f (\"a\".py:1)".into(), Map::new());
        let sample = Sample { name, start_ns: 1_000_020_000, end_ns: 1_000_023_500, args };
        let mut out = Vec::new();
        copy(TRACE, &mut out, &Note { samples: vec![sample], ..Note::default() }, 8_005).unwrap();

        let trace: Value = serde_json::from_slice(&out).unwrap();
        let events = trace["traceEvents"].as_array().unwrap();
        let times = Vec::from_iter(events.iter().map(|event| event["ts"].as_f64().unwrap()));
        assert_eq!(times, [11.995, 11.995, 99381708133.899, 0.0, -1.005]);
        assert_eq!(
            (&events[1]["name"], &events[1]["dur"]),
            (&json!("sliceprof: f (\"a\".py:1)"), &json!(3.5))
        );
        assert_eq!(events[2]["name"], "a \"ts\": 5 \u{fffd}");
    }
}
