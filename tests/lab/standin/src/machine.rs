//! The state machine with no IO around it, to show how its cost grows with the number of targets.

use std::time::{Duration, Instant};

use anyhow::ensure;
use sliceprof_core::capture::{Action, Capture, Event, ExpectedTarget, Request, Timing};
use sliceprof_core::link::{Readiness, Status, StatusReport, TraceStats};
use sliceprof_core::{ClockOffset, Outcome, RefInstant, Spec, State, TargetResult};

pub fn run(targets: u32) -> anyhow::Result<()> {
    let now = RefInstant(0);
    let request = Request::new("id".into(), Spec::new("train".parse()?), now);
    let names: Vec<_> = (0..targets).map(|rank| format!("worker-{rank}")).collect();
    let readiness = Readiness {
        may_freeze: false,
        backend: None,
        step_clock: None,
        address: "localhost:9012".parse()?,
        clock: ClockOffset::default(),
        round_trip: Duration::ZERO,
    };
    let statuses = [
        Status::Ready(readiness),
        Status::Armed { bytes: 0 },
        Status::Spooled { bytes: 1, evidence: TraceStats::default(), problem: None },
        Status::settled(TargetResult { outcome: Outcome::Captured, ..TargetResult::default() }),
    ];

    let began = Instant::now();
    let mut capture = Capture::new(request, Timing::default());
    let mut step = |event| {
        let mut actions = capture.step(now, event);
        if actions.contains(&Action::Assess) {
            actions = capture.step(now, Event::Assessed(Default::default()));
        }
        if actions.contains(&Action::Announce) {
            std::hint::black_box(capture.assignments());
        }
        std::hint::black_box((capture.next_deadline(), capture.needs_profilers()));
    };
    let expected = |(name, rank): (&String, u32)| ExpectedTarget {
        name: name.clone(),
        rank,
        agent: name.clone(),
        ..ExpectedTarget::default()
    };
    step(Event::Resolved(names.iter().zip(0..).map(expected).collect()));
    for status in statuses {
        for name in &names {
            step(Event::AgentDown(name.clone()));
            step(Event::AgentUp(name.clone()));
            let report =
                StatusReport { capture: "id".into(), round: 1, target: name.clone(), status: status.clone() };
            step(Event::Reported { agent: name.clone(), report });
        }
    }
    ensure!(capture.view().manifest.state == State::Succeeded, "the capture did not succeed");
    println!("{}", began.elapsed().as_secs_f64());
    Ok(())
}
