//! A session of stacks, as `report --json` prints it.

use std::collections::HashSet;
use std::io;

use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use sliceprof_core::Outcome;
use sliceprof_core::spec::Backend;
use sliceprof_core::statistics::median;
use sliceprof_logdir::{Session, TraceFile};
use sliceprof_trace::stacks::{Frame, ProcessState, Source, Stacks};

use super::standing::{self, Rank, Standing};
use super::{Process, groups, judge};
use crate::analysis::{Finding, FindingKind, Verdict};
use crate::report::Absent;
use crate::session::{host_of, in_rank_order, manifest, targets, unopened};
use crate::{Error, Report, Unreadable};

const FILES_AT_ONCE: usize = 16;

#[derive(Debug, Serialize)]
pub struct StacksReport {
    format: u32,
    backend: Backend,
    pub(super) session: String,
    pub(super) finding: String,
    pub(super) verdict: Verdict,
    pub(super) findings: Vec<Finding>,
    step_time_ms: Option<f64>,
    /// The most suspect first.
    pub(super) groups: Vec<Group>,
    /// Targets of the capture that left no file.
    pub(super) absent: Vec<Absent>,
    pub unreadable: Vec<Unreadable>,
    pub(super) notes: Vec<String>,
}

/// Ranks with equal stacks.
#[derive(Debug, Serialize)]
pub(super) struct Group {
    pub ranks: Vec<u32>,
    pub activity: Standing,
    /// The activity and its place, in words.
    pub summary: String,
    pub is_at_fault: bool,
    /// Of the thread that steps, or of the exception that ended it; innermost first.
    pub frames: Vec<Frame>,
    pub hosts: Vec<Member>,
}

#[derive(Debug, Serialize)]
pub(super) struct Member {
    pub host: String,
    pub rank: Option<u32>,
    pub step: Option<i64>,
    pub idle_ms: Option<f64>,
    pub state: ProcessState,
    pub cpu: Option<f64>,
    pub source: Source,
    pub problem: Option<String>,
}

impl StacksReport {
    pub async fn read(session: &Session) -> Result<Self, Error> {
        let read = async |index: usize| (&session.traces()[index], summarize(&session.traces()[index]).await);
        let files: Vec<_> =
            stream::iter(in_rank_order(session)).map(read).buffered(FILES_AT_ONCE).collect().await;
        let (targets, mut unreadable, mut processes) = (targets(session), unopened(session), Vec::new());
        for (file, result) in files {
            let (name, rank) = (file.host.clone(), targets.get(file.host.as_str()).map(|target| target.rank));
            if let Err(cause) = &result {
                unreadable.push(Unreadable::new(file, cause));
            }
            processes.push(Process { name, rank, stacks: result.map_err(|_| Outcome::Captured) });
        }
        if processes.iter().all(|process| process.stacks.is_err()) {
            return Err(Error::NothingReadable { session: session.path().into(), files: unreadable });
        }

        let (has_file, mut absent) = (session.traces().iter().map(|file| file.host.as_str()), Vec::new());
        let has_file: HashSet<_> = has_file.collect();
        let expected = manifest(session).into_iter().flat_map(|manifest| &manifest.targets);
        for target in expected.filter(|target| !has_file.contains(host_of(target))) {
            let (host, outcome) = (target.name.clone(), target.outcome);
            processes.push(Process { name: host.clone(), rank: Some(target.rank), stacks: Err(outcome) });
            if outcome != Outcome::Captured {
                absent.push(Absent::new(&host, target));
            }
        }
        processes.sort_by_key(|process| process.rank);
        let mut notes = session.notes().to_vec();
        notes.extend(session.manifest().err().map(|cause| format!("Ranks are unknown: {cause}.")));
        Ok(Self { absent, unreadable, notes, ..Self::of(session.path(), &processes) })
    }

    pub(super) fn of(session: &str, processes: &[Process]) -> Self {
        let ranks = standing::of_all(processes);
        let judgement = judge::judge(&ranks);
        let step_time_ms = median(ranks.iter().filter_map(|rank| rank.stacks()?.step_time_ms));
        let culprits = || judgement.culprits.iter();
        let hang = judgement.is_hang.then(|| Finding {
            kind: FindingKind::Hang,
            hosts: culprits().map(|process| process.name.clone()).collect(),
            ranks: culprits().filter_map(|process| process.rank).collect(),
            share: 1.0,
            lost_ms_per_step: step_time_ms.unwrap_or(0.0),
            cause: judgement.cause.clone(),
            advice: judgement.advice.clone(),
            summary: judgement.line.clone(),
            step: ranks.iter().filter_map(|rank| rank.stacks()?.step).min(),
            duration_ms: judgement.idle_ms,
            ..Finding::default()
        });
        let at_fault: HashSet<_> = culprits().map(|process| &process.name).collect();
        // A culprit that only its CPU use gives away has the stack of the others.
        let (guilty, innocent): (Vec<_>, Vec<_>) =
            ranks.iter().partition(|r| at_fault.contains(&r.process.name));
        let groups = |ranks, is_at_fault| {
            groups::groups(ranks).into_iter().map(move |group| Group::new(&group, is_at_fault))
        };
        let findings = Vec::from_iter(hang);
        Self {
            format: Report::FORMAT,
            backend: Backend::Stacks,
            session: session.into(),
            verdict: Verdict::of(&findings, false),
            findings,
            step_time_ms,
            groups: groups(guilty, true).chain(groups(innocent, false)).collect(),
            finding: judgement.line,
            absent: Vec::new(),
            unreadable: Vec::new(),
            notes: Vec::new(),
        }
    }

    /// Whether this is what `report --json` printed of stacks.
    pub fn is_json(json: &[u8]) -> bool {
        #[derive(Deserialize)]
        struct Kind {
            backend: Backend,
        }
        serde_json::from_slice(json).is_ok_and(|Kind { backend }| backend == Backend::Stacks)
    }
}

async fn summarize(file: &TraceFile) -> io::Result<Stacks> {
    let file = file.clone();
    Ok(tokio::task::spawn_blocking(move || file.read_stacks()).await??.summary())
}

impl Group {
    fn new(group: &[&Rank], is_at_fault: bool) -> Self {
        let member = |rank: &&Rank| {
            let none = Stacks::default();
            let Stacks { step, idle_ms, state, cpu, source, ref problem, .. } =
                *rank.stacks().unwrap_or(&none);
            let (host, rank) = (rank.process.name.clone(), rank.process.rank);
            Member { host, rank, step, idle_ms, state, cpu, source, problem: problem.clone() }
        };
        Self {
            ranks: group.iter().filter_map(|rank| rank.process.rank).collect(),
            activity: group[0].standing,
            summary: group[0].doing(),
            is_at_fault,
            frames: group[0].frames.to_vec(),
            hosts: group.iter().map(member).collect(),
        }
    }
}
