//! A folder of Flight Recorder dumps, as `report --json` prints it.

use std::collections::{BTreeMap, HashMap};
use std::io;

use futures::{StreamExt, stream};
use serde::Serialize;
use sliceprof_core::artifact::Format;
use sliceprof_logdir::{Session, TraceFile};
use sliceprof_trace::flight::{self, Dump};

use super::job::Job;
use super::judge::{Fault, Judgement, judge};
use super::words;
use crate::analysis::{Finding, FindingKind, Verdict};
use crate::session::unopened;
use crate::words::{clip, count};
use crate::{Error, Report, Unreadable};

const FILES_AT_ONCE: usize = 4;

#[derive(Debug, Serialize)]
pub struct HangReport {
    format: u32,
    backend: Format,
    pub(super) session: String,
    pub(super) finding: String,
    pub(super) verdict: Verdict,
    pub(super) findings: Vec<Finding>,
    /// Those at fault first.
    pub(super) groups: Vec<RankGroup>,
    /// The ranks of the job whose dump was not read.
    missing_ranks: Vec<u32>,
    pub unreadable: Vec<Unreadable>,
    pub(super) notes: Vec<String>,
}

/// Ranks that are at the same place.
#[derive(Debug, Serialize)]
pub(super) struct RankGroup {
    pub ranks: Vec<u32>,
    pub is_at_fault: bool,
    pub summary: String,
}

impl HangReport {
    pub async fn read(session: &Session) -> Result<Self, Error> {
        let (mut job, mut unreadable, mut names) = (Job::default(), unopened(session), HashMap::new());
        job.unreadable.extend(unreadable.iter().filter_map(|file| split_rank(&file.host).1));
        // Where a rank has two dumps, the one with the usual prefix counts.
        let mut prefixes = BTreeMap::<&str, usize>::new();
        session.traces().iter().for_each(|file| *prefixes.entry(split_rank(&file.host).0).or_default() += 1);
        let usual = prefixes.into_iter().max_by_key(|(_, files)| *files).map_or("", |(prefix, _)| prefix);
        let mut files: Vec<_> = session.traces().iter().collect();
        files.sort_by_key(|file| split_rank(&file.host).0 != usual);
        let mut ranks = BTreeMap::new();
        for file in files {
            let error = match split_rank(&file.host).1 {
                None => "its name does not end in a rank; rename it as PyTorch named it".into(),
                Some(rank) if ranks.contains_key(&rank) => {
                    format!("it is a second dump of rank {rank}; give each hang a folder")
                }
                Some(rank) => {
                    ranks.insert(rank, file);
                    continue;
                }
            };
            unreadable.push(Unreadable::new(file, &error));
        }

        let read =
            async |(rank, file): (u32, &TraceFile)| (rank, file.clone(), read_dump(file.clone()).await);
        let mut dumps = stream::iter(ranks).map(read).buffered(FILES_AT_ONCE);
        while let Some((rank, file, dump)) = dumps.next().await {
            match dump {
                Ok(dump) => job.add(rank, dump),
                Err(cause) => {
                    job.unreadable.insert(rank);
                    unreadable.push(Unreadable::new(&file, &cause));
                }
            }
            names.insert(rank, file.host);
        }
        if job.ranks.is_empty() {
            return Err(Error::NothingReadable { session: session.path().into(), files: unreadable });
        }
        let mut report = Self { unreadable, ..Self::of(session.path(), &job.finish(), &names) };
        report.notes.extend_from_slice(session.notes());
        Ok(report)
    }

    pub(super) fn of(session: &str, job: &Job, names: &HashMap<u32, String>) -> Self {
        let judgement = judge(job);
        let (groups, missing_ranks) = (groups(job, &judgement), Vec::from_iter(job.missing()));
        let findings = Vec::from_iter(finding(job, &judgement, &groups, names));
        let unnamed: Vec<_> =
            missing_ranks.iter().copied().filter(|rank| !judgement.culprits.contains_key(rank)).collect();
        let note =
            format!("No dump of {} was read, and a fault there would not be seen.", words::ranks(&unnamed));
        let no_hang = || {
            format!(
                "Cannot tell: no call is pending in the {}. If the job hangs, it is outside its collectives; take its stacks.",
                count(job.ranks.len(), "dump")
            )
        };
        Self {
            format: Report::FORMAT,
            backend: Format::FlightRecorder,
            session: session.into(),
            finding: findings.first().map_or_else(no_hang, |hang| hang.summary.clone()),
            verdict: Verdict::of(&findings, false),
            findings,
            groups,
            missing_ranks,
            unreadable: Vec::new(),
            notes: Vec::from_iter((!unnamed.is_empty()).then_some(note)),
        }
    }
}

/// PyTorch appends the rank to a prefix that the job chose.
fn split_rank(name: &str) -> (&str, Option<u32>) {
    let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
    (prefix, name[prefix.len()..].parse().ok())
}

async fn read_dump(file: TraceFile) -> Result<Dump, flight::Error> {
    tokio::task::spawn_blocking(move || file.read_dump()).await.map_err(io::Error::other)?
}

fn groups(job: &Job, judgement: &Judgement) -> Vec<RankGroup> {
    // Naming a call takes as long as its group is large, so each is named once.
    let mut places = BTreeMap::new();
    let culprits = judgement.culprits.iter().map(|(rank, (fault, call))| (*rank, Some(*fault), Some(*call)));
    let others = job.ranks.iter().filter(|(rank, _)| !judgement.culprits.contains_key(rank));
    for (rank, fault, call) in culprits.chain(others.map(|(rank, own)| (*rank, None, own.pending.first()))) {
        let key = (fault, call.map(|call| (call.operation, &call.name)));
        places.entry(key).or_insert((call, Vec::new())).1.push(rank);
    }
    let mut groups: Vec<_> = places
        .into_iter()
        .map(|((fault, _), (call, ranks))| {
            let summary = match (fault, call.map(|call| words::call(job, call))) {
                (Some(fault), Some(call)) => fault.describe(&call),
                (None, Some(call)) => format!("waiting in {call}"),
                (_, None) => "nothing pending".into(),
            };
            RankGroup { ranks, is_at_fault: fault.is_some(), summary }
        })
        .collect();
    groups.sort_by_key(|group| (!group.is_at_fault, group.ranks[0]));
    groups
}

fn finding(
    job: &Job,
    judgement: &Judgement,
    groups: &[RankGroup],
    names: &HashMap<u32, String>,
) -> Option<Finding> {
    let ranks: Vec<_> = judgement.culprits.keys().copied().collect();
    let (call, summary, advice) = match (judgement.culprits.values().next(), &judgement.impasse) {
        (Some((fault, call)), _) => {
            let (first, all) = (groups.first()?, words::ranks(&ranks));
            let summary = match first.ranks == ranks {
                true => format!("The job waits for {all}, which {}.", first.summary),
                false => {
                    format!("The job waits for {all}: {} {}.", words::ranks(&first.ranks), first.summary)
                }
            };
            (words::call(job, call), summary, fault.advice())
        }
        (None, Some((call, waiting, disagree))) => {
            let (has_all, call) = (
                job.members(&call.operation).iter().all(|rank| job.ranks.contains_key(rank)),
                words::call(job, call),
            );
            let (what, advice) = match (disagree, has_all) {
                (true, _) => ("made calls that do not match, such as", Fault::Mismatch.advice()),
                (false, true) => (
                    "all entered",
                    "A link between them has failed, or a kernel before it has not ended on one of their GPUs. With \
                     `TORCH_NCCL_ENABLE_TIMING=1` the dumps tell which rank never started it.",
                ),
                (false, false) => ("entered", "Add the dumps of the group's other ranks."),
            };
            let waiting = words::ranks(waiting);
            let summary = format!(
                "The job hangs, and the dumps cannot tell which rank is at fault: {waiting} {what} {call}."
            );
            (call, summary, advice)
        }
        (None, None) => return None,
    };
    Some(Finding {
        kind: FindingKind::Hang,
        hosts: ranks.iter().map(|rank| names.get(rank).cloned().unwrap_or(format!("rank {rank}"))).collect(),
        ranks,
        share: 1.0,
        cause: call,
        advice: advice.into(),
        summary: clip(&summary, 299),
        ..Finding::default()
    })
}
