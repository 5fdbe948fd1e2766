//! The agent of any other rank: it writes in its log what concerns it, and keeps a copy of the record.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use sliceprof_agent::{Agent, say};
use sliceprof_core::ledger::EndKind;
use sliceprof_net::Pipe;
use tokio::io::{AsyncReadExt, BufReader};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::folder::{self, JobFolder};
use crate::wire::{
    Audience, BULLETINS, BULLETINS_AND_COPIES, Bulletin, HEARTBEAT, Invitation, Route, read_line,
};
use crate::{Host, words};

const MAX_SILENCE: Duration = HEARTBEAT.saturating_mul(4);
const RETRY: Duration = Duration::from_secs(2);
const MAX_COPY_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Contact {
    #[default]
    Live,
    /// Rank 0's agent has said all that it will of this attempt.
    Over,
    Lost,
}

pub struct Follower {
    pub route: Route,
    host: Arc<Host>,
    /// Unset if this host sees the record itself, or has nowhere to keep a copy.
    copy_to: Option<JobFolder>,
    contact: watch::Sender<Contact>,
}

impl Follower {
    pub fn new(invitation: Invitation, host: Arc<Host>) -> io::Result<Self> {
        let is_shared =
            |folder: &JobFolder| folder.pass().is_some_and(|it| it.invitation.key == invitation.key);
        let folder = host.settings.jobs.as_ref().ok().map(|jobs| JobFolder::new(jobs, &invitation.job));
        let copy_to = folder.filter(|folder| !is_shared(folder));
        Ok(Self {
            route: Route::new(invitation, &host.identity)?,
            host,
            copy_to,
            contact: watch::Sender::default(),
        })
    }

    pub async fn subscribe(&self) -> io::Result<Box<dyn Pipe>> {
        self.route.open(if self.copy_to.is_some() { BULLETINS_AND_COPIES } else { BULLETINS }).await
    }

    pub async fn run(self: Arc<Self>, agent: Arc<Agent>, first: Box<dyn Pipe>) {
        if let Ok(jobs) = self.host.settings.jobs.clone() {
            tokio::task::spawn_blocking(move || folder::prune(&jobs));
        }
        let mut pipe = Ok(first);
        loop {
            match pipe {
                Ok(pipe) => drop(self.listen(&agent, pipe).await),
                Err(cause) => {
                    self.lose_contact(&agent, &cause);
                    sleep(RETRY).await;
                }
            }
            pipe = self.subscribe().await;
        }
    }

    /// Completes once there is nothing more to hear of the attempt.
    pub async fn settled(&self) {
        let _ = self.contact.subscribe().wait_for(|contact| *contact != Contact::Live).await;
    }

    async fn listen(&self, agent: &Agent, pipe: Box<dyn Pipe>) -> io::Result<()> {
        let mut pipe = BufReader::new(pipe);
        loop {
            match timeout(MAX_SILENCE, read_line(&mut pipe)).await?? {
                Bulletin::Heartbeat => {}
                Bulletin::Say { ranks, lines } => {
                    let mut own = agent.reports().into_iter().filter_map(|report| report.stage.rank());
                    if !matches!(ranks, Audience::Ranks(ranks) if !own.any(|rank| ranks.contains(&rank))) {
                        lines.iter().for_each(|line| say(line));
                    }
                }
                Bulletin::Copy { bytes, is_over } => {
                    let mut record = vec![0; bytes.min(MAX_COPY_BYTES) as usize];
                    timeout(MAX_SILENCE, pipe.read_exact(&mut record)).await??;
                    self.keep(record).await;
                    if self.contact.send_replace(if is_over { Contact::Over } else { Contact::Live })
                        == Contact::Lost
                    {
                        say("rank 0's agent answers again");
                    }
                }
            }
        }
    }

    async fn keep(&self, record: Vec<u8>) {
        let Some(folder) = self.copy_to.clone().filter(|_| !record.is_empty()) else { return };
        let write = move || folder.replace(&folder.copy(), |file| file.write_all(&record));
        if let Ok(Err(cause)) = tokio::task::spawn_blocking(write).await {
            self.host.cannot_save(&cause);
        }
    }

    fn lose_contact(&self, agent: &Agent, cause: &io::Error) {
        if *self.contact.borrow() != Contact::Live {
            return;
        }
        let reports = agent.reports();
        let has_finished =
            reports.iter().all(|it| it.end.as_ref().is_some_and(|end| end.kind == EndKind::Finished));
        if !has_finished {
            words::lost_leader(&self.route.invitation, cause, &reports).iter().for_each(|line| say(line));
        }
        self.contact.send_replace(if has_finished { Contact::Over } else { Contact::Lost });
    }
}
