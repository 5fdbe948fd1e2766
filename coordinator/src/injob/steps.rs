//! The steps that a job reports through `StepReporter`, on their way to its ledger and its schedules.
//!
//! In a synchronous job every process sees the same steps, so only the lowest rank that reports is heard. The others
//! are told to pause, and ask again now and then in case it has gone.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use sliceprof_core::capture::{Phase, Record};
use sliceprof_core::ledger::{BUDGET_PERIOD, SlowStepRule};
use sliceprof_core::spec::{JobRef, Length};
use sliceprof_core::time::millis;
use sliceprof_core::{ApiError, RefInstant, Spec};
use sliceprof_proto::link::step_report::{SlowSteps, Step};
use sliceprof_proto::link::{StepReply, StepReport};

use super::members::Member;
use crate::engine::Engine;
use crate::now;
use crate::service::Service;

/// The reporter is replaced once it has been silent for this long, and for three of its steps.
const SILENCE: Duration = Duration::from_secs(3);
const PAUSE_PER_RANK: Duration = Duration::from_secs(2);
const MAX_PAUSE: Duration = Duration::from_secs(120);
/// A step that began this soon after profiling may still pay for it, and its report took time to come.
const AFTERMATH: Duration = Duration::from_secs(1);
/// How long a process counts as tracing if its agent never says that it has ended.
const MAX_TRACING: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Steps(Mutex<HashMap<JobRef, Job>>);

#[derive(Default)]
struct Job {
    reporter: Option<Reporter>,
    /// By rank: when its own trace ended, or will be taken to have.
    tracing_until: HashMap<u32, RefInstant>,
    active: RefInstant,
}

#[derive(Clone, Copy)]
struct Reporter {
    rank: u32,
    replace_after: RefInstant,
}

impl Steps {
    pub async fn report(
        &self,
        service: &Service,
        member: &Member,
        report: StepReport,
    ) -> Result<StepReply, ApiError> {
        let (engine, mut reply) = (&service.engine, StepReply::default());
        let rule = report.slow_steps.map(rule).transpose()?;
        let spec = |window| Spec { length: Length::Duration(window), ..Spec::new(member.job.clone()) };
        // The job hears of a window that is too long now, not when the slowdown has come.
        rule.and_then(|rule| rule.window)
            .map_or(Ok(()), |window| spec(window).validate(&engine.policy.limits))?;
        let Some(last) = report.steps.last() else { return Ok(reply) };

        // A loop that waits for its devices only now and then is silent for as long as its longest step.
        let longest = report.steps.iter().filter_map(time_of).max();
        if let Some(pause) = self.with(&member.job, |job| job.pause_for(member.rank, longest)) {
            return Ok(StepReply { pause_ms: millis(pause), ..reply });
        }
        service.schedules.step_reported(&member.job, last.number);

        let is_profiled = self.with(&member.job, |job| job.was_profiled(engine, member, &report.steps));
        let timed = |step: &Step| (step.number, time_of(step).filter(|_| !is_profiled));
        let steps = Vec::from_iter(report.steps.iter().map(timed));
        reply.notes.extend(engine.take_steps(&member.job, &report.platform, &steps, rule).await);
        Ok(reply)
    }

    pub fn note_tracing(&self, member: &Member, is_tracing: bool) {
        let until = now() + if is_tracing { MAX_TRACING } else { Duration::ZERO };
        self.with(&member.job, |job| job.tracing_until.insert(member.rank, until));
    }

    fn with<T>(&self, job: &JobRef, work: impl FnOnce(&mut Job) -> T) -> T {
        let mut jobs = self.0.lock();
        if !jobs.contains_key(job) {
            jobs.retain(|_, job| now().since(job.active) < BUDGET_PERIOD);
        }
        let job = jobs.entry(job.clone()).or_default();
        job.active = now();
        work(job)
    }
}

impl Job {
    /// Makes `rank` the reporter, unless a lower one is.
    fn pause_for(&mut self, rank: u32, step_time: Option<Duration>) -> Option<Duration> {
        if let Some(reporter) =
            self.reporter.filter(|reporter| reporter.rank < rank && now() < reporter.replace_after)
        {
            let pause = PAUSE_PER_RANK.saturating_mul(rank - reporter.rank).min(MAX_PAUSE);
            return Some(pause.mul_f64(rand::random_range(0.5..1.0)));
        }
        let silence = step_time.unwrap_or_default().saturating_mul(3).max(SILENCE);
        let earlier =
            self.reporter.filter(|reporter| reporter.rank == rank).map(|reporter| reporter.replace_after);
        self.reporter =
            Some(Reporter { rank, replace_after: earlier.unwrap_or_default().max(now() + silence) });
        None
    }

    /// Steps that a profiler may have slowed are no evidence, either of a slowdown or of its end.
    fn was_profiled(&mut self, engine: &Engine, member: &Member, steps: &[Step]) -> bool {
        let now = now();
        let span = steps.iter().filter_map(time_of).fold(AFTERMATH, Duration::saturating_add);
        let since = now - span;
        self.tracing_until.retain(|_, until| *until >= since);
        let is_of_job = |record: &Record| record.request.spec.job == member.job;
        let has_overlapped = |record: &Record| {
            record.request.records()
                && record.phase != Phase::Pending
                && record.verdict.as_ref().is_none_or(|verdict| verdict.finished >= since)
        };
        !self.tracing_until.is_empty()
            || !engine.records(|record| is_of_job(record) && has_overlapped(record)).is_empty()
    }
}

fn time_of(step: &Step) -> Option<Duration> {
    step.time_ns.map(Duration::from_nanos)
}

fn rule(
    SlowSteps { factor, sustain, cooldown_ns, budget, window_ns }: SlowSteps,
) -> Result<SlowStepRule, ApiError> {
    let (cooldown, window) = (Duration::from_nanos(cooldown_ns), window_ns.map(Duration::from_nanos));
    SlowStepRule { factor, sustain, cooldown, budget, window }.checked()
}
