//! What each rank is doing, as far as that bears on a hang.

use std::collections::HashSet;

use serde::Serialize;
use sliceprof_core::Outcome;
use sliceprof_trace::stacks::{
    Activity, Collective, Frame, ProcessState, Source, Stacks, Thread, own_caller, own_frame,
};

use super::Process;

/// The most suspect first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Standing {
    Gone,
    Stopped,
    /// Its own code raised, or exited with an error.
    Failed,
    /// Its hook does not answer.
    Silent,
    OutsideJax,
    Compiling,
    Exiting,
    /// Its agent does not answer, which says little of the process.
    Unheard,
    /// JAX raised in it, as it does when a peer is lost.
    FailedInJax,
    Unknown,
    WaitingOnJax,
    /// There are no stacks, for a reason that says nothing of the job.
    Unread,
}

pub(super) struct Rank<'a> {
    pub process: &'a Process,
    pub standing: Standing,
    /// Of the thread that steps, or of the exception that ended it.
    pub frames: &'a [Frame],
    /// Another thread that seems to hold that one up.
    pub blocker: Option<&'a Thread>,
}

type Site<'a> = (&'a str, &'a str, u32);

/// Ranks that wait on JAX are held up only by the job, so they and their other threads show what is normal.
#[derive(Default)]
struct Normal<'a> {
    places: HashSet<Vec<Site<'a>>>,
    names: HashSet<&'a str>,
    have_unfinished_runs: bool,
}

pub(super) fn of_all(processes: &[Process]) -> Vec<Rank<'_>> {
    let mut normal = Normal::default();
    for stacks in processes.iter().flat_map(|process| &process.stacks) {
        if stacks.stepping_thread().is_some_and(|thread| thread.activity == Activity::WaitingOnJax) {
            normal.have_unfinished_runs |= stacks.unfinished_runs > Some(0);
            normal.places.extend(helpers(stacks).map(|thread| sites(&thread.frames)));
            normal.names.extend(helpers(stacks).filter_map(|thread| thread.name.as_deref()));
        }
    }
    processes.iter().map(|process| Rank::new(process, &normal)).collect()
}

impl<'a> Rank<'a> {
    fn new(process: &'a Process, normal: &Normal) -> Self {
        let stacks = match &process.stacks {
            Ok(stacks) => stacks,
            Err(outcome) => {
                let is_unheard = matches!(outcome, Outcome::Missing | Outcome::TimedOut | Outcome::Lost);
                let standing = if is_unheard { Standing::Unheard } else { Standing::Unread };
                return Self { process, standing, frames: &[], blocker: None };
            }
        };
        let thread = stacks.stepping_thread();
        let frames = stacks.failure.as_ref().map(|raised| &raised.frames).or(thread.map(|t| &t.frames));
        let (standing, blocker) = match (stacks.state, &stacks.failure) {
            (ProcessState::Stopped, _) => (Standing::Stopped, None),
            (_, Some(raised)) if raised.is_from_jax => (Standing::FailedInJax, None),
            (_, Some(_)) => (Standing::Failed, None),
            _ if stacks.has_finished => (Standing::Exiting, None),
            (ProcessState::Gone, _) => (Standing::Gone, None),
            _ if stacks.source != Source::Hook => of_silence(stacks),
            _ => match thread.map(|thread| thread.activity).unwrap_or_default() {
                Activity::WaitingOnJax => (Standing::WaitingOnJax, None),
                Activity::Compiling => (Standing::Compiling, None),
                Activity::Exiting => (Standing::Exiting, None),
                Activity::WaitingOnThread => of_waiting_on_thread(stacks, normal),
                Activity::OutsideJax => (Standing::OutsideJax, None),
                // It has not even dispatched the run that the others wait for.
                Activity::Unknown if normal.have_unfinished_runs && stacks.unfinished_runs == Some(0) => {
                    (Standing::OutsideJax, None)
                }
                Activity::Unknown => (Standing::Unknown, None),
            },
        };
        Self { process, standing, frames: frames.map_or(&[], Vec::as_slice), blocker }
    }

    pub fn stacks(&self) -> Option<&'a Stacks> {
        self.process.stacks.as_ref().ok()
    }

    /// `on JAX`, or `for all_reduce 7 of group 0`.
    pub fn awaited(&self) -> String {
        match self.pending() {
            Some(Collective { name, group, number, .. }) => format!("for {name} {number} of group {group}"),
            None => format!("on {}", self.stacks().map_or("JAX", Stacks::framework)),
        }
    }

    pub fn pending(&self) -> Option<&'a Collective> {
        self.stacks()?.collective.as_ref().filter(|collective| !collective.has_ended)
    }

    /// What it is doing and where, to follow its name and "is".
    pub fn doing(&self) -> String {
        let stacks = self.stacks();
        let within = place(self.frames).map(|place| format!(" in {place}")).unwrap_or_default();
        let blocker = self.blocker.and_then(|thread| {
            let caller =
                own_caller(&thread.frames).map(|it| format!(", called by {it},")).unwrap_or_default();
            let place = place(&thread.frames)? + &caller;
            Some(match thread.process {
                Some(pid) => format!("in {place} in worker process {pid}"),
                None => format!("in {place} on thread {}", thread.name.as_deref().unwrap_or("?")),
            })
        });
        let failure = stacks.and_then(|stacks| stacks.failure.as_ref());
        match (self.standing, blocker) {
            (Standing::Gone, _) => "gone: killed, or crashed".into(),
            (Standing::Stopped, _) => format!("stopped by a signal{within}"),
            (Standing::Failed | Standing::FailedInJax, _) => {
                let is_gone = stacks.is_some_and(|stacks| stacks.state == ProcessState::Gone);
                let what = failure.map_or("failed", |failure| &failure.what);
                format!("{}, having {what}{within}", if is_gone { "gone" } else { "exiting" })
            }
            (Standing::Silent, Some(blocker)) => format!("keeping the GIL {blocker}"),
            (Standing::Silent, None) if within.is_empty() => "silent, and cannot be read from outside".into(),
            (Standing::Silent, None) => format!("keeping the GIL{within}"),
            (Standing::OutsideJax, Some(blocker)) => {
                let waiter = own_frame(self.frames).map_or("the loop".into(), ToString::to_string);
                format!("{blocker}, while {waiter} waits")
            }
            (Standing::OutsideJax | Standing::Unknown, _) if within.is_empty() => "in no Python code".into(),
            (Standing::OutsideJax | Standing::Unknown, _) => within.trim_start().into(),
            (Standing::Compiling, _) => format!("compiling{within}"),
            (Standing::Exiting, _) => "at the end of its program".into(),
            (Standing::Unheard, _) => "not heard from".into(),
            (Standing::WaitingOnJax, _) => {
                let within = own_frame(self.frames).map(|own| format!(" in {own}")).unwrap_or_default();
                format!("waiting {}{within}", self.awaited())
            }
            (Standing::Unread, _) => "not read".into(),
        }
    }
}

/// The job's own innermost frame, and the library's that it has called.
fn place(frames: &[Frame]) -> Option<String> {
    let innermost = frames.first()?;
    Some(match own_frame(frames).filter(|own| *own != innermost) {
        Some(own) => format!("{own}, at {innermost}"),
        None => innermost.to_string(),
    })
}

pub(super) fn sites(frames: &[Frame]) -> Vec<Site<'_>> {
    frames.iter().map(Frame::site).collect()
}

/// A thread without a name is XLA's, in a callback.
fn helpers(stacks: &Stacks) -> impl Iterator<Item = &Thread> {
    stacks.threads.iter().filter(|thread| !thread.is_stepping && thread.name.is_some())
}

fn of_silence(stacks: &Stacks) -> (Standing, Option<&Thread>) {
    match stacks.threads.iter().find(|thread| thread.holds_gil) {
        // Nothing keeps the hook from answering, so the fault is the hook's.
        None if stacks.source == Source::Outside => (Standing::Unknown, None),
        None => (Standing::Silent, None),
        Some(holder) if holder.activity == Activity::Compiling => (Standing::Compiling, None),
        // JAX may keep the GIL while it waits.
        Some(holder) if holder.frames.first().is_some_and(Frame::is_jax) => (Standing::Unknown, None),
        Some(holder) => (Standing::Silent, Some(holder).filter(|holder| !holder.is_stepping)),
    }
}

/// A stack does not say which thread fills a queue. It is taken to be one that is busy where no waiting peer's is.
fn of_waiting_on_thread<'a>(stacks: &'a Stacks, normal: &Normal) -> (Standing, Option<&'a Thread>) {
    let is_odd = |thread: &&Thread| {
        !matches!(thread.activity, Activity::WaitingOnJax | Activity::WaitingOnThread)
            && own_frame(&thread.frames).is_some()
            && !normal.places.contains(&sites(&thread.frames))
    };
    let odd: Vec<_> = helpers(stacks).filter(is_odd).collect();
    let has_twin = |thread: &&Thread| thread.name.as_deref().is_some_and(|name| normal.names.contains(name));
    let worker = odd.iter().copied().find(|thread| thread.process.is_some());
    match (worker.or_else(|| odd.iter().copied().find(has_twin)), &odd[..]) {
        (Some(blocker), _) => (Standing::OutsideJax, Some(blocker)),
        // A thread that puts batches on the device, or takes a checkpoint to its barrier, passes the wait on.
        _ if helpers(stacks).any(|thread| thread.activity == Activity::WaitingOnJax) => {
            (Standing::WaitingOnJax, None)
        }
        (None, [only]) => (Standing::OutsideJax, Some(only)),
        (None, _) => (Standing::OutsideJax, None),
    }
}
