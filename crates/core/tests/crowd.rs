//! The state machine with thousands of targets.
#![cfg(test)]

use std::time::Duration;

use sliceprof_core::capture::{Capture, Event, ExpectedTarget, Request, Timing};
use sliceprof_core::link::{Readiness, Status, StatusReport};
use sliceprof_core::{ClockOffset, Outcome, RefInstant, Spec};

/// The outcome of a target whose agent has been away since the window, for so long.
fn outcome_after(hosts: u32, away: Duration) -> Option<Outcome> {
    let (now, name) = (RefInstant(0), |rank| format!("worker-{rank}"));
    let request = Request::new("id".into(), Spec::new("train".parse().unwrap()), now);
    let mut capture = Capture::new(request, Timing::default());
    let expected = |rank| ExpectedTarget { name: name(rank), rank, agent: name(rank), ..Default::default() };
    capture.step(now, Event::Resolved((0..hosts).map(expected).collect()));
    let status = Status::Ready(Readiness {
        address: "localhost:9012".parse().unwrap(),
        clock: ClockOffset::default(),
        round_trip: Duration::ZERO,
        may_freeze: false,
        backend: None,
        step_clock: None,
    });
    for agent in (0..hosts).map(name) {
        let report =
            StatusReport { capture: "id".into(), round: 1, target: agent.clone(), status: status.clone() };
        capture.step(now, Event::Reported { agent, report });
    }
    let left = capture.record().window.unwrap().end();
    capture.step(left, Event::AgentDown(name(0)));
    capture.step(left + away, Event::Tick);
    capture.targets()[0].status.outcome()
}

#[test]
fn an_agent_in_a_crowd_gets_the_time_that_the_crowd_needs_to_come_back() {
    let seconds = Duration::from_secs;

    assert_eq!(outcome_after(4, seconds(31)), Some(Outcome::Lost));
    assert_eq!(outcome_after(9216, seconds(70)), None);
    assert_eq!(outcome_after(9216, seconds(80)), Some(Outcome::Lost));
}
