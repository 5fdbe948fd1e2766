//! `sliceprof dashboard`.

use sliceprof_coordinator::{job_fragment, serve_relay};
use sliceprof_core::spec::JobRef;
use sliceprof_embedded::DASHBOARD_PORT;

use crate::exit::Exit;
use crate::flags::connection::ConnectionFlags;
use crate::interrupts::Interrupts;
use crate::{local, terminal};

#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  sliceprof dashboard --job train")]
pub struct Args {
    /// The job to show [default: yours on this host, or else the last]
    #[arg(long, value_name = "NAME")]
    job: Option<JobRef>,
    /// The port on 127.0.0.1 [default: 7453, or else any that is free]
    #[arg(long)]
    port: Option<u16>,
    #[command(flatten)]
    connection: ConnectionFlags,
}

pub async fn run(args: Args) -> anyhow::Result<Exit> {
    let (dialer, job) = match args.connection.coordinator {
        Some(_) => (args.connection.dialer()?, args.job),
        None => local::dialer(args.job).await.map(|(dialer, job)| (dialer, Some(job)))?,
    };
    dialer.connect().await?;
    let interrupts = Interrupts::catch()?;
    let (address, serving) = match serve_relay(args.port.unwrap_or(DASHBOARD_PORT), dialer.clone()) {
        Err(_) if args.port.is_none() => serve_relay(0, dialer),
        bound => bound,
    }?;
    terminal::out(&format!("http://{address}/{}", job.as_ref().map(job_fragment).unwrap_or_default()));
    let (port, host) = (address.port(), sliceprof_net::host_name());
    terminal::note(&format!(
        "Only you can open it, until Ctrl-C. From another machine: ssh -L {port}:{address} {host}"
    ));
    interrupts.unless(1, serving).await.transpose()?;
    Ok(Exit::Success)
}
