//! The step model on simulated jobs, through windows that open and close anywhere.
//!
//! The simulation knows nothing of steps as sliceprof finds them. It runs a host loop and a device queue for
//! each host, and records what a profiler would: only the events that lie whole in the window.

use std::io::Cursor;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use sliceprof_core::artifact::Format;
use sliceprof_trace::summarize;
use sliceprof_trace::summary::Device;
use sliceprof_trace::wire::{delimited, number};
use sliceprof_trace::xspace::build::{line, plane};

use crate::analysis::{Analysis, FindingKind, Hints};
use crate::{Host, Job};

const HOSTS: usize = 3;
const STEPS: usize = 60;
const EVENTS: [&str; 10] = [
    "train",
    "PjitFunction(train_step)",
    "PjitFunction(schedule)",
    "fusion.1",
    "all-reduce.2",
    "fusion.3",
    "jit_train_step(7)",
    "jit_schedule(8)",
    "ncclDevKernel_AllReduce",
    "cosine.1",
];
const STATS: [&str; 6] = ["_r", "step_num", "hlo_op", "hlo_module", "program_id", "run_id"];

#[derive(Debug, Clone, Default)]
struct Shape {
    device: Device,
    /// The loop waits for the result of `lag` steps ago, on every `waits_every`th step.
    lag: usize,
    waits_every: usize,
    runs_per_step: usize,
    small_programs: usize,
    is_marked: bool,
    /// In microseconds, as all times here: what host 1's device needs more in a run.
    slow: u64,
    /// What a host does in its marker before it launches.
    input: u64,
    window: (u64, u64),
}

#[derive(Clone, Default)]
struct Recorder {
    /// The loop's thread, the ops, and the runs of a TPU or the collectives of a GPU.
    lines: [Vec<u8>; 3],
    loop_at: u64,
    device_at: u64,
}

impl Shape {
    fn record(&self, line: &mut Vec<u8>, name: &str, (start, end): (u64, u64), stats: &[(u64, Vec<u8>)]) {
        if self.window.0 < start && end < self.window.1 {
            let kind = EVENTS.iter().position(|known| *known == name).unwrap() as u64 + 1;
            let [offset, length] = [start - self.window.0, end - start].map(|us| us * 1_000_000);
            let stats =
                stats.iter().flat_map(|(id, value)| delimited(4, &[&number(1, *id)[..], value].concat()));
            let event = [number(1, kind), number(2, offset), number(3, length), stats.collect()].concat();
            line.extend(delimited(4, &event));
        }
    }

    fn op(&self, host: &mut Recorder, op: &str, until: u64, run: u64) {
        let (module, program) = if op == "cosine.1" { ("jit_schedule", 8) } else { ("jit_train_step", 7) };
        let stats = [
            (3, delimited(5, op.as_bytes())),
            (4, delimited(5, module.as_bytes())),
            (5, number(3, program)),
            (6, number(3, run)),
        ];
        let span = (std::mem::replace(&mut host.device_at, until), until);
        match self.device {
            Device::Cpu => self.record(&mut host.lines[1], op, span, &stats),
            Device::Gpu if op == "all-reduce.2" => {
                self.record(&mut host.lines[2], EVENTS[8], span, &stats[..3])
            }
            Device::Gpu => self.record(&mut host.lines[1], op, span, &stats[..3]),
            Device::Tpu => self.record(&mut host.lines[1], op, span, &[]),
        }
    }

    /// Gives when the run can start.
    fn launch(&self, host: &mut Recorder, dispatch: &str) -> u64 {
        self.record(&mut host.lines[0], dispatch, (host.loop_at, host.loop_at + 100), &[]);
        host.loop_at += 110;
        host.device_at = (host.device_at + 20).max(host.loop_at);
        host.device_at
    }

    fn end_run(&self, host: &mut Recorder, module: &str, start: u64) {
        if self.device == Device::Tpu {
            self.record(&mut host.lines[2], module, (start, host.device_at), &[]);
        }
    }

    /// Each host's trace, and when each step ended.
    fn simulate(&self) -> (Vec<Vec<u8>>, Vec<u64>) {
        let (mut hosts, mut ends) = (vec![Recorder::default(); HOSTS], Vec::new());
        for step in 0..STEPS {
            let begins: Vec<_> = hosts.iter().map(|host| host.loop_at).collect();
            for host in &mut hosts {
                host.loop_at += self.input;
                for small in 0..self.small_programs {
                    let start = self.launch(host, EVENTS[2]);
                    self.op(host, "cosine.1", start + 10, (step * self.small_programs + small) as u64);
                    self.end_run(host, EVENTS[7], start);
                }
            }
            for run in (0..self.runs_per_step).map(|run| (step * self.runs_per_step + run) as u64) {
                let starts: Vec<_> = hosts.iter_mut().map(|host| self.launch(host, EVENTS[1])).collect();
                for (index, host) in hosts.iter_mut().enumerate() {
                    let until = starts[index] + 40_000 + self.slow * u64::from(index == 1);
                    self.op(host, "fusion.1", until, run);
                }
                let reduced = hosts.iter().map(|host| host.device_at).max().unwrap() + 2_000;
                for (host, start) in hosts.iter_mut().zip(starts) {
                    self.op(host, "all-reduce.2", reduced, run);
                    self.op(host, "fusion.3", reduced + 8_000, run);
                    self.end_run(host, EVENTS[6], start);
                }
            }
            ends.push(hosts[0].device_at);
            for (host, begin) in hosts.iter_mut().zip(begins) {
                if self.is_marked {
                    let stats = [(1, number(3, 1)), (2, number(3, 1000 + step as u64))];
                    self.record(&mut host.lines[0], "train", (begin, host.loop_at), &stats);
                }
                let awaited = step.checked_sub(self.lag).filter(|_| step % self.waits_every == 0);
                host.loop_at = awaited.map_or(0, |step| ends[step] + 50).max(host.loop_at + 10);
            }
        }
        (hosts.iter().map(|host| self.xspace(host)).collect(), ends)
    }

    fn xspace(&self, Recorder { lines: [thread, ops, third], .. }: &Recorder) -> Vec<u8> {
        let plane = |name, lines: &[(&str, &Vec<u8>)]| {
            let lines: Vec<_> = lines.iter().flat_map(|(name, events)| line(name, 0, events)).collect();
            plane(name, &lines, &EVENTS, &STATS)
        };
        let device = match self.device {
            Device::Cpu => return plane("/host:CPU", &[("python", thread), ("tf_XLAPjRtCpuClient/1", ops)]),
            Device::Gpu => {
                plane("/device:GPU:0", &[("Stream #1(Compute)", ops), ("Stream #2(Compute)", third)])
            }
            Device::Tpu => plane("/device:TPU:0", &[("XLA Modules", third), ("XLA Ops", ops)]),
        };
        [device, plane("/host:CPU", &[("python", thread)])].concat()
    }
}

fn shapes() -> impl Strategy<Value = Shape> {
    let device = prop_oneof![Just(Device::Cpu), Just(Device::Gpu), Just(Device::Tpu)];
    let waits = prop_oneof![Just((0, 1)), Just((1, 1)), Just((3, 1)), Just((0, 5)), Just((0, 10))];
    let slow = prop_oneof![Just(0), 8_000..50_000_u64];
    let window = (5.0..25.0_f64, 14.0..30.0_f64);
    let all = (device, waits, 1..4_usize, 0..4_usize, any::<bool>(), slow, window);
    all.prop_map(|(device, (lag, waits_every), runs, small_programs, is_marked, slow, (opens, lasts))| {
        // Only a marker can say that several runs are one step.
        let runs_per_step = if is_marked { runs } else { 1 };
        let step = ((50_000 + slow) * runs_per_step as u64) as f64;
        let (window, input) = (((opens * step) as u64, ((opens + lasts) * step) as u64), 500);
        Shape { device, lag, waits_every, runs_per_step, small_programs, is_marked, slow, input, window }
    })
}

/// The first whole step of a loop that waits for the step before, in a window that opens at `opens`.
fn first_whole_step(device: Device, input: u64, opens: u64) -> i64 {
    let window = (opens, opens + 600_000);
    let shape = Shape {
        device,
        lag: 1,
        waits_every: 1,
        runs_per_step: 1,
        is_marked: true,
        input,
        window,
        ..Shape::default()
    };
    let summary = summarize(Format::XSpace, Cursor::new(&shape.simulate().0[0]), None).unwrap();
    summary.steps[0].number - 1000
}

#[test]
fn a_step_is_cut_if_the_window_opens_while_its_devices_wait_for_its_input() {
    // Marker 14 lasts from 1,122 to 1,202 ms, and run 13 ends within it, at 1,172 ms.
    for device in [Device::Cpu, Device::Gpu, Device::Tpu] {
        for opens in (1_125_000..1_200_000).step_by(5_000) {
            assert_eq!(first_whole_step(device, 80_000, opens), 15, "{device:?} {opens}");
        }
    }
}

#[test]
fn a_step_that_was_launched_before_it_began_is_whole_without_its_marker() {
    // Run 13 lasts from 651 to 701 ms, and marker 14 ends a millisecond after that run begins.
    assert_eq!(first_whole_step(Device::Cpu, 500, 670_000), 14);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(11), failure_persistence: None, cases: 300, ..Config::default() })]

    #[test]
    fn steps_are_the_devices_own_and_their_time_adds_up(shape in shapes()) {
        let (traces, ends) = shape.simulate();
        let host = |(index, trace)| {
            let summary = summarize(Format::XSpace, Cursor::new(trace), None).unwrap();
            Host { name: format!("w{index}"), rank: None, slice: None, shift_ns: 0, summary }
        };
        let hosts: Vec<_> = traces.into_iter().enumerate().map(host).collect();
        let window_us = shape.window.1 - shape.window.0;
        let job = Job { window: Some(std::time::Duration::from_micros(window_us)), ..Job::default() };
        let analysis = Analysis::of(&hosts, &job, &Hints::default());
        let step_ns = 1e3 * (ends[50] - ends[10]) as f64 / 40.0;
        prop_assert!((analysis.grid.times.step_ns.unwrap() / step_ns - 1.0).abs() < 0.02, "{}", analysis.line);

        for (index, host) in hosts.iter().enumerate() {
            let steps = &host.summary.steps;
            let compute_ns = 1e3 * (shape.runs_per_step as u64 * (48_000 + shape.slow * u64::from(index == 1))) as f64;
            for step in steps {
                prop_assert_eq!(step.compute_ns + step.wait_ns + step.rest_ns(), step.period_ns);
                prop_assert!((step.compute_ns as f64 / compute_ns - 1.0).abs() < 0.02, "an edge cut {step:?}");
            }
            // The steps leave no gap, and only the edges of the window.
            prop_assert!(steps.windows(2).all(|pair| pair[0].end_ns == pair[1].begin_ns()));
            let edges_ns = 1e3 * window_us as f64 - steps.iter().map(|step| step.period_ns as f64).sum::<f64>();
            prop_assert!((0.0..3.1 * step_ns).contains(&edges_ns), "{edges_ns}");
            if host.summary.numbered {
                let true_end = |number: i64| 1000 * (ends[number as usize - 1000] - shape.window.0) as i64;
                prop_assert!(steps.iter().all(|step| step.end_ns == true_end(step.number)), "{steps:?}");
            }
        }

        let found: Vec<_> = analysis.findings.iter().map(|finding| (finding.kind, finding.hosts.join(" "))).collect();
        if shape.slow == 0 {
            prop_assert!(analysis.line.starts_with("No straggler") && found.is_empty(), "{}", analysis.line);
        } else {
            prop_assert_eq!(found, [(FindingKind::SlowHost, "w1".into())], "{}", analysis.line);
            let share = 1e3 * (shape.slow * shape.runs_per_step as u64) as f64 / step_ns;
            prop_assert!((analysis.findings[0].share - share).abs() < 0.02, "{}", analysis.line);
        }
    }
}
