//! Which incidents are worth a message, and which have had one. Changing these types changes the state format.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sliceprof_core::RefInstant;
use sliceprof_core::ledger::{Incident, IncidentKind};

/// Anything shorter may be a checkpoint or an evaluation.
const LONG_PAUSE: Duration = Duration::from_secs(600);
/// The most incidents of one job and kind that are sent in a period, so that a crash loop does not bury the rest.
const BUDGET: (usize, Duration) = (5, Duration::from_secs(3600));
/// Further messages are made once there is room. The ledgers hold their incidents meanwhile.
const MAX_WAITING: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// `is_last` if it uses up the budget.
    Began { is_last: bool },
    /// With the kind that it was told as: a hang that resumes has become a pause.
    Ended(IncidentKind),
}

#[derive(Serialize, Deserialize)]
pub struct Outbox {
    /// When the webhook was first given. What had ended by then is no news.
    since: RefInstant,
    told: BTreeMap<String, Vec<Told>>,
    pub waiting: VecDeque<Message>,
}

#[derive(Serialize, Deserialize)]
struct Told {
    time: RefInstant,
    kind: IncidentKind,
    sent: RefInstant,
    closed: Option<RefInstant>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Message {
    pub made: RefInstant,
    pub body: Value,
}

impl Outbox {
    pub fn new(since: RefInstant) -> Self {
        Self { since, told: BTreeMap::new(), waiting: VecDeque::new() }
    }

    /// Adds the messages that a job's incidents still lack. `is_gone` says that none of its ranks reports.
    pub fn follow<'a>(
        &mut self,
        job: &str,
        incidents: impl Iterator<Item = &'a Incident>,
        is_gone: bool,
        now: RefInstant,
        body: impl Fn(Event, &Incident) -> Value,
    ) {
        let (limit, period) = BUDGET;
        let mut told = self.told.remove(job).unwrap_or_default();
        for incident in incidents {
            if self.waiting.len() >= MAX_WAITING {
                break;
            }
            let mut send = |event| self.waiting.push_back(Message { made: now, body: body(event, incident) });
            let (is_open, time, kind) = (incident.is_ongoing && !is_gone, incident.time, incident.kind);
            let is_due = match told.iter().rfind(|one| one.time == time) {
                Some(earlier) => is_open && (earlier.closed.is_some() || earlier.kind != kind),
                None if kind == IncidentKind::Pause => is_open && incident.duration >= LONG_PAUSE,
                None => is_open || time + incident.duration >= self.since.max(now - period),
            };
            // One that is over the budget is told later only if it still lasts.
            let counted_from = if is_open { now } else { time } - period;
            let used = || told.iter().filter(|one| one.kind == kind && one.sent > counted_from).count();
            if let Some(used) = is_due.then(used).filter(|used| *used < limit) {
                send(Event::Began { is_last: used + 1 == limit });
                told.iter_mut().filter(|one| one.time == time).for_each(|one| one.closed = Some(now));
                told.push(Told { time, kind, sent: now, closed: None });
            }
            if let Some(open) =
                told.iter_mut().find(|one| one.time == time && one.closed.is_none() && !is_open)
            {
                open.closed = Some(now);
                send(Event::Ended(open.kind));
            }
        }
        if !told.is_empty() {
            self.told.insert(job.into(), told);
        }
    }

    /// Also forgets what no longer bears on a budget.
    pub fn forget_all_but(&mut self, jobs: HashSet<String>, now: RefInstant) {
        self.told.retain(|job, told| {
            told.retain(|one| one.closed.is_none_or(|closed| now.since(closed) < BUDGET.1 * 2));
            jobs.contains(job) && !told.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use IncidentKind::{Crash, Hang, Pause};

    use super::*;

    fn at(seconds: u64) -> RefInstant {
        RefInstant::default() + Duration::from_secs(1_000_000 + seconds)
    }

    fn incident(kind: IncidentKind, began: u64, seconds: u64, is_ongoing: bool) -> Incident {
        let ((ranks, hosts, cause, capture_id), duration) =
            (Default::default(), Duration::from_secs(seconds));
        Incident { time: at(began), kind, ranks, hosts, duration, cause, capture_id, is_ongoing }
    }

    fn news(outbox: &mut Outbox, now: u64, incidents: &[Incident], is_gone: bool) -> Vec<String> {
        let body = |event, incident: &Incident| match event {
            Event::Began { .. } => format!("{} began", incident.kind).into(),
            Event::Ended(kind) => format!("{kind} ended").into(),
        };
        outbox.follow("train", incidents.iter(), is_gone, at(now), body);
        outbox.forget_all_but(["train".into()].into(), at(now));
        outbox.waiting.drain(..).map(|message| message.body.as_str().unwrap().into()).collect()
    }

    #[test]
    fn a_hang_that_resumes_has_one_message_for_each_end() {
        let outbox = &mut Outbox::new(at(0));
        assert_eq!(news(outbox, 40, &[incident(Hang, 10, 30, true)], false), ["hang began"]);
        assert!(news(outbox, 9000, &[incident(Hang, 10, 8990, true)], false).is_empty());
        assert_eq!(news(outbox, 9010, &[incident(Pause, 10, 9000, false)], false), ["hang ended"]);
        assert!(
            (9011..20_000)
                .all(|now| news(outbox, now, &[incident(Pause, 10, 9000, false)], false).is_empty())
        );
    }

    #[test]
    fn a_pause_is_told_once_it_is_long_and_again_if_it_is_a_hang() {
        let outbox = &mut Outbox::new(at(0));
        assert!(
            news(outbox, 600, &[incident(Pause, 0, 2, false), incident(Pause, 10, 590, true)], false)
                .is_empty()
        );
        assert_eq!(news(outbox, 610, &[incident(Pause, 10, 600, true)], false), ["pause began"]);
        assert_eq!(news(outbox, 700, &[incident(Hang, 10, 690, true)], false), ["hang began"]);
        assert_eq!(news(outbox, 800, &[incident(Hang, 10, 700, true)], true), ["hang ended"]);
    }

    #[test]
    fn a_crash_loop_is_cut_short_and_does_not_hide_a_hang() {
        let (outbox, mut all, mut sent) = (&mut Outbox::new(at(0)), Vec::new(), Vec::new());
        for minute in 0..50 {
            all.push(incident(Crash, minute * 60, 0, false));
            sent.extend(news(outbox, minute * 60 + 1, &all, false));
        }
        assert_eq!(sent, ["crash began", "crash ended"].repeat(5));

        all.push(incident(Hang, 3000, 30, true));
        let later = Vec::from_iter((3030..12_000).step_by(10).flat_map(|now| news(outbox, now, &all, false)));
        assert_eq!(later, ["hang began"]);
    }

    #[test]
    fn what_ended_before_the_webhook_was_given_is_no_news() {
        assert!(news(&mut Outbox::new(at(100)), 101, &[incident(Hang, 10, 30, false)], false).is_empty());
    }

    #[test]
    fn the_first_stored_outbox_opens_whole() {
        let stored = include_str!("../../../fixtures/webhook-1.json");
        assert_eq!(serde_json::to_string(&serde_json::from_str::<Outbox>(stored).unwrap()).unwrap(), stored);
    }
}
