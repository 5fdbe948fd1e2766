//! Keeps exactly one task for each target that the coordinator's assignments name.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use sliceprof_core::TargetResult;
use sliceprof_core::link::{Assignment, Stage, Status};
use sliceprof_proto::link;
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};

use crate::agent::Agent;
use crate::deliver;
use crate::error::TargetError;
use crate::round::Round;
use crate::spool::Key;
use crate::task::TargetTask;

pub struct Tasks {
    agent: Arc<Agent>,
    rounds: HashMap<(String, u32), (Arc<Round>, watch::Sender<Stage>)>,
    running: HashMap<Key, Option<(Arc<TargetTask>, AbortHandle)>>,
    /// Tasks whose assignment has gone, and that are finishing an export into the spool.
    withdrawn: Vec<(Key, AbortHandle)>,
    tasks: JoinSet<()>,
}

impl Tasks {
    pub fn new(agent: Arc<Agent>) -> Self {
        Self {
            agent,
            rounds: HashMap::new(),
            running: HashMap::new(),
            withdrawn: Vec::new(),
            tasks: JoinSet::new(),
        }
    }

    /// Gives the targets that the assignments name.
    pub fn reconcile(&mut self, link::Assignments { assignments, .. }: link::Assignments) -> HashSet<Key> {
        while self.tasks.try_join_next().is_some() {}
        let rounds: HashMap<_, _> =
            assignments.iter().map(|assignment| (assignment.capture.clone(), assignment.round)).collect();
        let wanted: HashSet<_> = assignments.iter().flat_map(keys).collect();

        for (key, task) in self.running.extract_if(|key, _| !wanted.contains(key)) {
            self.agent.outbox.close(&key);
            let Some((task, handle)) = task else { continue };
            task.withdraw();
            self.withdrawn.push((key, handle));
        }
        // A trace stays until the coordinator releases it.
        let is_superseded = |key: &Key| rounds.get(&key.capture).is_some_and(|round| *round > key.round);
        for (key, task) in
            self.withdrawn.extract_if(.., |(key, task)| is_superseded(key) || task.is_finished())
        {
            task.abort();
            if is_superseded(&key) {
                self.agent.spool.discard(&key);
            }
        }
        self.rounds.retain(|(capture, round), _| rounds.get(capture) == Some(round));

        for wire in assignments {
            let keys: Vec<_> = keys(&wire).collect();
            match Assignment::try_from(wire) {
                Ok(assignment) => self.follow(assignment, keys),
                Err(refusal) => {
                    keys.into_iter().for_each(|key| self.decline(key, TargetError::failed(&refusal.message)))
                }
            }
        }
        wanted
    }

    fn follow(&mut self, assignment: Assignment, keys: Vec<Key>) {
        let (stage, targets) = (assignment.stage, assignment.targets.clone());
        let (round, stages) =
            self.rounds.entry((assignment.capture.clone(), assignment.round)).or_insert_with(|| {
                let (stages, watched) = watch::channel(stage);
                (Arc::new(Round::new(assignment, watched)), stages)
            });
        stages.send_if_modified(|known| std::mem::replace(known, stage) != stage);
        for (key, target) in keys.into_iter().zip(targets) {
            self.running.entry(key).or_insert_with_key(|key| {
                self.agent.outbox.open(key);
                let task = Arc::new(TargetTask::new(self.agent.clone(), round.clone(), key.clone(), target));
                Some((task.clone(), self.tasks.spawn(task.run(stage))))
            });
        }
    }

    fn decline(&mut self, key: Key, error: TargetError) {
        self.running.entry(key).or_insert_with_key(|key| {
            self.agent.outbox.open(key);
            self.agent.outbox.post(key, Status::settled(TargetResult::from(error)), bytes::Bytes::new());
            None
        });
    }

    pub fn recover(&mut self, wanted: link::Recover) {
        self.tasks.spawn(deliver::recover(self.agent.clone(), wanted));
    }

    /// Ending a task closes its call, which makes the profiler drop the session.
    pub async fn abandon_all(mut self) {
        self.tasks.shutdown().await;
    }
}

fn keys(assignment: &link::Assignment) -> impl Iterator<Item = Key> {
    assignment.targets.iter().map(|target| Key {
        capture: assignment.capture.clone(),
        round: assignment.round,
        target: target.name.clone(),
    })
}
