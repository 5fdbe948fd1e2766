//! Captures of PyTorch, whose profiler begins and ends between steps.

use super::{Capture, Plan, Target};
use crate::link::{Readiness, Status};
use crate::spec::{Backend, Length};
use crate::steps::{StepRange, first_in_common};
use crate::{Outcome, RefInstant, TargetResult};

impl Capture {
    /// Only the agents know which profiler a process has. A session holds one kind of trace.
    pub(super) fn adopt_backend(&mut self) {
        let is_kineto = |ready: &Readiness| ready.backend == Some(Backend::Kineto);
        if self.record.request.spec.backend != Backend::Xla || !self.ready().any(is_kineto) {
            return;
        }
        self.record.request.spec.backend = Backend::Kineto;
        let message = "it has XLA's profiler, and other ranks have PyTorch's; capture it apart, with --hosts";
        self.targets.settle_all(|target| {
            let is_other = readiness(target).is_some_and(|ready| !is_kineto(ready));
            is_other.then(|| TargetResult::failure(Outcome::Failed, message))
        });
    }

    /// Ranks that each began at their next step after `start` could differ by one, so they get the numbers.
    /// With the pace known, a count of steps needs no probe either.
    pub(super) fn choose_steps(&mut self, start: RefInstant) {
        let clocks: Option<Vec<_>> = self.ready().map(|ready| ready.step_clock).collect();
        self.record.steps = clocks.and_then(|clocks| {
            let (first, period) = first_in_common(&clocks, start)?;
            let count = match self.record.request.spec.length {
                Length::Steps { count, .. } => {
                    let window =
                        Some(period.saturating_mul(count)).filter(|it| *it <= self.timing.max_window)?;
                    // A window that was too short once has been lengthened, and that stands.
                    let (Plan::Probe(planned) | Plan::Record(planned)) = self.record.plan;
                    self.record.plan = Plan::Record(window.max(planned));
                    count.into()
                }
                Length::Duration(window) | Length::OpenEnded(window) => {
                    (window.div_duration_f64(period).round() as i64).max(1)
                }
            };
            Some(StepRange { first, last: first.saturating_add(count - 1) })
        });
    }

    fn ready(&self) -> impl Iterator<Item = &Readiness> {
        self.targets().iter().filter_map(readiness)
    }
}

fn readiness(target: &Target) -> Option<&Readiness> {
    if let Status::Ready(ready) = &target.status { Some(ready) } else { None }
}
