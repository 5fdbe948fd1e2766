//! Keeps the engine in step with the custom resources, and their status in step with the engine.
//!
//! Each object that has work left has a task. There are no finalizers, so an uninstalled coordinator blocks no
//! deletion: a sweep ends whatever has lost its object, even while no coordinator ran.

mod capture;
mod object;
mod schedule;

use std::collections::{HashMap, HashSet};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::{BoxFuture, join_all};
use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event, watcher};
use sliceprof_core::{ApiError, ErrorCode, Reason};
use tokio::time::{MissedTickBehavior, interval, sleep};
use tokio_util::task::AbortOnDropHandle;

use self::object::Object;
use super::Cluster;
use super::crd::{ProfileCapture, ProfileSchedule};
use sliceprof_coordinator::Leader;

const SWEEP_EVERY: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(2);
/// Progress within a phase is written at most this often.
const STATUS_PACE: Duration = Duration::from_secs(2);

/// One kind of custom resource.
struct Controller {
    resource: ApiResource,
    /// Does all that is left to do for an object. It may be dropped at any point, and run again.
    tend: for<'a> fn(&'a Leader, &'a mut Object) -> BoxFuture<'a, Result<(), ApiError>>,
    /// Whether there is nothing to tend, which spares a restart one request for each old object.
    is_at_rest: fn(&DynamicObject) -> bool,
    sweep: for<'a> fn(&'a Leader, &'a Census) -> BoxFuture<'a, ()>,
}

/// The objects that exist, of one kind and in one scope.
struct Census {
    /// How the names begin under which those objects call the engine.
    callers: String,
    uids: HashSet<String>,
}

impl Census {
    /// Whether `caller` asked for something on behalf of an object that is gone.
    fn has_lost(&self, caller: &str, request_id: Option<&str>) -> bool {
        caller.starts_with(&self.callers) && request_id.is_some_and(|uid| !self.uids.contains(uid))
    }
}

pub async fn run(cluster: Arc<Cluster>, service: Leader) {
    let controllers = [
        Controller {
            resource: ApiResource::erase::<ProfileCapture>(&()),
            tend: |service, object| Box::pin(capture::tend(service, object)),
            is_at_rest: capture::is_at_rest,
            sweep: |service, census| Box::pin(capture::sweep(service, census)),
        },
        Controller {
            resource: ApiResource::erase::<ProfileSchedule>(&()),
            tend: |service, object| Box::pin(schedule::tend(service, object)),
            is_at_rest: schedule::is_at_rest,
            sweep: |service, census| Box::pin(schedule::sweep(service, census)),
        },
    ];
    let scopes = cluster.settings.scopes();
    let each = controllers.iter().flat_map(|controller| scopes.iter().map(move |scope| (controller, *scope)));
    let following: Vec<_> =
        each.map(|(controller, scope)| controller.follow(&cluster, &service, scope)).collect();
    join_all(following).await;
}

impl Controller {
    async fn follow(&self, cluster: &Arc<Cluster>, service: &Leader, scope: Option<&str>) {
        let (client, plural) = (cluster.api.client.clone(), &self.resource.plural);
        // Untyped, so that one tenant's unreadable object cannot stop the watch for all.
        let objects = match scope {
            Some(namespace) => kube::Api::<DynamicObject>::namespaced_with(client, namespace, &self.resource),
            None => kube::Api::all_with(client, &self.resource),
        };
        let mut events = pin!(watcher(objects, watcher::Config::default().page_size(100)).default_backoff());
        let callers =
            format!("{plural}/{}", scope.map(|namespace| format!("{namespace}/")).unwrap_or_default());
        let mut census = Census { callers, uids: HashSet::new() };
        let (mut is_counted, mut last_complaint) = (false, String::new());
        let mut tasks = HashMap::new();
        let mut sweeps = interval(SWEEP_EVERY);
        sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let event = tokio::select! {
                Some(event) = events.next() => event,
                _ = sweeps.tick(), if is_counted => {
                    tasks.retain(|uid, _| census.uids.contains(uid));
                    (self.sweep)(service, &census).await;
                    continue;
                }
            };
            match event {
                Ok(Event::Init) => (census.uids, is_counted) = (HashSet::new(), false),
                Ok(Event::Apply(found) | Event::InitApply(found))
                    if found.metadata.deletion_timestamp.is_none() =>
                {
                    let (uid, generation) = (found.uid().unwrap_or_default(), found.metadata.generation);
                    census.uids.insert(uid.clone());
                    // Our own status writes leave the generation as it is.
                    if !(self.is_at_rest)(&found)
                        && tasks.get(&uid).is_none_or(|(seen, _)| *seen != generation)
                    {
                        tasks.insert(uid, (generation, self.spawn(cluster, service, found)));
                    } else if tasks.get(&uid).is_some_and(|(seen, _)| *seen != generation) {
                        tasks.remove(&uid);
                    }
                }
                Ok(Event::Delete(gone) | Event::Apply(gone) | Event::InitApply(gone)) => {
                    census.uids.remove(&gone.uid().unwrap_or_default());
                    sweeps.reset_immediately();
                }
                Ok(Event::InitDone) => {
                    (is_counted, last_complaint) = (true, String::new());
                    sweeps.reset_immediately();
                }
                Err(error) => {
                    let complaint = match &error {
                        watcher::Error::InitialListFailed(kube::Error::Api(status)) if status.code == 404 => {
                            is_counted = true;
                            "its CRD is not installed; run `sliceprof crd | kubectl apply --server-side -f -`"
                                .into()
                        }
                        watcher::Error::WatchError(status) if status.code == 410 => continue,
                        _ => error.to_string(),
                    };
                    if complaint != last_complaint {
                        tracing::warn!("cannot watch {plural}: {complaint}; trying again until it works");
                        last_complaint = complaint;
                    }
                }
            }
        }
    }

    fn spawn(&self, cluster: &Arc<Cluster>, service: &Leader, found: DynamicObject) -> AbortOnDropHandle<()> {
        let (tend, service) = (self.tend, service.clone());
        let mut object = Object::new(cluster.clone(), self.resource.clone(), found);
        AbortOnDropHandle::new(tokio::spawn(async move {
            let mut last_complaint = String::new();
            loop {
                let tended = async {
                    object.refresh().await?;
                    tend(&service, &mut object).await
                };
                match tended.await {
                    Ok(()) => return,
                    Err(refusal)
                        if refusal.kind == ErrorCode::Conflict || refusal.message == last_complaint => {}
                    Err(refusal) => {
                        tracing::warn!(object = object.caller(), "{refusal}; trying again until it works");
                        last_complaint = refusal.message;
                    }
                }
                sleep(RETRY).await;
            }
        }))
    }
}

/// The status reason for a request that the engine turns down.
fn reason_for(refusal: &ApiError) -> String {
    match refusal.kind {
        ErrorCode::NotFound => Reason::JobNotFound.to_string(),
        ErrorCode::Forbidden => Reason::LogdirForbidden.to_string(),
        ErrorCode::Precondition => Reason::JobBusy.to_string(),
        ErrorCode::Limit => "LimitReached".into(),
        ErrorCode::Unavailable => "Unavailable".into(),
        ErrorCode::Invalid | ErrorCode::Conflict | ErrorCode::Unauthenticated => {
            Reason::InvalidSpec.to_string()
        }
    }
}
