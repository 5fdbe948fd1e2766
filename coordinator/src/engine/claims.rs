//! Which capture has each profiler, so that two of our own never compete for one, and which capture is next.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use parking_lot::Mutex;
use sliceprof_core::capture::{ExpectedTarget, Request};
use sliceprof_core::spec::JobRef;
use sliceprof_core::{Address, RefInstant};
use tokio::time::Instant;

/// How long a capture lets an earlier one of its job notice that the job has appeared.
const RIGHT_OF_WAY: Duration = Duration::from_secs(3);

/// An agent and an address.
type Profiler = (String, Address);

#[derive(Default)]
pub struct Claims(Mutex<State>);

#[derive(Default)]
struct State {
    /// The id of the capture that has each.
    held: HashMap<Profiler, String>,
    /// The tenant of each capture that has left the queue and still has its profilers.
    started: HashMap<String, String>,
    /// By the request's time and id.
    queue: BTreeMap<(RefInstant, String), Waiter>,
}

struct Waiter {
    tenant: String,
    job: JobRef,
    /// When it last looked for its job in vain.
    missed: Option<Instant>,
    /// Since when its job has been there, and the profilers that it wants.
    ready: Option<(Instant, HashSet<Profiler>)>,
}

/// A capture's place in the queue, which it gives up when this is dropped.
pub struct Ticket<'a> {
    claims: &'a Claims,
    place: (RefInstant, String),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// This capture has some of the profilers, or was asked for earlier and wants them.
    Capture(String),
    /// The tenant runs as many captures as it may.
    Limit,
}

impl Claims {
    /// For a capture that has had its turn. Claims all of `targets` or none, and names a capture that is in the way.
    pub fn take<'a>(
        &self,
        id: &str,
        targets: impl Iterator<Item = &'a ExpectedTarget>,
    ) -> Result<(), String> {
        self.0.lock().take(id, &profilers(targets))
    }

    pub fn release(&self, id: &str) {
        let mut state = self.0.lock();
        state.held.retain(|_, holder| holder != id);
        state.started.remove(id);
    }

    pub fn enqueue(&self, request: &Request) -> Ticket<'_> {
        let place = (request.created, request.id.clone());
        let (tenant, job) = (request.spec.tenant(&request.caller), request.spec.job.clone());
        self.0.lock().queue.insert(place.clone(), Waiter { tenant, job, missed: None, ready: None });
        Ticket { claims: self, place }
    }
}

impl State {
    fn holder(&self, id: &str, wanted: &HashSet<Profiler>) -> Option<&String> {
        wanted.iter().filter_map(|profiler| self.held.get(profiler)).find(|holder| *holder != id)
    }

    fn take(&mut self, id: &str, wanted: &HashSet<Profiler>) -> Result<(), String> {
        self.holder(id, wanted).map_or(Ok(()), |holder| Err(holder.clone()))?;
        self.held.extend(wanted.iter().map(|profiler| (profiler.clone(), id.into())));
        Ok(())
    }
}

impl Ticket<'_> {
    /// A look-up that `began` then did not find the whole job, so later captures need not wait for this one.
    pub fn missed_job(&self, began: Instant) {
        if let Some(waiter) = self.claims.0.lock().queue.get_mut(&self.place) {
            (waiter.missed, waiter.ready) = (Some(began), None);
        }
    }

    /// Claims `targets` if it is this capture's turn. `running` has the ids of its tenant's running captures.
    pub fn take(
        &self,
        targets: &[ExpectedTarget],
        mut running: HashSet<String>,
        limit: usize,
    ) -> Result<(), Obstacle> {
        let (id, wanted) = (&self.place.1, profilers(targets.iter()));
        let mut state = self.claims.0.lock();
        let Some(own) = state.queue.get_mut(&self.place) else { return Err(Obstacle::Limit) };
        let since = own.ready.as_ref().map_or_else(Instant::now, |(since, _)| *since);
        own.ready = Some((since, wanted.clone()));
        let (tenant, job) = (own.tenant.clone(), own.job.clone());

        if let Some(holder) = state.holder(id, &wanted) {
            return Err(Obstacle::Capture(holder.clone()));
        }
        running.extend(state.started.iter().filter(|(_, of)| **of == tenant).map(|(id, _)| id.clone()));
        let mut ahead = None;
        for ((_, other), earlier) in state.queue.range(..self.place.clone()) {
            let goes_first = match &earlier.ready {
                Some((_, wants)) => {
                    if earlier.tenant == tenant && state.holder(other, wants).is_none() {
                        running.insert(other.clone());
                    }
                    !wants.is_disjoint(&wanted)
                }
                None => earlier.job == job && earlier.missed < Some(since) && since.elapsed() < RIGHT_OF_WAY,
            };
            ahead = ahead.or(goes_first.then_some(other));
        }
        if running.len() >= limit {
            return Err(Obstacle::Limit);
        } else if let Some(other) = ahead {
            return Err(Obstacle::Capture(other.clone()));
        }
        state.take(id, &wanted).map_err(Obstacle::Capture)?;
        state.started.insert(id.clone(), tenant);
        Ok(())
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.claims.0.lock().queue.remove(&self.place);
    }
}

fn profilers<'a>(targets: impl Iterator<Item = &'a ExpectedTarget>) -> HashSet<Profiler> {
    let present = targets.filter(|target| target.missing.is_none());
    present
        .flat_map(|target| target.addresses.iter().map(|address| (target.agent.clone(), address.clone())))
        .collect()
}

#[cfg(test)]
mod tests {
    use sliceprof_core::Spec;

    use super::*;

    fn enqueue<'a>(claims: &'a Claims, number: i64, job: &str) -> Ticket<'a> {
        claims.enqueue(&Request::new(number.to_string(), Spec::new(job.parse().unwrap()), RefInstant(number)))
    }

    fn take(ticket: &Ticket, agent: &str, limit: usize) -> Result<(), Obstacle> {
        let target = ExpectedTarget {
            agent: agent.into(),
            addresses: vec!["h:1".parse().unwrap()],
            ..ExpectedTarget::default()
        };
        ticket.take(&[target], HashSet::new(), limit)
    }

    #[test]
    fn of_those_that_wait_for_a_job_the_first_goes_first_whoever_sees_it_first() {
        let claims = Claims::default();
        let (first, second) = (enqueue(&claims, 1, "train"), enqueue(&claims, 2, "train"));
        assert_eq!(take(&second, "a", 9), Err(Obstacle::Capture("1".into())));
        // It wants hosts that are still absent.
        first.missed_job(Instant::now());
        assert_eq!(take(&second, "a", 9), Ok(()));
    }

    #[test]
    fn a_slot_goes_to_the_tenants_earliest_and_other_tenants_have_their_own() {
        let claims = Claims::default();
        let jobs = [(1, "red/job/a"), (2, "red/job/b"), (3, "red/job/c"), (4, "blue/job/d")];
        let [first, second, third, other] = jobs.map(|(number, job)| enqueue(&claims, number, job));
        assert_eq!(take(&first, "a", 1), Ok(()));
        drop(first);
        assert_eq!((take(&second, "b", 1), take(&other, "d", 1)), (Err(Obstacle::Limit), Ok(())));
        claims.release("1");
        assert_eq!((take(&third, "c", 1), take(&second, "b", 1)), (Err(Obstacle::Limit), Ok(())));
    }
}
