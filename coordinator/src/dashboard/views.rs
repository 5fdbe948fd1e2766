//! The ledgers as the page wants them. Times are Unix milliseconds, and no answer grows with a job's size.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use serde_json::{Value, json};
use sliceprof_core::RefInstant;
use sliceprof_core::capture::{Record, View};
use sliceprof_core::ledger::{Attempt, Incident, IncidentKind, Ledger, RankStatus};
use sliceprof_core::spec::{Backend, JobRef};

use crate::engine::Engine;
use crate::now;
use crate::oncall::{Glance, JobNotes, unix_ms, wording};
use crate::registry::JobSummary;

/// How long a job that has failed or fallen silent is listed as needing attention.
const RECENT: Duration = Duration::from_secs(3600);
const MAX_RANKS: usize = 8;
const MAX_CAPTURES: usize = 100;
const MAX_NODES: usize = 1000;
const MAX_LATEST: usize = 3;

fn ms(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e3
}

pub fn rows(engine: &Engine) -> Vec<(JobRef, String)> {
    let unwatched =
        engine.registry.jobs().into_iter().map(|known| (known.job.clone(), unwatched_row(&known)));
    let mut rows: HashMap<_, _> = unwatched.collect();
    // One at a time, so that no report waits long for the ledgers.
    for job in engine.each_ledger(|job, _| Some(job.clone())) {
        rows.extend(engine.read_ledger(&job, |ledger| (job.clone(), row(engine, &job, ledger, now()))));
    }
    rows.into_iter().map(|(job, row)| (job, row.to_string())).collect()
}

/// Of a job that has agents, but does not run under `sliceprof run`.
fn unwatched_row(known: &JobSummary) -> Value {
    json!({"job": known.job, "ranks": known.expected, "open": [], "findings": []})
}

fn row(engine: &Engine, job: &JobRef, ledger: &Ledger, now: RefInstant) -> Value {
    let glance = Glance::of(job, ledger, now);
    let began = glance.attempt.as_ref().map(|attempt| attempt.began);
    json!({
        "job": job,
        "state": glance.state,
        "phase": ledger.phase(),
        "ranks": ledger.size(),
        "step": glance.step,
        "step_time_ms": glance.pace.map(ms),
        "goodput": glance.goodput(),
        "heard": unix_ms(glance.heard),
        "is_recent": now.since(glance.heard) < RECENT,
        "open": Value::from_iter(glance.open.iter().map(|one| incident(job, one))),
        "last_failure": glance.failure.as_ref().filter(|one| Some(one.time) >= began).map(|one| incident(job, &one.as_of(glance.state))),
        "findings": ledger.findings(now, engine.policy.stall_after),
    })
}

fn incident(job: &JobRef, incident: &Incident) -> Value {
    let blame = wording::blame(incident);
    let own = json!({
        "time": unix_ms(incident.time),
        "sentence": wording::sentence(job, incident),
        "brief": format!("{}: {blame}", incident.kind),
        "blame": blame,
    });
    merged(incident.to_json(), own)
}

pub(super) fn capture_row(record: &Record) -> Value {
    let View { manifest, phase, tally, spec, .. } = record.view(&[]);
    json!({
        "id": manifest.id,
        "created": unix_ms(record.request.created),
        "state": manifest.state,
        "phase": phase,
        "tally": tally,
        "is_stacks": spec.backend == Backend::Stacks,
        "finding": manifest.finding,
        "message": manifest.message,
    })
}

pub(super) fn merged(mut object: Value, more: Value) -> Value {
    if let (Some(object), Value::Object(more)) = (object.as_object_mut(), more) {
        object.extend(more);
    }
    object
}

pub fn page(engine: &Engine, job: &JobRef) -> Option<Value> {
    let now = now();
    let records = engine.records(|record| record.request.spec.job == *job && !record.request.dry_run);
    let captures = Value::from_iter(records.iter().take(MAX_CAPTURES).map(capture_row));
    let read = |ledger: &Ledger| {
        let status = ledger.status(now, RefInstant::default(), engine.policy.stall_after);
        (row(engine, job, ledger, now), status, engine.notes.of(job, |notes| notes.clone()))
    };
    let Some((row, mut status, notes)) = engine.read_ledger(job, read) else {
        let known = engine.registry.job(job).or_else(|| {
            records.first().map(|record| JobSummary {
                job: job.clone(),
                expected: record.tally.expected,
                connected: 0,
            })
        });
        let none =
            json!({"captures": captures, "seconds": {}, "attempts": [], "incidents": [], "worst_ranks": []});
        return Some(merged(unwatched_row(&known?), none));
    };
    let noted = |one: &Incident| {
        let is_aborted = one.kind != IncidentKind::Pause && notes.aborted.contains(&one.time);
        merged(incident(job, one), json!({"nodes": notes.nodes(one), "aborted": is_aborted}))
    };
    if status.ranks.len() > MAX_RANKS {
        status.ranks.sort_by(|a, b| b.is_gone.cmp(&a.is_gone).then(b.host_share.total_cmp(&a.host_share)));
    }
    let more = json!({
        "now": unix_ms(now),
        "seconds": status.goodput,
        "attempts": Value::from_iter(status.attempts.iter().map(attempt)),
        "history": Value::from_iter(status.history.iter().map(|at| json!([unix_ms(at.time), at.step, ms(at.step_time)]))),
        "incidents": Value::from_iter(status.incidents.iter().map(noted)),
        "worst_ranks": Value::from_iter(status.ranks.iter().take(MAX_RANKS).map(rank)),
        "map": map(&notes),
        "captures": captures,
    });
    Some(merged(row, more))
}

fn attempt(Attempt { number, began, ended, phase, last_step, seconds }: &Attempt) -> Value {
    let (began, ended) = (unix_ms(*began), ended.map(unix_ms));
    json!({"number": number, "began": began, "ended": ended, "phase": phase, "last_step": last_step, "seconds": seconds})
}

fn rank(RankStatus { rank, host, step, idle, is_gone, host_share, .. }: &RankStatus) -> Value {
    json!({"rank": rank, "host": host, "step": step, "idle_ms": ms(*idle), "gone": is_gone, "host_share": host_share})
}

fn map(notes: &JobNotes) -> Option<Value> {
    let map = notes.map.as_ref().filter(|map| map.ranks > 0)?;
    Some(json!({
        "began": unix_ms(map.began),
        "interval_ms": ms(map.interval),
        "ranks": map.ranks,
        "ranks_per_row": map.ranks_per_row(),
        "columns": map.columns,
    }))
}

/// A node that an incident named.
pub struct Fault {
    node: String,
    time: RefInstant,
    kind: IncidentKind,
    cause: String,
}

pub fn faults(engine: &Engine) -> Vec<(JobRef, Vec<Fault>)> {
    engine.each_ledger(|job, ledger| {
        let mut faults = Vec::new();
        for incident @ Incident { time, kind, cause, .. } in ledger.incidents() {
            let nodes: HashSet<_> = engine.notes.of(job, |notes| notes.nodes(incident)).into_iter().collect();
            faults.extend(nodes.into_iter().map(|node| Fault {
                node,
                time: *time,
                kind: *kind,
                cause: cause.clone(),
            }));
        }
        (!faults.is_empty()).then(|| (job.clone(), faults))
    })
}

/// Those with the most hangs, crashes and slowdowns first.
pub fn nodes(jobs: &[&(JobRef, Vec<Fault>)]) -> Value {
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    for (job, faults) in jobs {
        faults.iter().for_each(|fault| nodes.entry(&fault.node).or_default().push((job, fault)));
    }
    let count = |faults: &[(_, &Fault)], kind| faults.iter().filter(|(_, fault)| fault.kind == kind).count();
    let mut nodes = Vec::from_iter(nodes);
    nodes.sort_by_cached_key(|(_, faults)| {
        Reverse((faults.len() - count(faults, IncidentKind::Pause), faults.len()))
    });
    let rows = nodes.into_iter().take(MAX_NODES).map(|(node, mut faults)| {
        faults.sort_by_key(|(_, fault)| (fault.kind == IncidentKind::Pause, Reverse(fault.time)));
        let latest = faults.iter().take(MAX_LATEST).map(|(job, Fault { time, kind, cause, .. })| {
            json!({"job": job, "time": unix_ms(*time), "kind": kind, "cause": cause})
        });
        json!({
            "node": node,
            "hang": count(&faults, IncidentKind::Hang),
            "crash": count(&faults, IncidentKind::Crash),
            "slowdown": count(&faults, IncidentKind::Slowdown),
            "pause": count(&faults, IncidentKind::Pause),
            "jobs": faults.iter().map(|(job, _)| job).collect::<HashSet<_>>().len(),
            "latest": Value::from_iter(latest),
        })
    });
    json!({"now": unix_ms(now()), "nodes": Value::from_iter(rows)})
}
