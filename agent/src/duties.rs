//! Keeps exactly one task for each target that the coordinator's orders name.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use sliceprof_core::TargetResult;
use sliceprof_core::link::{Order, Stage, Status};
use sliceprof_proto::link;
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};

use crate::duty::Duty;
use crate::round::{Key, Round};
use crate::{Agent, Fault, deliver};

pub struct Duties {
    agent: Arc<Agent>,
    rounds: HashMap<(String, u32), (Arc<Round>, watch::Sender<Stage>)>,
    running: HashMap<Key, Option<(Arc<Duty>, AbortHandle)>>,
    /// Duties whose order has gone, and that are finishing an export into the spool.
    withdrawn: Vec<(Key, AbortHandle)>,
    tasks: JoinSet<()>,
}

impl Duties {
    pub fn new(agent: Arc<Agent>) -> Self {
        Self {
            agent,
            rounds: HashMap::new(),
            running: HashMap::new(),
            withdrawn: Vec::new(),
            tasks: JoinSet::new(),
        }
    }

    /// Gives the targets that the orders name.
    pub fn reconcile(&mut self, link::Orders { orders, releases }: link::Orders) -> HashSet<Key> {
        while self.tasks.try_join_next().is_some() {}
        let rounds: HashMap<_, _> = orders.iter().map(|order| (order.capture.clone(), order.round)).collect();
        let wanted: HashSet<_> = orders.iter().flat_map(keys).collect();

        for (key, duty) in self.running.extract_if(|key, _| !wanted.contains(key)) {
            self.agent.board.close(&key);
            let Some((duty, task)) = duty else { continue };
            duty.withdraw();
            if !releases && duty.delivered.load(Ordering::Relaxed) {
                self.agent.spool.discard(&key);
            }
            self.withdrawn.push((key, task));
        }
        // Any other trace stays until the coordinator releases it.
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

        for wire in orders {
            let keys: Vec<_> = keys(&wire).collect();
            match Order::try_from(wire) {
                Ok(order) => self.follow(order, keys),
                Err(refusal) => {
                    keys.into_iter().for_each(|key| self.decline(key, Fault::failed(&refusal.message)))
                }
            }
        }
        wanted
    }

    fn follow(&mut self, order: Order, keys: Vec<Key>) {
        let (stage, targets) = (order.stage, order.targets.clone());
        let (round, stages) = self.rounds.entry((order.capture.clone(), order.round)).or_insert_with(|| {
            let (stages, watched) = watch::channel(stage);
            (Arc::new(Round::new(order, watched)), stages)
        });
        stages.send_if_modified(|known| std::mem::replace(known, stage) != stage);
        for (key, target) in keys.into_iter().zip(targets) {
            self.running.entry(key).or_insert_with_key(|key| {
                self.agent.board.open(key);
                let duty = Arc::new(Duty::new(self.agent.clone(), round.clone(), key.clone(), target));
                Some((duty.clone(), self.tasks.spawn(duty.run(stage))))
            });
        }
    }

    fn decline(&mut self, key: Key, fault: Fault) {
        self.running.entry(key).or_insert_with_key(|key| {
            self.agent.board.open(key);
            self.agent.board.post(key, Status::settled(TargetResult::from(fault)), bytes::Bytes::new());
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

fn keys(order: &link::Order) -> impl Iterator<Item = Key> {
    order.targets.iter().map(|target| Key {
        capture: order.capture.clone(),
        round: order.round,
        target: target.name.clone(),
    })
}
