//! The agents: who is connected, which targets each declares, and what each should be doing.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use parking_lot::Mutex;
use sliceprof_core::capture::ExpectedTarget;
use sliceprof_core::link::{Assignment, Declared};
use sliceprof_core::spec::JobRef;
use sliceprof_core::{ApiError, process_name};
use sliceprof_proto::link::to_agent;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

/// For this long an agent that left still gives its name to the targets that are `missing`.
const REMEMBER: Duration = Duration::from_secs(3600);
const MAX_AGENTS: usize = 100_000;
/// Agents dial every 2 s, or else arrive in a steady crowd. So once none has arrived for this long, those still absent are really away.
const WARM_UP_QUIET: Duration = Duration::from_secs(4);
const MAX_WARM_UP: Duration = Duration::from_secs(60);

/// An agent's assignments, by capture. Boxed, since the map sets aside room for eleven.
pub type Assignments = BTreeMap<String, Box<Assignment>>;
/// Boxed too: the channel sets aside room for 32.
pub type Outbound = mpsc::Sender<Box<to_agent::Message>>;

pub struct Registry(Mutex<Inner>);

impl Default for Registry {
    fn default() -> Self {
        let (agents, jobs, opened) = (BTreeMap::new(), BTreeMap::new(), Instant::now());
        Self(Mutex::new(Inner {
            opened,
            warm_at: opened + WARM_UP_QUIET,
            agents,
            jobs,
            connected: 0,
            is_partial: false,
        }))
    }
}

struct Inner {
    opened: Instant,
    warm_at: Instant,
    agents: BTreeMap<String, AgentEntry>,
    /// By job and rank: the agent that declared it last, and what it said.
    jobs: BTreeMap<JobRef, BTreeMap<u32, (String, Declared)>>,
    connected: usize,
    is_partial: bool,
}

/// One run of an agent.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Process {
    /// Stands for its state folder.
    pub instance: String,
    /// New at every start.
    pub id: u64,
}

struct AgentEntry {
    process: Process,
    /// The id of the process whose link this one's replaced. If that returns, this one was no restart but a copy.
    displaced: Option<u64>,
    /// The id of a process that was found to be a copy.
    copy: Option<u64>,
    declared: Vec<Declared>,
    assignments: watch::Sender<Assignments>,
    link: Option<Link>,
    last_seen: Instant,
}

#[derive(Clone)]
pub struct Link {
    pub outbound: Outbound,
    /// Cancelled when the same agent attaches again.
    pub replaced: CancellationToken,
}

pub struct JobSummary {
    pub job: JobRef,
    pub expected: u32,
    pub connected: u32,
}

impl Default for AgentEntry {
    fn default() -> Self {
        let assignments = watch::Sender::default();
        Self {
            process: Process::default(),
            displaced: None,
            copy: None,
            declared: Vec::new(),
            assignments,
            link: None,
            last_seen: Instant::now(),
        }
    }
}

impl Registry {
    /// Admits an agent, unless its name or one of its ranks is in use by another that is connected.
    pub fn attach(
        &self,
        name: &str,
        process: Process,
        declared: Vec<Declared>,
        link: Link,
    ) -> Result<watch::Receiver<Assignments>, ApiError> {
        let mut inner = self.0.lock();
        inner.check_free(name, &process, &declared)?;
        let (now, is_first) =
            (Instant::now(), inner.agents.get(name).is_none_or(|entry| entry.process.instance.is_empty()));
        if is_first && now < inner.warm_at {
            inner.warm_at = (now + WARM_UP_QUIET).min(inner.opened + MAX_WARM_UP);
        }
        inner.withdraw_declarations(name);
        for target in &declared {
            // A process that has ended gives way to the one that took its rank.
            if !target.has_ended || inner.holder(target).is_none() {
                inner
                    .jobs
                    .entry(target.job.clone())
                    .or_default()
                    .insert(target.rank, (name.into(), target.clone()));
            }
        }
        let entry = inner.agents.entry(name.into()).or_default();
        if entry.link.is_some() && entry.process.id != process.id {
            if entry.displaced == Some(process.id) {
                tracing::warn!(agent = name, "{}; the later one is refused", copied_state(name));
                entry.copy = Some(entry.process.id);
            }
            entry.displaced = Some(entry.process.id);
        }
        (entry.process, entry.declared) = (process, declared);
        let assignments = entry.assignments.subscribe();
        match entry.link.replace(link) {
            Some(old) => old.replaced.cancel(),
            None => inner.connected += 1,
        }
        Ok(assignments)
    }

    pub fn detach(&self, name: &str, link: &Link) {
        let mut inner = self.0.lock();
        if let Some(entry) = inner.agents.get_mut(name).filter(|_| !link.replaced.is_cancelled()) {
            (entry.link, entry.last_seen) = (None, Instant::now());
            inner.connected -= 1;
        }
    }

    /// Agents are still finding this coordinator, so that one is absent proves nothing.
    pub fn is_warming_up(&self) -> bool {
        Instant::now() < self.0.lock().warm_at
    }

    /// For a coordinator that no agent will look for.
    pub fn end_warm_up(&self) {
        self.0.lock().warm_at = Instant::now();
    }

    /// For a coordinator that the job's other hosts cannot find: a rank that nobody declares is then not missing.
    pub fn set_partial(&self, is_partial: bool) {
        self.0.lock().is_partial = is_partial;
    }

    pub fn is_partial(&self) -> bool {
        self.0.lock().is_partial
    }

    /// Whether the agent is connected, or was not long ago.
    pub fn knows(&self, agent: &str) -> bool {
        self.0.lock().agents.contains_key(agent)
    }

    pub fn connected(&self) -> usize {
        self.0.lock().connected
    }

    pub fn is_connected(&self, agent: &str) -> bool {
        self.0.lock().is_connected(agent)
    }

    /// Whether any connected agent's name begins so.
    pub fn is_any_connected(&self, prefix: &str) -> bool {
        let inner = self.0.lock();
        let mut named =
            inner.agents.range(prefix.to_owned()..).take_while(|(name, _)| name.starts_with(prefix));
        named.any(|(_, entry)| entry.link.is_some())
    }

    pub fn outbound(&self, agent: &str) -> Option<Outbound> {
        Some(self.0.lock().agents.get(agent)?.link.as_ref()?.outbound.clone())
    }

    /// What `agent` declared when it last attached.
    pub fn declared(&self, agent: &str) -> Vec<Declared> {
        self.0.lock().agents.get(agent).map(|entry| entry.declared.clone()).unwrap_or_default()
    }

    pub fn assignment(&self, agent: &str, capture: &str) -> Option<Assignment> {
        self.0.lock().agents.get(agent)?.assignments.borrow().get(capture).map(|boxed| (**boxed).clone())
    }

    /// Sets or withdraws one assignment. An agent that is away gets it when it returns.
    pub fn assign(&self, agent: &str, capture: &str, assignment: Option<Assignment>) {
        self.0.lock().agents.entry(agent.into()).or_default().assignments.send_if_modified(|assignments| {
            let changed = assignments.get(capture).map(Box::as_ref) != assignment.as_ref();
            match assignment {
                Some(assignment) => assignments.insert(capture.into(), assignment.into()),
                None => assignments.remove(capture),
            };
            changed
        });
    }

    pub fn jobs(&self) -> Vec<JobSummary> {
        let inner = self.0.lock();
        inner.jobs.keys().filter_map(|job| inner.summary(job)).collect()
    }

    pub fn job(&self, job: &JobRef) -> Option<JobSummary> {
        self.0.lock().summary(job)
    }

    /// One target for each of the job's first `size` ranks, whether or not an agent stands for it.
    pub fn targets(&self, job: &JobRef, size: u32) -> Vec<ExpectedTarget> {
        let inner = self.0.lock();
        let mut siblings = HashMap::<&str, usize>::new();
        let ranks = inner.jobs.get(job);
        for (agent, _) in ranks.into_iter().flat_map(BTreeMap::values) {
            *siblings.entry(agent).or_default() += 1;
        }
        let target = |rank| match ranks.and_then(|ranks| ranks.get(&rank)) {
            Some((agent, declared)) => ExpectedTarget {
                name: declared.name.clone().unwrap_or_else(|| match siblings.get(agent.as_str()) {
                    Some(1) => agent.clone(),
                    _ => process_name(agent, rank),
                }),
                rank,
                slice: declared.slice,
                addresses: vec![declared.address.clone()],
                agent: agent.clone(),
                missing: (!inner.is_connected(agent))
                    .then(|| format!("agent {agent} is not connected; start it, or check its log")),
                stays_missing: false,
            },
            None => ExpectedTarget {
                name: format!("rank-{rank}"),
                rank,
                missing: Some(format!(
                    "no process has this rank; start it under `sliceprof run`, or give its agent --target job={job},rank={rank},size={size},addr=HOST:PORT"
                )),
                ..ExpectedTarget::default()
            },
        };
        let is_expected =
            |rank: &u32| !inner.is_partial || ranks.is_some_and(|ranks| ranks.contains_key(rank));
        (0..size).filter(is_expected).map(target).collect()
    }

    pub fn forget_departed(&self) {
        let mut inner = self.0.lock();
        let is_gone = |entry: &AgentEntry| {
            entry.link.is_none()
                && entry.last_seen.elapsed() > REMEMBER
                && entry.assignments.borrow().is_empty()
        };
        let gone: Vec<_> =
            inner.agents.iter().filter(|(_, entry)| is_gone(entry)).map(|(name, _)| name.clone()).collect();
        for name in gone {
            inner.withdraw_declarations(&name);
            inner.agents.remove(&name);
        }
    }
}

fn copied_state(name: &str) -> String {
    format!(
        "two running agents are named {name} and have the same agent.json, so one's --state-dir is a copy of the \
         other's; give each its own --name, and remove agent.json from the copy"
    )
}

impl Inner {
    fn is_connected(&self, agent: &str) -> bool {
        self.agents.get(agent).is_some_and(|entry| entry.link.is_some())
    }

    /// The connected agent whose living process has the same job and rank as `target`.
    fn holder(&self, target: &Declared) -> Option<&String> {
        let (agent, held) = self.jobs.get(&target.job)?.get(&target.rank)?;
        (self.is_connected(agent) && !held.has_ended).then_some(agent)
    }

    fn check_free(&self, name: &str, process: &Process, declared: &[Declared]) -> Result<(), ApiError> {
        let conflict = |message| Err(ApiError::conflict(message));
        match self.agents.get(name) {
            Some(entry) if entry.link.is_some() && entry.process.instance != process.instance => {
                return conflict(format!(
                    "another agent named {name} is connected; give each its own --name"
                ));
            }
            Some(entry) if entry.link.is_some() && entry.copy == Some(process.id) => {
                return conflict(copied_state(name));
            }
            None if self.agents.len() >= MAX_AGENTS => {
                return Err(ApiError::limit(format!("the coordinator has {MAX_AGENTS} agents already")));
            }
            _ => {}
        }
        for target @ Declared { job, rank, .. } in declared.iter().filter(|target| !target.has_ended) {
            if let Some(holder) = self.holder(target).filter(|holder| *holder != name) {
                return conflict(format!(
                    "agent {holder} already stands for rank {rank} of job {job}; give each job its own name, and each process its own rank"
                ));
            }
        }
        Ok(())
    }

    fn withdraw_declarations(&mut self, name: &str) {
        for Declared { job, rank, .. } in self.agents.get(name).into_iter().flat_map(|entry| &entry.declared)
        {
            let Some(ranks) = self.jobs.get_mut(job) else { continue };
            if ranks.get(rank).is_some_and(|(holder, _)| holder == name) {
                ranks.remove(rank);
            }
            if ranks.is_empty() {
                self.jobs.remove(job);
            }
        }
    }

    /// Connected agents decide the size: those that left may have belonged to an earlier run of the job.
    fn summary(&self, job: &JobRef) -> Option<JobSummary> {
        let claims = || self.jobs.get(job).into_iter().flat_map(BTreeMap::values);
        let present: Vec<_> = claims()
            .filter(|(agent, target)| self.is_connected(agent) && !target.has_ended)
            .map(|(_, target)| target.size)
            .collect();
        let expected =
            present.iter().copied().max().or_else(|| claims().map(|(_, target)| target.size).max())?;
        Some(JobSummary { job: job.clone(), expected, connected: present.len() as u32 })
    }
}

pub async fn send(outbound: &Outbound, message: to_agent::Message) -> Option<()> {
    outbound.send(message.into()).await.ok()
}
