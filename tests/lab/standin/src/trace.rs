//! The trace that a stand-in returns: a few steps, and as much filler as was asked for.
//!
//! Events are encoded once for the process: thousands of stand-ins share its cores with what is being measured.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use bytes::Bytes;
use parking_lot::Mutex;
use sliceprof_trace::wire;
use sliceprof_trace::xspace::build;

/// A field number that no XSpace has yet.
const FUTURE_FIELD: u64 = 99;
const FILLER_EVENTS: u64 = 8000;
const MAX_STEPS: u64 = 2000;

#[derive(Clone, clap::Args)]
pub struct Shape {
    /// Pad the trace to about this size, with events as small as real ones
    #[arg(long, default_value_t = 0)]
    bytes: u64,
    /// The time of a step. Steps are numbered from the Unix epoch, so all stand-ins agree on them
    #[arg(long, default_value_t = 20)]
    step_ms: u64,
    /// Add a device plane whose events cover this share of the window
    #[arg(long)]
    device_coverage: Option<f64>,
    /// Add a device plane that runs this many different ops in each step
    #[arg(long, default_value_t = 0)]
    ops: u64,
    /// Say that events were dropped
    #[arg(long)]
    dropped: bool,
}

impl Shape {
    /// The XSpace in pieces, so that a large one costs no memory.
    pub fn xspace(&self, start_ns: u64, stop_ns: u64) -> Vec<Bytes> {
        let step_ns = self.step_ms * 1_000_000;
        let whole_steps = (start_ns.div_ceil(step_ns)..stop_ns / step_ns).take(MAX_STEPS as usize);
        let step = |number: u64| {
            build::event(1, (number * step_ns - start_ns) * 1000, step_ns * 999, &[(1, 1), (2, number)])
        };
        let events: Vec<_> = whole_steps.flat_map(step).chain(build::event(2, 0, 1000, &[])).collect();
        let mut pieces = vec![
            build::plane(
                "/host:CPU",
                &build::line("python", 0, &events),
                &["train", "work"],
                &["_r", "step_num"],
            )
            .into(),
        ];

        if let Some(share) = self.device_coverage {
            let busy_ps = ((stop_ns - start_ns) as f64 * share * 1000.0) as u64;
            let line = build::line("XLA Ops", 0, &build::event(1, 0, busy_ps, &[]));
            pieces.push(build::plane("/device:TPU:0", &line, &["fusion"], &[]).into());
        }
        if self.ops > 0 {
            pieces.push(self.ops_plane(start_ns, stop_ns).into());
        }
        pieces.extend(filler(self.bytes));
        if self.dropped {
            pieces.push(wire::delimited(3, b"1000 events dropped").into());
        }
        pieces.push(wire::delimited(FUTURE_FIELD, b"a field from a newer framework").into());
        pieces.push(bare(start_ns, stop_ns));
        pieces
    }

    fn ops_plane(&self, start_ns: u64, stop_ns: u64) -> Vec<u8> {
        static EVENTS_BY_STEP_COUNT: Mutex<BTreeMap<u64, Bytes>> = Mutex::new(BTreeMap::new());
        let (step_ns, op_ps) = (self.step_ms * 1_000_000, self.step_ms * 1_000_000_000 / self.ops);
        let first = start_ns.div_ceil(step_ns);
        let count = (stop_ns / step_ns).saturating_sub(first).min(MAX_STEPS);
        let ops = |step: u64| {
            let begins_ps = step * step_ns * 1000;
            (0..self.ops).flat_map(move |op| build::event(op + 1, begins_ps + op * op_ps, op_ps, &[]))
        };
        let events = || (0..count).flat_map(ops).collect();
        let events = EVENTS_BY_STEP_COUNT.lock().entry(count).or_insert_with(events).clone();
        let name = |op: u64| {
            format!("{}.{op}", if op.is_multiple_of(8) { "all-reduce" } else { "convolution_add_fusion" })
        };
        let names = Vec::from_iter((0..self.ops).map(name));
        let line = build::line("XLA Ops", first * step_ns - start_ns, &events);
        build::plane("/device:TPU:0", &line, &Vec::from_iter(names.iter().map(String::as_str)), &[])
    }
}

/// What a session with no events still holds.
pub fn bare(start_ns: u64, stop_ns: u64) -> Bytes {
    [build::task_environment(start_ns, stop_ns), build::hostname("stand-in")].concat().into()
}

/// One plane of many identical lines.
pub fn filler(bytes: u64) -> Vec<Bytes> {
    if bytes == 0 {
        return Vec::new();
    }
    static LINE: OnceLock<Bytes> = OnceLock::new();
    let event =
        |n: u64| build::event(1 + n % 2, 1_000_000_000 + n * 4_000_000, 3_000_000, &[(1, n), (2, 1 << 40)]);
    let line = || build::line("worker", 1000, &Vec::from_iter((0..FILLER_EVENTS).flat_map(event))).into();
    let line = LINE.get_or_init(line).clone();
    let lines = bytes.div_ceil(line.len() as u64);
    let plane = build::plane("/host:filler", &[], &["dispatch", "transfer"], &["index", "address"]);
    // The plane is short, so its header is one byte of tag and one of length.
    let names = Bytes::copy_from_slice(&plane[2..]);
    let header = wire::header(1, names.len() as u64 + lines * line.len() as u64);
    [header.into(), names].into_iter().chain(std::iter::repeat_n(line, lines as usize)).collect()
}
