//! Matches the pods that exist to the seats that their workload has, and turns each seat into targets.

use std::cmp::Reverse;
use std::collections::HashMap;

use sliceprof_core::Address;
use sliceprof_core::capture::ExpectedTarget;

use super::pod::Pod;
use super::ports::{self, Candidates};

/// A pod's pool, and its index there if it has one.
pub type Place = (String, Option<u32>);
/// `None` for a pod that is not the workload's, or is of an earlier attempt.
type Placer = Box<dyn Fn(&Pod) -> Option<Place> + Send + Sync>;

pub struct Layout {
    pub selector: String,
    /// In rank order.
    pub seats: Vec<Seat>,
    pub place: Placer,
}

/// A pod that the workload should have.
#[derive(Debug, Default)]
pub struct Seat {
    /// The same after a restart, as a pod's name is not, so that captures compare.
    pub name: String,
    pub slice: Option<u32>,
    pub pool: String,
    pub index: u32,
    /// Any pod of the pool may take it, if none has its index.
    pub is_open: bool,
}

#[derive(Debug)]
pub struct Host {
    pub name: String,
    pub slice: Option<u32>,
    /// The live pod in this seat, or else the last that was.
    pub pod: Option<Pod>,
}

impl Layout {
    pub fn seat(self, mut pods: Vec<Pod>) -> Vec<Host> {
        pods.sort_by_key(|pod| Reverse((pod.is_live(), pod.metadata.creation_timestamp)));
        let seat_of: HashMap<Place, usize> = self
            .seats
            .iter()
            .enumerate()
            .map(|(at, seat)| ((seat.pool.clone(), Some(seat.index)), at))
            .collect();
        let vacant = |seat: &Seat| Host { name: seat.name.clone(), slice: seat.slice, pod: None };
        let mut hosts: Vec<_> = self.seats.iter().map(vacant).collect();

        let mut standing = HashMap::<String, Vec<Pod>>::new();
        for pod in pods {
            let Some(place) = (self.place)(&pod) else { continue };
            match seat_of.get(&place) {
                Some(&at) => drop(hosts[at].pod.get_or_insert(pod)),
                None if pod.is_live() => standing.entry(place.0).or_default().push(pod),
                None => {}
            }
        }
        for pool in standing.values_mut() {
            pool.sort_by_cached_key(|pod| Reverse(order(pod)));
        }
        for (seat, host) in self.seats.iter().zip(&mut hosts) {
            if seat.is_open
                && !host.pod.as_ref().is_some_and(Pod::is_live)
                && let Some(pod) = standing.get_mut(&seat.pool).and_then(Vec::pop)
            {
                (host.name, host.pod) = (pod.metadata.name.clone(), Some(pod));
            }
        }
        hosts
    }
}

/// With no workload to give a size, every live pod is a host.
pub fn as_found(mut pods: Vec<Pod>) -> Vec<Host> {
    use super::labels::{JOBSET_ATTEMPT, JOBSET_NAME};
    let attempt = |pod: &Pod| Some((pod.label(JOBSET_NAME)?.to_owned(), pod.number(JOBSET_ATTEMPT)?));
    let mut latest = HashMap::new();
    for (set, attempt) in pods.iter().filter_map(attempt) {
        let known = latest.entry(set).or_insert(attempt);
        *known = attempt.max(*known);
    }
    pods.retain(|pod| {
        pod.is_live() && attempt(pod).is_none_or(|(set, attempt)| latest.get(&set) == Some(&attempt))
    });
    pods.sort_by_cached_key(order);
    pods.into_iter()
        .map(|pod| Host { name: pod.metadata.name.clone(), slice: pod.position().0, pod: Some(pod) })
        .collect()
}

/// The length comes before the name, so that `worker-10` follows `worker-9`.
fn order(pod: &Pod) -> impl Ord + use<> {
    (pod.position(), pod.metadata.name.len(), pod.metadata.name.clone())
}

/// What decides whether and where a pod is dialled.
pub struct Rules<'a> {
    pub requested_ports: &'a [u16],
    pub host_ports: &'a [u16],
    /// A request that waits for its job waits for the pods to be Ready too.
    pub waits: bool,
}

/// Each host's targets, ranked in order.
pub fn targets(hosts: &[Host], rules: &Rules) -> Vec<Vec<ExpectedTarget>> {
    let processes = |host: &Host| ports::processes(host.pod.as_ref()?, rules.requested_ports).ok();
    // An absent pod is taken to be like its peers, so that the ranks after it stay the same.
    let usual = hosts
        .iter()
        .find_map(processes)
        .or_else(|| ports::processes(&Pod::default(), rules.requested_ports).ok());
    let mut ranks = 0..;
    let targets_of = |host: &Host| {
        let processes = processes(host).or_else(|| usual.clone()).unwrap_or_default();
        let target = |(candidates, rank): (&Candidates, u32)| {
            let reached = host.addresses(candidates, rules);
            ExpectedTarget {
                name: match candidates[..] {
                    [port] if processes.len() > 1 => format!("{}-{port}", host.name),
                    _ => host.name.clone(),
                },
                rank,
                slice: host.slice,
                agent: host.pod.as_ref().filter(|_| reached.is_ok()).map(Pod::agent).unwrap_or_default(),
                missing: reached.as_ref().err().cloned(),
                addresses: reached.unwrap_or_default(),
            }
        };
        processes.iter().zip(&mut ranks).map(target).collect()
    };
    hosts.iter().map(targets_of).collect()
}

impl Host {
    fn addresses(&self, candidates: &[u16], rules: &Rules) -> Result<Vec<Address>, String> {
        let remedy = match rules.waits {
            true => "see `kubectl describe` for why",
            false => "see `kubectl describe`, or wait for the job with waitForJob (--wait-for-job)",
        };
        let pod = self
            .pod
            .as_ref()
            .ok_or_else(|| format!("the workload has no pod for {} now; {remedy}", self.name))?;
        let name = &pod.metadata.name;
        if pod.has_opted_out() {
            return Err(format!(
                "pod {name} is annotated sliceprof.dev/profile: \"false\"; remove that, or choose other hosts"
            ));
        } else if let Some(idleness) = pod.idleness() {
            return Err(format!("{idleness}; {remedy}"));
        } else if rules.waits && !pod.is_ready() {
            return Err(format!("pod {name} runs, but is not Ready; see its readiness probe"));
        }
        ports::processes(pod, rules.requested_ports)?;
        let ports = ports::dialable(pod, candidates, rules.host_ports)?;
        Ok(ports.into_iter().filter_map(|port| Some(Address { host: pod.ip()?.to_string(), port })).collect())
    }
}
