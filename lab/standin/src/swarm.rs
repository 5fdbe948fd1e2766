//! Many real agents in one process, each with its own connection, spool and target.

use std::future::pending;
use std::path::PathBuf;

use sliceprof_agent::{Agent, Config, Placement, RunSettings, SpoolLimits};
use sliceprof_core::Address;
use sliceprof_core::link::Declared;
use sliceprof_core::spec::JobRef;
use sliceprof_proto::{Credentials, Dialer};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::hook::Rank;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long)]
    coordinator: String,
    #[arg(long)]
    state_dir: PathBuf,
    #[arg(long)]
    job: String,
    /// A comma list, in order of rank
    #[arg(long)]
    addresses: String,
    /// Run the agents as `sliceprof run` does, each with a stand-in hook that steps. SIGUSR1 makes this rank hang
    #[arg(long, value_name = "RANK")]
    hooked: Option<u32>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let addresses = Address::parse_list(&args.addresses)?;
    let size = addresses.len().try_into()?;
    let (mut hang_signal, (hang, is_hung)) = (signal(SignalKind::user_defined1())?, watch::channel(false));
    tokio::spawn(async move { hang.send_replace(hang_signal.recv().await.is_some()) });

    let mut tasks = JoinSet::<anyhow::Result<()>>::new();
    for (rank, address) in (0..).zip(addresses) {
        let (name, job, port) = (format!("worker-{rank}"), JobRef::Named(args.job.clone()), address.port);
        let target =
            Declared { job: job.clone(), has_ended: false, rank, size, slice: None, address, name: None };
        let agent = Agent::open(Config {
            coordinator: Dialer::new(&args.coordinator, Credentials::default())?,
            state_dir: args.state_dir.join(&name),
            name: name.clone(),
            targets: if args.hooked.is_some() { Vec::new() } else { vec![target] },
            placement: Placement::Host,
            always_relay: false,
            spool: SpoolLimits::default(),
            backends: Default::default(),
            listen: None,
        })?;
        let Some(culprit) = args.hooked else {
            tasks.spawn(async move { Ok(agent.run(pending()).await?) });
            continue;
        };
        let socket = args.state_dir.join(format!("{rank}.sock"));
        let hooks = UnixListener::bind(&socket)?;
        let hook = Rank { rank, size, port, culprit, is_hung: is_hung.clone() };
        tasks.spawn(hook.run(UnixStream::connect(socket).await?));
        let settings = RunSettings { job, host: name, slow_step_factor: None, has_coordinator: true };
        tasks.spawn(async move {
            agent.run_beside_job(settings, hooks, None, pending()).await;
            Ok(())
        });
    }
    while let Some(ended) = tasks.join_next().await {
        ended??;
    }
    Ok(())
}
