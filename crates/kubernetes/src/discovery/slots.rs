//! Matches the pods that exist to the pods that their workload should have.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::labels::{JOBSET_ATTEMPT, JOBSET_NAME};
use super::pod::Pod;

/// A pod's group, and its index there if it has one.
pub type SlotKey = (String, Option<u32>);
/// `None` for a pod that is not the workload's, or is of an earlier attempt.
type SlotOf = Box<dyn Fn(&Pod) -> Option<SlotKey> + Send + Sync>;

pub struct DesiredPods {
    pub selector: String,
    /// In rank order.
    pub slots: Vec<PodSlot>,
    pub slot_of: SlotOf,
}

/// A pod that the workload should have.
#[derive(Debug, Default)]
pub struct PodSlot {
    /// The same after a restart, as a pod's name is not, so that captures compare.
    pub name: String,
    pub slice: Option<u32>,
    pub group: String,
    pub index: u32,
    pub ray_replica: Option<u32>,
    /// Any pod of the group may fill it, if none has its index.
    pub takes_any_pod: bool,
}

#[derive(Debug)]
pub struct Host {
    pub name: String,
    pub slice: Option<u32>,
    /// The live pod in this slot, or else the last that was.
    pub pod: Option<Pod>,
}

impl Host {
    /// Names a process that the host should have, and that has no port or rank to be named by.
    pub fn process_name(&self, index: usize) -> String {
        format!("{}-process-{}", self.name, index + 1)
    }
}

impl DesiredPods {
    pub fn fill(self, mut pods: Vec<Pod>) -> Vec<Host> {
        pods.sort_by_key(|pod| Reverse((pod.is_live, pod.created)));
        let keys = self.slots.iter().map(|slot| (slot.group.clone(), Some(slot.index)));
        let positions: HashMap<SlotKey, usize> = keys.zip(0..).collect();
        let empty = |slot: &PodSlot| Host { name: slot.name.clone(), slice: slot.slice, pod: None };
        let mut hosts: Vec<_> = self.slots.iter().map(empty).collect();

        let mut unmatched = Vec::new();
        for pod in pods {
            let Some(key) = (self.slot_of)(&pod) else { continue };
            match positions.get(&key) {
                Some(&at) => drop(hosts[at].pod.get_or_insert(pod)),
                None if pod.is_live => unmatched.push((key.0, pod)),
                None => {}
            }
        }
        // Within their own replica first, so that one slice's gap is not filled from the next slice.
        for by_replica in [true, false] {
            let mut queues = HashMap::<_, Vec<Pod>>::new();
            unmatched.sort_by_cached_key(|(_, pod)| Reverse(sort_key(pod)));
            for (group, pod) in unmatched {
                queues.entry((group, pod.ray_replica().filter(|_| by_replica))).or_default().push(pod);
            }
            for (slot, host) in self.slots.iter().zip(&mut hosts) {
                let key = (slot.group.clone(), slot.ray_replica.filter(|_| by_replica));
                if slot.takes_any_pod
                    && !host.pod.as_ref().is_some_and(|pod| pod.is_live)
                    && let Some(pod) = queues.get_mut(&key).and_then(Vec::pop)
                {
                    (host.name, host.pod) = (pod.name.clone(), Some(pod));
                }
            }
            let left = |((group, _), pods): ((String, _), Vec<Pod>)| std::iter::repeat(group).zip(pods);
            unmatched = queues.into_iter().flat_map(left).collect();
        }
        hosts
    }
}

/// With no workload to give a size, every live pod is a host.
pub fn live_hosts(mut pods: Vec<Pod>) -> Vec<Host> {
    let attempt = |pod: &Pod| Some((pod.label(JOBSET_NAME)?.to_owned(), pod.number(JOBSET_ATTEMPT)?));
    let mut latest = HashMap::new();
    for (set, attempt) in pods.iter().filter_map(attempt) {
        let known = latest.entry(set).or_insert(attempt);
        *known = attempt.max(*known);
    }
    pods.retain(|pod| {
        pod.is_live && attempt(pod).is_none_or(|(set, attempt)| latest.get(&set) == Some(&attempt))
    });
    pods.sort_by_cached_key(sort_key);
    pods.into_iter()
        .map(|pod| Host { name: pod.name.clone(), slice: pod.position().0, pod: Some(pod) })
        .collect()
}

/// The length comes before the name, so that `worker-10` follows `worker-9`.
fn sort_key(pod: &Pod) -> impl Ord + use<> {
    (pod.position(), pod.name.len(), pod.name.clone())
}
