//! What is wrong with a job that steps, as far as its ranks' own samples show it. No capture is needed.

use std::time::Duration;

use serde::Serialize;

use super::incident::Diagnosis;
use super::members::{Member, Members};
use super::report::Load;
use super::tuning::{LOOK_INTERVAL, MIN_SHARE, STANDARD_ERRORS};
use crate::RefInstant;
use crate::time::human;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum FindingKind {
    SlowHost,
    HostBound,
    MemoryGrowth,
    /// It runs programs, but none can be taken for its step.
    StepsUnseen,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub kind: FindingKind,
    /// Those at fault, worst first. Empty where all are alike.
    pub ranks: Vec<u32>,
    pub hosts: Vec<String>,
    /// What mending this alone would gain, as a part of the job's time.
    pub share: f64,
    pub cause: String,
    pub advice: String,
    pub summary: String,
}

pub(super) fn of(members: &Members, now: RefInstant, stall_after: Duration) -> Vec<Finding> {
    let ranks = Vec::from_iter(members.live_ranks(now));
    let mut loads = Vec::from_iter(ranks.iter().map(|(rank, member)| (*rank, &member.report.reading.recent)));
    loads.retain(|(_, load)| !load.span.is_zero());
    loads.sort_by(|a, b| b.1.share.total_cmp(&a.1.share));
    let typical = loads.get(loads.len() / 2).map(|(_, load)| *load);
    let held_up = typical.map(|typical| [slow_hosts(members, &loads, typical), host_bound(typical)]);
    let mut findings = Vec::from_iter(held_up.into_iter().flatten().flatten());
    findings.sort_by(|a, b| b.share.total_cmp(&a.share));
    findings.extend(memory_growth(members, &ranks).into_iter().chain(steps_unseen(&ranks, now, stall_after)));
    findings
}

/// The smallest difference that sampling noise cannot explain, where the true share is about `share`.
fn significant(share: f64, load: &Load) -> f64 {
    let looks = load.span.div_duration_f64(LOOK_INTERVAL);
    let variance = (share * (1.0 - share)).max(MIN_SHARE * (1.0 - MIN_SHARE));
    MIN_SHARE.max(STANDARD_ERRORS * (variance / looks).sqrt())
}

fn slow_hosts(members: &Members, loads: &[(u32, &Load)], typical: &Load) -> Option<Finding> {
    let is_slow = |(_, load): &&(u32, &Load)| load.share - typical.share >= significant(typical.share, load);
    let ranks =
        Vec::from_iter(loads.iter().filter(is_slow).map(|(rank, _)| *rank).take(Diagnosis::MAX_RANKS));
    let (rank, worst) = loads.iter().find(is_slow)?;
    let share = worst.share - typical.share;
    let others = match loads.iter().filter(is_slow).count() - 1 {
        0 => String::new(),
        1 => " So does 1 more rank.".into(),
        more => format!(" So do {more} more ranks."),
    };
    Some(Finding {
        kind: FindingKind::SlowHost,
        hosts: members.hosts(&ranks),
        ranks,
        share,
        cause: worst.place.clone(),
        advice: "Find why that line takes longer there than on the other hosts.".into(),
        summary: format!(
            "Rank {rank} keeps its devices waiting for {:.0}% more of the time than its peers, mostly in {}.{others}",
            share * 100.0,
            worst.place
        ),
    })
}

fn host_bound(typical: &Load) -> Option<Finding> {
    (typical.share >= MIN_SHARE + significant(MIN_SHARE, typical)).then(|| Finding {
        kind: FindingKind::HostBound,
        ranks: Vec::new(),
        hosts: Vec::new(),
        share: typical.share,
        cause: typical.place.clone(),
        advice: "Do less there, or do it while the devices work: dispatch the next step before you fetch a result.".into(),
        summary: format!(
            "The devices wait for their hosts for {:.0}% of the time, mostly in {}.",
            typical.share * 100.0,
            typical.place
        ),
    })
}

fn memory_growth(members: &Members, ranks: &[(u32, &Member)]) -> Option<Finding> {
    let mut leaks =
        Vec::from_iter(ranks.iter().filter_map(|(rank, it)| Some((*rank, it.report.reading.leak?))));
    leaks.sort_by_key(|(_, leak)| leak.time_left);
    let (rank, leak) = leaks.first()?;
    let is_everywhere = leaks.len() == ranks.len() && ranks.len() > 1;
    let named = leaks.iter().filter(|_| !is_everywhere).map(|(rank, _)| *rank).take(Diagnosis::MAX_RANKS);
    let named = Vec::from_iter(named);
    let cause = format!(
        "{} memory grows by {} MiB a minute, and at that rate runs out in {}",
        leak.kind,
        leak.bytes_per_minute >> 20,
        human(Duration::from_secs(leak.time_left.as_secs()))
    );
    let who = if is_everywhere { "every rank".into() } else { format!("rank {rank}") };
    Some(Finding {
        kind: FindingKind::MemoryGrowth,
        hosts: members.hosts(&named),
        ranks: named,
        share: 0.0,
        advice: "Look for a list or a cache that gains an entry at each step.".into(),
        summary: format!("On {who}, {cause}."),
        cause,
    })
}

fn steps_unseen(ranks: &[(u32, &Member)], now: RefInstant, stall_after: Duration) -> Option<Finding> {
    let is_unseen = |(_, member): &(u32, &Member)| {
        let reading = &member.report.reading;
        let limit = reading.stall_limit(stall_after).unwrap_or(Duration::MAX);
        reading.source == 0 && reading.idle < limit && now.since(member.began) > limit
    };
    (!ranks.is_empty() && ranks.iter().all(is_unseen)).then(|| Finding {
        kind: FindingKind::StepsUnseen,
        ranks: Vec::new(),
        hosts: Vec::new(),
        share: 0.0,
        cause: "no program of the job's own has run twice, and no step is marked".into(),
        advice: "If it is training, mark its steps with StepTraceAnnotation.".into(),
        summary: "The job is active, but its steps cannot be seen, so nothing is known of its pace.".into(),
    })
}
