//! Runs kube's `Controller` for one kind of custom resource.
//!
//! There are no finalizers, so an uninstalled coordinator blocks no deletion. Garbage collection ends the work of
//! objects that are gone, even if they went while no coordinator ran.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt, TryStreamExt};
use kube::api::{ApiResource, DynamicObject, ObjectMeta};
use kube::runtime::controller::{Action, Controller};
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher::{self, Event, watcher};
use kube::runtime::{WatchStreamExt, predicates};
use kube::{Api, Resource, ResourceExt};
use moka::future::Cache;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::timeout;
use tokio_stream::wrappers::{ReceiverStream, WatchStream};

use super::object::{Object, ReconcileError};
use crate::cache;
use crate::client::KubeClient;

const GC_INTERVAL: Duration = Duration::from_secs(2);
const RETRY_DELAY: Duration = Duration::from_secs(2);
/// How long an object stays cached after a reconcile, and how often one error is logged.
const CACHE_TTL: Duration = Duration::from_secs(60);
const MAX_WAKEUPS: usize = 1024;

#[async_trait::async_trait]
pub trait Reconciler: Send + Sync + 'static {
    type Kind: Resource<DynamicType = ()>;
    /// Whether nothing is left to do, which spares a restart one request for each old object.
    fn is_terminal(object: &DynamicObject) -> bool;
    async fn reconcile(&self, object: &mut Object) -> Result<Action, ReconcileError>;
    async fn collect_garbage(&self, live: &LiveObjects<'_>);
}

pub struct LiveObjects<'a> {
    kind: ApiResource,
    scope: Option<&'a str>,
    store: Store<DynamicObject>,
}

impl LiveObjects<'_> {
    /// Whether a capture or a schedule was made for an object of this kind and scope that is now gone.
    pub fn is_orphan(&self, caller: &str, request_id: Option<&str>) -> bool {
        let ([plural, namespace, name], Some(uid)) = (&caller.split('/').collect::<Vec<_>>()[..], request_id)
        else {
            return false;
        };
        let is_owner = |object: Arc<DynamicObject>| {
            object.metadata.uid.as_deref() == Some(uid) && object.metadata.deletion_timestamp.is_none()
        };
        *plural == self.kind.plural
            && self.scope.is_none_or(|scope| scope == *namespace)
            && !self
                .store
                .get(&ObjectRef::new_with(name, self.kind.clone()).within(namespace))
                .is_some_and(is_owner)
    }
}

struct Context<R> {
    reconciler: R,
    client: KubeClient,
    wakeups: mpsc::Sender<ObjectRef<DynamicObject>>,
    /// By uid: the generation last reconciled, and the object as that left it. The watch lags behind our own writes.
    reconciled: Cache<String, (Option<i64>, Object)>,
    logged: Cache<String, ()>,
}

pub async fn run<R: Reconciler>(reconciler: R, client: &KubeClient, scope: Option<&str>) {
    let kind = ApiResource::erase::<R::Kind>(&());
    let (writer, listed, deleted) =
        (Writer::new(kind.clone()), watch::Sender::new(()), Arc::new(Notify::new()));
    let live = LiveObjects { kind: kind.clone(), scope, store: writer.as_reader() };
    let (relists, on_deletion) = (WatchStream::from_changes(listed.subscribe()), deleted.clone());
    let spec_changes = events(client.objects(&kind, scope), kind.plural.clone())
        .modify(keep_identity::<R>)
        .reflect(writer)
        .inspect_ok(move |event| match event {
            Event::Delete(_) => on_deletion.notify_one(),
            // The store shows a new list only once it is whole, which is after its objects were queued.
            Event::InitDone => listed.send_replace(()),
            Event::Init | Event::InitApply(_) | Event::Apply(_) => {}
        })
        .applied_objects()
        .predicate_filter(predicates::generation, Default::default());

    let (wakeups, woken) = mpsc::channel(MAX_WAKEUPS);
    let (reconciled, logged) = (cache::with_ttl(CACHE_TTL), cache::with_ttl(CACHE_TTL));
    let context = Arc::new(Context { reconciler, client: client.clone(), wakeups, reconciled, logged });
    let controller = Controller::for_stream_with(spec_changes, live.store.clone(), kind)
        .reconcile_all_on(relists)
        .reconcile_on(ReceiverStream::new(woken))
        .run(reconcile, |_, _, _| Action::requeue(RETRY_DELAY), context.clone());
    let collect_garbage = async {
        while live.store.wait_until_ready().await.is_ok() {
            context.reconciler.collect_garbage(&live).await;
            let _ = timeout(GC_INTERVAL, deleted.notified()).await;
        }
    };
    tokio::join!(controller.for_each(|_| ready(())), collect_garbage);
}

/// Untyped, so that one tenant's unreadable object cannot stop the watch for all. Errors are logged and retried.
fn events(
    api: Api<DynamicObject>,
    plural: String,
) -> impl Stream<Item = watcher::Result<Event<DynamicObject>>> {
    let mut last_error = String::new();
    watcher(api, watcher::Config::default().page_size(100)).default_backoff().filter_map(move |event| {
        let (event, error) = match event {
            Ok(event) => {
                if matches!(event, Event::InitDone) {
                    last_error.clear();
                }
                return ready(Some(Ok(event)));
            }
            Err(watcher::Error::WatchError(status)) if status.code == 410 => return ready(None),
            // With no CRD there are no objects, so what earlier ones started is garbage.
            Err(watcher::Error::InitialListFailed(kube::Error::Api(status))) if status.code == 404 => (
                Some(Ok(Event::InitDone)),
                "its CRD is not installed; run `sliceprof crd | kubectl apply --server-side -f -`".into(),
            ),
            Err(error) => (None, error.to_string()),
        };
        if error != last_error {
            tracing::warn!("cannot watch {plural}: {error}; trying again until it works");
            last_error = error;
        }
        ready(event)
    })
}

/// Finished objects pile up in a cluster, each with up to 16 KiB of status, so the store keeps only what names them.
fn keep_identity<R: Reconciler>(object: &mut DynamicObject) {
    object.data = serde_json::json!({"isTerminal": R::is_terminal(object)});
    let ObjectMeta { name, namespace, uid, generation, deletion_timestamp, .. } =
        std::mem::take(&mut object.metadata);
    object.metadata =
        ObjectMeta { name, namespace, uid, generation, deletion_timestamp, ..ObjectMeta::default() };
}

async fn reconcile<R: Reconciler>(
    watched: Arc<DynamicObject>,
    context: Arc<Context<R>>,
) -> Result<Action, ReconcileError> {
    if watched.data["isTerminal"] == true || watched.metadata.deletion_timestamp.is_some() {
        return Ok(Action::await_change());
    }
    let (uid, kind) = (watched.uid().unwrap_or_default(), ApiResource::erase::<R::Kind>(&()));
    let step = async {
        let mut object = match context.reconciled.remove(&uid).await {
            Some((generation, object)) if generation >= watched.metadata.generation => object,
            _ => Object::read(context.client.clone(), kind, &watched, context.wakeups.clone()).await?,
        };
        let generation = object.generation();
        let action = context.reconciler.reconcile(&mut object).await?;
        object.is_spec_new = false;
        context.reconciled.insert(uid.clone(), (generation, object)).await;
        Ok(action)
    };
    let result = step.await;
    if let Err(error) = &result
        && !matches!(error, ReconcileError::Gone)
        && context.logged.entry(format!("{uid} {error}")).or_default().await.is_fresh()
    {
        tracing::warn!(
            namespace = watched.namespace(),
            object = watched.name_any(),
            "{error}; trying again until it works"
        );
    }
    result
}
