//! Whether the operator's limits let one more capture in.

use crate::capture::{Kind, Phase, Record, Request};
use crate::spec::{Length, Limits};
use crate::time::human;
use crate::{ApiError, Reason};

/// For each tenant.
const MAX_WAITING: usize = 256;

/// What becomes of a request whose tenant runs as many captures as it may.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AtLimit {
    Refuse,
    /// For a caller who is not there to try again.
    Queue,
}

impl Limits {
    /// Whether [`Self::admit`] needs to see `other`.
    pub fn bears_on(&self, request: &Request, other: &Record) -> bool {
        other.phase != Phase::Done || self.is_too_soon(request, other)
    }

    /// `others` are the captures that bear on the request, newest first.
    pub fn admit(&self, request: &Request, at_limit: AtLimit, others: &[Record]) -> Result<(), ApiError> {
        let (job, tenant) = (&request.spec.job, request.tenant());
        let limit = |message| Err(ApiError::limit(message));
        let is_waiting = |record: &&Record| {
            record.round == 0 && (record.note.is_some() || record.request.spec.wait_for_job.is_some())
        };
        // Checks are counted apart: a capture that waits for its profilers makes them, and must hold no slot.
        let in_flight = others.iter().filter(|other| {
            other.phase != Phase::Done
                && other.request.tenant() == tenant
                && other.request.dry_run == request.dry_run
        });
        let (waiting, running): (Vec<_>, Vec<_>) = in_flight.partition(is_waiting);
        let may_wait = at_limit == AtLimit::Queue
            || request.spec.wait_for_job.is_some()
            || waiting.iter().any(|record| record.request.spec.job == *job);
        if at_limit == AtLimit::Refuse && running.len() >= self.max_in_flight {
            return limit(self.in_flight_message(&tenant));
        } else if may_wait && waiting.len() >= MAX_WAITING && request.records() {
            return limit(format!(
                "{tenant} has {MAX_WAITING} captures waiting, which is the limit; cancel some"
            ));
        }

        let is_open = |other: &&Record| {
            compete(request, &other.request)
                && matches!(other.request.spec.length, Length::OpenEnded(_))
                && other.phase <= Phase::Recording
                && !other.stopped
        };
        if let Some(Record { request: Request { id, .. }, .. }) = others.iter().rfind(is_open) {
            let message = format!(
                "capture {id} of {job} is already started and open-ended; `sliceprof stop {id}` first"
            );
            return Err(ApiError::precondition(message).because(Reason::JobBusy));
        }
        match others.iter().find(|other| self.is_too_soon(request, other)) {
            Some(recent) => limit(format!(
                "capture {} of {job} is within the least gap of {} (--min-gap); try again in {}",
                recent.request.id,
                human(self.min_gap),
                human((recent.request.created + self.min_gap).since(request.created))
            )),
            None => Ok(()),
        }
    }

    fn is_too_soon(&self, request: &Request, other: &Record) -> bool {
        request.created.since(other.request.created) < self.min_gap && compete(request, &other.request)
    }

    pub(crate) fn in_flight_message(&self, tenant: &str) -> String {
        let most = self.max_in_flight;
        format!(
            "{tenant} has {most} captures running, which is the limit; let one end, or raise --max-in-flight"
        )
    }
}

/// Both would record with the same job's profilers.
fn compete(one: &Request, other: &Request) -> bool {
    one.spec.job == other.spec.job && one.records() && other.records()
}

impl Request {
    pub fn tenant(&self) -> String {
        self.spec.tenant(&self.caller)
    }

    /// It records a window, and so takes its targets' profilers and slows the job.
    pub fn records(&self) -> bool {
        !self.dry_run && self.spec.backend.abilities().window && !matches!(self.kind, Kind::Submitted { .. })
    }
}
