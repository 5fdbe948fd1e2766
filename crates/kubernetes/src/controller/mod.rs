//! Keeps the engine in step with the custom resources, and their status in step with the engine.

mod capture;
mod object;
mod rejection;
mod runtime;
mod schedule;

use std::sync::Arc;

use futures::future::{join, join_all};
use sliceprof_coordinator::{Leader, LeaderTask};

use self::capture::CaptureReconciler;
use self::schedule::ScheduleReconciler;
use crate::client::KubeClient;
use crate::discovery::Discovery;
use crate::settings::Settings;

pub struct Controllers {
    pub client: KubeClient,
    pub discovery: Arc<Discovery>,
    pub settings: Settings,
}

#[async_trait::async_trait]
impl LeaderTask for Controllers {
    async fn run(&self, Leader { engine, schedules }: Leader) {
        let mut running = Vec::new();
        for scope in self.settings.scopes() {
            let captures = CaptureReconciler { engine: engine.clone(), discovery: self.discovery.clone() };
            let schedules = ScheduleReconciler { engine: engine.clone(), schedules: schedules.clone() };
            running.push(join(
                runtime::run(captures, &self.client, scope),
                runtime::run(schedules, &self.client, scope),
            ));
        }
        join_all(running).await;
    }
}
