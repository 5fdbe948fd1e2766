//! `sliceprof schedule`.

use std::time::Duration;

use serde_json::json;
use sliceprof_client::{Client, Stub, request_id_or_new};
use sliceprof_core::ApiError;
use sliceprof_core::schedule::{Every, ScheduleSpec};
use sliceprof_core::spec::JobRef;
use sliceprof_core::time::{human, millis, parse_duration};
use sliceprof_logdir::Location;
use sliceprof_proto::v1::schedule::{Next, run};
use sliceprof_proto::v1::{self, Schedule};

use super::query::all_pages;
use crate::exit::Exit;
use crate::flags::connection::ConnectionFlags;
use crate::flags::spec::SpecFlags;
use crate::terminal::{self, plain};

const AFTER_HELP: &str = "\
Examples:
  sliceprof schedule create --job train --every 30m --duration 2s
  sliceprof schedule create --job train --every-steps 1000 --steps 5 --count 10

The coordinator keeps schedules across restarts. A run is skipped while the one before is still going.";

#[derive(Debug, clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Add a schedule; its first run comes after one interval
    Create(Box<CreateArgs>),
    /// List the schedules
    List(Common),
    /// Show a schedule and its recent runs
    Show(OneArgs),
    /// Start no more runs until `resume`
    Suspend(OneArgs),
    /// Go on, one interval from now
    Resume(OneArgs),
    /// Remove a schedule; its captures stay
    Delete(OneArgs),
}

#[derive(Debug, clap::Args)]
struct Common {
    /// Print one line of JSON for each schedule
    #[arg(long, help_heading = None::<&str>)]
    json: bool,
    #[command(flatten)]
    connection: ConnectionFlags,
}

#[derive(Debug, clap::Args)]
struct OneArgs {
    /// The schedule's id
    id: String,
    #[command(flatten)]
    common: Common,
}

#[derive(Debug, clap::Args)]
struct CreateArgs {
    /// The job: NAME, or NAMESPACE/KIND/NAME on Kubernetes
    #[arg(long, value_name = "NAME")]
    job: JobRef,
    /// Run this often, as in 90s or 30m
    #[arg(long, value_parser = parse_duration, allow_hyphen_values = true, value_name = "TIME")]
    every: Option<Duration>,
    /// Run every N steps, of a job that runs under `sliceprof run` or uses the Python package
    #[arg(long, value_name = "N")]
    every_steps: Option<u32>,
    /// End after this many captures [default: never]
    #[arg(long, value_name = "N")]
    count: Option<u32>,
    /// The least time from one run's start to the next [default: 10s]
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    min_gap: Option<Duration>,
    /// How many started runs, and how many skipped ones, to list [default: 10]
    #[arg(long, value_name = "N")]
    history_limit: Option<u32>,
    /// Start no run until `resume`
    #[arg(long)]
    suspended: bool,
    /// gs://… or s3://… [default: the coordinator's own]
    #[arg(long, value_name = "URL")]
    logdir: Option<String>,
    /// Make the command safe to repeat: the same id gives the same schedule
    #[arg(long, value_name = "TEXT")]
    request_id: Option<String>,
    #[command(flatten)]
    spec: SpecFlags,
    #[command(flatten)]
    common: Common,
}

pub async fn run(args: Args) -> anyhow::Result<Exit> {
    let common = match &args.action {
        Action::Create(create) => &create.common,
        Action::List(common) => common,
        Action::Show(one) | Action::Suspend(one) | Action::Resume(one) | Action::Delete(one) => &one.common,
    };
    let client = match (&common.connection.coordinator, &args.action) {
        (Some(_), _) => common.connection.client()?,
        (None, Action::Create(create)) => crate::local::running(Some(create.job.clone()), None).await?.0,
        (None, _) => crate::local::running(None, None).await?.0,
    };
    let schedules = args.action.perform(&client).await?;
    match (&args.action, &schedules[..]) {
        _ if common.json => schedules.iter().for_each(print_json),
        (Action::Delete(one), _) => terminal::out(&format!("deleted schedule {}", plain(&one.id))),
        (_, []) => terminal::note("there are no schedules"),
        (Action::Show(_), [schedule]) => {
            print_table(&schedules);
            print_runs(schedule);
        }
        _ => print_table(&schedules),
    }
    Ok(Exit::Success)
}

impl Action {
    async fn perform(&self, client: &Client) -> anyhow::Result<Vec<Schedule>> {
        Ok(vec![match self {
            Self::Create(create) => {
                let request = create.request()?;
                client.call(Stub::create_schedule, request).await?
            }
            Self::List(_) => {
                let page = async |page_size, page_token| {
                    let request = v1::ListSchedulesRequest { page_size, page_token };
                    let page = client.call(Stub::list_schedules, request).await?;
                    Ok((page.schedules, page.next_page_token))
                };
                return all_pages(usize::MAX, page).await;
            }
            Self::Show(OneArgs { id, .. }) => {
                client.call(Stub::get_schedule, v1::GetScheduleRequest { id: id.clone() }).await?
            }
            Self::Suspend(OneArgs { id, .. }) => {
                client.call(Stub::suspend_schedule, v1::SuspendScheduleRequest { id: id.clone() }).await?
            }
            Self::Resume(OneArgs { id, .. }) => {
                client.call(Stub::resume_schedule, v1::ResumeScheduleRequest { id: id.clone() }).await?
            }
            Self::Delete(OneArgs { id, .. }) => {
                client.call(Stub::delete_schedule, v1::DeleteScheduleRequest { id: id.clone() }).await?
            }
        }])
    }
}

impl CreateArgs {
    fn request(&self) -> Result<v1::CreateScheduleRequest, ApiError> {
        if self.logdir.as_deref().is_some_and(|logdir| !Location::is_url(logdir)) {
            return Err(ApiError::invalid(
                "a schedule cannot fill a folder on this machine; give a bucket, or leave --logdir out",
            ));
        }
        let spec = ScheduleSpec {
            capture: sliceprof_core::Spec {
                logdir: self.logdir.clone(),
                ..self.spec.spec(self.job.clone())?
            },
            every: Every::from_fields(self.every, self.every_steps)?,
            count: self.count,
            history_limit: self.history_limit,
            min_gap: self.min_gap,
        };
        let request_id = request_id_or_new(self.request_id.as_deref());
        Ok(v1::CreateScheduleRequest { request_id, spec: Some(spec.into()), suspended: self.suspended })
    }
}

/// The job, and the interval as a time or as steps.
fn essentials(schedule: &Schedule) -> (String, Option<Duration>, Option<u32>) {
    let spec = schedule.spec.clone().unwrap_or_default();
    (
        spec.capture.unwrap_or_default().job,
        spec.every.and_then(|every| every.try_into().ok()),
        spec.every_steps,
    )
}

fn state(schedule: &Schedule) -> String {
    schedule.state().as_str_name().trim_start_matches("STATE_").to_lowercase()
}

/// The capture that a run started, and else why it was skipped.
fn result(run: &v1::schedule::Run) -> (Option<&str>, Option<&str>) {
    match &run.result {
        Some(run::Result::Capture(id)) => (Some(id), None),
        Some(run::Result::Skipped(why)) => (None, Some(why)),
        None => (None, None),
    }
}

/// How a run's capture stands, and why if it did not succeed. Both are unknown past the capture's retention.
fn outcome(run: &v1::schedule::Run) -> (Option<String>, Option<&str>) {
    let state = Some(run.capture_state()).filter(|state| *state != v1::State::Unspecified);
    let state = state.map(|state| state.as_str_name().trim_start_matches("STATE_").to_lowercase());
    (state, Some(run.message.as_str()).filter(|message| !message.is_empty()))
}

fn outcome_text(run: &v1::schedule::Run) -> String {
    let (state, message) = outcome(run);
    plain(&Vec::from_iter(state.as_deref().into_iter().chain(message)).join(": "))
}

fn print_json(schedule: &Schedule) {
    let (job, every, every_steps) = essentials(schedule);
    let run = |run: &v1::schedule::Run| {
        let ((capture, skipped), (state, message)) = (result(run), outcome(run));
        let time = run.time.map(|time| time.to_string());
        json!({"time": time, "step": run.step, "capture": capture, "skipped": skipped, "state": state, "message": message})
    };
    terminal::json(&json!({
        "id": schedule.id,
        "job": job,
        "state": state(schedule),
        "every_ms": every.map(millis),
        "every_steps": every_steps,
        "next_time": if let Some(Next::NextTime(time)) = schedule.next { Some(time.to_string()) } else { None },
        "next_step": if let Some(Next::NextStep(step)) = schedule.next { Some(step) } else { None },
        "started": schedule.started,
        "skipped": schedule.skipped,
        "last_run": schedule.last_run.as_ref().map(run),
        "runs": Vec::from_iter(schedule.runs.iter().map(run)),
    }));
}

fn print_table(schedules: &[Schedule]) {
    let row = |schedule: &Schedule| {
        let (job, every, steps) = essentials(schedule);
        let every = every.map_or_else(|| format!("{} steps", steps.unwrap_or(0)), human);
        let next = schedule.next.map(|next| match next {
            Next::NextTime(time) => terminal::to_the_second(&time.to_string()),
            Next::NextStep(step) => format!("step {step}"),
        });
        let counts = [schedule.started, schedule.skipped].map(|count| count.to_string());
        [
            [plain(&schedule.id), plain(&job), every, state(schedule), next.unwrap_or_default()].as_slice(),
            &counts,
            &[schedule.last_run.as_ref().map(outcome_text).unwrap_or_default()],
        ]
        .concat()
    };
    let headings = ["ID", "JOB", "EVERY", "STATE", "NEXT", ">STARTED", ">SKIPPED", "LAST CAPTURE"];
    terminal::table(&headings, &Vec::from_iter(schedules.iter().map(row)));
}

fn print_runs(schedule: &Schedule) {
    let row = |run: &v1::schedule::Run| {
        let (capture, skipped) = result(run);
        vec![
            terminal::to_the_second(&run.time.unwrap_or_default().to_string()),
            run.step.map(|step| step.to_string()).unwrap_or_default(),
            plain(&capture.map_or_else(|| format!("skipped: {}", skipped.unwrap_or_default()), String::from)),
            outcome_text(run),
        ]
    };
    if !schedule.runs.is_empty() {
        terminal::out("");
        terminal::table(
            &["TIME", ">STEP", "CAPTURE", "STATE"],
            &Vec::from_iter(schedule.runs.iter().map(row)),
        );
    }
}
