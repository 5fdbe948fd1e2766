//! What the name and the category of an event of PyTorch's say about it.

use crate::events::{EventMetadata, IdMap, Plane, Trace};
use crate::json::kineto::{CATEGORY, Category};
use crate::{Error, names};

/// Ops of these namespaces hold other ops, or wait for other ranks.
const NOT_COMPUTE: [&str; 7] =
    ["autograd", "torch", "profiler", "c10d", "_c10d_functional", "c10d_functional", "_dtensor"];
/// Each by what its names have in them, without case and underscores. The first that fits counts.
const COLLECTIVES: [(&str, &str); 11] = [
    ("reducescatter", "reduce-scatter"),
    ("allreduce", "all-reduce"),
    ("allgather", "all-gather"),
    ("alltoall", "all-to-all"),
    ("barrier", "barrier"),
    ("broadcast", "broadcast"),
    ("send", SEND_RECEIVE),
    ("recv", SEND_RECEIVE),
    ("reduce", "reduce"),
    ("gather", "gather"),
    ("scatter", "scatter"),
];
pub(super) const SEND_RECEIVE: &str = "send/recv";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Kernel,
    /// NCCL's kernel, or the work of one of Gloo's threads.
    Collective,
    /// It computes if the job runs on the CPU, and else only launches kernels.
    Op,
    /// A call of the device's runtime.
    Launch,
    /// `DataLoader` fetches a batch.
    Loader,
    Host,
    Sample,
    Nothing,
}

pub(super) struct Kind {
    pub name: String,
    pub class: Class,
}

pub(super) fn read(trace: &mut Trace, plane: &Plane) -> Result<(IdMap<Kind>, IdMap<String>), Error> {
    let stats = trace.stat_names(plane)?;
    let id = stats.id_of(CATEGORY);
    let kind = |metadata: &EventMetadata| {
        let category = metadata.stats.pick([id])[0].and_then(|category| category.text(&stats));
        Kind::new(&metadata.name, Category::of(category.unwrap_or("")))
    };
    Ok((trace.event_metadata(plane, kind)?, stats))
}

impl Kind {
    fn new(name: &str, category: Category) -> Self {
        let (name, class) = match category {
            Category::Kernel if names::is_collective_kernel(name) => {
                (name.split('(').next().unwrap_or(name), Class::Collective)
            }
            Category::Kernel => (name.trim_start_matches("void "), Class::Kernel),
            Category::DeviceNote | Category::Window | Category::Other => ("", Class::Nothing),
            _ if let Some(sampled) = names::from_hook(name) => (sampled, Class::Sample),
            Category::Runtime => (name, Class::Launch),
            // The analysis tells a Python frame by a dollar sign, and prefers a name that the job chose.
            Category::Python => {
                return Self { name: names::shorten(&format!("${name}")), class: Class::Host };
            }
            _ if name.starts_with("gloo:") => (name, Class::Collective),
            _ if name.starts_with("enumerate(DataLoader)") => (name, Class::Loader),
            // A step's marker says nothing of what is done in it.
            _ if name.starts_with("ProfilerStep#") => (name, Class::Nothing),
            Category::Op if computes(name) => (name, Class::Op),
            Category::Op | Category::Annotation => (name, Class::Host),
        };
        Self { name: names::shorten(name), class }
    }
}

fn computes(op: &str) -> bool {
    match op.split_once("::") {
        Some((namespace, _)) => !NOT_COMPUTE.contains(&namespace),
        None => ["CompiledFunction", "Torch-Compiled Region", "triton_", "cpp_fused"]
            .iter()
            .any(|it| op.starts_with(it)),
    }
}

/// For the name of a kernel, of Gloo's work, or the one that PyTorch gives a collective.
pub(super) fn collective_kind(name: &str) -> Option<&'static str> {
    let name = name.to_lowercase().replace('_', "");
    COLLECTIVES.iter().find(|(part, _)| name.contains(part)).map(|(_, kind)| *kind)
}

/// Whether no member can end it before all have begun it.
pub(super) fn synchronizes(kind: &str) -> bool {
    kind.starts_with("all-") || matches!(kind, "reduce-scatter" | "barrier")
}

/// Whether a host event is a send or a receive.
pub(in crate::summary) fn is_point_to_point(name: &str) -> bool {
    let operation = ["nccl:", "gloo:", "c10d::"].iter().find_map(|backend| name.strip_prefix(backend));
    operation.is_some_and(|operation| operation.starts_with("send") || operation.starts_with("recv"))
}
