//! The slowdown rule: several laps in a row whose steps take a multiple of the best pace that the job has kept up.

use std::time::Duration;

use super::incident::{Diagnosis, Incident, IncidentKind};
use super::members::Members;
use super::pace::{Lap, Pace, median_step_time};
use super::tracking::{Baseline, Reporter, Slowdowns};
use super::trigger::{BUDGET_PERIOD, SlowStepRule, Slowdown};
use super::tuning::{BLOCK_LAPS, ESTABLISHED_STEPS, EXPLAINED_SHARE, LAP, MIN_DELAY};
use super::{Ledger, News};
use crate::RefInstant;
use crate::time::human;

const STEPS_IN_WINDOW: u32 = 5;
/// Hosts start within milliseconds of each other, so a shorter window might not hold the same steps on all.
const MIN_WINDOW: Duration = Duration::from_millis(100);
/// The job holds a window's events in its memory.
const MAX_WINDOW: Duration = Duration::from_secs(60);

impl Ledger {
    /// Takes steps that a job has reported itself: the number of each that began, and the time of the one before.
    /// Where the hook times the job's steps, only their numbers and the rule count.
    pub fn steps_reported(
        &mut self,
        now: RefInstant,
        steps: &[(i64, Option<Duration>)],
        rule: Option<SlowStepRule>,
    ) -> Option<Slowdown> {
        let is_hooked = self.members.lead(now).is_some_and(|lead| lead.report.reading.source > 0);
        let (first, _) = steps.first()?;
        let reporter = self.reporter.get_or_insert(Reporter { step: *first, ..Reporter::default() });
        (reporter.rule, reporter.heard, self.log.last_heard) = (rule, now, now);
        let mut laps = Vec::new();
        for (number, time) in steps {
            let stride = number.saturating_sub(std::mem::replace(&mut reporter.step, *number));
            // An evaluation counts steps of its own, which have another pace.
            if stride != 0 && reporter.stride.replace(stride).is_some_and(|before| before != stride) {
                (reporter.pace, reporter.source) = (Pace::default(), reporter.source + 1);
                laps.clear();
            } else if let Some(time) = time.filter(|_| stride > 0) {
                let time = time.min(BUDGET_PERIOD);
                laps.extend(reporter.pace.add(Lap { steps: 1, time, is_traced: false }, true));
            }
        }
        let source = u64::MAX - reporter.source;
        self.judge_laps(now, source, &laps, rule.filter(|_| !is_hooked)?)
    }

    /// The capture of a slowdown has begun, or has ended with this diagnosis.
    pub fn slowdown_captured(&mut self, began: RefInstant, capture_id: &str, diagnosis: Option<Diagnosis>) {
        let is_it = |one: &&mut Incident| one.kind == IncidentKind::Slowdown && one.time == began;
        let Some(incident) = self.log.incidents.iter_mut().rfind(is_it) else { return };
        (incident.capture_id, self.is_urgent) = (Some(capture_id.into()), true);
        if let Some(mut found) =
            diagnosis.filter(|found| !self.slowdowns.is_explained && !found.cause.is_empty())
        {
            // A trace that blames nobody may only say that the hosts keep pace, so what was known stays.
            if found.ranks.is_empty() {
                found = Diagnosis::new(
                    false,
                    &[],
                    &format!("{}; {}", found.cause.trim_end_matches('.'), incident.cause),
                );
            }
            amend(incident, found, &self.members);
        }
    }

    pub(super) fn judge_laps(
        &mut self,
        now: RefInstant,
        source: u64,
        laps: &[Lap],
        rule: SlowStepRule,
    ) -> Option<Slowdown> {
        if self.slowdowns.source != Some(source) {
            self.slowdowns = Slowdowns { source: Some(source), ..Slowdowns::default() };
            if self.log.baseline.take_if(|baseline| baseline.source != source).is_some() {
                self.end_slowdown(now);
            }
        }
        let mut began = None;
        for lap in laps.iter().filter(|lap| !lap.is_traced) {
            began = self.judge_lap(now, *lap, rule).or(began);
            self.learn_baseline(source, *lap);
        }
        began
    }

    fn judge_lap(&mut self, now: RefInstant, lap: Lap, rule: SlowStepRule) -> Option<Slowdown> {
        let (usual, lasts) =
            (self.log.baseline?.step_time, self.log.ongoing(IncidentKind::Slowdown).is_some());
        // Halfway back, so that a pace near the limit is one incident and not many.
        let factor = if lasts { rule.factor.midpoint(1.0) } else { rule.factor };
        let time = lap.step_time();
        let limit_secs = *self.slowdowns.limit_secs.insert(usual.as_secs_f64() * factor);
        let is_slow = time.as_secs_f64() > limit_secs && time >= usual + MIN_DELAY;
        let streak = &mut self.slowdowns.streak;
        if is_slow == lasts {
            streak.clear();
            return None;
        }
        streak.push(lap);
        if streak.len() < rule.sustain as usize {
            return None;
        }
        let streak = std::mem::take(streak);
        let since = now - streak.iter().map(|lap| lap.time).sum();
        if lasts {
            self.end_slowdown(since);
            return None;
        }
        let steps = steps_in(&streak);
        let time = median_step_time(streak.into_iter())?;
        let why =
            format!("slow steps: {steps} in a row took {} each, and usually {}", human(time), human(usual));
        // Until the pace had followed, each slow step looked like a pause.
        self.log.forget_short_pauses(since - time - LAP);
        self.slowdowns.is_explained = false;
        let diagnosis = self.explain_slowdown(now, time).unwrap_or(Diagnosis::new(false, &[], &why));
        self.record(Incident::ongoing(IncidentKind::Slowdown, since, now), diagnosis);
        let few_steps = time.saturating_mul(STEPS_IN_WINDOW).clamp(MIN_WINDOW, MAX_WINDOW);
        Some(Slowdown { began: since, why, window: rule.window.unwrap_or(few_steps), rule })
    }

    fn learn_baseline(&mut self, source: u64, lap: Lap) {
        let Slowdowns { block, blocks, .. } = &mut self.slowdowns;
        let is_first = self.log.baseline.is_none();
        let size =
            if is_first { BLOCK_LAPS.0 } else { (BLOCK_LAPS.0 << (*blocks).clamp(1, 8)).min(BLOCK_LAPS.1) };
        block.push(lap);

        if block.len() >= size && (steps_in(block) >= ESTABLISHED_STEPS || block.len() >= BLOCK_LAPS.1) {
            *blocks = blocks.saturating_add(1);
            let times = median_step_time(block.drain(..)).into_iter();
            let best = times.chain(self.log.baseline.map(|baseline| baseline.step_time)).min();
            self.log.baseline = best.map(|step_time| Baseline { source, step_time });
        }
    }

    pub(super) fn follow_slowdown(&mut self, now: RefInstant) {
        if self.log.ongoing(IncidentKind::Slowdown).is_none() {
            return;
        }
        let Some((_, pace)) = self.pace(now) else { return };
        let is_open = !self.slowdowns.is_explained && self.slowdowns.streak.is_empty();
        let is_slow = self.slowdowns.limit_secs.is_some_and(|limit| pace.as_secs_f64() > limit);
        let found = (is_open && is_slow).then(|| self.explain_slowdown(now, pace)).flatten();

        if let Some(incident) = self.log.ongoing(IncidentKind::Slowdown) {
            incident.duration = now.since(incident.time);
            if let Some(found) = found {
                amend(incident, found, &self.members);
            }
        }
    }

    pub(super) fn end_slowdown(&mut self, at: RefInstant) {
        if let Some(incident) = self.log.ongoing(IncidentKind::Slowdown) {
            (incident.is_ongoing, incident.duration) = (false, at.since(incident.time));
            self.news.push(News::Ended(incident.clone()));
        }
    }

    /// The ranks whose hosts account for the added time. A slow device takes a capture to see.
    fn explain_slowdown(&mut self, now: RefInstant, step_time: Duration) -> Option<Diagnosis> {
        let added = 1.0 - self.log.baseline?.step_time.div_duration_f64(step_time);
        let loads =
            Vec::from_iter(self.members.live_ranks(now).map(|(rank, it)| (rank, &it.report.reading.latest)));
        let suspects = Vec::from_iter(loads.iter().filter(|(_, load)| load.share >= added * EXPLAINED_SHARE));
        let (_, worst) = suspects.iter().max_by(|a, b| a.1.share.total_cmp(&b.1.share))?;
        // In a large job the others' reports may be older, and would soon show the same.
        let is_few =
            suspects.len() * 2 <= loads.len() && self.members.have_all_reported_within(now, worst.span);
        let ranks = Vec::from_iter(suspects.iter().map(|(rank, _)| *rank).filter(|_| is_few));
        let diagnosis = Diagnosis::new(false, &ranks, &worst.place);
        self.slowdowns.is_explained = true;
        Some(diagnosis)
    }
}

/// A later diagnosis that blames nobody does not erase a culprit.
fn amend(slowdown: &mut Incident, Diagnosis { ranks, cause, .. }: Diagnosis, members: &Members) {
    if !ranks.is_empty() || slowdown.ranks.is_empty() {
        (slowdown.hosts, slowdown.ranks, slowdown.cause) = (members.hosts(&ranks), ranks, cause);
    }
}

fn steps_in(laps: &[Lap]) -> u64 {
    laps.iter().fold(0, |steps, lap| steps.saturating_add(lap.steps))
}
