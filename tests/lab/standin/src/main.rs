//! Stand-ins for what real parts cannot do here: profiler servers with chosen faults, and thousands of hosts.

mod hook;
mod machine;
mod profiler;
mod swarm;
mod trace;

use clap::Parser;

#[derive(Parser)]
enum Command {
    /// Serve XLA's profiler protocol. Prints the addresses on one line, then a line of JSON for each call
    Profilers(profiler::Args),
    /// Run one real agent for each address, all in this process
    Swarm(swarm::Args),
    /// Connect a hook that steps to each agent of a swarm
    Hooks(hook::Args),
    /// Take one capture through the state machine alone, and print the seconds that took
    Machine { targets: u32 },
}

/// With hundreds, the two threads that keep all agents' links would get no time on two cores.
const BLOCKING_THREADS: usize = 32;

fn main() -> anyhow::Result<()> {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.max_blocking_threads(BLOCKING_THREADS).enable_all().build()?.block_on(run())
}

async fn run() -> anyhow::Result<()> {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: limit.maximum, ..limit },
    )?;
    tracing_subscriber::fmt().with_env_filter("warn").with_writer(std::io::stderr).init();
    match Command::parse() {
        Command::Profilers(args) => profiler::run(args).await,
        Command::Swarm(args) => swarm::run(args).await,
        Command::Hooks(args) => hook::run(args).await,
        Command::Machine { targets } => machine::run(targets),
    }
}
