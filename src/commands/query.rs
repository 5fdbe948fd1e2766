//! `sliceprof jobs` and `sliceprof list`.

use serde_json::json;
use sliceprof_client::Stub;
use sliceprof_core::capture::{Phase, View};
use sliceprof_core::spec::JobRef;
use sliceprof_proto::v1;

use crate::exit::Exit;
use crate::flags::connection::ConnectionFlags;
use crate::terminal::{self, Audience, plain};

const PAGE: usize = 500;

#[derive(Debug, clap::Args)]
pub struct JobsArgs {
    /// Print one line of JSON for each job
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: ConnectionFlags,
}

#[derive(Debug, clap::Args)]
pub struct ListArgs {
    /// Only this job's captures
    #[arg(long, value_name = "NAME")]
    job: Option<JobRef>,
    /// At most this many [default: all that are kept]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Print one line of JSON for each capture: its manifest, and the session's path
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: ConnectionFlags,
}

pub async fn jobs(args: JobsArgs) -> anyhow::Result<Exit> {
    let mut jobs = Vec::new();
    for (client, name) in args.connection.all().await? {
        let known = all_pages(usize::MAX, async |page_size, page_token| {
            let request = v1::ListJobsRequest { page_size, page_token };
            let page = client.call(Stub::list_jobs, request).await?;
            Ok((page.jobs, page.next_page_token))
        });
        let known = known.await?;
        jobs.extend(name.filter(|_| known.is_empty()).map(|name| v1::Job { name, ..v1::Job::default() }));
        jobs.extend(known);
    }
    if args.json {
        jobs.iter().for_each(|job| {
            let mut line = json!({"name": job.name, "expected": job.expected, "connected": job.connected});
            if let (Some(state), phase) = condition(job) {
                (line["state"], line["phase"]) = (state.into(), phase.into());
                (line["step"], line["goodput"]) = (job.step.into(), job.goodput.into());
            }
            terminal::json(&line)
        });
    } else if jobs.is_empty() {
        terminal::note(
            "there are no jobs; start one with `sliceprof run -- COMMAND`, or `sliceprof agent --target job=…`",
        );
    } else {
        let headings = ["JOB", "PHASE", ">STEP", ">GOODPUT", ">EXPECTED", ">CONNECTED"];
        terminal::table(&headings, &Vec::from_iter(jobs.iter().map(job_row)));
    }
    Ok(Exit::Success)
}

/// Its state and its phase, as `status` names them.
fn condition(job: &v1::Job) -> (Option<String>, Option<String>) {
    let word = |number: i32, name: &str| Some(name.split_once('_')?.1.to_lowercase()).filter(|_| number != 0);
    (word(job.state, job.state().as_str_name()), word(job.phase, job.phase().as_str_name()))
}

fn job_row(job: &v1::Job) -> Vec<String> {
    let phase = match condition(job) {
        (Some(state), _) if state == "stalled" => state,
        (Some(state), Some(phase)) if state == "gone" && matches!(&*phase, "starting" | "training") => state,
        (_, phase) => phase.unwrap_or_default(),
    };
    vec![
        plain(&job.name),
        phase,
        job.step.map(|step| step.to_string()).unwrap_or_default(),
        job.goodput.map(|share| format!("{:.0}%", share * 100.0)).unwrap_or_default(),
        job.expected.to_string(),
        job.connected.to_string(),
    ]
}

pub async fn list(args: ListArgs) -> anyhow::Result<Exit> {
    let client = match args.connection.coordinator {
        Some(_) => args.connection.client()?,
        None => args.connection.job(args.job.clone()).await?.0,
    };
    let job = args.job.map(|job| job.to_string()).unwrap_or_default();
    let captures = all_pages(args.limit.unwrap_or(usize::MAX), async |page_size, page_token| {
        let request = v1::ListCapturesRequest { page_size, page_token, job: job.clone() };
        let page = client.call(Stub::list_captures, request).await?;
        Ok((page.captures.into_iter().map(View::try_from).collect::<Result<_, _>>()?, page.next_page_token))
    });
    let captures: Vec<View> = captures.await?;
    if args.json {
        for brief in captures {
            // A list leaves the targets out, and a manifest has them. One may pass its retention meanwhile.
            let view = client.get(&brief.manifest.id).await.unwrap_or(brief);
            terminal::print_capture(&view, Audience { json: true, remote: None });
        }
    } else if captures.is_empty() {
        terminal::note("there are no captures");
    } else {
        terminal::table(
            &["ID", "JOB", "CREATED", "STATE", ">HOSTS", "FINDING"],
            &Vec::from_iter(captures.iter().map(row)),
        );
    }
    Ok(Exit::Success)
}

fn row(view: &View) -> Vec<String> {
    let manifest = &view.manifest;
    let state = if view.phase == Phase::Done { manifest.state.to_string() } else { view.phase.to_string() };
    let hosts = format!("{}/{}", view.tally.captured, view.tally.expected);
    let remark = manifest.finding.as_ref().or(manifest.message.as_ref()).map_or("", String::as_str);
    let created = terminal::to_the_second(&manifest.created);
    vec![plain(&manifest.id), plain(&manifest.job), created, state, hosts, plain(remark)]
}

/// `fetch` takes a page size and a token, and gives a page and the next token.
pub async fn all_pages<T>(
    limit: usize,
    fetch: impl AsyncFn(i32, String) -> anyhow::Result<(Vec<T>, String)>,
) -> anyhow::Result<Vec<T>> {
    let (mut items, mut token) = (Vec::new(), String::new());
    while items.len() < limit {
        let (page, next) = fetch(PAGE.min(limit - items.len()) as i32, token).await?;
        items.extend(page);
        token = next;
        if token.is_empty() {
            break;
        }
    }
    Ok(items)
}
