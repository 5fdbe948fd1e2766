//! When an attempt begins, and how it ends.

use super::attempt::{Attempt, Phase};
use super::incident::{Diagnosis, Incident, IncidentKind};
use super::members::{Member, Members};
use super::report::{EndKind, Stage, overdue};
use super::tuning::{END_SETTLES, MIN_WAIT, SAME_END, STOP_SPREAD};
use super::{Ledger, News};
use crate::RefInstant;

/// How an attempt ended.
struct Verdict {
    phase: Phase,
    at: RefInstant,
    crash: Option<Crash>,
}

struct Crash {
    diagnosis: Diagnosis,
    hosts: Vec<String>,
}

impl Ledger {
    /// Whether the process belongs to the current attempt, which it may begin.
    pub(super) fn admit(&mut self, now: RefInstant, member: &Member) -> bool {
        let Some(attempt) = self.log.attempts.last() else {
            self.begin_attempt(now, member.began);
            return true;
        };
        let report = &member.report;
        if self.members.is_retired(report.process) || member.end().is_some_and(|(_, at)| at < attempt.began) {
            return false;
        }
        let holder = report.stage.rank().and_then(|rank| self.members.ranks.get(&rank));
        if self.members.knows(&member.agent, report) && (holder.is_none() || report.stage != Stage::Command) {
            let is_displacing = matches!(report.stage, Stage::Rank { .. })
                && holder.is_some_and(|holder| holder.report.process != report.process);
            if !is_displacing {
                return true;
            }
        }
        let is_anyone_left = self.members.live(now).next().is_some();
        let is_next = match report.stage {
            Stage::Rank { size, .. } if !self.members.ranks.is_empty() => {
                holder.is_some() || size != self.members.size
            }
            // The last attempt's survivors may hang on while their successors start.
            _ if is_anyone_left && attempt.ended.is_none() && attempt.phase == Phase::Training => {
                return matches!(report.stage, Stage::Rank { .. });
            }
            _ => match attempt.ended {
                Some(ended) => member.began + SAME_END > ended,
                None => !is_anyone_left && member.began > self.log.last_heard && self.is_over(now),
            },
        };
        if is_next {
            self.begin_attempt(now, member.began);
        }
        true
    }

    /// With nobody left, a newcomer is either the next attempt or a late host of one that is still gathering.
    fn is_over(&self, now: RefInstant) -> bool {
        self.members.all().any(|member| member.report.end.is_some())
            || self.phase() == Some(Phase::Training)
            || now.since(self.log.last_heard) > STOP_SPREAD
    }

    fn begin_attempt(&mut self, now: RefInstant, mut began: RefInstant) {
        if self.log.attempts.last().is_some_and(|last| last.ended.is_none()) {
            let unseen = Verdict { phase: Phase::Failed, at: self.log.last_heard.min(began), crash: None };
            self.end_attempt(now, judge(&self.members, now, self.hang().is_some(), true).unwrap_or(unseen));
        }
        self.close_incidents(now);
        if let Some(last) = self.log.attempts.last() {
            began = began.max(last.ended.unwrap_or_default());
            self.log.account = self.log.account.after(last, began);
        }
        self.members.retire(now);
        (self.log.baseline, self.reporter, self.stall, self.slowdowns, self.pauses) = Default::default();
        self.log.add_attempt(Attempt { began, ..Attempt::default() });
        self.is_urgent = true;
    }

    pub(super) fn follow_attempt(&mut self, now: RefInstant) {
        let is_first = self.log.attempts.len() == 1;
        let Some(attempt) = self.log.attempts.last_mut() else { return };
        let readings = || self.members.ranks.values().map(|member| &member.report.reading);
        match attempt.phase {
            Phase::Starting | Phase::Training => {
                if readings().next().is_some() {
                    let has_stepped = readings().any(|reading| reading.steps > 0);
                    attempt.phase = if has_stepped { Phase::Training } else { Phase::Starting };
                }
                if let Some(earliest) =
                    self.members.all().map(|member| member.began).min().filter(|_| is_first)
                {
                    attempt.began = attempt.began.min(earliest);
                }
                self.settle_account(self.log.last_heard);
            }
            // It is judged again, since a bad exit status is known only once the process has gone.
            Phase::Finished => {}
            Phase::Failed | Phase::Stopped => return self.follow_crash(now),
        }
        let verdict = judge(&self.members, now, self.hang().is_some(), false);
        if let Some(verdict) = verdict.filter(|verdict| Some(verdict.phase) != self.phase()) {
            self.end_attempt(now, verdict);
        }
    }

    fn settle_account(&mut self, until: RefInstant) {
        let hang = self.hang().map(|hang| until.since(hang.time));
        if let Some(attempt) = self.log.attempts.last_mut() {
            let steps = self.members.ranks.values().filter_map(|member| member.report.reading.step);
            attempt.last_step = steps.min().or(attempt.last_step);
            self.log.account.update(attempt, &self.members, until, hang);
        }
    }

    fn end_attempt(&mut self, now: RefInstant, Verdict { phase, at, crash }: Verdict) {
        // Ranks that reach the end of their programs were not hanging.
        let is_orderly = |member: &Member| member.end().is_some_and(|(end, _)| end.is_orderly());
        if self.members.all().all(is_orderly) && phase != Phase::Failed {
            self.resume(at);
        }
        self.settle_account(at);
        self.close_incidents(at);
        if let Some(Crash { diagnosis: Diagnosis { ranks, cause, .. }, hosts }) = crash {
            let is_ongoing = self.members.live(now).next().is_some();
            let crash =
                Incident { ranks, hosts, cause, is_ongoing, ..Incident::new(IncidentKind::Crash, at) };
            self.news.push(News::Began(crash.clone()));
            self.log.add(crash);
        }
        if let Some(attempt) = self.log.attempts.last_mut() {
            (attempt.phase, attempt.ended) = (phase, Some(at.max(attempt.began)));
            self.news.push(News::AttemptEnded(attempt.clone()));
        }
    }

    /// A crash lasts while ranks that it left behind still hold their devices.
    fn follow_crash(&mut self, now: RefInstant) {
        let is_anyone_left = self.members.live(now).next().is_some();
        let has_heard = self.members.all().next().is_some();
        match self.log.ongoing(IncidentKind::Crash) {
            Some(crash) if is_anyone_left => crash.duration = now.since(crash.time),
            Some(_) if has_heard => self.close_incidents(now),
            _ => {}
        }
    }

    fn close_incidents(&mut self, at: RefInstant) {
        let at = at.min(self.log.last_heard);
        for incident in self.log.incidents.iter_mut().filter(|incident| incident.is_ongoing) {
            (incident.is_ongoing, incident.duration) = (false, at.since(incident.time));
            self.news.push(News::Ended(incident.clone()));
        }
    }
}

/// `None` while the attempt goes on, or it is too early to say. `is_final` says that it is over in any case.
fn judge(members: &Members, now: RefInstant, was_hung: bool, is_final: bool) -> Option<Verdict> {
    let ends = Vec::from_iter(members.all().filter_map(|member| Some((member, member.end()?))));
    let last = ends.iter().map(|(_, (_, at))| *at).max()?;
    let everyone = members.all().count().max(members.size as usize);
    let have_all_ended = ends.len() >= everyone;
    let abnormal = || ends.iter().filter(|(_, (end, _))| end.kind != EndKind::Finished);
    let Some(first) = abnormal().map(|(_, (_, at))| *at).min() else {
        return have_all_ended.then_some(Verdict { phase: Phase::Finished, at: last, crash: None });
    };
    let early = || abnormal().filter(|(_, (_, at))| *at <= first + SAME_END);
    // A framework may abort for want of a peer before that peer's own end is known.
    let (_, (leader, _)) = early().min_by_key(|(_, (end, at))| (is_secondary(end.kind), *at))?;
    let died_first =
        Vec::from_iter(early().filter(|(_, (end, _))| end.kind == leader.kind).map(|(it, _)| *it));
    let is_settled = |span| is_final || now.since(first) >= span;
    if !have_all_ended && !is_settled(END_SETTLES) {
        return None;
    }
    let failed = |crash| Some(Verdict { phase: Phase::Failed, at: first, crash });
    if was_hung && leader.kind != EndKind::Failed && !leader.is_orderly() {
        return failed(None);
    }

    // A container that is killed takes its agent along, and then only the silence shows.
    let is_unheard = |member: &&Member| member.report.end.is_none() && member.heard <= first;
    let vanished =
        Vec::from_iter(members.all().filter(is_unheard).filter(|it| first.since(it.heard) < STOP_SPREAD * 4));
    if matches!(leader.kind, EndKind::Aborted | EndKind::Stopped) && !vanished.is_empty() {
        if !is_settled(members.silence()) {
            return None;
        }
        if vanished.len() * 2 <= everyone {
            return failed(Some(crash(
                &vanished,
                everyone,
                "vanished with its agent, and so probably died first",
            )));
        }
    }
    // A launcher then stops the others, among them the one that was waited for.
    let gave_up = early().find(|(_, (end, at))| end.kind == EndKind::TimedOut && *at == first);
    if let Some((waiter, (end, _))) =
        gave_up.filter(|_| !matches!(leader.kind, EndKind::Failed | EndKind::Killed))
    {
        return failed(Some(timeout(members, waiter, &end.what)));
    }
    let is_everyone = died_first.len() == everyone && everyone > 1;
    match leader.kind {
        EndKind::Killed if is_everyone => Some(Verdict { phase: Phase::Stopped, at: last, crash: None }),
        EndKind::Stopped | EndKind::Preempted if is_final || members.live(now).next().is_none() => {
            Some(Verdict { phase: Phase::Stopped, at: last, crash: None })
        }
        EndKind::Stopped if !is_settled(STOP_SPREAD) => None,
        EndKind::Preempted => None,
        _ => failed(Some(crash(&died_first, everyone, &leader.what))),
    }
}

/// Whether such an end may be a mere consequence of a peer's.
fn is_secondary(kind: EndKind) -> bool {
    matches!(kind, EndKind::Aborted | EndKind::TimedOut)
}

/// The rank that times out is the victim. At fault are those that stayed in their own code meanwhile.
fn timeout(members: &Members, waiter: &Member, what: &str) -> Crash {
    let is_held = |member: &&Member| {
        let reading = &member.report.reading;
        let is_overdue = reading.idle_load.span >= overdue(reading.pace.unwrap_or_default(), 0).max(MIN_WAIT);
        is_overdue
            && reading.idle_load.share > 0.5
            && member.end().is_none_or(|(end, _)| !is_secondary(end.kind))
    };
    let held = Vec::from_iter(members.ranks.values().filter(is_held));
    let waited = format!("rank {} timed out, and {what}", waiter.report.stage.rank().unwrap_or_default());
    let cause = match held.first() {
        Some(first) => format!("was in {} when {waited}", first.report.reading.idle_load.place),
        None => format!("{waited}; cannot tell which rank it waited for"),
    };
    crash(&held, usize::MAX, &cause)
}

fn crash(dead: &[&Member], everyone: usize, what: &str) -> Crash {
    if dead.len() == everyone && everyone > 1 {
        return Crash {
            diagnosis: Diagnosis::new(false, &[], &format!("every rank {what}")),
            hosts: Vec::new(),
        };
    }
    let ranks = Vec::from_iter(dead.iter().filter_map(|member| member.report.stage.rank()));
    let hosts = dead.iter().take(Diagnosis::MAX_RANKS).map(|member| member.host.clone()).collect();
    Crash { diagnosis: Diagnosis::new(false, &ranks, what), hosts }
}
