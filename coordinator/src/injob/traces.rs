//! Traces that a job's processes recorded themselves. The engine collects them; this only checks the request.

use std::time::Duration;

use sliceprof_core::capture::{Kind, Record, Request, Submission};
use sliceprof_core::link::{Status, StatusReport};
use sliceprof_core::spec::{HostChoice, JobRef, Length};
use sliceprof_core::{ApiError, Outcome, RefInstant, Spec, TargetResult, Window, check_name};
use sliceprof_proto::link::hand_in_part::Part;
use sliceprof_proto::link::{HandInPart, TraceOffer, TraceSlot};
use tonic::Streaming;

use super::JobService;
use super::members::{Member, forbidden};
use crate::access::{Presented, audit_refusal};
use crate::engine::{Engine, Input, new_id};
use crate::now;
use crate::service::relay::{RelayedFile, next_message};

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

    /// For agents of release 0.1, which do not spool a submitted trace but send it or its result here.
    pub(super) async fn relay_unspooled(
        &self,
        presented: Presented,
        mut parts: Streaming<HandInPart>,
    ) -> Result<(), ApiError> {
        let engine = &self.service.engine;
        let out_of_order = || ApiError::invalid("the trace's parts are out of order");
        let Some(Part::Begin(begin)) = next_message(&mut parts).await?.part else {
            return Err(out_of_order());
        };
        let member = self.members.identify(&presented, begin.process.unwrap_or_default()).await?;
        let unexpected =
            || forbidden(format!("session {} expects no trace from this process", begin.session));
        let is_it = |Record { request, .. }: &Record| {
            request.session == begin.session
                && request.spec.job == member.job
                && matches!(request.kind, Kind::Submitted { .. })
        };
        let Record { request, round, .. } = engine.records(is_it).pop().ok_or_else(unexpected)?;
        let targets = engine.view(&request.id).await?.manifest.targets;
        let target = targets.into_iter().find(|target| target.rank == member.rank).ok_or_else(unexpected)?;
        match target.outcome {
            Outcome::Captured | Outcome::Empty => return Ok(()),
            outcome if outcome.is_final() && !outcome.may_be_spooled() => return Err(unexpected()),
            _ => {}
        }

        // Those who find no turn come back, so that waiting costs the coordinator no buffers.
        let turn = begin.has_data.then(|| self.service.relays.try_acquire()).transpose();
        let turn = turn.map_err(|_| ApiError::conflict("the coordinator is storing other traces"))?;
        let name = request.spec.backend.format().file_name(&target.name);
        let create = |_: &_| RelayedFile::create(engine, &request.logdir, &request.session, &name);
        let mut file = turn.as_ref().map(create).transpose()?;
        let status = loop {
            match (next_message(&mut parts).await?.part, &mut file) {
                (Some(Part::Data(chunk)), Some(file)) => file.write(chunk).await?,
                (Some(Part::End(report)), _) => break StatusReport::try_from(report)?.status,
                _ => return Err(out_of_order()),
            }
        };
        let Status::Settled { result, .. } = &status else { return Err(out_of_order()) };
        if let Some(file) = file {
            file.finish(result.artifacts.sha256().unwrap_or_default()).await?;
        }
        let report = StatusReport { capture: request.id.clone(), round, target: target.name, status };
        engine
            .tell(&request.id, Input::Report { agent: member.agent, report, summary: Default::default() })
            .await;
        Ok(())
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
