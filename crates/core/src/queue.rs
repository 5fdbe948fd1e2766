//! Which capture has each profiler, so that two of our own never compete for one, and which capture is next.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use crate::capture::{CaptureError, ExpectedTarget, Request};
use crate::spec::{JobRef, Limits};
use crate::time::human;
use crate::{Address, Reason, RefInstant};

/// How long a capture lets an earlier one of its job notice that the job has appeared.
const RIGHT_OF_WAY: Duration = Duration::from_secs(3);
/// How long a capture queues behind others that have its profilers.
const BUSY_TIMEOUT: Duration = Duration::from_secs(900);
/// How long it queues behind its tenant's other captures.
const LIMIT_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

/// An agent and an address.
type Profiler = (String, Address);

#[derive(Default)]
pub struct Queue {
    /// The id of the capture that has each.
    held: HashMap<Profiler, String>,
    /// The tenant of each capture that has left the queue and still has its profilers.
    started: HashMap<String, String>,
    waiting: BTreeMap<(RefInstant, String), Waiter>,
}

struct Waiter {
    tenant: String,
    job: JobRef,
    /// When it last looked for its job in vain.
    missed: Option<RefInstant>,
    /// Since when its job has been there, and the profilers that it wants.
    ready: Option<(RefInstant, HashSet<Profiler>)>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// This capture has some of the profilers, or was asked for earlier and wants them.
    Capture(String),
    /// The tenant runs as many captures as it may.
    Limit,
}

impl Queue {
    pub fn enqueue(&mut self, request: &Request) {
        let waiter =
            Waiter { tenant: request.tenant(), job: request.spec.job.clone(), missed: None, ready: None };
        self.waiting.insert(position(request), waiter);
    }

    pub fn dequeue(&mut self, request: &Request) {
        self.waiting.remove(&position(request));
    }

    /// A look-up that `began` then did not find the whole job, so later captures need not wait for this one.
    pub fn missed_job(&mut self, request: &Request, began: RefInstant) {
        if let Some(waiter) = self.waiting.get_mut(&position(request)) {
            (waiter.missed, waiter.ready) = (Some(began), None);
        }
    }

    /// Claims all of `targets` or none. A capture that is not in the queue has had its turn, and is between rounds.
    ///
    /// `running` has the ids of its tenant's running captures.
    pub fn claim<'a>(
        &mut self,
        now: RefInstant,
        request: &Request,
        targets: impl IntoIterator<Item = &'a ExpectedTarget>,
        running: HashSet<String>,
        limit: usize,
    ) -> Result<(), Obstacle> {
        let wanted = profilers(targets);
        let since = self.waiting.get_mut(&position(request)).map(|own| {
            let since = own.ready.as_ref().map_or(now, |(since, _)| *since);
            own.ready.insert((since, wanted.clone())).0
        });
        if let Some(holder) = self.holder(&request.id, &wanted) {
            return Err(Obstacle::Capture(holder.clone()));
        }
        if let Some(since) = since {
            let gives_way = |missed| missed < Some(since) && now.since(since) < RIGHT_OF_WAY;
            self.check_turn(request, &wanted, gives_way, running, limit)?;
            self.started.insert(request.id.clone(), request.tenant());
        }
        self.held.extend(wanted.into_iter().map(|profiler| (profiler, request.id.clone())));
        Ok(())
    }

    pub fn release(&mut self, id: &str) {
        self.held.retain(|_, holder| holder != id);
        self.started.remove(id);
    }

    fn check_turn(
        &self,
        request: &Request,
        wanted: &HashSet<Profiler>,
        gives_way: impl Fn(Option<RefInstant>) -> bool,
        mut running: HashSet<String>,
        limit: usize,
    ) -> Result<(), Obstacle> {
        let tenant = request.tenant();
        running.extend(self.started.iter().filter(|(_, of)| **of == tenant).map(|(id, _)| id.clone()));
        let mut ahead = None;
        for ((_, other), earlier) in self.waiting.range(..position(request)) {
            let goes_first = match &earlier.ready {
                Some((_, wants)) => {
                    if earlier.tenant == tenant && self.holder(other, wants).is_none() {
                        running.insert(other.clone());
                    }
                    !wants.is_disjoint(wanted)
                }
                None => earlier.job == request.spec.job && gives_way(earlier.missed),
            };
            ahead = ahead.or(goes_first.then_some(other));
        }
        if running.len() >= limit {
            return Err(Obstacle::Limit);
        }
        ahead.map_or(Ok(()), |other| Err(Obstacle::Capture(other.clone())))
    }

    fn holder(&self, id: &str, wanted: &HashSet<Profiler>) -> Option<&String> {
        wanted.iter().filter_map(|profiler| self.held.get(profiler)).find(|holder| *holder != id)
    }
}

/// How long one capture has waited in the queue.
#[derive(Default)]
pub struct Wait {
    /// Time spent at the tenant's limit does not count against the wait for the profilers.
    last_at_limit: Duration,
}

impl Wait {
    /// Says what the capture waits for, or why it waits no longer.
    pub fn on(
        &mut self,
        obstacle: Obstacle,
        now: RefInstant,
        request: &Request,
        limits: &Limits,
    ) -> Result<String, CaptureError> {
        let (waited, for_job) = (now.since(request.created), request.spec.wait_for_job.unwrap_or_default());
        let at_limit = || limits.in_flight_message(&request.tenant());
        let message = match obstacle {
            Obstacle::Capture(first) if waited < for_job.max(self.last_at_limit) + BUSY_TIMEOUT => {
                return Ok(format!("waiting for capture {first} to end"));
            }
            Obstacle::Limit if waited < for_job + LIMIT_TIMEOUT => {
                self.last_at_limit = waited;
                return Ok(format!("waiting: {}", at_limit()));
            }
            Obstacle::Capture(first) => {
                format!("capture {first} still has the profilers after {}; stop it", human(waited))
            }
            Obstacle::Limit => format!("after {}, {}", human(waited), at_limit()),
        };
        Err(CaptureError::new(Reason::JobBusy, message))
    }
}

fn position(request: &Request) -> (RefInstant, String) {
    (request.created, request.id.clone())
}

fn profilers<'a>(targets: impl IntoIterator<Item = &'a ExpectedTarget>) -> HashSet<Profiler> {
    let present = targets.into_iter().filter(|target| target.missing.is_none());
    present
        .flat_map(|target| target.addresses.iter().map(|address| (target.agent.clone(), address.clone())))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Spec;

    const NOW: RefInstant = RefInstant(9);

    fn enqueue(queue: &mut Queue, number: i64, job: &str) -> Request {
        let request = Request::new(number.to_string(), Spec::new(job.parse().unwrap()), RefInstant(number));
        queue.enqueue(&request);
        request
    }

    fn claim(queue: &mut Queue, request: &Request, agent: &str, limit: usize) -> Result<(), Obstacle> {
        let addresses = vec!["h:1".parse().unwrap()];
        let target = ExpectedTarget { agent: agent.into(), addresses, ..ExpectedTarget::default() };
        queue.claim(NOW, request, [&target], HashSet::new(), limit)
    }

    #[test]
    fn of_those_that_wait_for_a_job_the_first_goes_first_whoever_sees_it_first() {
        let queue = &mut Queue::default();
        let (first, second) = (enqueue(queue, 1, "train"), enqueue(queue, 2, "train"));
        assert_eq!(claim(queue, &second, "a", 9), Err(Obstacle::Capture("1".into())));
        // It wants hosts that are still absent.
        queue.missed_job(&first, NOW);
        assert_eq!(claim(queue, &second, "a", 9), Ok(()));
    }

    #[test]
    fn a_slot_goes_to_the_tenants_earliest_and_other_tenants_have_their_own() {
        let queue = &mut Queue::default();
        let jobs = [(1, "red/job/a"), (2, "red/job/b"), (3, "red/job/c"), (4, "blue/job/d")];
        let [first, second, third, other] = jobs.map(|(number, job)| enqueue(queue, number, job));
        assert_eq!(claim(queue, &first, "a", 1), Ok(()));
        queue.dequeue(&first);
        assert_eq!(
            (claim(queue, &second, "b", 1), claim(queue, &other, "d", 1)),
            (Err(Obstacle::Limit), Ok(()))
        );
        queue.release("1");
        assert_eq!(
            (claim(queue, &third, "c", 1), claim(queue, &second, "b", 1)),
            (Err(Obstacle::Limit), Ok(()))
        );
    }
}
