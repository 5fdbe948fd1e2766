//! One custom resource, as a reconciler reads and writes it.

use std::time::Duration;

use kube::api::{ApiResource, DeleteParams, DynamicObject, PostParams, Preconditions};
use kube::runtime::controller::Action;
use kube::runtime::events::EventType;
use kube::runtime::reflector::ObjectRef;
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sliceprof_core::ApiError;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::rejection::Rejection;
use crate::client::{KubeClient, KubeError};

/// Progress within a phase is written at most this often.
pub const STATUS_INTERVAL: Duration = Duration::from_secs(2);

/// Each is retried.
#[derive(Debug, thiserror::Error)]
pub enum ReconcileError {
    #[error("the object is gone")]
    Gone,
    #[error("its status is not ours: {0}")]
    ForeignStatus(serde_json::Error),
    #[error(transparent)]
    NotYet(Rejection),
    #[error(transparent)]
    Kube(#[from] KubeError),
    #[error(transparent)]
    Engine(#[from] ApiError),
}

#[derive(Clone)]
pub struct Object {
    client: KubeClient,
    kind: ApiResource,
    wakeups: mpsc::Sender<ObjectRef<DynamicObject>>,
    latest: DynamicObject,
    /// This generation of the spec has not been acted on yet.
    pub is_spec_new: bool,
}

impl Object {
    pub async fn read(
        client: KubeClient,
        kind: ApiResource,
        watched: &DynamicObject,
        wakeups: mpsc::Sender<ObjectRef<DynamicObject>>,
    ) -> Result<Self, ReconcileError> {
        let mut object = Self { client, kind, wakeups, latest: watched.clone(), is_spec_new: true };
        object.refresh().await.map(|()| object)
    }

    pub fn namespace(&self) -> &str {
        self.latest.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub fn generation(&self) -> Option<i64> {
        self.latest.metadata.generation
    }

    /// Its request id: an object that is deleted and made again is a new request.
    pub fn uid(&self) -> String {
        self.latest.uid().unwrap_or_default()
    }

    /// The name under which it calls the engine, which the manifest and the audit log show.
    pub fn caller(&self) -> String {
        format!("{}/{}/{}", self.kind.plural, self.namespace(), self.latest.name_any())
    }

    pub fn spec<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        T::deserialize(&self.latest.data["spec"]).map_err(|cause| {
            ApiError::invalid(format!(
                "the spec is not usable: {cause}; see `kubectl explain {}.spec`",
                self.kind.plural
            ))
        })
    }

    /// One field of the spec, which can be read even where another cannot.
    pub fn spec_field(&self, name: &str) -> &Value {
        &self.latest.data["spec"][name]
    }

    /// Never a default in place of one that cannot be read: that would pass for an object that has not run yet.
    pub fn status<T: DeserializeOwned + Default>(&self) -> Result<T, ReconcileError> {
        let status = Option::<T>::deserialize(&self.latest.data["status"]);
        status.map(Option::unwrap_or_default).map_err(ReconcileError::ForeignStatus)
    }

    fn api(&self) -> Api<DynamicObject> {
        self.client.objects(&self.kind, Some(self.namespace()))
    }

    async fn refresh(&mut self) -> Result<(), ReconcileError> {
        let found = self.client.call(self.api().get_opt(&self.latest.name_any())).await?;
        self.latest = found.filter(|found| found.uid() == self.latest.uid()).ok_or(ReconcileError::Gone)?;
        Ok(())
    }

    /// Conditional on the resource version, so that it never lands on a later object of the same name.
    pub async fn set_status(&mut self, status: &(impl Serialize + Sync)) -> Result<(), ReconcileError> {
        let status = without_nulls(json!(status));
        while self.latest.data["status"] != status {
            let (mut wanted, params) = (self.latest.clone(), PostParams::default());
            wanted.data["status"] = status.clone();
            match self.client.call(self.api().replace_status(&wanted.name_any(), &params, &wanted)).await {
                Err(KubeError::Conflict(_)) => self.refresh().await?,
                Err(KubeError::NotFound(_)) => return Err(ReconcileError::Gone),
                written => {
                    self.latest = written?;
                    break;
                }
            }
        }
        Ok(())
    }

    pub async fn delete(&self) -> Result<(), KubeError> {
        let params = DeleteParams::default()
            .preconditions(Preconditions { uid: Some(self.uid()), resource_version: None });
        match self.client.call(self.api().delete(&self.latest.name_any(), &params)).await {
            Ok(_) | Err(KubeError::NotFound(_) | KubeError::Conflict(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    pub async fn publish(&self, type_: EventType, reason: &str, note: &str) {
        self.client.publish(&self.latest.object_ref(&self.kind), type_, reason, note).await;
    }

    /// Asks for the next reconcile after [`STATUS_INTERVAL`], or as soon as `change` completes.
    pub fn requeue_on(&self, change: impl Future<Output = ()> + Send + 'static) -> Action {
        let (wakeups, this) =
            (self.wakeups.clone(), ObjectRef::from_obj_with(&self.latest, self.kind.clone()));
        tokio::spawn(async move {
            if timeout(STATUS_INTERVAL, change).await.is_ok() {
                let _ = wakeups.try_send(this);
            }
        });
        Action::requeue(STATUS_INTERVAL)
    }
}

/// As the API server will store it, so that an unchanged status is seen to be unchanged.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        Value::Object(fields) => fields
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key, without_nulls(value)))
            .collect(),
        other => other,
    }
}
