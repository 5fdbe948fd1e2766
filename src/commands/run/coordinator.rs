//! Which coordinator a job has: the one that was named, that of the chart in a pod, or else its own.

use std::env;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use sliceprof_agent::{Agent, Alternative, say};
use sliceprof_core::ApiError;
use sliceprof_core::spec::JobRef;
use sliceprof_embedded::{Member, Settings};
use sliceprof_kubernetes::in_pod;
use sliceprof_net::{Dialer, Locator};
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep};

use super::{Args, folder};

pub const IGNORED_FLAGS: &str =
    "the job has a shared coordinator, so --logdir, --stall-after and --webhook are that one's";
const STALL_AFTER: Duration = Duration::from_secs(30);
/// For the API server, which a large job's pods all ask at once.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(15);
const LOOKUP_RETRY: Duration = Duration::from_secs(2);

pub struct Coordinator {
    shared: Shared,
    member: Arc<Member>,
    chosen: Chosen,
    is_named: bool,
    has_pod_token: bool,
    has_own_flags: bool,
}

enum Shared {
    None,
    /// Nothing takes its place, even if it is down or the credentials for it are unusable.
    Named(Option<Dialer>),
    InCluster(Dialer),
}

/// The dialer, and whether it leads to the job's own coordinator.
#[derive(Clone, Debug, Default)]
struct Chosen(Arc<SetOnce<(Dialer, bool)>>);

#[tonic::async_trait]
impl Locator for Chosen {
    async fn locate(&self) -> Result<Dialer, ApiError> {
        Ok(self.0.wait().await.0.clone())
    }
}

impl Coordinator {
    pub fn new(args: &Args, run_folder: &Path, host: &str) -> std::io::Result<Self> {
        let shared = match (&args.connection.coordinator, args.dialer().and_then(Result::ok)) {
            (Some(_), dialer) => Shared::Named(dialer),
            (None, Some(dialer)) => Shared::InCluster(dialer),
            (None, None) => Shared::None,
        };
        let name = match &args.job {
            Some(JobRef::Named(name)) => name.clone(),
            Some(JobRef::Workload(workload)) => sliceprof_core::safe_host_name(&workload.name),
            None => slurm_job().unwrap_or_else(|| args.script()),
        };
        let member = Member::new(Settings {
            name,
            is_named: args.job.is_some(),
            host: host.into(),
            run_folder: run_folder.into(),
            jobs: folder::make_job_folders(run_folder).map_err(|cause| cause.to_string()),
            logdir: args.logdir.clone(),
            stall_after: args.stall_after.unwrap_or(STALL_AFTER),
            webhook: args.webhook().unwrap_or_default(),
        })?;
        let (is_named, has_pod_token) =
            (args.job.is_some(), in_pod::agent_name_prefix(&args.connection.credentials()).is_some());
        let has_own_flags = args.has_own_flags();
        Ok(Self { shared, member, chosen: Chosen::default(), is_named, has_pod_token, has_own_flags })
    }

    pub fn exists(&self) -> bool {
        !matches!(self.shared, Shared::Named(None))
    }

    pub fn is_own(&self) -> bool {
        self.chosen.0.get().is_some_and(|(_, is_own)| *is_own)
    }

    pub fn dialer(&self) -> Dialer {
        match &self.shared {
            Shared::Named(Some(dialer)) => dialer.clone(),
            _ => Dialer::located_by(self.chosen.clone()),
        }
    }

    pub async fn run(&self, agent: &Arc<Agent>) {
        match &self.shared {
            Shared::Named(_) => {}
            Shared::InCluster(dialer) if is_chart_installed().await => {
                self.has_own_flags.then(|| say(IGNORED_FLAGS));
                let _ = self.chosen.0.set((dialer.clone(), false));
            }
            Shared::InCluster(_) | Shared::None => {
                agent.keep_quiet_about_link();
                let _ = self.chosen.0.set((Dialer::through(self.member.clone()), true));
                return self.member.run(agent).await;
            }
        }
        let alternative = match (self.is_named, self.has_pod_token) {
            (true, _) => Alternative::None,
            // The coordinator names the job after the pod's workload.
            (false, true) => in_pod::own_group().map_or(Alternative::None, Alternative::This),
            (false, false) => Alternative::Numbered,
        };
        agent.agree_on_name(alternative).await;
    }

    /// Completes when nobody has any more use for the agent.
    pub async fn linger(&self, agent: &Agent) {
        if self.is_own() { self.member.linger(agent).await } else { agent.linger().await }
    }

    /// This and `close` do nothing unless the job has its own coordinator.
    pub async fn settle(&self, agent: &Agent) {
        self.member.settle(agent).await;
    }

    pub async fn close(&self) {
        self.member.close().await;
    }
}

/// A job that is requeued keeps it, and so continues its record.
fn slurm_job() -> Option<String> {
    env::var("SLURM_JOB_ID").ok().filter(|id| id.parse::<u64>().is_ok())
}

async fn is_chart_installed() -> bool {
    let began = Instant::now();
    loop {
        match in_pod::has_usual_coordinator().await {
            Ok(is_installed) => return is_installed,
            Err(cause) if began.elapsed() > LOOKUP_TIMEOUT => {
                say(&format!(
                    "cannot tell whether the cluster has a coordinator ({cause}), so the job has its own"
                ));
                return false;
            }
            Err(_) => sleep(LOOKUP_RETRY).await,
        }
    }
}
