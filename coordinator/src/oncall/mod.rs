//! What follows from the ledgers while nobody looks: pages, aborts, and the notes that the dashboard draws from.
//!
//! Each part compares the ledgers with what it has done so far, so a restart at any moment loses nothing.

mod abort;
mod glance;
mod notes;
mod rank_map;
mod settings;
mod webhook;
pub(crate) mod wording;

use std::sync::Arc;

use sliceprof_core::spec::JobRef;
use tokio::time::sleep;

pub(crate) use self::glance::Glance;
pub(crate) use self::notes::{JobNotes, Notes};
use self::rank_map::FIRST_INTERVAL;
pub(crate) use self::settings::unix_ms;
pub use self::settings::{OnCall, PublicUrl, Webhook, job_fragment};
use crate::engine::Engine;
use crate::now;

pub(crate) async fn run_forever(engine: &Arc<Engine>) {
    tokio::join!(keep_notes_forever(engine), abort::run_forever(engine), webhook::run_forever(engine));
}

async fn keep_notes_forever(engine: &Engine) {
    let follow = async {
        loop {
            sleep(FIRST_INTERVAL / 2).await;
            engine.each_ledger(|job, ledger| {
                engine.notes.of(job, |notes| {
                    notes.follow(ledger, now(), engine.registry.is_warming_up());
                    if let (JobRef::Workload(workload), Some(workloads)) = (job, &engine.workloads) {
                        notes.find_nodes(ledger, now(), |host| workloads.node_of(workload, host));
                    }
                });
                None::<()>
            });
        }
    };
    // Apart, so that a slow store leaves no gap in the maps.
    let save = async {
        loop {
            sleep(FIRST_INTERVAL / 2).await;
            let known = engine.each_ledger(|job, _| Some(job.clone()));
            engine.notes.forget_all_but(&*engine.store, known.into_iter().collect()).await;
            engine.notes.save(&*engine.store, now()).await;
        }
    };
    tokio::join!(follow, save);
}
