//! Names the line of Python in which time is lost, from the samples that the hook of `sliceprof run` takes.

use std::collections::BTreeMap;

use sliceprof_trace::names;
use sliceprof_trace::summary::{CostCategory, Sampled};

use super::suspect::{Suspect, innermost};

/// Three samples. Less time than this, over the whole window, may be chance.
const MIN_EVIDENCE_NS: f64 = 30e6;
/// The least part of the loss that a cause must explain.
const MIN_PART: f64 = 0.4;

/// The better of two answers: an `event` of the trace, and what the samples show. A name that the job chose stays.
pub(super) fn refine(
    event: Option<Suspect>,
    samples: impl Iterator<Item = Suspect>,
    lost_ns: f64,
    steps: usize,
) -> Option<Suspect> {
    let samples: Vec<_> = samples.filter(|sample| sample.explains_ns > 0.0).collect();
    let least_ns = (MIN_PART * lost_ns).max(MIN_EVIDENCE_NS / steps.max(1) as f64);
    let frame = likeliest_frame(&samples, least_ns, lost_ns);
    let frame_ns = frame.as_ref().map_or(0.0, |frame| frame.explains_ns.min(1.2 * lost_ns));
    let interruption = samples
        .iter()
        .filter(|sample| is_interruption(sample))
        .filter(|sample| sample.explains_ns >= least_ns.max(0.6 * frame_ns))
        // A collection keeps the GIL too, and says more.
        .max_by_key(|sample| (Sampled::of(&sample.name) != Sampled::GilHeld, sample.explains_ns as u64));

    let says_less = |event: &Suspect| match event.category {
        CostCategory::Device | CostCategory::Collective => false,
        // The Python tracer's innermost frame is mostly the standard library's.
        _ if names::is_wait(&event.name) || event.name.starts_with('$') => true,
        // PyTorch gives every loader this name.
        _ if event.name.starts_with("enumerate(DataLoader)") => true,
        // That a batch is slow to reach the devices says more than the line that sends it.
        CostCategory::StepThread if names::is_device_put(&event.name) => interruption.is_some(),
        CostCategory::StepThread | CostCategory::OtherThread => names::is_runtime(&event.name),
    };
    if event.as_ref().is_some_and(|event| !says_less(event)) {
        return event;
    }
    match (interruption, frame) {
        (Some(what), Some(frame)) => {
            let at = if Sampled::of(&what.name) == Sampled::GilHeld { "at or before" } else { "at" };
            Some(Suspect { name: format!("{} {at} {}", what.name, frame.name), ..what.clone() })
        }
        (Some(what), None) => Some(what.clone()),
        (None, Some(mut frame)) => {
            let feeders = by_function(&samples, |name| matches!(name, Sampled::Feeder(_)));
            let feeder = feeders.into_iter().max_by(|a, b| a.explains_ns.total_cmp(&b.explains_ns));
            if let Some(feeder) = feeder.filter(|feeder| feeder.explains_ns >= MIN_PART * frame_ns) {
                frame.name = format!("{} {}", frame.name, feeder.name);
            }
            Some(frame)
        }
        (None, None) => event,
    }
}

pub(super) fn is_interruption(sample: &Suspect) -> bool {
    matches!(Sampled::of(&sample.name), Sampled::GarbageCollection | Sampled::Compilation | Sampled::GilHeld)
}

/// Of the frames that explain about as much as any, the innermost of the job's own. A library's file has a slash.
fn likeliest_frame(samples: &[Suspect], least_ns: f64, lost_ns: f64) -> Option<Suspect> {
    let is_frame = |name: Sampled| matches!(name, Sampled::Frame(_));
    let mut frames =
        Vec::from_iter(samples.iter().filter(|sample| is_frame(Sampled::of(&sample.name))).cloned());
    // A function that loses time on several lines is still a better answer than its caller.
    frames.extend(by_function(samples, is_frame));
    let most_ns = frames.iter().map(|frame| frame.explains_ns).fold(0.0, f64::max);
    frames.retain(|frame| frame.explains_ns >= least_ns.max(0.7 * most_ns.min(1.2 * lost_ns)));
    innermost(frames, |name| name.contains('/'))
}

/// The lines of each function added up, under the name of the line that explains most.
fn by_function(samples: &[Suspect], is_wanted: fn(Sampled) -> bool) -> Vec<Suspect> {
    let mut lines: Vec<_> = samples.iter().filter(|sample| is_wanted(Sampled::of(&sample.name))).collect();
    lines.sort_by(|a, b| b.explains_ns.total_cmp(&a.explains_ns));
    let mut functions = BTreeMap::<_, Suspect>::new();
    for line in lines {
        let function = line.name.rsplit_once(':').map_or(line.name.as_str(), |(function, _)| function);
        let add = |sum: &mut Suspect| {
            sum.own_ns += line.own_ns;
            sum.usual_ns += line.usual_ns;
            sum.explains_ns += line.explains_ns;
        };
        functions.entry(function).and_modify(add).or_insert_with(|| line.clone());
    }
    functions.into_values().collect()
}
