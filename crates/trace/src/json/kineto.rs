//! Kineto's JSON, from 2021 to today.

use std::borrow::Cow;
use std::collections::HashMap;

use serde::Deserialize;

use super::args::Args;
use super::event::{Event, add_stat};
use super::tokens::text;
use crate::events::{Contents, EncodedStats, Store, Times, TorchProcess, Trace, Value};
use crate::{Error, names};

/// The stat that holds the category of each kind of event.
pub(crate) const CATEGORY: &str = "category";
/// The stat that a kernel shares with the call that launched it. It rises with each call.
pub(crate) const CORRELATION: &str = "correlation";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Category {
    /// Until 2022 also the job's annotations.
    Op,
    Annotation,
    Python,
    /// A call of CUDA, HIP or their like.
    Runtime,
    /// A kernel, a copy or a fill.
    Kernel,
    /// Drawn on a device, but no work of its own: an annotation, or a wait for another stream.
    DeviceNote,
    /// The profiler's whole window.
    Window,
    Other,
}

impl Category {
    pub fn of(name: &str) -> Self {
        match name {
            "cpu_op" | "Operator" | "operator" => Self::Op,
            "user_annotation" => Self::Annotation,
            "python_function" => Self::Python,
            "Runtime" | "runtime" | "cuda_driver" => Self::Runtime,
            "kernel" | "Kernel" | "gpu_memcpy" | "Memcpy" | "gpu_memset" | "Memset" => Self::Kernel,
            "gpu_user_annotation" | "cuda_sync" => Self::DeviceNote,
            "Trace" => Self::Window,
            _ if name.ends_with("_runtime") => Self::Runtime,
            _ => Self::Other,
        }
    }
}

/// The number of a `ProfilerStep#N`.
pub(crate) fn step_number(name: &str) -> Option<i64> {
    name.strip_prefix("ProfilerStep#")?.trim().parse().ok()
}

#[derive(Default, Deserialize)]
struct Distributed {
    rank: Option<u32>,
    world_size: Option<u32>,
    #[serde(default)]
    backend: String,
}

#[derive(Deserialize)]
struct Gpu {
    id: Option<i64>,
    name: Option<String>,
    #[serde(rename = "totalGlobalMem")]
    bytes: Option<u64>,
}

pub(super) struct Kineto {
    args: Args,
    store: Store,
    /// Each plane with the id of its [`CORRELATION`]. Devices go by their pid.
    host: (usize, u32),
    devices: HashMap<i64, (usize, u32)>,
    /// By pid and tid. Whether a pid is a device shows only in its events.
    line_names: Vec<(i64, i64, String)>,
    key: String,
    stats: EncodedStats,
    /// From the first event to the end of the last.
    span_ns: Option<(i64, i64)>,
    base_ns: i64,
    hostname: Option<String>,
    distributed: Distributed,
    gpus: Vec<Gpu>,
    process: TorchProcess,
}

impl Kineto {
    const MAX_LINE_NAMES: usize = 1 << 16;

    pub fn new(args: Args) -> Result<Self, Error> {
        let mut store = Store::default();
        Ok(Self {
            args,
            host: add_plane(&mut store, "/host:CPU")?,
            store,
            devices: HashMap::new(),
            line_names: Vec::new(),
            key: String::new(),
            stats: EncodedStats::of_event(),
            span_ns: None,
            base_ns: 0,
            hostname: None,
            distributed: Distributed::default(),
            gpus: Vec::new(),
            process: TorchProcess::default(),
        })
    }

    pub fn field(&mut self, name: &str, value: &str) {
        match name {
            "baseTimeNanoseconds" => self.base_ns = text(value).parse().unwrap_or(0),
            "host_name" => self.hostname = Some(names::shorten(&text(value))),
            "distributedInfo" => self.distributed = serde_json::from_str(value).unwrap_or_default(),
            "deviceProperties" => self.gpus = serde_json::from_str(value).unwrap_or_default(),
            _ => {}
        }
    }

    pub fn metadata(&mut self, event: &Event) {
        if event.name == "thread_name" && self.line_names.len() < Self::MAX_LINE_NAMES {
            let name = event.arg("name").map(|name| names::shorten(name.trim()));
            self.line_names.extend(name.map(|name| (event.pid(), event.tid(), name)));
        }
    }

    pub fn instant(&mut self, event: &Event) {
        // Type zero is the CPU.
        if event.name == "[memory]" && event.arg("Device Type").is_some_and(|device| device != "0") {
            let bytes = event.arg("Total Allocated").and_then(|bytes| bytes.parse().ok());
            self.process.peak_bytes = self.process.peak_bytes.max(bytes);
        }
    }

    pub fn span(&mut self, event: &Event) -> Result<(), Error> {
        let category = Category::of(&event.cat);
        // CUPTI gives a kernel that it failed to time a start of zero.
        let times = event.times().filter(|[start_ns, _]| *start_ns > 0 || category != Category::Kernel);
        let Some(times @ [start_ns, duration_ps]) = times else { return Ok(()) };
        if category != Category::Other {
            let (from, until) = self.span_ns.get_or_insert((start_ns, start_ns));
            (*from, *until) = (start_ns.min(*from), start_ns.saturating_add(duration_ps / 1000).max(*until));
        }
        let (plane, correlation_id) = match category {
            Category::Window => return Ok(()),
            Category::Kernel | Category::DeviceNote => self.device(event.pid())?,
            _ => self.host,
        };
        let kind = self.kind(plane, event, category)?;

        let is_from_hook = names::from_hook(&event.name).is_some();
        self.process.events += u64::from(!is_from_hook);
        let is_collective = category == Category::Kernel && names::is_collective_kernel(&event.name)
            || event.name.starts_with("gloo:");
        if self.args == Args::All || is_from_hook || is_collective {
            for arg in event.args() {
                add_stat(&mut self.store, plane, arg, &mut self.stats)?;
            }
        } else if matches!(category, Category::Kernel | Category::Runtime)
            && let Some(correlation) = event.arg(CORRELATION).and_then(|id| id.parse().ok())
        {
            self.stats.push(correlation_id, Value::Signed(correlation));
        }
        self.store.push((plane, event.tid()), kind, times, &mut self.stats)
    }

    fn device(&mut self, pid: i64) -> Result<(usize, u32), Error> {
        if let Some(known) = self.devices.get(&pid) {
            return Ok(*known);
        }
        let plane = add_plane(&mut self.store, &format!("/device:GPU:{pid}"))?;
        self.devices.insert(pid, plane);
        Ok(plane)
    }

    fn kind(&mut self, plane: usize, event: &Event, category: Category) -> Result<u32, Error> {
        // A method is named with its object's address, which would make the names grow with the events.
        let name = match event.name.starts_with('<').then(|| event.name.rsplit_once(" at 0x")) {
            Some(Some((method, _))) => Cow::Owned(format!("{method}>")),
            _ => Cow::Borrowed(&*event.name),
        };
        self.key.clear();
        self.key.extend([&*event.cat, " ", &*name]);
        if let Some(kind) = self.store.kind(plane, &self.key) {
            return Ok(kind);
        }
        if let Some(number) = step_number(&name).filter(|_| category != Category::DeviceNote) {
            let (first, last) = self.process.steps.get_or_insert((number, number));
            (*first, *last) = (number.min(*first), number.max(*last));
        }
        let mut stats = EncodedStats::of_kind();
        stats.push(self.store.stat(plane, CATEGORY)?, Value::Text(event.cat.as_bytes()));
        self.store.add_kind(plane, &self.key, [&name, ""], &stats)
    }

    pub fn finish(mut self) -> Result<(Trace<'static>, Contents), Error> {
        let (from_ns, until_ns) = self.span_ns.ok_or(Error::NoEvents)?;
        for (pid, tid, name) in &self.line_names {
            self.store.name_line(self.devices.get(pid).unwrap_or(&self.host).0, *tid, name)?;
        }
        let (trace, mut planes) = Trace::of_store(self.store, from_ns)?;
        planes.sort_by(|a, b| a.name.cmp(&b.name));

        let first_device = self.devices.keys().min().copied();
        let gpu = self.gpus.into_iter().find(|gpu| first_device.is_some() && gpu.id == first_device);
        let Distributed { rank, world_size, backend } = self.distributed;
        let lacks_kernels = backend == "nccl" && self.devices.is_empty();
        let warning = "the job uses NCCL, but the trace has no kernels; profile with ProfilerActivity.CUDA";
        let [start_ns, stop_ns] = [from_ns, until_ns].map(|ns| ns.checked_add(self.base_ns));
        let contents = Contents {
            times: Times { start_ns, stop_ns, ..Times::default() },
            planes,
            hostnames: Vec::from_iter(self.hostname),
            warnings: Vec::from_iter(lacks_kernels.then(|| warning.into())),
            torch: Some(TorchProcess {
                rank,
                world_size,
                capacity_bytes: gpu.as_ref().and_then(|gpu| gpu.bytes),
                gpu: gpu.and_then(|gpu| gpu.name).map(|name| names::shorten(&name)),
                ..self.process
            }),
        };
        Ok((trace, contents))
    }
}

fn add_plane(store: &mut Store, name: &str) -> Result<(usize, u32), Error> {
    let plane = store.add_plane()?;
    store.name_plane(plane, name);
    Ok((plane, store.stat(plane, CORRELATION)?))
}
