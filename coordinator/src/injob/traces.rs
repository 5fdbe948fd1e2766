//! Traces that a job's processes recorded themselves. The engine collects them; this only checks the request.

use std::time::Duration;

use sliceprof_core::capture::{Kind, Request, Submission};
use sliceprof_core::spec::{HostChoice, JobRef, Length};
use sliceprof_core::{ApiError, Outcome, RefInstant, Spec, TargetResult, Window, check_name};
use sliceprof_proto::link::{TraceOffer, TraceSlot};

use super::JobService;
use super::members::Member;
use crate::access::audit_refusal;
use crate::engine::{Engine, new_id};
use crate::now;

const MAX_LABEL: usize = 64;

impl JobService {
    pub(super) async fn submit(&self, member: Member, offer: TraceOffer) -> Result<TraceSlot, ApiError> {
        let (engine, caller) = (&self.service.engine, member.caller());
        check_name("label", &offer.label)?;
        let logdir =
            logdir_for(engine, &member.job, &offer).map_err(|error| audit_refusal(&caller, error))?;
        let window =
            Window { start: RefInstant(offer.start), duration: Duration::from_nanos(offer.duration_ns) };
        let spec = Spec {
            length: Length::Duration(window.duration),
            backend: offer.backend().into(),
            hosts: if offer.all_processes {
                HostChoice::All
            } else {
                HostChoice::Ranks(vec![member.rank..=member.rank])
            },
            ..Spec::new(member.job)
        };
        let (id, label) = (new_id(), offer.label.chars().take(MAX_LABEL).collect::<String>());
        let request = Request {
            session: format!("{}_{label}_{}", window.start.session_stamp(), &id[..8]),
            caller,
            trigger: Some(format!("the job's Profiler: {label}")),
            kind: Kind::Submitted { label },
            logdir,
            ..Request::new(id, spec, now())
        };
        let failure = offer
            .why_empty
            .map(|why| TargetResult::failure(Outcome::Empty, why.chars().take(1000).collect::<String>()));
        let Member { agent, rank, address, .. } = member;
        Ok(engine.submit(request, Submission { agent, rank, address, window, failure }).await?.into())
    }
}

/// The logdir with its subfolder, under the same rules as any capture's.
fn logdir_for(engine: &Engine, job: &JobRef, offer: &TraceOffer) -> Result<String, ApiError> {
    let allowed = |logdir| engine.validate(&Spec { logdir, ..Spec::new(job.clone()) });
    let base = allowed(Some(offer.logdir.clone()).filter(|logdir| !logdir.is_empty()))?;
    if offer.subfolder.is_empty() {
        return Ok(base);
    }
    offer.subfolder.split('/').try_for_each(|part| check_name("subfolder", part))?;
    let under = |base: &str| allowed(Some(format!("{}/{}", base.trim_end_matches('/'), offer.subfolder)));
    under(&base).or_else(|error| match job {
        // Of a default logdir that namespaces share, a workload may choose folders only in its own part.
        JobRef::Workload(workload) if offer.logdir.is_empty() => {
            under(&format!("{base}/{}", workload.namespace))
        }
        _ => Err(error),
    })
}
