//! A random walk of faults, pauses and repairs.

use std::collections::HashSet;
use std::time::Duration;

use rand::RngExt;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use sliceprof_core::Spec;
use sliceprof_core::capture::{Phase, Record};
use sliceprof_core::spec::Length;
use tokio::sync::SetOnce;
use tokio::time::timeout;

use crate::Rig;
use crate::health::{Health, Switch};
use crate::time::{DAY, MILLISECOND, MINUTE, SECOND, pass, skip};

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillCoordinator,
    KillAgent(usize),
    Store(Health),
    Bucket(Health),
    Link(usize, Health),
    AgentsBucketPath(usize, Health),
    CoordinatorsBucketPath(Health),
    CallersLink,
    StepCoordinatorsClock(i32),
    StepHostsClock(usize, i32),
    CutSpool(usize),
    WipeState,
    Stop,
    Cancel,
}

/// What was done that rightly costs a trace, or a check.
#[derive(Default)]
pub struct Excuses {
    pub cut_spools: HashSet<usize>,
    pub is_wiped: bool,
    pub was_steered: bool,
    pub has_stepped_a_host: bool,
    /// Something failed besides the coordinator, its store, its clock and its caller.
    pub has_other_faults: bool,
}

fn needs_its_spools(record: &Record) -> bool {
    record.phase < Phase::Done || record.rebuilt
}

pub struct Faults<'a> {
    rig: &'a Rig,
    has_probes: bool,
    random: SmallRng,
    pub excuses: Excuses,
}

impl<'a> Faults<'a> {
    pub fn new(rig: &'a Rig, spec: &Spec, random: SmallRng) -> Self {
        Self {
            rig,
            has_probes: matches!(spec.length, Length::Steps { .. }),
            random,
            excuses: Excuses::default(),
        }
    }

    pub async fn run(&mut self, accepted: &SetOnce<String>) {
        let mut active = Vec::new();
        for _ in 0..self.random.random_range(1..=5) {
            self.wait_for_a_moment().await;
            let fault = self.choose();
            tracing::info!("fault: {fault:?}");
            self.inflict(fault, accepted.get()).await;
            active.push(fault);
            while !active.is_empty() && self.random.random_bool(0.5) {
                skip(self.outage()).await;
                let repaired = active.swap_remove(self.random.random_range(0..active.len()));
                self.repair(repaired).await;
            }
        }
        for fault in active {
            skip(self.outage()).await;
            self.repair(fault).await;
        }
    }

    /// Often the instant at which a save has landed, and the coordinator has not yet acted on it.
    async fn wait_for_a_moment(&mut self) {
        for _ in 0..*[0, 0, 1, 2, 3].choose(&mut self.random).unwrap() {
            let _ = timeout(5 * SECOND, self.rig.store.landed.notified()).await;
        }
        let longest = *[0, 100, 1000, 3000].choose(&mut self.random).unwrap();
        pass(self.random.random_range(0..=longest) * MILLISECOND).await;
    }

    fn outage(&mut self) -> Duration {
        let longest = [100 * MILLISECOND, 3 * SECOND, 3 * SECOND, 20 * SECOND, 10 * MINUTE, DAY];
        longest.choose(&mut self.random).unwrap().mul_f64(self.random.random_range(0.2..=1.0))
    }

    fn choose(&mut self) -> Fault {
        use Fault::*;
        use Health::*;
        let random = &mut self.random;
        let host = random.random_range(0..self.rig.hosts.len());
        let health = *[Failing, Stalled, Full, Unanswered].choose(random).unwrap();
        let broken = *[Failing, Stalled].choose(random).unwrap();
        let seconds = *[-600, -2, 2, 30, 600].choose(random).unwrap();
        let weighted = [
            (KillCoordinator, 5),
            (KillAgent(host), 4),
            (Store(health), 4),
            (Bucket(health), 4),
            (Link(host, broken), 5),
            (AgentsBucketPath(host, health), 2),
            (CoordinatorsBucketPath(health), 2),
            (CallersLink, 1),
            (StepCoordinatorsClock(seconds), 2),
            (StepHostsClock(host, seconds), 1),
            (CutSpool(host), 1),
            (WipeState, 1),
            (Stop, 1),
            (Cancel, 1),
        ];
        weighted.choose_weighted(random, |(_, weight)| *weight).unwrap().0
    }

    fn switch(&self, fault: Fault) -> Option<(&'a Switch, Health)> {
        let rig = self.rig;
        Some(match fault {
            Fault::Store(health) => (&rig.store.health, health),
            Fault::Bucket(health) => (&rig.bucket.health, health),
            Fault::Link(host, health) => (&rig.hosts[host].link.health, health),
            Fault::AgentsBucketPath(host, health) => (&rig.hosts[host].bucket_path, health),
            Fault::CoordinatorsBucketPath(health) => (&rig.coordinator.bucket_path, health),
            Fault::CallersLink => (&rig.client_link.health, Health::Failing),
            _ => return None,
        })
    }

    async fn inflict(&mut self, fault: Fault, id: Option<&String>) {
        let rig = self.rig;
        let step = |clock: &crate::time::Clock, seconds: i32| match seconds {
            ..0 => clock.step_back(seconds.unsigned_abs() * SECOND),
            _ => clock.step_ahead(seconds.unsigned_abs() * SECOND),
        };
        self.switch(fault).inspect(|(switch, health)| switch.set(*health));
        self.excuses.has_other_faults |= !matches!(
            fault,
            Fault::KillCoordinator | Fault::Store(_) | Fault::StepCoordinatorsClock(_) | Fault::CallersLink
        );
        match (fault, id) {
            (Fault::KillCoordinator, _) => rig.coordinator.kill(),
            (Fault::KillAgent(host), _) => rig.hosts[host].kill().await,
            (Fault::StepCoordinatorsClock(seconds), _) => step(&rig.coordinator.clock, seconds),
            (Fault::StepHostsClock(host, seconds), _) => {
                self.excuses.has_stepped_a_host = true;
                step(&rig.hosts[host].clock, seconds);
            }
            (Fault::CutSpool(host), _) => {
                for trace in rig.hosts[host].spooled() {
                    self.excuses.cut_spools.insert(host);
                    let file = std::fs::File::options().write(true).open(trace).unwrap();
                    file.set_len(file.metadata().unwrap().len() / 2 * self.random.random_range(0..2))
                        .unwrap();
                }
            }
            // With no record left, the checks could not tell a probe's trace from a window's.
            (Fault::WipeState, Some(_))
                if !self.has_probes && rig.store.records().iter().all(needs_its_spools) =>
            {
                self.excuses.is_wiped = true;
                rig.coordinator.kill();
                rig.store.wipe();
            }
            (Fault::Stop, Some(id)) => {
                self.excuses.was_steered = true;
                let _ = timeout(SECOND, rig.client.stop(id)).await;
            }
            (Fault::Cancel, Some(id)) => {
                self.excuses.was_steered = true;
                let _ = timeout(SECOND, rig.client.cancel(id)).await;
            }
            _ => {}
        }
    }

    async fn repair(&self, fault: Fault) {
        tracing::info!("repair: {fault:?}");
        self.switch(fault).inspect(|(switch, _)| switch.set(Health::Up));
        match fault {
            Fault::KillCoordinator | Fault::WipeState => self.rig.coordinator.start(),
            Fault::KillAgent(host) => self.rig.hosts[host].start().await,
            _ => {}
        }
    }
}
