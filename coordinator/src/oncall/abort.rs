//! Ends the hung jobs that have asked for it with `--abort-after`. The ledger says which, and their agents do it.

use std::time::Duration;

use sliceprof_core::RefInstant;
use sliceprof_core::capture::Phase;
use sliceprof_core::ledger::{Incident, IncidentKind};
use sliceprof_proto::link::{Abort, to_agent};
use tokio::time::sleep;

use super::wording;
use crate::access::audit;
use crate::engine::Engine;
use crate::now;

const TICK: Duration = Duration::from_millis(500);
/// The longest that an abort waits for the stacks to be stored. The ledger has the rank and the line in any case.
const STACKS_TIMEOUT: Duration = Duration::from_secs(300);

pub(super) async fn run_forever(engine: &Engine) {
    loop {
        sleep(TICK).await;
        // Ranks that are still finding this coordinator may be stepping.
        if engine.registry.is_warming_up() {
            continue;
        }
        let now = now();
        let overdue = engine.each_ledger(|job, ledger| Some((job.clone(), ledger.overdue(now)?)));
        for (job, (incident, agents)) in overdue {
            if awaits_stacks(engine, &incident, now) {
                continue;
            }
            let reason = wording::sentence(&job, &incident);
            engine.notes.of(&job, |notes| {
                if notes.aborted.insert(incident.time) {
                    notes.save_by(now);
                    audit(&job.as_caller(), "abort", &job, &reason);
                }
            });
            // Save first, since a job's own coordinator ends with the job.
            engine.notes.save(&*engine.store, now).await;
            let abort = Abort { reason, is_crash: incident.kind == IncidentKind::Crash };
            // Said again at each tick, so an agent whose link is busy or away is not waited for.
            for outbound in agents.iter().filter_map(|agent| engine.registry.outbound(agent)) {
                let _ = outbound.try_send(to_agent::Message::Abort(abort.clone()).into());
            }
        }
    }
}

fn awaits_stacks(engine: &Engine, incident: &Incident, now: RefInstant) -> bool {
    let record = incident.capture_id.as_ref().and_then(|id| engine.record(id).ok());
    record.is_some_and(|record| {
        record.phase != Phase::Done && now.since(record.request.created) < STACKS_TIMEOUT
    })
}
