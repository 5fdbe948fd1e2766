//! A loop's steps and pace, from its hook's reports.

use std::collections::VecDeque;
use std::time::Duration;

use sliceprof_core::ledger::{Progress, StepTimes};
use sliceprof_proto::link::step_report::Step;
use tokio::time::Instant;

use super::message::{Ask, Report};

const MAX_UNREPORTED: usize = 1024;

pub struct Steps {
    source: u64,
    /// The step that began last, and when by the hook's clock.
    last: Option<(i64, u64)>,
    times: StepTimes,
    queued: usize,
    active: Instant,
    /// The step time and usual idle time that the hook was last told.
    told: (Option<Duration>, Duration),
    /// For schedules and the slow-step trigger.
    pub unreported: VecDeque<Step>,
}

impl Steps {
    pub fn new(now: Instant) -> Self {
        Self {
            source: 0,
            last: None,
            times: StepTimes::default(),
            queued: 0,
            active: now,
            told: (None, Duration::ZERO),
            unreported: VecDeque::new(),
        }
    }

    /// Gives the loop's pace, if the hook should be told it again.
    pub fn take(&mut self, Report { source, steps, idle_ns, queued }: Report) -> Option<Ask> {
        if std::mem::replace(&mut self.source, source) != source {
            (self.last, self.times) = (None, StepTimes::default());
        }
        self.active = Instant::now().checked_sub(Duration::from_nanos(idle_ns)).unwrap_or(self.active);
        self.queued = queued;
        let mut ended = Vec::new();
        for (number, began, idle_ns) in steps {
            // A job may mark only every so many steps, or mark one step twice.
            if self.last.is_some_and(|(last, _)| last == number) {
                continue;
            }
            let time_ns = self.last.replace((number, began)).and_then(|(last, last_began)| {
                Some(began.checked_sub(last_began)? / u64::try_from(number.checked_sub(last)?).ok()?)
            });
            ended.extend(time_ns.map(|time| (Duration::from_nanos(time), Duration::from_nanos(idle_ns))));
            self.unreported.push_back(Step { number, time_ns });
        }
        self.unreported.drain(..self.unreported.len().saturating_sub(MAX_UNREPORTED));
        self.times.extend(&ended);

        let (step_time, usual_idle) = (self.times.step_time(queued), self.times.usual_idle());
        let differs = |new: Duration, old: Duration| new.abs_diff(old) > old / 10;
        let is_news = differs(step_time.unwrap_or_default(), self.told.0.unwrap_or_default())
            || differs(usual_idle, self.told.1);
        is_news.then(|| {
            self.told = (step_time, usual_idle);
            let nanos = |time: Duration| time.as_nanos() as u64;
            Ask::Pace { step_time_ns: step_time.map(nanos), usual_idle_ns: nanos(usual_idle) }
        })
    }

    pub fn progress(&self) -> Progress {
        Progress {
            step: self.last.map(|(number, _)| number),
            step_time: self.times.step_time(self.queued),
            usual_idle: self.times.usual_idle(),
            idle: self.active.elapsed(),
            ..Progress::default()
        }
    }
}
