//! Reads what the host's threads did: markers, launches and fetches, and on a CPU the ops too.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap, HashSet};

use sliceprof_logdir::events::{Error, Event, IdMap, Plane, Trace, Value};

use super::cycles::Cycles;
use super::devices::identity;
use super::runs::RunsById;
use super::{DeviceRuns, MAX_KEPT, Mark, Marks, Survey};
use crate::summary::scan::{MAX_PREFIX, text};
use crate::summary::{Device, names};

/// The `_pt` of the event that enqueues a TPU run.
const TPU_LAUNCH: i64 = 12;

#[derive(Clone, Copy, PartialEq)]
enum Sort {
    /// No event of the kind has had stats yet.
    Unknown,
    Op {
        computes: bool,
    },
    Marker,
    Launch,
    Enqueue,
    Fetch,
    Put,
    Drained,
    /// Most events are of such kinds, and are never decoded.
    Irrelevant,
}

struct Kind {
    name: String,
    sort: Cell<Sort>,
    /// The last op's stats up to its program, and that program.
    program: RefCell<Option<(Vec<u8>, i64)>>,
}

struct Reader<'s> {
    survey: &'s mut Survey,
    device: Device,
    /// The flow ids of the TPU runs.
    flows: HashSet<i64>,
    by_id: RunsById,
    cycles: Cycles,
    modules: HashMap<u64, String>,
    last_run: Option<(u64, Option<i64>)>,
    markers: usize,
    launches: usize,
}

/// The ids that one plane gives to the stats that matter.
struct Ids {
    names: IdMap<String>,
    /// `hlo_op`, `_r`, `_p`
    sort: [Option<i64>; 3],
    /// `program_id`, `run_id`
    run: [Option<i64>; 2],
    /// `hlo_module`, `device_ordinal`
    module: [Option<i64>; 2],
    /// `_r`, `step_num`
    marker: [Option<i64>; 2],
    /// `_pt`, `_p`
    flow: [Option<i64>; 2],
}

pub(super) fn read<'p>(
    trace: &mut Trace,
    planes: impl Iterator<Item = &'p Plane>,
    device: Device,
    survey: &mut Survey,
) -> Result<(), Error> {
    let programs = survey.devices.iter().flat_map(|device| &device.programs);
    let flows = programs.flat_map(|program| &program.runs).filter_map(|run| run.id).collect();
    let (by_id, cycles, modules) = Default::default();
    let mut reader =
        Reader { survey, device, flows, by_id, cycles, modules, last_run: None, markers: 0, launches: 0 };
    for plane in planes {
        reader.plane(trace, plane)?;
    }
    if device == Device::Cpu {
        reader.by_id.horizon_ns.into_iter().for_each(|at_ns| reader.survey.overflow(at_ns));
        let mut programs = reader.by_id.programs(&reader.modules);
        programs.extend(reader.cycles.programs(&reader.modules));
        reader.survey.devices.push(DeviceRuns { programs, ..DeviceRuns::default() });
    }
    Ok(())
}

impl Reader<'_> {
    fn plane(&mut self, trace: &mut Trace, plane: &Plane) -> Result<(), Error> {
        let ids = Ids::new(trace.stat_names(plane)?);
        let kinds = trace.event_metadata(plane, |kind| Kind::new(&kind.name))?;
        let may_have_more = ids.sort.iter().any(Option::is_some);
        let matters = |kind: &Kind| {
            kind.sort.get() != Sort::Irrelevant && (may_have_more || kind.sort.get() != Sort::Unknown)
        };
        if !kinds.iter().any(|(_, kind)| matters(kind)) {
            return Ok(());
        }
        let wanted = |id| kinds.get(id).is_some_and(matters);
        for line in &plane.lines {
            let mut events = trace.events(line);
            while let Some(event) = events.read_where(&wanted)? {
                let Some(kind) = kinds.get(event.metadata_id) else { continue };
                if kind.sort.get() == Sort::Unknown {
                    kind.sort.set(self.sort(kind, &event, &ids));
                }
                self.event(kind, &event, line.id, &ids);
            }
        }
        Ok(())
    }

    fn sort(&self, kind: &Kind, event: &Event, ids: &Ids) -> Sort {
        match event.stats.pick(ids.sort) {
            [Some(_), ..] if self.device == Device::Cpu => Sort::Op {
                computes: !names::is_collective_op(&kind.name) && !names::is_control_flow(&kind.name),
            },
            [_, Some(_), _] => Sort::Marker,
            [.., Some(_)] if !self.flows.is_empty() => Sort::Enqueue,
            // A job may give a plain annotation the name of its marker.
            _ if event.stats.is_empty() => Sort::Unknown,
            _ => Sort::Irrelevant,
        }
    }

    #[inline]
    fn event(&mut self, kind: &Kind, event: &Event, line_id: i64, ids: &Ids) {
        let (start_ns, end_ns) = (event.start_ns, event.end_ns);
        let survey = &mut *self.survey;
        let keep = |all: &mut BTreeMap<String, Marks>, kept: &mut usize, number| {
            if *kept >= MAX_KEPT {
                return false;
            }
            let marks = match all.get_mut(&kind.name) {
                Some(marks) => &mut marks.marks,
                None => {
                    &mut all.entry(kind.name.clone()).or_insert(Marks { line_id, marks: Vec::new() }).marks
                }
            };
            if marks.last().is_none_or(|last| start_ns < last.start_ns || last.end_ns < end_ns) {
                marks.push(Mark { number, start_ns, end_ns });
                *kept += 1;
            }
            true
        };
        let was_kept = match kind.sort.get() {
            Sort::Op { computes } => return self.op(kind, event, computes, ids),
            Sort::Marker => match event.stats.pick(ids.marker).map(|value| value?.integer()) {
                [Some(1..), number] => keep(&mut survey.markers, &mut self.markers, number),
                _ => return,
            },
            Sort::Launch => keep(&mut survey.launches, &mut self.launches, None),
            Sort::Enqueue => {
                if let [Some(TPU_LAUNCH) | None, Some(flow)] =
                    event.stats.pick(ids.flow).map(|v| v?.integer())
                    && self.flows.contains(&flow)
                {
                    survey.enqueued.insert(flow, start_ns);
                }
                return;
            }
            Sort::Drained => return survey.drained_ns = Some(end_ns),
            Sort::Fetch if survey.fetches.len() < MAX_KEPT => return survey.fetches.push(end_ns),
            Sort::Put if survey.puts.len() < MAX_KEPT => return survey.puts.push((end_ns, line_id)),
            _ => return,
        };
        survey.activity.add(start_ns, end_ns);
        if !was_kept {
            survey.overflow(start_ns);
        }
    }

    #[inline]
    fn op(&mut self, kind: &Kind, event: &Event, computes: bool, ids: &Ids) {
        let (start_ns, end_ns) = (event.start_ns, event.end_ns);
        let [program, run] = kind.run(event, ids.run);
        let module = || event.stats.pick([ids.module[0]])[0].map(identity);
        let Some(program) = program.map(i64::cast_unsigned).or_else(module) else { return };
        self.survey.ops.add(start_ns, end_ns);
        if self.last_run.replace((program, run)) != Some((program, run)) {
            let [module, ordinal] = event.stats.pick(ids.module);
            let name = || names::shorten(module.and_then(|name| text(name, &ids.names)).unwrap_or(""));
            self.modules.entry(program).or_insert_with(name);
            if self.survey.cpu_devices.len() < MAX_KEPT {
                self.survey.cpu_devices.extend(ordinal.and_then(Value::integer));
            }
        }
        match run {
            Some(run) => self.by_id.add(program, run, start_ns, end_ns, computes),
            None => self.cycles.add((program, event.metadata_id, 0), start_ns, end_ns, computes),
        }
    }
}

impl Kind {
    fn new(name: &str) -> Self {
        let (name, sort) = match names::launched(name) {
            Some(function) => (function, Sort::Launch),
            None if name == "sliceprof.Profiler" => (String::new(), Sort::Drained),
            None if names::is_fetch(name) => (String::new(), Sort::Fetch),
            None if names::is_device_put(name) => (String::new(), Sort::Put),
            // A name that starts with a dollar sign is a Python frame.
            None if names::is_noise(name) || name.starts_with('$') => (String::new(), Sort::Irrelevant),
            None => (names::shorten(names::step_name(name)), Sort::Unknown),
        };
        Self { name, sort: Cell::new(sort), program: RefCell::default() }
    }

    /// An op's program and run id. This is asked of most events of a CPU's trace.
    #[inline]
    fn run(&self, event: &Event, [program_id, run_id]: [Option<i64>; 2]) -> [Option<i64>; 2] {
        let mut known = self.program.borrow_mut();
        if let Some((prefix, program)) = &*known
            && let Some([Some(run)]) = event.stats.after(prefix).map(|rest| rest.pick([run_id]))
        {
            return [Some(*program), run.integer()];
        }
        let ([program], prefix) = event.stats.pick_prefix([program_id]);
        let [program, run] = [program, event.stats.pick([run_id])[0]].map(|value| value?.integer());
        let prefix = prefix.filter(|prefix| run.is_some() && prefix.len() <= MAX_PREFIX);
        *known = prefix.map(Vec::from).zip(program);
        [program, run]
    }
}

impl Ids {
    fn new(names: IdMap<String>) -> Self {
        let id = |name| names.id_of(name);
        Self {
            sort: ["hlo_op", "_r", "_p"].map(id),
            run: ["program_id", "run_id"].map(id),
            module: ["hlo_module", "device_ordinal"].map(id),
            marker: ["_r", "step_num"].map(id),
            flow: ["_pt", "_p"].map(id),
            names,
        }
    }
}
