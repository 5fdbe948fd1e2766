//! What a job asks of the coordinator, through its agent: to report its [`steps`], to take [`captures`] of it, and
//! to collect the [`traces`] that its processes recorded themselves.

mod captures;
mod members;
mod steps;
mod traces;

use sliceprof_core::ApiError;
use sliceprof_proto::link::job_link_server::{JobLink, JobLinkServer};
use sliceprof_proto::link::{
    CaptureJson, CaptureQuery, Identity, JobCapture, Noted, Process, StepReply, StepReport, TraceOffer,
    TraceSlot, TracingNote,
};
use sliceprof_proto::status_from;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use self::members::{Member, Members};
use crate::access::Presented;
use crate::service::Service;

const MAX_MESSAGE: usize = 1 << 20;

type Answer<T> = Result<Response<T>, Status>;

pub(crate) fn add_routes(routes: Routes, service: Service) -> Routes {
    let jobs = JobService { members: Members::new(service.clone()), steps: steps::Steps::default(), service };
    routes.add_service(JobLinkServer::new(jobs).max_decoding_message_size(MAX_MESSAGE))
}

struct JobService {
    service: Service,
    members: Members,
    steps: steps::Steps,
}

impl JobService {
    /// Finds out which process of which job is speaking.
    async fn open<T>(
        &self,
        request: Request<T>,
        process: fn(&T) -> Option<Process>,
    ) -> Result<(Member, T), Status> {
        let presented = Presented::in_grpc(&request);
        let asked = request.into_inner();
        let member = self.members.identify(&presented, process(&asked).unwrap_or_default()).await;
        Ok((member.map_err(status_from)?, asked))
    }
}

fn answer<T>(result: Result<T, ApiError>) -> Answer<T> {
    result.map(Response::new).map_err(status_from)
}

#[tonic::async_trait]
impl JobLink for JobService {
    async fn identify(&self, request: Request<Process>) -> Answer<Identity> {
        let (member, _) = self.open(request, |process| Some(process.clone())).await?;
        answer(Ok(Identity { address: member.address.to_string(), rank: member.rank }))
    }

    async fn report_steps(&self, request: Request<StepReport>) -> Answer<StepReply> {
        let (member, report) = self.open(request, |asked| asked.process.clone()).await?;
        answer(self.steps.report(&self.service, &member, report).await)
    }

    async fn note_tracing(&self, request: Request<TracingNote>) -> Answer<Noted> {
        let (member, note) = self.open(request, |asked| asked.process.clone()).await?;
        self.steps.note_tracing(&member, note.is_tracing);
        answer(Ok(Noted {}))
    }

    async fn start_capture(&self, request: Request<JobCapture>) -> Answer<CaptureJson> {
        let (member, asked) = self.open(request, |asked| asked.process.clone()).await?;
        answer(captures::start(&self.service.engine, &member, asked).await)
    }

    async fn follow_capture(&self, request: Request<CaptureQuery>) -> Answer<CaptureJson> {
        let (member, query) = self.open(request, |asked| asked.process.clone()).await?;
        answer(captures::follow(&self.service.engine, &member, &query).await)
    }

    async fn stop_capture(&self, request: Request<CaptureQuery>) -> Answer<CaptureJson> {
        let (member, query) = self.open(request, |asked| asked.process.clone()).await?;
        answer(captures::stop(&self.service.engine, &member, &query.id).await)
    }

    async fn join_session(&self, request: Request<TraceOffer>) -> Answer<TraceSlot> {
        let (member, offer) = self.open(request, |asked| asked.process.clone()).await?;
        answer(self.submit(member, offer).await)
    }
}
