//! A job's status: its state, goodput and findings, a chart of its step time, its ranks and its incidents.

use std::cmp::Reverse;
use std::time::Duration;

use console::style;
use sliceprof_core::ledger::{
    Incident, IncidentKind, JobState, JobStatus, Phase, RankStatus, Sample, Seconds,
};
use sliceprof_core::spec::JobRef;
use sliceprof_core::time::human;

use super::{out, plain, quoted, table, to_the_second};

const COLUMNS: usize = 60;
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const MAX_RANKS: usize = 16;
const MAX_INCIDENTS: usize = 20;

/// `flags` reach the same coordinator again.
pub fn print_status(job: &JobRef, status: &JobStatus, flags: &str) {
    let is_paused = status.incidents.iter().any(|one| one.is_ongoing && one.kind == IncidentKind::Pause);
    let is_slow = status.incidents.iter().any(|one| one.is_ongoing && one.kind == IncidentKind::Slowdown);
    let state = match (status.phase, status.state) {
        (Some(Phase::Failed), JobState::Stalled) => style("has failed, and ranks are left waiting").red(),
        (Some(Phase::Failed), _) => style("has failed").red(),
        (Some(Phase::Finished), _) => style("has finished").green(),
        (Some(Phase::Stopped), _) => style("was stopped").yellow(),
        (_, JobState::Stalled) => style("is stalled").red(),
        (_, JobState::Gone) => style("is gone: no rank reports").yellow(),
        _ if is_paused => style("is paused: its steps have stopped").yellow(),
        (Some(Phase::Starting), _) => style("is starting: no step has ended yet").yellow(),
        _ if is_slow => style("is running, but has slowed down").yellow(),
        _ => style("is running").green(),
    };
    let attempt = status.attempts.last().filter(|last| last.number > 1);
    let attempt = attempt.map(|last| format!(" (attempt {})", last.number)).unwrap_or_default();
    out(&format!("{} {}{attempt}", plain(&job.to_string()), state.bold()));
    goodput(&status.goodput).iter().for_each(|line| out(line));
    for finding in &status.findings {
        out(&plain(&format!("{} {}", finding.summary, finding.advice)));
    }
    chart(&status.history).iter().flatten().for_each(|line| out(line));

    let mut ranks = Vec::from_iter(&status.ranks);
    if ranks.len() > MAX_RANKS {
        ranks.sort_by_key(|rank| (Reverse(rank.is_gone), rank.step));
    }
    if !ranks.is_empty() {
        out("");
        let rows = Vec::from_iter(ranks.iter().take(MAX_RANKS).copied().map(rank_row));
        table(&[">RANK", "HOST", ">STEP", ">STEP TIME", ">IDLE"], &rows);
    }
    if ranks.len() > MAX_RANKS {
        out(&format!("These are the furthest behind of {} ranks; --json has all.", ranks.len()));
    }

    out("");
    let earlier = status.incidents.len().saturating_sub(MAX_INCIDENTS);
    match &status.incidents[earlier..] {
        [] => out("No incidents."),
        latest => table(
            &["BEGAN", "INCIDENT", ">LASTED", "RANKS", "CAPTURE", "CAUSE"],
            &Vec::from_iter(latest.iter().map(incident_row)),
        ),
    }
    if earlier > 0 {
        out(&format!("--json has {earlier} earlier incidents."));
    }
    if let Some(id) = status.incidents.iter().rev().find_map(|incident| incident.capture_id.as_ref()) {
        out(&format!("\nSee the latest capture: sliceprof show {} {flags}", quoted(id)));
    }
}

/// `Goodput 61% of 3 min 22 s; lost to startup 20%, input 9%`
fn goodput(seconds: &Seconds) -> Option<String> {
    let total = Duration::try_from_secs_f64(seconds.total().round()).ok().filter(|total| !total.is_zero())?;
    let losses = seconds.losses().into_iter().map(|(cause, lost)| (cause, 100.0 * lost / seconds.total()));
    let losses = Vec::from_iter(
        losses.filter(|(_, percent)| *percent >= 0.5).map(|(cause, it)| format!("{cause} {it:.0}%")),
    );
    let lost = if losses.is_empty() { String::new() } else { format!("; lost to {}", losses.join(", ")) };
    Some(format!("Goodput {:.0}% of {}{lost}", seconds.share() * 100.0, human(total)))
}

fn rank_row(rank: &RankStatus) -> Vec<String> {
    vec![
        rank.rank.to_string(),
        plain(&rank.host),
        rank.step.map(|step| step.to_string()).unwrap_or_default(),
        rank.step_time.map(human).unwrap_or_default(),
        if rank.is_gone { "gone".into() } else { human(rank.idle) },
    ]
}

fn incident_row(incident: &Incident) -> Vec<String> {
    vec![
        to_the_second(&incident.time.rfc3339()),
        format!("{}{}", incident.kind, if incident.is_ongoing { ", ongoing" } else { "" }),
        human(incident.duration),
        Vec::from_iter(incident.ranks.iter().map(u32::to_string)).join(","),
        plain(incident.capture_id.as_deref().unwrap_or_default()),
        plain(&incident.cause),
    ]
}

/// Each column shows its slowest sample, on a scale from zero. One in which the job did not step is blank.
fn chart(history: &[Sample]) -> Option<[String; 3]> {
    let [first, .., last] = history else { return None };
    let times = || history.iter().map(|sample| sample.step_time);
    let (least, most, span) = (times().min()?, times().max()?, last.time.since(first.time));
    // Old samples lie far apart, and the columns between them are no gaps.
    let mut spacings = Vec::from_iter(history.windows(2).map(|pair| pair[1].time.since(pair[0].time)));
    spacings.sort_unstable();
    let spacing = spacings[spacings.len() * 9 / 10].mul_f64(1.5);
    let width = (span.div_duration_f64(spacing) as usize).clamp(2, COLUMNS);
    let mut columns = vec![None; width];
    for sample in history {
        let column = (sample.time.since(first.time).div_duration_f64(span) * width as f64) as usize;
        let slowest = &mut columns[column.min(width - 1)];
        *slowest = Some(sample.step_time).max(*slowest);
    }
    let bar = |time: Duration| BARS[((time.div_duration_f64(most) * 7.0).round() as usize).min(7)];
    Some([
        String::new(),
        format!(
            "Step time over {}, steps {} to {}: {} to {}",
            human(span),
            first.step,
            last.step,
            human(least),
            human(most)
        ),
        columns.into_iter().map(|time| time.map_or(' ', bar)).collect(),
    ])
}

#[cfg(test)]
mod tests {
    use sliceprof_core::RefInstant;

    use super::*;

    #[test]
    fn the_chart_shows_a_slowdown_and_leaves_a_stall_blank() {
        let sample = |step: i64| Sample {
            time: RefInstant::default() + Duration::from_secs(step as u64 * 2),
            step,
            step_time: Duration::from_millis(if step >= 400 { 700 } else { 200 }),
        };
        let history = Vec::from_iter((0..=600).filter(|step| !(200..300).contains(step)).map(sample));

        let [_, _, bars] = chart(&history).unwrap();

        assert_eq!(bars, ["▃".repeat(20), " ".repeat(10), "▃".repeat(10), "█".repeat(20)].concat());
        assert_eq!((chart(&history[..1]), chart(&[history[0]; 2]).is_some()), (None, true));
    }
}
