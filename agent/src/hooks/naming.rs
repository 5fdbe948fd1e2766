//! On a shared coordinator the first job keeps a name that `run` chose, and another gets a number after it.
//!
//! Rank 0's agent tries names until one is not taken, and gives that to the others through the job's store.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::name::{Alternative, Choice};
use super::{Hooks, JobEvent, Rendezvous, say};
use crate::agent::Agent;

const KEY: &str = "sliceprof/name";
const POLL: Duration = Duration::from_millis(50);
const MAX_POLL: Duration = Duration::from_secs(2);
/// A conflict may also be over something other than the name.
const MAX_NUMBER: u32 = 1000;

impl Hooks {
    /// Call when the coordinator says that a rank is taken. False if the name is not this agent's to change.
    pub fn try_next_name(&self) -> bool {
        let (number, choice) = &mut *self.name.number.lock();
        let last =
            if matches!(self.name.alternative.get(), Some(Alternative::Numbered)) { MAX_NUMBER } else { 2 };
        let may_change = *choice == Choice::Ours && *number < last;
        if may_change {
            *number = (*number).max(1) + 1;
            self.changed.notify_one();
        }
        may_change
    }

    fn set_name(&self, number: u32, choice: Choice) {
        *self.name.number.lock() = (number, choice);
        self.changed.notify_one();
    }
}

impl Agent {
    /// Takes the job's events, for an agent that has a shared coordinator.
    pub async fn agree_on_name(self: &Arc<Self>, alternative: Alternative) {
        let may_rename =
            !matches!(self.hooks.name.alternative.get_or_init(|| alternative), Alternative::None);
        let mut tasks = JoinSet::new();
        loop {
            let (event, agent) = (self.next_event().await, self.clone());
            while tasks.try_join_next().is_some() {}
            let (number, choice) = *self.hooks.name.number.lock();
            match event {
                _ if !may_rename => {}
                JobEvent::Met(store) if store.rank > 0 => {
                    self.hooks
                        .set_name(number, if choice == Choice::Ours { choice } else { Choice::Awaited });
                    tasks.spawn(async move { agent.learn_name(store).await });
                }
                JobEvent::Met(store) => drop(tasks.spawn(agent.choose_name(Some(store)))),
                JobEvent::Alone { size: 1 } => drop(tasks.spawn(agent.choose_name(None))),
                JobEvent::Alone { .. } | JobEvent::Leaving(_) => {}
            }
        }
    }

    fn choose_name(self: Arc<Self>, store: Option<Rendezvous>) -> impl Future<Output = ()> {
        let earlier = self.hooks.name.number.lock().0;
        self.hooks.set_name(earlier, Choice::Ours);
        async move {
            let mut announced = self.hooks.announced.subscribe();
            let _ = announced.wait_for(|targets| targets.iter().any(|target| !target.has_ended)).await;
            let number = self.hooks.name.number.lock().0;
            self.hooks.set_name(number, Choice::Made);
            if let Some(settings) = self.hooks.settings().filter(|_| number != earlier) {
                let name = self.hooks.name.latest(&settings.job);
                say(&format!("another job of this name is running already, so this one is {name}"));
            }
            if let Some(store) = store {
                let _ = store.put(KEY, &number.to_string()).await;
            }
        }
    }

    /// If rank 0 says nothing once the devices are up, as when the coordinator is down, the name stays as it is.
    async fn learn_name(&self, store: Rendezvous) {
        let (began, mut without_devices) = (Instant::now(), Instant::now());
        let mut number = None;
        while number.is_none() && without_devices.elapsed() < store.timeout() {
            let Ok(mut found) = store.get(vec![KEY.into()]).await else { break };
            number = found.pop().flatten().and_then(|number| number.parse().ok());
            if self.hooked_pids().is_empty() {
                without_devices = Instant::now();
            }
            if number.is_none() {
                sleep((began.elapsed() / 8).clamp(POLL, MAX_POLL)).await;
            }
        }
        let (known, choice) = *self.hooks.name.number.lock();
        if choice == Choice::Awaited {
            self.hooks.set_name(number.unwrap_or(known), Choice::Made);
        }
    }
}
