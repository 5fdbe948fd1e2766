//! The agent beside the job. It is this binary again, with the same flags and a variable that says what it is.
//!
//! A launcher in between starts it and exits, so that it is no child of the job. `run` binds its sockets and passes
//! them as stdin and stdout, so the job never has to wait for it.

use std::env;
use std::fs;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::Context;
use sliceprof_agent::{Agent, Config, Placement, RunSettings, say};
use sliceprof_kubernetes::in_pod;
use tokio::time::{Instant, sleep};

use super::args::{Args, DIR_VARIABLE, PID_VARIABLE, ROLE_VARIABLE, SCRIPT_VARIABLE, WEBHOOK_VARIABLE};
use super::coordinator::Coordinator;
use super::processes::Job;
use super::undelivered::Undelivered;
use super::{abort, file_limit, folder, leftovers, log, unwatched};
use crate::exit::Exit;
use crate::interrupts::Interrupts;

const PROCESS_VARIABLE: &str = "SLICEPROF_HOOK_PROCESS";
const POLL: Duration = Duration::from_millis(50);
/// How long a process that the command left in the background has to bring up JAX.
const BACKGROUND_GRACE: Duration = Duration::from_secs(60);
/// A scheduler signals the agent together with the job, whose end is still to be recorded.
const SIGNAL_GRACE: Duration = Duration::from_secs(5);
const BACKGROUND_POLL: Duration = Duration::from_millis(500);

/// Without the job's command, so that a search for the job's processes does not find the agent.
fn this_command(args: &Args, role: &str) -> io::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    let mut flags = Vec::from_iter(env::args_os().skip(1).take_while(|word| word != "--"));
    // Other users can read a command line.
    if let Some(at) = flags.iter().position(|word| word.as_encoded_bytes().starts_with(b"--webhook")) {
        flags.drain(at..=at + usize::from(flags[at] == "--webhook"));
    }
    command.envs(args.webhook.iter().map(|url| (WEBHOOK_VARIABLE, url)));
    command.args(flags).args(["--", role]).env(ROLE_VARIABLE, role).env(SCRIPT_VARIABLE, args.script());
    Ok(command)
}

/// Gives the address of the job's API, which only an agent with a coordinator serves.
pub fn start(
    args: &Args,
    folder: &Path,
    hooks: UnixListener,
    has_coordinator: bool,
) -> anyhow::Result<Option<SocketAddr>> {
    let started = || {
        let api = has_coordinator.then(|| TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).transpose()?;
        let address = api.as_ref().map(TcpListener::local_addr).transpose()?;
        let mut launcher = this_command(args, "launcher")?
            .env(DIR_VARIABLE, folder)
            .env(PID_VARIABLE, std::process::id().to_string())
            .env(PROCESS_VARIABLE, serde_json::to_string(&Job::of_this_process().map_err(io::Error::other)?)?)
            .stdin(OwnedFd::from(hooks))
            .stdout(api.map_or_else(Stdio::null, |api| OwnedFd::from(api).into()))
            .spawn()?;
        // Where SIGCHLD is ignored, the wait fails once the launcher has gone.
        match launcher.wait() {
            Ok(status) if !status.success() => Err(io::Error::other(status.to_string())),
            _ => Ok(address),
        }
    };
    started().context("cannot start the agent")
}

/// The launcher's whole life.
pub fn launch(args: &Args) -> Exit {
    // Out of the job's session, neither Ctrl-C nor a closed terminal reaches the agent.
    let _ = rustix::process::setsid();
    // Whoever waits for the job to close a pipe or release a lock must not wait for the agent.
    let open = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<RawFd> = open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for inherited in open.into_iter().filter(|descriptor| *descriptor > 2) {
        let _ = nix::unistd::close(inherited);
    }
    let spawned = this_command(args, "agent").and_then(|mut agent| agent.arg0("sliceprof-agent").spawn());
    spawned.map_or(Exit::Failed, |_| Exit::Success)
}

pub async fn run(args: Args) -> anyhow::Result<Exit> {
    let folder = PathBuf::from(env::var_os(DIR_VARIABLE).context("the agent was given no folder")?);
    file_limit::catch_signal();
    let keeps_state = serve(&args, &folder).await.unwrap_or_else(|error| {
        say(&format!("the agent cannot start: {error:#}; the job runs on"));
        false
    });
    folder::remove(&folder, keeps_state);
    // A short job ends before the first sweep has.
    leftovers::sweep();
    Ok(Exit::Success)
}

/// Says whether the spool still holds a trace.
async fn serve(args: &Args, folder: &Path) -> anyhow::Result<bool> {
    let job: Job = serde_json::from_str(&env::var(PROCESS_VARIABLE)?)?;
    let interrupts = Interrupts::catch()?;
    let hooks = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    hooks.set_nonblocking(true)?;
    let api = TcpListener::from(io::stdout().as_fd().try_clone_to_owned()?);
    let api = api.local_addr().and_then(|_| api.set_nonblocking(true)).map(|()| api).ok();

    let host = sliceprof_core::safe_host_name(&sliceprof_net::host_name());
    let coordinator = Coordinator::new(args, folder, &host)?;
    let settings = RunSettings {
        job: args.job(),
        slow_step_factor: Some(args.slow_steps).filter(|factor| *factor > 0.0),
        has_coordinator: coordinator.exists(),
        host: host.clone(),
        first_port: args.port,
        is_exposed: args.expose_profiler,
        command: job.is_running().then(|| job.pid()),
    };
    let prefix = in_pod::agent_name_prefix(&args.connection.credentials());
    let agent = Agent::open(Config {
        // Containers can share a host name, and all have the same process ids.
        name: format!("{}{:08x}", prefix.unwrap_or(host + "-"), rand::random::<u32>()),
        coordinator: coordinator.dialer(),
        state_dir: folder::state_dir(folder),
        targets: Vec::new(),
        placement: Placement::Host,
        always_relay: false,
        spool: Default::default(),
        backends: Default::default(),
        listen: None,
    })?;
    let (hooks, api) = (hooks.try_into()?, api.map(TryInto::try_into).transpose()?);
    let undelivered = Undelivered::new(&agent, folder);
    let ended = async {
        let chores = async {
            let (sweep, log) = (leftovers::sweep_forever(folder), log::close_with(job));
            let abort = abort::when_hung(&agent, job, args.abort_after);
            tokio::join!(sweep, log, abort, undelivered.watch(), coordinator.run(&agent));
        };
        let told_to_end = async {
            interrupts.reached(1).await;
            if coordinator.is_own() {
                interrupts.unless(2, sleep(SIGNAL_GRACE)).await;
            }
        };
        tokio::select! {
            () = outlive_job(&agent, folder, job, &undelivered, &coordinator) => {}
            () = told_to_end => {}
            () = chores => {}
        }
        coordinator.close().await;
        undelivered.announce();
        log::release();
    };
    agent.run_beside_job(settings, hooks, api, ended).await;
    Ok(agent.has_spooled_traces())
}

async fn outlive_job(
    agent: &Agent,
    folder: &Path,
    job: Job,
    undelivered: &Undelivered<'_>,
    coordinator: &Coordinator,
) {
    let mut last_hooked: Option<Instant> = None;
    let command_ended = async {
        while job.is_running() {
            if !agent.hooked_pids().is_empty() {
                last_hooked = Some(Instant::now());
            }
            sleep(POLL).await;
        }
    };
    let mut unsaid = None;
    let watch = async {
        unwatched::explain(agent, folder, job, &mut unsaid).await;
        std::future::pending().await
    };
    tokio::select! {
        () = command_ended => {}
        () = watch => {}
    }
    unsaid.filter(|_| last_hooked.is_none()).inspect(|line| say(line));
    tokio::join!(undelivered.announce_last(), coordinator.settle(agent));
    log::release();
    let ended = Instant::now();
    loop {
        let unhooked_for = last_hooked.map(|last| last.elapsed());
        if !agent.hooked_pids().is_empty() {
            last_hooked = Some(Instant::now());
            sleep(POLL).await;
        } else if ended.elapsed() < BACKGROUND_GRACE && job.may_have_orphans(unhooked_for) {
            sleep(BACKGROUND_POLL).await;
        } else {
            return coordinator.linger(agent).await;
        }
    }
}
