//! Many real agents in one process, each with its own connection, spool and target.

use std::future::pending;
use std::path::PathBuf;
use std::time::Duration;

use sliceprof_agent::{Agent, Config, Placement, RunSettings, SpoolLimits};
use sliceprof_core::Address;
use sliceprof_core::link::Declared;
use sliceprof_core::spec::JobRef;
use sliceprof_embedded::{Member, Settings};
use sliceprof_net::{Credentials, Dialer};
use tokio::net::UnixListener;
use tokio::task::JoinSet;

#[derive(clap::Args)]
pub struct Args {
    /// Without it the job has its own, whose rank 0 is left to a real `sliceprof run`
    #[arg(long)]
    coordinator: Option<String>,
    #[arg(long)]
    state_dir: PathBuf,
    #[arg(long)]
    job: String,
    /// A comma list, in order of rank
    #[arg(long)]
    addresses: String,
    /// Run the agents as `sliceprof run` does. Their targets then come from `standin hooks`
    #[arg(long)]
    hooked: bool,
    /// Where several swarms make one job: the rank of the first address, and the job's size
    #[arg(long, default_value_t = 0)]
    first_rank: u32,
    #[arg(long)]
    size: Option<u32>,
    #[arg(long)]
    token_file: Option<PathBuf>,
    #[arg(long)]
    tls_ca: Option<PathBuf>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let addresses = Address::parse_list(&args.addresses)?;
    let size = args.size.unwrap_or(addresses.len().try_into()?);
    let credentials =
        Credentials { token_file: args.token_file, ca_file: args.tls_ca, ..Credentials::default() };
    let mut tasks = JoinSet::<anyhow::Result<()>>::new();
    for (rank, address) in (args.first_rank..).zip(addresses) {
        let (name, job) = (format!("worker-{rank}"), JobRef::Named(args.job.clone()));
        let target =
            Declared { job: job.clone(), has_ended: false, rank, size, slice: None, address, name: None };
        let (coordinator, member) = match &args.coordinator {
            Some(url) => (Dialer::new(url, credentials.clone())?, None),
            None if rank == 0 => continue,
            None => {
                let member = Member::new(Settings {
                    name: args.job.clone(),
                    is_named: true,
                    host: name.clone(),
                    run_folder: "/nonexistent".into(),
                    jobs: Ok(args.state_dir.join(format!("{name}-jobs"))),
                    logdir: None,
                    stall_after: Duration::ZERO,
                    webhook: None,
                })?;
                (Dialer::through(member.clone()), Some(member))
            }
        };
        let agent = Agent::open(Config {
            coordinator,
            state_dir: args.state_dir.join(&name),
            name: name.clone(),
            targets: if args.hooked { Vec::new() } else { vec![target] },
            placement: Placement::Host,
            always_relay: false,
            spool: SpoolLimits::default(),
            backends: Default::default(),
            listen: None,
        })?;
        if !args.hooked {
            tasks.spawn(async move { Ok(agent.run(pending()).await?) });
            continue;
        }
        if let Some((member, agent)) = member.map(|member| (member, agent.clone())) {
            agent.keep_quiet_about_link();
            tokio::spawn(async move { member.run(&agent).await });
        }
        let hooks = UnixListener::bind(crate::hook::socket(&args.state_dir, rank))?;
        let settings = RunSettings {
            job,
            host: name,
            slow_step_factor: None,
            has_coordinator: true,
            first_port: 0,
            is_exposed: false,
            command: None,
        };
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
