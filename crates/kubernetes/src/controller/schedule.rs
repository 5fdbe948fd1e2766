//! A ProfileSchedule's life: keep one schedule for it, and show that schedule's runs.

use std::sync::Arc;

use kube::api::DynamicObject;
use kube::runtime::controller::Action;
use kube::runtime::events::EventType;
use sliceprof_coordinator::access::audit;
use sliceprof_coordinator::{Engine, Schedules};
use sliceprof_core::capture::Phase;
use sliceprof_core::schedule::{self, Due, RunResult, Schedule};

use super::object::{Object, ReconcileError, STATUS_INTERVAL};
use super::rejection::Rejection;
use super::runtime::{LiveObjects, Reconciler};
use crate::crd::status::{
    MAX_LINE, MAX_MESSAGE, StatusReason, final_conditions, is_too_large, phase_name, whole_second,
};
use crate::crd::{ProfileSchedule, ProfileScheduleSpec, Run, ScheduleStatus};
use crate::text::clip;

pub struct ScheduleReconciler {
    pub engine: Arc<Engine>,
    pub schedules: Arc<Schedules>,
}

#[async_trait::async_trait]
impl Reconciler for ScheduleReconciler {
    type Kind = ProfileSchedule;

    fn is_terminal(object: &DynamicObject) -> bool {
        !object.data["status"]["conditions"].is_null()
    }

    async fn reconcile(&self, object: &mut Object) -> Result<Action, ReconcileError> {
        let before: ScheduleStatus = object.status()?;
        if !before.conditions.is_empty() {
            return Ok(Action::await_change());
        }
        let schedule = match self.apply(object, &before).await {
            Ok(schedule) => schedule,
            Err(rejection) => return reject(object, before, rejection).await,
        };
        let status = self.status(&schedule);
        object.set_status(&status).await?;
        if before.schedule_id != status.schedule_id {
            object.publish(EventType::Normal, "Accepted", &format!("schedule {}", schedule.id)).await;
        }
        if status.conditions.is_empty() {
            return Ok(Action::requeue(STATUS_INTERVAL));
        }
        object.publish(EventType::Normal, "Finished", &status.message.unwrap_or_default()).await;
        Ok(Action::await_change())
    }

    /// Deletes the schedules whose object is gone, and cancels their last run.
    async fn collect_garbage(&self, live: &LiveObjects<'_>) {
        let mut orphans = self.schedules.list().await;
        orphans.retain(|schedule| live.is_orphan(&schedule.caller, schedule.request_id.as_deref()));
        for Schedule { id, caller, spec, .. } in orphans {
            match self.schedules.delete(&id).await {
                Ok(deleted) => {
                    audit(&caller, "delete", &spec.capture.job, &id);
                    if let Some(capture) = deleted.latest_capture() {
                        let _ = self.engine.cancel(capture).await;
                    }
                }
                Err(error) => tracing::warn!(schedule = id, "cannot delete it yet: {error}"),
            }
        }
    }
}

impl ScheduleReconciler {
    /// The object's one schedule. `suspend` is applied when it changes, so `sliceprof schedule suspend` holds too.
    async fn apply(&self, object: &Object, status: &ScheduleStatus) -> Result<Schedule, Rejection> {
        let wanted: ProfileScheduleSpec = object.spec()?;
        let (spec, suspended) = (wanted.to_spec(object.namespace())?, wanted.suspend.unwrap_or_default());
        match self.schedules.find(&object.caller(), &object.uid()).await {
            Some(known) if object.is_spec_new => {
                Ok(self.schedules.set_suspended(&known.id, suspended).await?)
            }
            Some(known) => Ok(known),
            None if status.schedule_id.is_some() && spec.count.is_some() => Err(Rejection {
                reason: StatusReason::StateLost,
                message:
                    "the coordinator no longer knows this schedule, and will not start its count again; \
                          create another, and give the coordinator a volume or etcd for its state"
                        .into(),
            }),
            None => Ok(self.schedules.create(&object.caller(), Some(object.uid()), spec, suspended).await?),
        }
    }

    fn status(&self, schedule: &Schedule) -> ScheduleStatus {
        let is_running = |id: &str| self.engine.record(id).is_ok_and(|record| record.phase != Phase::Done);
        let has_ended = schedule.is_finished() && !schedule.latest_capture().is_some_and(is_running);
        let message = has_ended.then(|| format!("{} runs were started, and have ended", schedule.started));
        let phase = match (has_ended, schedule.suspended) {
            (true, _) => "Finished",
            (_, true) => "Suspended",
            _ => "Active",
        };
        let (next_time, next_step) = match schedule.next {
            Some(Due::At(time)) => (Some(whole_second(time.timestamp())), None),
            Some(Due::Step(step)) => (None, Some(step)),
            None => (None, None),
        };
        let mut status = ScheduleStatus {
            phase: Some(phase.into()),
            reason: None,
            conditions: message
                .as_ref()
                .map(|message| final_conditions(true, phase, message))
                .unwrap_or_default(),
            message,
            schedule_id: Some(schedule.id.clone()),
            next_time,
            next_step,
            started: Some(schedule.started),
            skipped: Some(schedule.skipped),
            runs: schedule.runs.iter().map(|run| self.run_status(run)).collect(),
        };
        while is_too_large(&status) && !status.runs.is_empty() {
            status.runs.drain(..status.runs.len().div_ceil(8));
        }
        status
    }

    fn run_status(&self, run: &schedule::Run) -> Run {
        let line = |text: &str| clip(text, MAX_LINE);
        let when = Run { time: Some(whole_second(run.at.timestamp())), step: run.step, ..Run::default() };
        let id = match &run.result {
            RunResult::Started(id) => id,
            RunResult::Skipped(why) => {
                return Run { phase: Some("Skipped".into()), message: Some(line(why)), ..when };
            }
        };
        let started = Run { capture_id: Some(id.clone()), ..when };
        let Ok(view) = self.engine.record(id).map(|record| record.view(&[])) else { return started };
        Run {
            phase: Some(phase_name(&view)),
            message: view.manifest.message.as_deref().map(line),
            finding: view.manifest.finding.as_deref().map(|text| clip(text, MAX_MESSAGE)),
            path: view.path,
            ..started
        }
    }
}

async fn reject(
    object: &mut Object,
    before: ScheduleStatus,
    rejection: Rejection,
) -> Result<Action, ReconcileError> {
    // A schedule that has run before has a job that will be back.
    let may_recover = before.schedule_id.is_some() && rejection.reason != StatusReason::StateLost;
    let (reason, message) = (rejection.reason.to_string(), &rejection.message);
    let status =
        ScheduleStatus { reason: Some(reason.clone()), message: Some(clip(message, MAX_LINE)), ..before };
    if may_recover || rejection.reason.is_transient() {
        object.set_status(&ScheduleStatus { phase: Some("Pending".into()), ..status }).await?;
        return Err(ReconcileError::NotYet(rejection));
    }
    let (phase, conditions) = (Some("Failed".into()), final_conditions(false, &reason, message));
    object
        .set_status(&ScheduleStatus { phase, conditions, next_time: None, next_step: None, ..status })
        .await?;
    object.publish(EventType::Warning, &reason, message).await;
    Ok(Action::await_change())
}
