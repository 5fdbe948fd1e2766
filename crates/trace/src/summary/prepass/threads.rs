//! Reads what the host's threads did: markers, launches and fetches, and on a CPU the ops too.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap, HashSet};

use super::cycles::RunsByOp;
use super::devices::identity;
use super::runs::{MAX_KEPT, RunsById};
use super::{DeviceRuns, Mark, Marks, Prepass};
use crate::events::{Contents, Event, IdMap, Plane, Trace, Value};
use crate::summary::Device;
use crate::summary::planes::is_host;
use crate::summary::xla_spans::MAX_PREFIX;
use crate::{Error, names};

/// The `_pt` of the event that enqueues a TPU run.
const TPU_LAUNCH: i64 = 12;

#[derive(Clone, Copy, PartialEq)]
enum EventClass {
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

struct HostEventType {
    name: String,
    class: Cell<EventClass>,
    /// The last op's stats up to its program, and that program.
    program: RefCell<Option<(Vec<u8>, i64)>>,
}

struct Reader<'s> {
    prepass: &'s mut Prepass,
    /// The flow ids of the TPU runs.
    flows: HashSet<i64>,
    by_id: RunsById,
    cycles: RunsByOp,
    modules: HashMap<u64, String>,
    last_run: Option<(u64, Option<i64>)>,
    /// Whether that run is of a function that is not kept.
    is_ignored: bool,
    markers: usize,
    launches: usize,
}

/// The ids that one plane gives to the stats that matter.
struct Ids {
    names: IdMap<String>,
    /// `hlo_op`, `_r`, `_p`
    class: [Option<i64>; 3],
    /// `program_id`, `run_id`
    run: [Option<i64>; 2],
    /// `hlo_module`, `device_ordinal`
    module: [Option<i64>; 2],
    /// `_r`, `step_num`
    marker: [Option<i64>; 2],
    /// `_pt`, `_p`
    flow: [Option<i64>; 2],
}

pub(super) fn read(trace: &mut Trace, contents: &Contents, prepass: &mut Prepass) -> Result<(), Error> {
    let programs = prepass.devices.iter().flat_map(|device| &device.programs);
    let flows = programs.flat_map(|program| &program.runs).filter_map(|run| run.id).collect();
    let (by_id, cycles, modules) = Default::default();
    let mut reader = Reader {
        prepass,
        flows,
        by_id,
        cycles,
        modules,
        last_run: None,
        is_ignored: false,
        markers: 0,
        launches: 0,
    };
    for plane in contents.planes.iter().filter(|plane| is_host(plane)) {
        reader.plane(trace, plane)?;
    }
    if reader.prepass.device == Device::Cpu {
        reader.by_id.horizon_ns.into_iter().for_each(|at_ns| reader.prepass.overflow(at_ns));
        let mut programs = reader.by_id.programs(&reader.modules);
        programs.extend(reader.cycles.programs(&reader.modules));
        reader.prepass.devices.push(DeviceRuns { programs, ..DeviceRuns::default() });
    }
    Ok(())
}

impl Reader<'_> {
    fn plane(&mut self, trace: &mut Trace, plane: &Plane) -> Result<(), Error> {
        let ids = Ids::new(trace.stat_names(plane)?);
        let event_types = trace.event_metadata(plane, |event_type| HostEventType::new(&event_type.name))?;
        let may_have_more = ids.class.iter().any(Option::is_some);
        let matters = |event_type: &HostEventType| {
            event_type.class.get() != EventClass::Irrelevant
                && (may_have_more || event_type.class.get() != EventClass::Unknown)
        };
        if !event_types.iter().any(|(_, event_type)| matters(event_type)) {
            return Ok(());
        }
        let wanted = |id| event_types.get(id).is_some_and(matters);
        for line in &plane.lines {
            let mut events = trace.events(line);
            while let Some(event) = events.read_where(wanted)? {
                let Some(event_type) = event_types.get(event.metadata_id) else { continue };
                if event_type.class.get() == EventClass::Unknown {
                    event_type.class.set(self.class(event_type, &event, &ids));
                }
                self.event(event_type, &event, line.id, &ids);
            }
        }
        Ok(())
    }

    fn class(&self, event_type: &HostEventType, event: &Event, ids: &Ids) -> EventClass {
        match event.stats.pick(ids.class) {
            [Some(_), ..] if self.prepass.device == Device::Cpu => EventClass::Op {
                computes: !names::is_collective_op(&event_type.name)
                    && !names::is_control_flow(&event_type.name),
            },
            [_, Some(_), _] => EventClass::Marker,
            [.., Some(_)] if !self.flows.is_empty() => EventClass::Enqueue,
            // A job may give a plain annotation the name of its marker.
            _ if event.stats.is_empty() => EventClass::Unknown,
            _ => EventClass::Irrelevant,
        }
    }

    #[inline]
    fn event(&mut self, event_type: &HostEventType, event: &Event, line_id: i64, ids: &Ids) {
        let (start_ns, end_ns) = (event.start_ns, event.end_ns);
        let prepass = &mut *self.prepass;
        let keep = |all: &mut BTreeMap<String, Marks>, kept: &mut usize, number| {
            if *kept >= MAX_KEPT {
                return false;
            }
            let marks =
                &mut all.entry(event_type.name.clone()).or_insert(Marks { line_id, marks: Vec::new() }).marks;
            if marks.last().is_none_or(|last| start_ns < last.start_ns || last.end_ns < end_ns) {
                marks.push(Mark { number, start_ns, end_ns });
                *kept += 1;
            }
            true
        };
        let was_kept = match event_type.class.get() {
            EventClass::Op { computes } => return self.op(event_type, event, computes, ids),
            EventClass::Marker => match event.stats.pick(ids.marker).map(|value| value?.integer()) {
                [Some(1..), number] => keep(&mut prepass.markers, &mut self.markers, number),
                _ => return,
            },
            EventClass::Launch if prepass.ignored.contains(&event_type.name) => true,
            EventClass::Launch => keep(&mut prepass.launches, &mut self.launches, None),
            EventClass::Enqueue => {
                if let [Some(TPU_LAUNCH) | None, Some(flow)] =
                    event.stats.pick(ids.flow).map(|v| v?.integer())
                    && self.flows.contains(&flow)
                {
                    prepass.enqueued.insert(flow, start_ns);
                }
                return;
            }
            EventClass::Drained => return prepass.drained_ns = Some(end_ns),
            EventClass::Fetch if prepass.fetches.len() < MAX_KEPT => return prepass.fetches.push(end_ns),
            EventClass::Put if prepass.puts.len() < MAX_KEPT => return prepass.puts.push((end_ns, line_id)),
            _ => return,
        };
        prepass.activity.add(start_ns, end_ns);
        if !was_kept {
            prepass.overflow(start_ns);
        }
    }

    #[inline]
    fn op(&mut self, event_type: &HostEventType, event: &Event, computes: bool, ids: &Ids) {
        let (start_ns, end_ns) = (event.start_ns, event.end_ns);
        let [program, run] = event_type.run(event, ids.run);
        let module = || event.stats.pick([ids.module[0]])[0].map(identity);
        let Some(program) = program.map(i64::cast_unsigned).or_else(module) else { return };
        self.prepass.ops.add(start_ns, end_ns);
        if self.last_run.replace((program, run)) != Some((program, run)) {
            let [module, ordinal] = event.stats.pick(ids.module);
            let name = || names::shorten(module.and_then(|name| name.text(&ids.names)).unwrap_or(""));
            let (module, ignored) = (self.modules.entry(program).or_insert_with(name), &self.prepass.ignored);
            self.is_ignored = !ignored.is_empty() && ignored.contains(&names::function(module));
            if self.prepass.cpu_devices.len() < MAX_KEPT {
                self.prepass.cpu_devices.extend(ordinal.and_then(Value::integer));
            }
        }
        match run {
            _ if self.is_ignored => {}
            Some(run) => self.by_id.add(program, run, start_ns, end_ns, computes),
            None => self.cycles.add((program, event.metadata_id, 0), start_ns, end_ns, computes),
        }
    }
}

impl HostEventType {
    fn new(name: &str) -> Self {
        let (name, class) = match names::launched(name) {
            Some(function) => (function, EventClass::Launch),
            None if name == "sliceprof.Profiler" => (String::new(), EventClass::Drained),
            None if names::from_hook(name).is_some() => (String::new(), EventClass::Irrelevant),
            None if names::is_fetch(name) => (String::new(), EventClass::Fetch),
            None if names::is_device_put(name) => (String::new(), EventClass::Put),
            // A name that starts with a dollar sign is a Python frame.
            None if names::is_noise(name) || name.starts_with('$') => (String::new(), EventClass::Irrelevant),
            None => (names::shorten(names::step_name(name)), EventClass::Unknown),
        };
        Self { name, class: Cell::new(class), program: RefCell::default() }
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
            class: ["hlo_op", "_r", "_p"].map(id),
            run: ["program_id", "run_id"].map(id),
            module: ["hlo_module", "device_ordinal"].map(id),
            marker: ["_r", "step_num"].map(id),
            flow: ["_pt", "_p"].map(id),
            names,
        }
    }
}
