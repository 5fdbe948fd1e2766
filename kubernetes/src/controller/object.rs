//! One custom resource, as its task reads and writes it.

use std::sync::Arc;
use std::time::Duration;

use kube::api::{ApiResource, DeleteParams, DynamicObject, PostParams, Preconditions};
use kube::core::Request;
use kube::runtime::events::{Event, EventType, Recorder};
use kube::{Resource, ResourceExt};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sliceprof_core::{ApiError, ErrorCode};
use tokio::time::timeout;

use crate::api::collection;
use crate::{Cluster, clip};

const EVENT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_NOTE: usize = 1024;

pub struct Object {
    pub cluster: Arc<Cluster>,
    resource: ApiResource,
    latest: DynamicObject,
}

impl Object {
    pub fn new(cluster: Arc<Cluster>, resource: ApiResource, latest: DynamicObject) -> Self {
        Self { cluster, resource, latest }
    }

    pub fn namespace(&self) -> &str {
        self.latest.metadata.namespace.as_deref().unwrap_or_default()
    }

    /// Its request id: an object that is deleted and made again is a new request.
    pub fn uid(&self) -> String {
        self.latest.uid().unwrap_or_default()
    }

    /// The name under which it calls the engine, which the manifest and the audit log show.
    pub fn caller(&self) -> String {
        format!("{}/{}/{}", self.resource.plural, self.namespace(), self.latest.name_any())
    }

    pub fn spec<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        T::deserialize(&self.latest.data["spec"]).map_err(|cause| {
            ApiError::invalid(format!(
                "the spec is not usable: {cause}; see `kubectl explain {}.spec`",
                self.resource.plural
            ))
        })
    }

    /// Never a default in place of one that cannot be read: that would pass for an object that has not run yet.
    pub fn status<T: DeserializeOwned + Default>(&self) -> Result<T, ApiError> {
        let status = Option::<T>::deserialize(&self.latest.data["status"]);
        status
            .map(Option::unwrap_or_default)
            .map_err(|cause| ApiError::invalid(format!("its status is not ours: {cause}")))
    }

    fn collection(&self) -> Request {
        collection(&self.resource.api_version, &self.resource.plural, Some(self.namespace()))
    }

    /// Reads it afresh, since a watch may be behind.
    pub async fn refresh(&mut self) -> Result<(), ApiError> {
        let found: Option<DynamicObject> =
            self.cluster.api.get(&self.collection(), &self.latest.name_any()).await?;
        let same = found.filter(|found| found.metadata.uid == self.latest.metadata.uid);
        self.latest = same.ok_or_else(|| ApiError::new(ErrorCode::Conflict, "the object is gone"))?;
        Ok(())
    }

    /// Conditional on the resource version, so that it never lands on a later object of the same name.
    pub async fn set_status(&mut self, status: &(impl Serialize + Sync)) -> Result<(), ApiError> {
        let status = without_nulls(json!(status));
        while self.latest.data["status"] != status {
            let mut wanted = json!(self.latest);
            wanted["status"] = status.clone();
            let (name, body) = (self.latest.name_any(), wanted.to_string().into());
            let request =
                self.collection().replace_subresource("status", &name, &PostParams::default(), body);
            match self.cluster.api.send(request).await {
                Err(error) if error.is(409) || error.is(404) => self.refresh().await?,
                written => {
                    self.latest = written?;
                    break;
                }
            }
        }
        Ok(())
    }

    pub async fn delete(&self) -> Result<(), ApiError> {
        let only_this = Preconditions { uid: Some(self.uid()), resource_version: None };
        let request = self
            .collection()
            .delete(&self.latest.name_any(), &DeleteParams::default().preconditions(only_this));
        match self.cluster.api.send::<IgnoredAny>(request).await {
            Err(error) if !error.is(404) && !error.is(409) => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Publishes an Event. One that is lost is not worth a retry: the status says the same.
    pub async fn announce(&self, type_: EventType, reason: &str, note: &str) {
        let note = Some(clip(note, MAX_NOTE));
        let event = Event { type_, reason: reason.into(), note, action: "Capture".into(), secondary: None };
        let recorder = Recorder::new(self.cluster.api.client.clone(), "sliceprof".into());
        if let Ok(Err(cause)) =
            timeout(EVENT_TIMEOUT, recorder.publish(&event, &self.latest.object_ref(&self.resource))).await
        {
            tracing::warn!(object = self.caller(), "cannot publish an event: {cause}");
        }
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
