//! The outline of a trace of XLA's.

use std::cmp::Reverse;

use super::outline::Outline;
use super::prepass::{Prepass, Program};
use super::steps::Loop;
use super::track::Running;
use super::{Device, LoopStats, RoleHints, Total};
use crate::Error;
use crate::events::{Contents, Trace};

const MAX_PROGRAMS: usize = 8;
const MAX_MARKERS: usize = 64;

pub(super) fn outline(
    trace: &mut Trace,
    contents: &Contents,
    device: Device,
    step_name: Option<&str>,
    zero_ns: i64,
    recorded_ns: u64,
) -> Result<Outline, Error> {
    let prepass = Prepass::of(trace, contents, device, step_name)?;
    let main = Loop::of(&prepass, step_name, zero_ns, recorded_ns);
    let frequent = prepass.markers.iter().filter(|(_, of)| of.marks.len() * 2 >= main.steps.len());
    let markers = frequent.map(|(name, _)| name).chain(main.marker.iter().map(|marker| &marker.name));
    let tpus = prepass.devices.iter().filter(|_| device == Device::Tpu);
    let total = |program: &Program| Total {
        name: program.name.clone(),
        count: program.runs.len() as u64,
        time_us: program.runs.iter().map(|run| run.length() as f64).sum::<f64>() / 1e3,
    };
    Ok(Outline {
        markers: markers.take(MAX_MARKERS).cloned().collect(),
        role: role(&prepass, &main),
        program: main.main.map(|(_, program)| program.id),
        programs: prepass.devices.iter().take(1).flat_map(|first| &first.programs).map(total).collect(),
        runs: tpus.map(|tpu| running(&tpu.programs)).collect(),
        running: main.main.map(|(device, _)| running(&prepass.devices[device].programs)),
        cpu_devices: prepass.cpu_devices.iter().copied().collect(),
        device_ns: prepass.device_ns(),
        calls: Vec::new(),
        source: main.source,
        steps: main.steps,
        numbered: main.numbered,
        marker: main.marker,
        loop_stats: LoopStats { is_truncated: prepass.overflow_ns.is_some(), ..main.loop_stats },
    })
}

fn running(programs: &[Program]) -> Running {
    Running::of(programs.iter().flat_map(|program| &program.runs).map(|run| (run.start_ns, run.end_ns)))
}

fn role(prepass: &Prepass, main: &Loop) -> RoleHints {
    let Some((device, main)) = main.main else { return RoleHints::default() };
    let mut programs: Vec<&Program> = prepass.devices[device].programs.iter().collect();
    programs.sort_by_cached_key(|program| (program.name != main.name, Reverse(program.compute_ns() as u64)));
    let runs_it = |programs: &[Program]| programs.iter().any(|program| program.name == main.name);
    let accelerators = prepass.devices.iter().filter(|device| runs_it(&device.programs)).count();
    RoleHints {
        programs: programs.iter().take(MAX_PROGRAMS).map(|program| program.name.clone()).collect(),
        local_devices: accelerators.max(prepass.cpu_devices.len()) as u32,
        ..RoleHints::default()
    }
}
