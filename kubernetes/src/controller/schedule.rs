//! A ProfileSchedule's life: keep one schedule for it, and show that schedule's runs.

use kube::api::DynamicObject;
use kube::runtime::events::EventType;
use sliceprof_core::capture::Phase;
use sliceprof_core::schedule::{self, Due, Schedule};
use sliceprof_core::{ApiError, ErrorCode};
use tokio::time::sleep;

use super::{Census, Object, STATUS_PACE, reason_for};
use crate::clip;
use crate::crd::status::{MAX_LINE, MAX_MESSAGE, ending, is_too_large, phase_name, whole_second};
use crate::crd::{ProfileScheduleSpec, Run, ScheduleStatus};
use sliceprof_coordinator::Engine;
use sliceprof_coordinator::Leader;
use sliceprof_coordinator::access::audit;

pub fn is_at_rest(object: &DynamicObject) -> bool {
    !object.data["status"]["conditions"].is_null()
}

pub async fn tend(service: &Leader, object: &mut Object) -> Result<(), ApiError> {
    let before: ScheduleStatus = object.status()?;
    if !before.conditions.is_empty() {
        return Ok(());
    }
    let id = match schedule(service, object, &before).await {
        Ok(Some(schedule)) => schedule.id,
        Ok(None) => {
            let message = "the coordinator no longer knows this schedule, and will not start its count again; \
                           create another, and give the coordinator a volume or etcd for its state";
            return fail(object, before, "StateLost", message).await;
        }
        // One that has run before has a job that will be back.
        Err(refusal)
            if matches!(refusal.kind, ErrorCode::Unavailable | ErrorCode::Limit)
                || before.schedule_id.is_some() =>
        {
            let (reason, message) = (Some(reason(&refusal)), Some(clip(&refusal.message, MAX_LINE)));
            object
                .set_status(&ScheduleStatus { phase: Some("Pending".into()), reason, message, ..before })
                .await?;
            return Err(refusal);
        }
        Err(refusal) => return fail(object, before, &reason(&refusal), &refusal.message).await,
    };
    if before.schedule_id.as_ref() != Some(&id) {
        object.announce(EventType::Normal, "Accepted", &format!("schedule {id}")).await;
    }
    loop {
        let status = status(&service.schedules.get(&id).await?, &service.engine);
        object.set_status(&status).await?;
        if !status.conditions.is_empty() {
            object.announce(EventType::Normal, "Finished", &status.message.unwrap_or_default()).await;
            return Ok(());
        }
        sleep(STATUS_PACE).await;
    }
}

/// The object's one schedule, suspended or not as its spec says. `None` if it had a count, and has been lost.
async fn schedule(
    service: &Leader,
    object: &Object,
    status: &ScheduleStatus,
) -> Result<Option<Schedule>, ApiError> {
    let wanted: ProfileScheduleSpec = object.spec()?;
    let (spec, suspended) = (wanted.to_spec(object.namespace())?, wanted.suspend.unwrap_or_default());
    let (schedules, caller) = (&service.schedules, object.caller());
    match schedules.find(&caller, &object.uid()).await {
        Some(known) => schedules.set_suspended(&known.id, suspended).await.map(Some),
        None if status.schedule_id.is_some() && spec.count.is_some() => Ok(None),
        None => schedules.create(&caller, Some(object.uid()), spec, suspended).await.map(Some),
    }
}

fn reason(refusal: &ApiError) -> String {
    if refusal.kind == ErrorCode::Precondition { "NoStepReports".into() } else { reason_for(refusal) }
}

async fn fail(
    object: &mut Object,
    before: ScheduleStatus,
    reason: &str,
    message: &str,
) -> Result<(), ApiError> {
    let status = ScheduleStatus {
        phase: Some("Failed".into()),
        reason: Some(reason.into()),
        message: Some(clip(message, MAX_LINE)),
        conditions: ending(false, reason, message),
        next_time: None,
        next_step: None,
        ..before
    };
    object.set_status(&status).await?;
    object.announce(EventType::Warning, reason, message).await;
    Ok(())
}

fn status(schedule: &Schedule, engine: &Engine) -> ScheduleStatus {
    let is_going = |id: &str| engine.record(id).is_ok_and(|record| record.phase != Phase::Done);
    let has_ended = schedule.is_finished() && !latest_capture(schedule).is_some_and(is_going);
    let message = has_ended.then(|| format!("{} runs were started, and have ended", schedule.started));
    let phase = match (has_ended, schedule.suspended) {
        (true, _) => "Finished",
        (_, true) => "Suspended",
        _ => "Active",
    };
    let mut status = ScheduleStatus {
        phase: Some(phase.into()),
        reason: None,
        conditions: message.as_ref().map(|message| ending(true, phase, message)).unwrap_or_default(),
        message,
        schedule_id: Some(schedule.id.clone()),
        next_time: if let Some(Due::At(time)) = schedule.next {
            Some(whole_second(time.timestamp()))
        } else {
            None
        },
        next_step: if let Some(Due::Step(step)) = schedule.next { Some(step) } else { None },
        started: Some(schedule.started),
        skipped: Some(schedule.skipped),
        runs: schedule.runs.iter().map(|one| run(one, engine)).collect(),
    };
    while is_too_large(&status) && !status.runs.is_empty() {
        status.runs.drain(..status.runs.len().div_ceil(8));
    }
    status
}

fn run(run: &schedule::Run, engine: &Engine) -> Run {
    let line = |text: &str| clip(text, MAX_LINE);
    let when = Run { time: Some(whole_second(run.at.timestamp())), step: run.step, ..Run::default() };
    let id = match &run.capture {
        Ok(id) => id,
        Err(why) => return Run { phase: Some("Skipped".into()), message: Some(line(why)), ..when },
    };
    let started = Run { capture_id: Some(id.clone()), ..when };
    let Ok(view) = engine.record(id).map(|record| record.view(&[])) else { return started };
    Run {
        phase: Some(phase_name(&view)),
        message: view.manifest.message.as_deref().map(line),
        finding: view.manifest.finding.as_deref().map(|text| clip(text, MAX_MESSAGE)),
        path: view.path,
        ..started
    }
}

fn latest_capture(schedule: &Schedule) -> Option<&str> {
    schedule.latest.as_ref()?.capture.as_deref().ok()
}

/// Deletes the schedules whose object is gone, and cancels their last run.
pub async fn sweep(service: &Leader, census: &Census) {
    let mut orphans = service.schedules.list().await;
    orphans.retain(|schedule| census.has_lost(&schedule.caller, schedule.request_id.as_deref()));
    for Schedule { id, caller, spec, .. } in orphans {
        match service.schedules.delete(&id).await {
            Ok(deleted) => {
                audit(&caller, "delete", &spec.capture.job, &id);
                if let Some(capture) = latest_capture(&deleted) {
                    let _ = service.engine.cancel(capture).await;
                }
            }
            Err(refusal) => tracing::warn!(schedule = id, "cannot delete it yet: {refusal}"),
        }
    }
}
