//! Rank 0's agent: it runs the job's coordinator, lets the other agents in, and keeps the record.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use sliceprof_agent::{Agent, Rendezvous, say};
use sliceprof_coordinator::{JobCoordinator, Memory, Mode};
use sliceprof_core::ApiError;
use sliceprof_core::ledger::JobState;
use sliceprof_core::spec::JobRef;
use tokio::sync::{Mutex, OnceCell};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::folder::Pass;
use crate::gate::{self, Edition, Outbox};
use crate::keeper::Keeper;
use crate::keys::{Identity, Trusted};
use crate::narrator::Narrator;
use crate::record::{Header, Record};
use crate::wire::{INVITATION_KEY, Invitation, VERSION, member_key};
use crate::{Host, POLL, SETTLE_TIMEOUT, SPARE_LOGS, folder, is_running, words};

/// A short reply keeps the hook's link free for its reports.
const KEYS_AT_ONCE: usize = 64;
/// Saves and copies are spaced so that they take no more than this.
const BYTES_PER_SECOND: f64 = 1e6;
const MIN_SAVE_GAP: Duration = Duration::from_millis(250);
/// If its copies together would be larger, they are sent without the captures.
const MAX_COPIED_BYTES: usize = 32 << 20;
const PRUNE_EVERY: Duration = Duration::from_secs(60);
/// For the last copies to leave before this process does.
const LAST_COPY: Duration = Duration::from_millis(50);

pub struct Leader {
    pub coordinator: Arc<JobCoordinator>,
    host: Arc<Host>,
    agent: Arc<Agent>,
    store: Arc<Memory>,
    logdir: String,
    keeper: Option<Arc<Keeper>>,
    trusted: Arc<Trusted>,
    port: OnceCell<u16>,
    outbox: Arc<Outbox>,
    narrator: Narrator,
    /// This host has no more to say of the attempt.
    is_over: AtomicBool,
    /// Held while saving: when the next copies are due.
    next_copies: Mutex<Instant>,
    pub stop: CancellationToken,
}

impl Leader {
    pub async fn start(host: Arc<Host>, agent: Arc<Agent>) -> Result<Arc<Self>, ApiError> {
        let settings = &host.settings;
        let keeper = match &settings.jobs {
            Ok(jobs) => {
                Keeper::claim(jobs, &settings.name, &host.identity.public).await.map_err(|it| it.to_string())
            }
            Err(cause) => Err(cause.clone()),
        };
        let keeper = keeper.inspect_err(|cause| host.cannot_save(cause)).ok().map(Arc::new);
        let name = keeper.as_ref().map_or(&settings.name, |keeper| &keeper.folder.name).clone();
        if name != settings.name && settings.is_named {
            say(&format!("a job named {} is running already, so this one is {name}", settings.name));
        }
        let own_logs = keeper
            .as_ref()
            .map_or_else(|| settings.run_folder.join(SPARE_LOGS), |keeper| keeper.folder.logs());
        let logdir = settings.logdir.clone().unwrap_or_else(|| own_logs.display().to_string());
        let open = async |entries: io::Result<_>| {
            let store =
                Arc::new(Memory::new(entries.map_err(|cause| ApiError::precondition(cause.to_string()))?));
            let job = JobRef::Named(name.clone());
            let coordinator =
                JobCoordinator::start(job, host.policy(&name, &logdir)?, store.clone(), Mode::Live).await?;
            Ok::<_, ApiError>((Arc::new(coordinator), store))
        };
        let earlier = keeper.as_ref().map_or(Ok(BTreeMap::new()), |keeper| keeper.load());
        let (coordinator, store) = match (open(earlier).await, &keeper) {
            (Err(cause), Some(keeper)) => {
                let afresh = open(Ok(BTreeMap::new())).await?;
                say(&format!(
                    "job {name} begins a new record, and its last is now {}: {cause}",
                    keeper.set_aside()
                ));
                afresh
            }
            (opened, _) => opened?,
        };
        let outbox = Arc::<Outbox>::default();
        let leader = Arc::new(Self {
            narrator: Narrator::new(coordinator.clone(), agent.clone(), outbox.clone()),
            coordinator,
            host,
            agent,
            store,
            logdir,
            keeper,
            trusted: Arc::default(),
            port: OnceCell::new(),
            outbox,
            is_over: AtomicBool::new(false),
            next_copies: Mutex::new(Instant::now()),
            stop: CancellationToken::new(),
        });
        tokio::spawn(leader.stop.clone().run_until_cancelled_owned(leader.clone().run()));
        Ok(leader)
    }

    async fn run(self: Arc<Self>) {
        let (mut entries, jobs) = (self.store.entries(), self.host.settings.jobs.clone());
        entries.mark_changed();
        let save = async {
            while entries.changed().await.is_ok() {
                let bytes = self.save().await;
                sleep(MIN_SAVE_GAP.max(Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND))).await;
            }
        };
        let prune = async {
            while let Ok(jobs) = jobs.clone() {
                let _ = spawn_blocking(move || folder::prune(&jobs)).await;
                sleep(PRUNE_EVERY).await;
            }
        };
        let close_attempts = async {
            loop {
                sleep(POLL * 2).await;
                if !self.is_over.load(Relaxed) && !is_running(&self.agent) {
                    self.settle().await;
                }
            }
        };
        tokio::join!(save, prune, close_attempts, self.narrator.run());
    }

    /// Call when another attempt begins under this agent. False if another job has taken the name meanwhile.
    pub fn carry_on(&self) -> bool {
        let has_name = self.keeper.as_ref().is_none_or(|keeper| keeper.retake());
        if has_name && self.is_over.swap(false, Relaxed) {
            self.outbox.edition.send_modify(|edition| edition.is_over = false);
        }
        has_name
    }

    /// Tells the other ranks where the coordinator is, and trusts the keys that they have put in the store.
    ///
    /// Each key is read once, at the start, so that a later writer to the store gains nothing either.
    pub async fn invite(&self, store: &Rendezvous) -> Result<(), String> {
        let loopback = match store.host.as_str() {
            "localhost" => Some(Ipv4Addr::LOCALHOST.into()),
            host => host.parse().ok().filter(IpAddr::is_loopback),
        };
        let listening = self.port.get_or_try_init(async || self.listen(loopback));
        let port = *listening.await.map_err(|cause| format!("cannot listen: {cause}"))?;
        let (host, key) = (self.host.settings.host.clone(), self.host.identity.public.clone());
        let addresses =
            loopback.map_or_else(|| vec![store.host.clone(), host.clone()], |ip| vec![ip.to_string()]);
        let job = self.coordinator.job.to_string();
        let invitation = Invitation { version: VERSION.into(), job, host, addresses, port, key };
        let text = serde_json::to_string(&invitation).map_err(|cause| cause.to_string())?;
        // First, since by the pass agents that share this folder know that they need no copy.
        let _ = self.leave_pass(invitation);
        store.put(INVITATION_KEY, &text).await?;

        let (mut absent, began) = (Vec::from_iter(1..store.size), Instant::now());
        while !absent.is_empty() {
            if began.elapsed() > store.timeout() {
                say(&words::absent_ranks(&absent));
                break;
            }
            sleep(POLL.max(began.elapsed() / 8)).await;
            for ranks in std::mem::take(&mut absent).chunks(KEYS_AT_ONCE) {
                let keys = store.get(ranks.iter().copied().map(member_key).collect()).await?;
                for (rank, key) in ranks.iter().zip(keys) {
                    key.map_or_else(|| absent.push(*rank), |key| self.trusted.add(key));
                }
            }
        }
        Ok(())
    }

    fn listen(&self, loopback: Option<IpAddr>) -> io::Result<u16> {
        let (listener, tls) = (gate::listen(loopback)?, self.host.identity.acceptor(self.trusted.clone())?);
        let port = listener.local_addr()?.port();
        let serve = gate::serve(listener, tls, self.coordinator.clone(), self.outbox.clone());
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(serve));
        Ok(port)
    }

    fn leave_pass(&self, invitation: Invitation) -> io::Result<()> {
        let Some(keeper) = &self.keeper else { return Ok(()) };
        let pass = Pass { invitation, secret: Identity::new_secret()? };
        self.trusted.add(Identity::from_secret(&pass.secret)?.public);
        keeper.folder.leave_pass(&pass)
    }

    /// Gives the record's size.
    async fn save(&self) -> usize {
        let mut next_copies = self.next_copies.lock().await;
        let header = Header::new(&self.host.settings.host, &self.host.identity.public, &self.logdir);
        let record = Record { header, entries: self.store.entries().borrow().clone() };
        let (bytes, followers) = (record.bytes(), self.outbox.edition.receiver_count());
        let has_ended = self.is_over.load(Relaxed) || self.narrator.has_told_the_end();
        if followers > 0
            && (*next_copies <= Instant::now() || has_ended != self.outbox.edition.borrow().is_over)
        {
            let copied = if bytes * followers > MAX_COPIED_BYTES {
                record.clone().without_captures()
            } else {
                record.clone()
            };
            let mut copy = Vec::new();
            let _ = copied.write(&mut copy);
            *next_copies =
                Instant::now() + Duration::from_secs_f64((copy.len() * followers) as f64 / BYTES_PER_SECOND);
            self.outbox.edition.send_replace(Edition { record: copy.into(), is_over: has_ended });
        }
        if let Some(keeper) = self.keeper.clone()
            && let Ok(Err(cause)) = spawn_blocking(move || keeper.save(&record)).await
        {
            self.host.cannot_save(&cause);
        }
        bytes
    }

    /// Call when this host's processes have ended. Says how the attempt went, saves it, and frees the job's name.
    pub async fn settle(&self) {
        self.keeper.iter().for_each(|keeper| keeper.mark_ending());
        if !self.is_over.load(Relaxed) {
            let _ = timeout(SETTLE_TIMEOUT, self.narrator.told_the_end()).await;
        }
        if !is_running(&self.agent) {
            self.close().await;
            let _ = timeout(SETTLE_TIMEOUT, self.coordinator.paged()).await;
        }
    }

    /// As [`Self::settle`], but without waiting for the ledger's verdict.
    pub async fn close(&self) {
        self.narrator.sum_up();
        self.is_over.store(true, Relaxed);
        self.coordinator.engine.save_jobs().await;
        self.save().await;
        self.keeper.iter().for_each(|keeper| keeper.release());
        if self.outbox.edition.receiver_count() > 0 {
            sleep(LAST_COPY).await;
        }
    }

    /// Completes once no other host needs this coordinator.
    pub async fn linger(&self) {
        while self.coordinator.status().is_some_and(|status| status.state != JobState::Gone) {
            sleep(POLL * 10).await;
        }
        let finished = async { tokio::join!(self.coordinator.engine.drained(), self.coordinator.paged()) };
        let _ = timeout(SETTLE_TIMEOUT * 10, finished).await;
    }
}
