//! `sliceprof.v1.Coordinator`. Every call checks its caller's right to the job, reads as much as writes.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use sliceprof_core::capture::{Phase, Record, View};
use sliceprof_core::schedule::{Schedule, ScheduleSpec};
use sliceprof_core::spec::JobRef;
use sliceprof_core::{ApiError, RefInstant};
use sliceprof_proto::status_from;
use sliceprof_proto::v1::coordinator_server::Coordinator;
use sliceprof_proto::v1::{self, Capture};
use tokio::time::{Instant, timeout_at};
use tonic::{Request, Response, Status};

use super::paging::page;
use super::{Replies, Service};
use crate::access::{Presented, Principal, audit};
use crate::engine::NewCapture;
use crate::now;
use crate::oncall::Glance;
use crate::registry::JobSummary;

/// Progress within a phase is sent at most this often. A new phase is sent at once.
const WATCH_PACE: Duration = Duration::from_millis(100);

type Answer<T> = Result<Response<T>, Status>;
/// A capture's records, and the phase and time of the last one sent.
type Watching = (tokio::sync::watch::Receiver<Record>, Option<(Phase, Instant)>);

#[tonic::async_trait]
impl Coordinator for Service {
    type WatchCaptureStream = Replies<Capture>;
    type DownloadTraceStream = Replies<v1::DownloadTraceResponse>;

    async fn create_capture(&self, request: Request<v1::CreateCaptureRequest>) -> Answer<Capture> {
        self.serve(request, async |caller, v1::CreateCaptureRequest { request_id, spec }| {
            let request_id = Some(request_id).filter(|id| !id.is_empty());
            let id =
                self.engine.create(NewCapture { request_id, ..new_capture(caller, spec).await? }).await?;
            self.engine.view(&id).await.map(Capture::from)
        })
        .await
    }

    async fn check_capture(&self, request: Request<v1::CheckCaptureRequest>) -> Answer<Capture> {
        self.serve(request, async |caller, asked: v1::CheckCaptureRequest| {
            self.engine.check(new_capture(caller, asked.spec).await?).await.map(Capture::from)
        })
        .await
    }

    async fn get_capture(&self, request: Request<v1::GetCaptureRequest>) -> Answer<Capture> {
        self.serve(request, async |caller, v1::GetCaptureRequest { id }| {
            self.allowed(&caller, &id, None).await?;
            self.engine.view(&id).await.map(Capture::from)
        })
        .await
    }

    async fn list_captures(
        &self,
        request: Request<v1::ListCapturesRequest>,
    ) -> Answer<v1::ListCapturesResponse> {
        self.serve(request, async |caller, v1::ListCapturesRequest { page_size, page_token, job }| {
            let job: Option<JobRef> =
                Some(job).filter(|job| !job.is_empty()).map(|job| job.parse()).transpose()?;
            let after = parse_token(&page_token)?;
            let records = self.engine.records(|Record { request, .. }| {
                !request.dry_run
                    && job.as_ref().is_none_or(|job| request.spec.job == *job)
                    && after.is_none_or(|after| (request.created, request.id.as_str()) < after)
            });
            let token = |record: &Record| format!("{}.{}", record.request.created.0, record.request.id);
            let (records, next_page_token) =
                page(&caller, records, page_size, |r| r.request.spec.job.clone(), token).await?;
            Ok(v1::ListCapturesResponse { captures: records.iter().map(brief).collect(), next_page_token })
        })
        .await
    }

    async fn watch_capture(&self, request: Request<v1::WatchCaptureRequest>) -> Answer<Replies<Capture>> {
        self.serve(request, async |caller, v1::WatchCaptureRequest { id }| {
            self.allowed(&caller, &id, None).await?;
            self.updates(id)
        })
        .await
    }

    async fn stop_capture(&self, request: Request<v1::StopCaptureRequest>) -> Answer<Capture> {
        self.serve(request, async |caller, v1::StopCaptureRequest { id }| {
            self.allowed(&caller, &id, Some("stop")).await?;
            self.engine.stop(&id).await.map(Capture::from)
        })
        .await
    }

    async fn cancel_capture(&self, request: Request<v1::CancelCaptureRequest>) -> Answer<Capture> {
        self.serve(request, async |caller, v1::CancelCaptureRequest { id }| {
            self.allowed(&caller, &id, Some("cancel")).await?;
            self.engine.cancel(&id).await.map(Capture::from)
        })
        .await
    }

    async fn download_trace(
        &self,
        request: Request<v1::DownloadTraceRequest>,
    ) -> Answer<Self::DownloadTraceStream> {
        self.serve(request, async |caller, v1::DownloadTraceRequest { id, target }| {
            let record = self.allowed(&caller, &id, Some("download")).await?;
            self.download(&record, &target).await
        })
        .await
    }

    async fn list_jobs(&self, request: Request<v1::ListJobsRequest>) -> Answer<v1::ListJobsResponse> {
        self.serve(request, async |caller, v1::ListJobsRequest { page_size, page_token }| {
            let known = self.jobs().into_values().filter(|(_, wire)| wire.name > page_token);
            let (known, next_page_token) =
                page(&caller, known, page_size, |(job, _)| job.clone(), |(_, wire)| wire.name.clone())
                    .await?;
            let jobs = known.into_iter().map(|(_, wire)| wire).collect();
            Ok(v1::ListJobsResponse { jobs, next_page_token })
        })
        .await
    }

    async fn get_job_status(&self, request: Request<v1::GetJobStatusRequest>) -> Answer<v1::JobStatus> {
        self.serve(request, async |caller, v1::GetJobStatusRequest { job, since }| {
            let job = job.parse()?;
            caller.check(&job).await?;
            let since = since.map(Duration::try_from).transpose();
            let since =
                since.map_err(|_| ApiError::invalid("since is negative; give a duration such as 12h"))?;
            self.engine.job_status(&job, now() - since.unwrap_or(Duration::MAX)).map(Into::into)
        })
        .await
    }

    async fn create_schedule(&self, request: Request<v1::CreateScheduleRequest>) -> Answer<v1::Schedule> {
        self.serve(request, async |caller, v1::CreateScheduleRequest { request_id, spec, suspended }| {
            let spec = ScheduleSpec::try_from(spec.unwrap_or_default())?;
            caller.check(&spec.capture.job).await?;
            let request_id = Some(request_id).filter(|id| !id.is_empty());
            Ok(self.with_outcomes(self.schedules.create(&caller.name, request_id, spec, suspended).await?))
        })
        .await
    }

    async fn get_schedule(&self, request: Request<v1::GetScheduleRequest>) -> Answer<v1::Schedule> {
        self.serve(request, async |caller, v1::GetScheduleRequest { id }| {
            self.allowed_schedule(&caller, &id, None).await.map(|one| self.with_outcomes(one))
        })
        .await
    }

    async fn list_schedules(
        &self,
        request: Request<v1::ListSchedulesRequest>,
    ) -> Answer<v1::ListSchedulesResponse> {
        self.serve(request, async |caller, v1::ListSchedulesRequest { page_size, page_token }| {
            let mut all = self.schedules.list().await;
            all.retain(|schedule| schedule.id > page_token);
            let (page, next_page_token) =
                page(&caller, all, page_size, |one| one.spec.capture.job.clone(), |one| one.id.clone())
                    .await?;
            Ok(v1::ListSchedulesResponse {
                schedules: page.into_iter().map(|one| self.with_outcomes(one)).collect(),
                next_page_token,
            })
        })
        .await
    }

    async fn suspend_schedule(&self, request: Request<v1::SuspendScheduleRequest>) -> Answer<v1::Schedule> {
        self.serve(request, async |caller, v1::SuspendScheduleRequest { id }| {
            self.allowed_schedule(&caller, &id, Some("suspend")).await?;
            self.schedules.set_suspended(&id, true).await.map(|one| self.with_outcomes(one))
        })
        .await
    }

    async fn resume_schedule(&self, request: Request<v1::ResumeScheduleRequest>) -> Answer<v1::Schedule> {
        self.serve(request, async |caller, v1::ResumeScheduleRequest { id }| {
            self.allowed_schedule(&caller, &id, Some("resume")).await?;
            self.schedules.set_suspended(&id, false).await.map(|one| self.with_outcomes(one))
        })
        .await
    }

    async fn delete_schedule(&self, request: Request<v1::DeleteScheduleRequest>) -> Answer<v1::Schedule> {
        self.serve(request, async |caller, v1::DeleteScheduleRequest { id }| {
            self.allowed_schedule(&caller, &id, Some("delete")).await?;
            self.schedules.delete(&id).await.map(|one| self.with_outcomes(one))
        })
        .await
    }
}

impl Service {
    /// Identifies the caller, and turns a refusal into a status.
    async fn serve<Asked, Answered, Work: Future<Output = Result<Answered, ApiError>>>(
        &self,
        request: Request<Asked>,
        work: impl FnOnce(Principal, Asked) -> Work,
    ) -> Answer<Answered> {
        let presented = Presented::in_grpc(&request);
        let caller = self.access.caller(&presented).await.map_err(status_from)?;
        work(caller, request.into_inner()).await.map(Response::new).map_err(status_from)
    }

    async fn allowed(
        &self,
        caller: &Principal,
        id: &str,
        audited_as: Option<&str>,
    ) -> Result<Record, ApiError> {
        let record = self.engine.record(id)?;
        permit(caller, &record.request.spec.job, id, audited_as).await.map(|()| record)
    }

    async fn allowed_schedule(
        &self,
        caller: &Principal,
        id: &str,
        audited_as: Option<&str>,
    ) -> Result<Schedule, ApiError> {
        let schedule = self.schedules.get(id).await?;
        permit(caller, &schedule.spec.capture.job, id, audited_as).await.map(|()| schedule)
    }

    /// By name: those that have agents, and those that have a ledger.
    fn jobs(&self) -> BTreeMap<String, (JobRef, v1::Job)> {
        let watched = self.engine.each_ledger(|job, ledger| {
            let glance = Glance::of(job, ledger, now());
            let wire = v1::Job {
                name: job.to_string(),
                phase: ledger.phase().map(v1::job_status::Phase::from).unwrap_or_default().into(),
                state: v1::job_status::State::from(glance.state).into(),
                step: glance.step,
                goodput: glance.goodput(),
                expected: ledger.size(),
                connected: 0,
            };
            Some((wire.name.clone(), (job.clone(), wire)))
        });
        let mut jobs = BTreeMap::from_iter(watched);
        for JobSummary { job, expected, connected } in self.engine.registry.jobs() {
            let name = job.to_string();
            let (_, wire) = jobs.entry(name.clone()).or_insert((job, v1::Job { name, ..Default::default() }));
            (wire.expected, wire.connected) = (expected, connected);
        }
        jobs
    }

    /// The schedule, with how each run's capture has gone.
    fn with_outcomes(&self, schedule: Schedule) -> v1::Schedule {
        let mut schedule = v1::Schedule::from(schedule);
        for run in schedule.runs.iter_mut().chain(&mut schedule.last_run) {
            if let Some(v1::schedule::run::Result::Capture(id)) = &run.result
                && let Ok(record) = self.engine.record(id)
            {
                let capture = brief(&record);
                (run.capture_state, run.message) = (capture.state, capture.message);
            }
        }
        schedule
    }

    fn updates(&self, id: String) -> Result<Replies<Capture>, ApiError> {
        let start = (self.engine.watch(&id)?, None);
        let engine = self.engine.clone();
        let next = move |state: Option<Watching>| {
            let (engine, id) = (engine.clone(), id.clone());
            async move {
                let (mut records, sent) = state?;
                if let Some((phase, at)) = sent {
                    records.changed().await.ok()?;
                    let _ =
                        timeout_at(at + WATCH_PACE, records.wait_for(|record| record.phase != phase)).await;
                }
                let record = records.borrow_and_update().clone();
                if record.phase == Phase::Done {
                    return Some((engine.view(&id).await.map(Capture::from).map_err(status_from), None));
                }
                Some((Ok(brief(&record)), Some((records, Some((record.phase, Instant::now()))))))
            }
        };
        Ok(futures::stream::unfold(Some(start), next).boxed())
    }
}

async fn permit(
    caller: &Principal,
    job: &JobRef,
    id: &str,
    audited_as: Option<&str>,
) -> Result<(), ApiError> {
    caller.check(job).await?;
    audited_as.inspect(|action| audit(&caller.name, action, job, id));
    Ok(())
}

async fn new_capture(caller: Principal, spec: Option<v1::CaptureSpec>) -> Result<NewCapture, ApiError> {
    let spec = sliceprof_core::Spec::try_from(spec.unwrap_or_default())?;
    caller.check(&spec.job).await?;
    Ok(NewCapture { caller: caller.name, request_id: None, trigger: None, spec })
}

/// Without the parts that grow with the job or the window.
fn brief(record: &Record) -> Capture {
    let mut view: View = record.view(&[]);
    view.manifest.common_steps.clear();
    view.into()
}

fn parse_token(token: &str) -> Result<Option<(RefInstant, &str)>, ApiError> {
    let parsed =
        token.split_once('.').and_then(|(created, id)| Some((RefInstant(created.parse().ok()?), id)));
    if parsed.is_none() && !token.is_empty() {
        return Err(ApiError::invalid(
            "the page token is not one of ours; pass next_page_token on unchanged",
        ));
    }
    Ok(parsed)
}
