//! `sliceprof agent`.

use std::path::PathBuf;
use std::time::Duration;

use sliceprof_agent::{Agent, Config, Placement, SpoolLimits};
use sliceprof_core::ApiError;
use sliceprof_core::link::Declared;
use sliceprof_core::time::parse_duration;
use tokio::time::timeout;

use super::service_error;
use crate::exit::Exit;
use crate::flags::backends::BackendFlags;
use crate::flags::connection::ConnectionFlags;
use crate::flags::injob::InJobFlags;
use crate::flags::parse_size;
use crate::flags::tpu_vm::TpuVmFlags;
use crate::interrupts::Interrupts;

/// A pod's spool goes with the pod, so its traces get this long to be stored. The chart's grace period is longer.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(90);

const AFTER_HELP: &str = "\
Example:
  sliceprof agent --coordinator http://127.0.0.1:7450 --name worker-0 \\
      --state-dir /var/lib/sliceprof --target job=train,rank=0,size=4,addr=127.0.0.1:9012";

#[derive(Debug, clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// The agent's name, which also names its trace [default: the host's name]
    #[arg(long)]
    name: Option<String>,
    /// The folder for the spool, which holds traces until they are uploaded
    #[arg(long, value_name = "DIR")]
    state_dir: PathBuf,
    /// A process to profile; repeat for each on this host. May also have slice=S and name=NAME
    #[arg(long, value_name = "job=J,rank=R,size=N,addr=HOST:PORT")]
    target: Vec<Declared>,
    /// Profile the pods on this node, or in a sidecar its own pod
    #[arg(long)]
    kubernetes: bool,
    /// Always upload through the coordinator, for a host with no bucket credentials
    #[arg(long)]
    relay: bool,

    /// The most disk space that spooled traces may use
    #[arg(long, value_parser = parse_size, default_value = "16GiB", value_name = "SIZE", help_heading = "Spool")]
    spool_size: u64,
    /// Refuse a trace that would leave less than this free on the disk
    #[arg(long, value_parser = parse_size, default_value = "256MiB", value_name = "SIZE", help_heading = "Spool")]
    spool_min_free: u64,
    /// How long an undelivered trace is kept for `fetch`
    #[arg(long, value_parser = parse_duration, default_value = "24h", value_name = "TIME", help_heading = "Spool")]
    spool_retention: Duration,

    #[command(flatten)]
    connection: ConnectionFlags,
    #[command(flatten)]
    injob: InJobFlags,
    #[command(flatten)]
    tpu_vm: TpuVmFlags,
    #[command(flatten)]
    backends: BackendFlags,
}

pub async fn run(args: Args) -> anyhow::Result<Exit> {
    let interrupts = Interrupts::catch()?;
    let is_in_pod = args.kubernetes;
    let Some(config) = interrupts.unless(1, args.config()).await else { return Ok(Exit::Success) };
    let agent = config.and_then(Agent::open).map_err(service_error)?;
    let shutdown = async {
        interrupts.reached(1).await;
        if is_in_pod {
            interrupts.unless(2, timeout(DRAIN_TIMEOUT, agent.spool_emptied())).await;
        }
    };
    agent.run(shutdown).await.map_err(service_error)?;
    Ok(Exit::Success)
}

impl Args {
    async fn config(self) -> Result<Config, ApiError> {
        let host_name = || sliceprof_core::safe_host_name(&sliceprof_net::host_name());
        let coordinator = self.connection.dialer()?;
        let targets = [self.target, self.tpu_vm.targets().await?].concat();
        if targets.is_empty() && !self.kubernetes {
            tracing::warn!("this agent has no target to profile; give --target");
        }
        Ok(Config {
            name: self.name.unwrap_or_else(host_name),
            coordinator,
            state_dir: self.state_dir,
            targets,
            placement: if self.kubernetes { Placement::Kubernetes } else { Placement::Host },
            always_relay: self.relay,
            spool: SpoolLimits {
                max_bytes: self.spool_size,
                min_free_bytes: self.spool_min_free,
                retention: self.spool_retention,
            },
            backends: self.backends.settings(self.connection.insecure)?,
            listen: self.injob.listen()?,
        })
    }
}
