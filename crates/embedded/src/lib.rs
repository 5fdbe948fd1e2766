//! A job's own coordinator, for a job that was given none.
//!
//! Every agent of the job is a [`Member`]. Rank 0's leads: it runs the coordinator, and puts its address and public
//! key in the store that the job's ranks met through. The others put their keys there, and follow. Commands find the
//! job with a [`Finder`], through any of its agents while it runs and from its record afterwards.

mod door;
mod find;
mod folder;
mod follower;
mod gate;
mod keeper;
mod keys;
mod leader;
mod member;
mod narrator;
mod record;
mod wire;
mod words;

use std::collections::HashSet;
use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use parking_lot::Mutex;
use sliceprof_agent::{Agent, say};
use sliceprof_coordinator::{OnCall, Policy, Roots, Webhook};
use sliceprof_core::ApiError;
use sliceprof_core::ledger::Stage;

pub use self::door::{SOCKET, State};
pub use self::find::{Finder, Found};
use self::keys::Identity;
pub use self::member::Member;

const POLL: Duration = Duration::from_millis(50);
/// How long a process that is ending waits for the ledger's verdict, which takes a second after a crash.
const SETTLE_TIMEOUT: Duration = Duration::from_millis(2500);
/// In the folder of a `run`: the logdir of a job that has no folder of its own.
pub const SPARE_LOGS: &str = "logs";
/// Where `sliceprof dashboard` listens, and so where the links of a job's own webhook lead.
pub const DASHBOARD_PORT: u16 = 7453;
/// The record is saved whole, and each capture adds to it for every rank.
const CAPTURES_KEPT: usize = 20;

#[derive(Clone, Debug)]
pub struct Settings {
    /// The name that the job would like.
    pub name: String,
    /// The user chose it.
    pub is_named: bool,
    pub host: String,
    /// The private folder of this `run`.
    pub run_folder: PathBuf,
    /// The folder of this user's jobs, or why there is none.
    pub jobs: Result<PathBuf, String>,
    /// Unset means the job's own folder.
    pub logdir: Option<String>,
    pub stall_after: Duration,
    pub webhook: Option<Webhook>,
}

/// What an agent has in any role.
struct Host {
    settings: Settings,
    identity: Identity,
    said: Mutex<HashSet<&'static str>>,
}

impl Host {
    fn new(settings: Settings) -> std::io::Result<Self> {
        Ok(Self { settings, identity: Identity::generate()?, said: Mutex::default() })
    }

    fn policy(&self, job: &str, logdir: &str) -> Result<Policy, ApiError> {
        let Settings { host, stall_after, webhook, .. } = &self.settings;
        let on_call = OnCall {
            webhook: webhook.clone(),
            dashboard: Some(format!("http://127.0.0.1:{DASHBOARD_PORT}").parse()?),
            opened_by: Some(format!("`sliceprof dashboard --job {job}` on {host}")),
        };
        Ok(Policy { on_call, ..policy(logdir, *stall_after)? })
    }

    fn say_once(&self, kind: &'static str, text: &str) {
        if self.said.lock().insert(kind) {
            say(text);
        }
    }

    fn cannot_save(&self, cause: &dyn Display) {
        let lost = "the job runs on, watched, but this host will know nothing of it afterwards";
        self.say_once("save", &format!("cannot save the job's record ({cause}); {lost}. Set XDG_STATE_HOME"));
    }
}

fn policy(logdir: &str, stall_after: Duration) -> Result<Policy, ApiError> {
    Ok(Policy {
        roots: Roots::new(logdir, &[])?.with_any_bucket(),
        limits: Default::default(),
        timing: Default::default(),
        retention: Duration::MAX,
        history: CAPTURES_KEPT,
        stall_after,
        on_call: OnCall::default(),
    })
}

/// Whether any of this agent's processes is in the job, and has not ended.
fn is_running(agent: &Agent) -> bool {
    agent.reports().iter().any(|report| report.stage != Stage::Command && report.end.is_none())
}
