//! Many real agents in one process, each with its own connection, spool and target.

use std::path::PathBuf;

use sliceprof_agent::{Agent, Config, Placement, SpoolLimits};
use sliceprof_core::Address;
use sliceprof_core::link::Declared;
use sliceprof_proto::{Credentials, Dialer};
use tokio::task::JoinSet;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long)]
    coordinator: String,
    #[arg(long)]
    state_dir: PathBuf,
    #[arg(long)]
    job: String,
    /// A comma list, in rank order
    #[arg(long)]
    addresses: String,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let addresses = Address::parse_list(&args.addresses)?;
    let size = addresses.len().try_into()?;
    let mut agents = JoinSet::new();
    for (rank, address) in (0..).zip(addresses) {
        let name = format!("worker-{rank}");
        let agent = Agent::open(Config {
            coordinator: Dialer::new(&args.coordinator, Credentials::default())?,
            state_dir: args.state_dir.join(&name),
            name,
            targets: vec![Declared {
                job: sliceprof_core::spec::JobRef::Named(args.job.clone()),
                has_ended: false,
                rank,
                size,
                slice: None,
                address,
                name: None,
            }],
            placement: Placement::Host,
            always_relay: false,
            spool: SpoolLimits::default(),
            backends: Default::default(),
            listen: None,
        })?;
        agents.spawn(async move { agent.run(std::future::pending()).await });
    }
    while let Some(ended) = agents.join_next().await {
        ended??;
    }
    Ok(())
}
