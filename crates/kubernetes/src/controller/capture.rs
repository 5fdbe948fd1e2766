//! A ProfileCapture's life: submit it once, follow it to its end, and delete it when its TTL is up.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::api::DynamicObject;
use kube::runtime::controller::Action;
use kube::runtime::events::EventType;
use sliceprof_coordinator::access::audit;
use sliceprof_coordinator::{Engine, NewCapture};
use sliceprof_core::capture::{Phase, View};
use sliceprof_core::{ErrorCode, Reason};

use super::object::{Object, ReconcileError};
use super::rejection::Rejection;
use super::runtime::{LiveObjects, Reconciler};
use crate::crd::status::{CaptureStatus, StatusReason};
use crate::crd::{ProfileCapture, ProfileCaptureSpec};
use crate::discovery::Discovery;

/// A kubelet needs a moment to report what ended a process.
const KUBELET_LAG: Duration = Duration::from_secs(2);
const TTL_FIELD: &str = "ttlSecondsAfterFinished";

pub struct CaptureReconciler {
    pub engine: Arc<Engine>,
    pub discovery: Arc<Discovery>,
}

#[async_trait::async_trait]
impl Reconciler for CaptureReconciler {
    type Kind = ProfileCapture;

    fn is_terminal(object: &DynamicObject) -> bool {
        !object.data["status"]["completionTime"].is_null() && object.data["spec"][TTL_FIELD].is_null()
    }

    async fn reconcile(&self, object: &mut Object) -> Result<Action, ReconcileError> {
        let before: CaptureStatus = object.status()?;
        if let Some(ended) = before.completion_time {
            return expire(object, ended.0).await;
        }
        let status = match self.submit_once(object, &before).await {
            Ok(id) => {
                self.stop_if_asked(object, &id).await?;
                let mut records = self.engine.watch(&id)?;
                let view = records.borrow().view(&[]);
                if view.phase != Phase::Done && records.has_changed().is_ok() {
                    report_progress(object, &before, &view).await?;
                    let next_phase =
                        async move { drop(records.wait_for(|record| record.phase != view.phase).await) };
                    return Ok(object.requeue_on(next_phase));
                }
                let view = self.engine.ended(&id).await?;
                CaptureStatus::ended(&view, &self.disruptions(&view).await)
            }
            Err(rejection) if rejection.reason.is_transient() => {
                object.set_status(&CaptureStatus::waiting(rejection.reason, &rejection.message)).await?;
                return Err(ReconcileError::NotYet(rejection));
            }
            Err(Rejection { reason, message }) => before.failed(reason, &message),
        };
        object.set_status(&status).await?;
        let session = status.path.map(|path| format!("; the session is {path}"));
        let note: String = [status.message, session].into_iter().flatten().collect();
        match &status.reason {
            Some(reason) => object.publish(EventType::Warning, reason, &note).await,
            None => object.publish(EventType::Normal, "Succeeded", &note).await,
        }
        expire(object, Timestamp::now()).await
    }

    /// Cancels the captures whose object is gone.
    async fn collect_garbage(&self, live: &LiveObjects<'_>) {
        for request in self
            .engine
            .records(|record| record.phase < Phase::Cancelling)
            .into_iter()
            .map(|record| record.request)
        {
            if live.is_orphan(&request.caller, request.request_id.as_deref()) {
                audit(&request.caller, "cancel", &request.spec.job, &request.id);
                if let Err(error) = self.engine.cancel(&request.id).await {
                    tracing::warn!(capture = request.id, "cannot cancel it yet: {error}");
                }
            }
        }
    }
}

impl CaptureReconciler {
    /// The id of the object's one capture, which is created only if there has never been one.
    async fn submit_once(&self, object: &Object, status: &CaptureStatus) -> Result<String, Rejection> {
        if let Some(record) = self.engine.find(&object.caller(), &object.uid()) {
            return Ok(record.request.id);
        } else if let Some(id) = &status.capture_id {
            let message = format!(
                "the coordinator no longer knows capture {id}, and will not record it again; any traces are still in the \
                 logdir. Create another ProfileCapture, and give the coordinator a volume or etcd for its state"
            );
            return Err(Rejection { reason: StatusReason::StateLost, message });
        }
        let ProfileCaptureSpec { request, stop, .. } = object.spec()?;
        if stop == Some(true) {
            let message = "it was stopped before it started; create it without spec.stop".into();
            return Err(Rejection { reason: StatusReason::Capture(Reason::Cancelled), message });
        }
        let (caller, spec) = (object.caller(), request.to_spec(object.namespace())?);
        Ok(self
            .engine
            .enqueue(NewCapture { caller, request_id: Some(object.uid()), trigger: None, spec })
            .await?)
    }

    async fn stop_if_asked(&self, object: &Object, id: &str) -> Result<(), ReconcileError> {
        if object.is_spec_new && object.spec_field("stop") == true {
            match self.engine.stop(id).await {
                Err(error) if error.kind == ErrorCode::Precondition => {
                    object.publish(EventType::Warning, "CannotStop", &error.message).await;
                }
                stopped => drop(stopped?),
            }
        }
        Ok(())
    }

    /// By target: what happened to its pod, if the capture lost any target.
    async fn disruptions(&self, view: &View) -> HashMap<String, String> {
        let targets = &view.manifest.targets;
        let lost_any = targets.iter().any(|target| target.outcome.may_be_spooled());
        let start = view.manifest.window.as_ref().and_then(|window| window.start.parse().ok());
        let Some(start) = start.filter(|_| lost_any) else { return HashMap::new() };
        tokio::time::sleep(KUBELET_LAG).await;
        self.discovery.disruptions(&view.spec, targets, start).await
    }
}

async fn report_progress(
    object: &mut Object,
    before: &CaptureStatus,
    view: &View,
) -> Result<(), ReconcileError> {
    let status = CaptureStatus::running(view);
    object.set_status(&status).await?;
    if before.capture_id.is_none() {
        let note = format!("capture {} of {}", view.manifest.id, view.spec.job);
        object.publish(EventType::Normal, "Accepted", &note).await;
    }
    if view.phase == Phase::Recording && before.phase != status.phase {
        object.publish(EventType::Normal, "Recording", &format!("{} targets", view.tally.expected)).await;
    }
    Ok(())
}

async fn expire(object: &Object, ended: Timestamp) -> Result<Action, ReconcileError> {
    let Some(ttl) = object.spec_field(TTL_FIELD).as_u64() else { return Ok(Action::await_change()) };
    let age = Timestamp::now().duration_since(ended).try_into().unwrap_or_default();
    match Duration::from_secs(ttl).saturating_sub(age) {
        Duration::ZERO => Ok(object.delete().await.map(|()| Action::await_change())?),
        left => Ok(Action::requeue(left)),
    }
}
