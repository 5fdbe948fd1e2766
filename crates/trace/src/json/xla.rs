//! The `.trace.json.gz` that JAX writes beside an XSpace. This puts back what that conversion moved or dropped.

use std::collections::{BTreeMap, HashMap};

use super::args::Args;
use super::event::{Event, add_stat};
use super::tokens::text;
use crate::events::{Contents, EncodedStats, Store, Trace, Value};
use crate::{Error, names};

/// XLA writes no more, and drops the later ones.
const MOST_EVENTS: u64 = 1_000_000;
const MAX_RUNS: usize = 1 << 17;
/// What every event of a TPU's op repeats.
const OF_OP: [&str; 7] =
    ["hlo_category", "tf_op", "source", "model_flops", "flops", "bytes_accessed", "program_id"];
/// What the summary reads of any other event.
const NEEDED: [&str; 11] = [
    "device_offset_ps",
    "device_duration_ps",
    "hlo_op",
    "hlo_module",
    "program_id",
    "run_id",
    "device_ordinal",
    "step_num",
    "group_id",
    "name",
    "_r",
];

pub(super) struct Xla {
    args: Args,
    store: Store,
    /// By pid.
    planes: HashMap<i64, usize>,
    /// By plane and start: the end and the program of each run. They come before their ops, which name no program.
    runs: BTreeMap<(usize, i64), (i64, u64)>,
    stats: EncodedStats,
    has_planes: bool,
    events: u64,
}

impl Xla {
    pub fn new(args: Args) -> Self {
        let (store, planes, runs) = Default::default();
        Self { args, store, planes, runs, stats: EncodedStats::of_event(), has_planes: false, events: 0 }
    }

    pub fn has_planes(&self) -> bool {
        self.has_planes
    }

    pub fn metadata(&mut self, event: &Event) -> Result<(), Error> {
        let Some(name) = event.arg("name") else { return Ok(()) };
        if event.name == "thread_name" {
            let plane = self.plane(event)?;
            self.store.name_line(plane, event.tid(), &name)?;
        // Some releases put the host's name before the plane's.
        } else if let Some(at) = name.find("/device:").or_else(|| name.find("/host:"))
            && event.name == "process_name"
        {
            let plane = self.plane(event)?;
            self.store.name_plane(plane, &name[at..]);
            self.has_planes = true;
        }
        Ok(())
    }

    pub fn span(&mut self, event: &Event) -> Result<(), Error> {
        let Some(times @ [start_ns, duration_ps]) = event.times() else { return Ok(()) };
        let (plane, mut args) = (self.plane(event)?, BTreeMap::from_iter(event.args()));
        self.events += 1;
        if let Some((_, program)) = names::module(&event.name).filter(|_| self.runs.len() < MAX_RUNS) {
            self.runs.insert((plane, start_ns), (start_ns.saturating_add(duration_ps / 1000), program));
        }
        let long_name = args.remove("long_name").map(text);
        let is_op = args.contains_key("hlo_category");
        let run = self.runs.range((plane, i64::MIN)..=(plane, start_ns)).next_back();
        let program = run.filter(|(_, (end_ns, _))| is_op && start_ns <= *end_ns).map(|(_, (_, id))| *id);

        let key = format!("{} {}", program.unwrap_or(0), event.name);
        let kind = match self.store.kind(plane, &key) {
            Some(kind) => kind,
            None => {
                let mut shared = EncodedStats::of_kind();
                for (name, value) in args.iter().filter(|(name, _)| is_op && OF_OP.contains(*name)) {
                    add_stat(&mut self.store, plane, (name, value), &mut shared)?;
                }
                if let Some(program) = program.filter(|_| !args.contains_key("program_id")) {
                    shared.push(self.store.stat(plane, "program_id")?, Value::Unsigned(program));
                }
                let names = match &long_name {
                    Some(instruction) if is_op => [&**instruction, &*event.name],
                    _ => [&*event.name, ""],
                };
                self.store.add_kind(plane, &key, names, &shared)?
            }
        };
        // What makes an event a step marker is internal, and not written.
        if args.contains_key("step_num") && !args.contains_key("_r") {
            self.stats.push(self.store.stat(plane, "_r")?, Value::Signed(1));
        }
        let keeps_all = self.args == Args::All || names::from_hook(&event.name).is_some();
        for (name, value) in args {
            if !(is_op && OF_OP.contains(&name)) && (keeps_all || NEEDED.contains(&name)) {
                add_stat(&mut self.store, plane, (name, value), &mut self.stats)?;
            }
        }
        self.store.push((plane, event.tid()), kind, times, &mut self.stats)
    }

    fn plane(&mut self, event: &Event) -> Result<usize, Error> {
        if let Some(plane) = self.planes.get(&event.pid()) {
            return Ok(*plane);
        }
        let plane = self.store.add_plane()?;
        self.planes.insert(event.pid(), plane);
        Ok(plane)
    }

    pub fn finish(self) -> Result<(Trace<'static>, Contents), Error> {
        let (trace, planes) = Trace::of_store(self.store, 0)?;
        let warning =
            "JAX writes at most a million events as JSON, so later ones may be missing; give the .xplane.pb";
        let warnings = Vec::from_iter((self.events >= MOST_EVENTS).then(|| warning.into()));
        Ok((trace, Contents { planes, warnings, ..Contents::default() }))
    }
}
