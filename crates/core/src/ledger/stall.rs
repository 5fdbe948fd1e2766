//! A stall begins when every rank that is heard has been idle for too long, and then the stacks say whether it is a
//! hang. Silence on the link proves nothing, since the network or an agent may have failed.

use std::collections::BTreeSet;
use std::time::Duration;

use super::incident::{Diagnosis, Incident, IncidentKind};
use super::members::Member;
use super::report::Stage;
use super::{Ledger, News};
use crate::RefInstant;
use crate::time::human;

const MAX_REPORT_DELAY: Duration = Duration::from_secs(60);

impl Ledger {
    /// Gives a reason if the job's stacks are to be taken now.
    pub(super) fn follow_stall(&mut self, now: RefInstant, stall_after: Duration) -> Option<String> {
        let is_gathering = self.members.ranks.is_empty();
        let idle = self.idle(now)?;
        let began = self.log.ongoing_stall().map(|stall| stall.time);
        if began.is_some_and(|began| self.has_resumed(now, began)) {
            self.resume(now);
            return None;
        }
        if let Some(stall) = self.log.ongoing_stall() {
            stall.duration = now.since(stall.time);
            if stall.kind == IncidentKind::Hang {
                return None;
            }
        }
        let limits = self.members.live(now).map(|member| member.report.reading.stall_limit(stall_after));
        if idle < limits.max()??.max(self.stall.examine_after) || self.stall.examining.is_some() {
            return None;
        }
        if is_gathering {
            let diagnosis = self.who_is_missing(now)?;
            self.record(Incident::ongoing(IncidentKind::Hang, now - idle, now), diagnosis);
            return None;
        }
        self.stall.examining = Some(now - idle);
        Some(format!("no rank has stepped for {}", human(Duration::from_secs(idle.as_secs().max(1)))))
    }

    /// Takes the diagnosis of the stacks that [`Self::tick`] asked for, or the reason why there are none.
    pub fn examined(
        &mut self,
        now: RefInstant,
        capture_id: Option<String>,
        found: Result<Diagnosis, String>,
    ) {
        let Some(began) = self.stall.examining.take() else { return };
        if self.has_ended() || self.has_resumed(now, began) {
            return;
        }
        let unknown = |why| {
            Diagnosis::new(false, &[], &format!("cannot tell whether it hangs, for want of stacks: {why}"))
        };
        let diagnosis = found.unwrap_or_else(unknown);
        let kind = if diagnosis.is_hang { IncidentKind::Hang } else { IncidentKind::Pause };
        self.stall.examine_after = now.since(began) * 2;
        // One stall is one incident, however often it is examined.
        let earlier = self.log.take_ongoing_stall();
        let began = earlier.as_ref().map_or(began, |earlier| earlier.time);
        self.record(Incident { capture_id, ..Incident::ongoing(kind, began, now) }, diagnosis);
        if earlier.is_some_and(|earlier| earlier.kind == kind) {
            self.news.pop();
        }
    }

    /// A stall that ends by itself was a pause, whatever it looked like.
    pub(super) fn resume(&mut self, at: RefInstant) {
        self.stall.examine_after = Duration::ZERO;
        if let Some(stall) = self.log.ongoing_stall() {
            (stall.is_ongoing, stall.duration) = (false, at.since(stall.time));
            self.news.push(News::Ended(stall.clone()));
            stall.kind = IncidentKind::Pause;
        }
    }

    pub(super) fn hang(&self) -> Option<&Incident> {
        self.log.incidents.iter().rfind(|incident| incident.is_ongoing && incident.kind == IncidentKind::Hang)
    }

    /// For how long every live process is known to have been idle.
    pub(super) fn idle(&self, now: RefInstant) -> Option<Duration> {
        self.members.live(now).filter_map(|member| self.idle_as_reported(member)).min()
    }

    /// The margin keeps a report that was slow to arrive from ending a stall. It is bounded, so that a later stall
    /// does not inherit this one's culprit.
    fn has_resumed(&self, now: RefInstant, began: RefInstant) -> bool {
        let margin = MAX_REPORT_DELAY.min(now.since(began) / 2);
        let last_active = |member: &Member| Some(member.heard - self.idle_as_reported(member)?);
        self.members.live(now).filter_map(last_active).any(|active| active.since(began) > margin)
    }

    /// Until the job has ranks, reaching a stage counts as activity.
    fn idle_as_reported(&self, member: &Member) -> Option<Duration> {
        match member.report.stage {
            Stage::Rank { .. } => Some(member.report.reading.idle),
            _ => self.members.ranks.is_empty().then(|| member.heard.since(member.arrived)),
        }
    }

    /// `None` unless every process that has called the rendezvous still waits there.
    fn who_is_missing(&self, now: RefInstant) -> Option<Diagnosis> {
        let (mut present, mut on_their_way, mut call) = (BTreeSet::new(), Vec::new(), None);
        for member in self.members.live(now) {
            match &member.report.stage {
                Stage::Joining { rank, waits_in, .. } => {
                    present.insert(*rank);
                    call = Some(waits_in.as_ref()?);
                }
                _ => on_their_way.push(member.host.as_str()),
            }
        }
        let size = self.members.size;
        let missing =
            Vec::from_iter((0..size).filter(|rank| !present.contains(rank)).take(Diagnosis::MAX_RANKS));
        let waiting = format!("{} of {size} ranks wait in {}", present.len(), call?);
        let cause = match (&missing[..], &on_their_way[..]) {
            ([], _) => format!("{waiting}; check that all have the same address, and can reach it"),
            ([rank], []) => format!("rank {rank} is missing: {waiting}"),
            (_, []) => {
                format!("{} ranks are missing: {waiting}", (size as usize).saturating_sub(present.len()))
            }
            (_, hosts) => format!("{waiting}, and the command has not come so far on {}", hosts.join(", ")),
        };
        Some(Diagnosis::new(true, &missing, &cause))
    }
}
