//! Shows a job's incidents as Events of its workload, where `kubectl describe` finds them.

use kube::Resource;
use kube::runtime::events::EventType;
use sliceprof_core::ledger::{Incident, IncidentKind};
use sliceprof_core::spec::Workload;

use super::kinds;
use crate::client::KubeClient;

pub async fn publish(client: &KubeClient, workload: &Workload, incident: &Incident) {
    let (type_, reason) = match incident.kind {
        IncidentKind::Hang => (EventType::Warning, "Hang"),
        IncidentKind::Slowdown => (EventType::Warning, "Slowdown"),
        IncidentKind::Crash => (EventType::Warning, "Crash"),
        // Short pauses may come every few steps, and would bury the workload's other Events.
        IncidentKind::Pause if incident.capture_id.is_none() => return,
        IncidentKind::Pause => (EventType::Normal, "Pause"),
    };
    let Some((kind, _)) = kinds::of(workload.kind) else { return };
    let who =
        incident.ranks.iter().zip(&incident.hosts).map(|(rank, host)| format!("rank {rank} ({host}): "));
    let capture = incident.capture_id.as_ref().map(|id| format!("; see `sliceprof show {id}`"));
    let note = String::from_iter(who.chain([incident.cause.clone()]).chain(capture));
    match client.call(client.objects(&kind, Some(&workload.namespace)).get(&workload.name)).await {
        Ok(object) => client.publish(&object.object_ref(&kind), type_, reason, &note).await,
        Err(cause) => tracing::warn!(object = workload.name, "cannot publish an event: {cause}"),
    }
}
