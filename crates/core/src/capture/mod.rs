//! The life of one capture: resolve, prepare, commit, arm, deliver, finalize.
//!
//! [`Capture::step`] takes what happened and returns what to do, in order. The caller owns all IO, and sends
//! [`Event::Tick`] at [`Capture::next_deadline`].

mod assignments;
mod by_step;
mod deadlines;
mod ended;
mod expected;
mod machine;
mod record;
mod rounds;
mod submitted;
mod targets;
mod verdict;

use std::collections::HashSet;
use std::time::Duration;

pub use self::expected::ExpectedTarget;
pub use self::record::{CaptureError, Conclusion, Kind, Phase, Plan, Record, Request, Tally, Target, View};
pub use self::submitted::{JOIN_TIMEOUT, Slot};
use self::targets::TargetSet;
use crate::link::{SpoolEntry, StatusReport};
use crate::spec::Length;
use crate::steps::{self, Assessment};
use crate::{Address, ApiError, RefInstant, TargetResult, Window};

const SAVE_AND_ANNOUNCE: [Action; 2] = [Action::Save, Action::Announce];

#[derive(Clone, Debug)]
pub struct Capture {
    record: Record,
    targets: TargetSet,
    timing: Timing,
    /// How long the last save took; a window must start later than the next one ends.
    save_time: Duration,
    /// How often the window may still be moved. Zero once the agents may have heard of it.
    postponements_left: u8,
    /// Whether a window that was sized for steps came back empty, as a shorter one may again.
    had_empty_window: bool,
    has_assessed: bool,
    /// Set while reports are waiting to be saved together.
    save_at: Option<RefInstant>,
    /// Since when the coordinator has been able to hear its agents. Deadlines allow for the time before.
    listening_since: RefInstant,
    /// The indexes of targets whose summaries went with the last coordinator, and have not come again.
    unheard: HashSet<usize>,
    last_submission: RefInstant,
}

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// How long past the window an agent may stay away before its unspooled targets are `lost`.
    pub agent_grace: Duration,
    /// How long past the last export a spooled trace may take to be stored.
    pub delivery_timeout: Duration,
    pub max_window: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        let hour = Duration::from_secs(3600);
        Self { agent_grace: Duration::from_secs(30), delivery_timeout: hour, max_window: hour }
    }
}

#[derive(Clone, Debug)]
pub enum Event {
    /// The targets are known and free, and the logdir can be written.
    Resolved(Vec<ExpectedTarget>),
    /// Resolving goes on; the text says what it waits for.
    Waiting(String),
    Unresolvable(CaptureError),
    Reported {
        agent: String,
        report: StatusReport,
    },
    /// A process offers a trace that it recorded itself.
    Submitted(Submission),
    /// These agents list these traces of the capture, and have no assignment for them.
    InSpools(Vec<(String, SpoolEntry)>),
    AgentUp(String),
    AgentDown(String),
    /// The coordinator has heard nothing for a while: its process was paused, or its store stalled.
    Interrupted,
    Stop,
    Cancel,
    Saved(Duration),
    /// The logdir holds these traces of targets that were given up on.
    Found(Vec<LateTrace>),
    Assessed(Assessment),
    /// The manifest is in the logdir, or could not be put there.
    Published(Result<(), ApiError>),
    Tick,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Answer with [`Event::Resolved`] or [`Event::Unresolvable`].
    Resolve,
    /// Make record and targets durable before any later action.
    Save,
    /// Make [`Capture::assignments`] the agents' desired state.
    Announce,
    /// Look in the logdir for targets that [may be stored](Target::may_be_stored), read the summaries of those that
    /// [have a trace](Target::has_trace), and answer with [`Event::Found`] and [`Event::Assessed`] before other news.
    Assess,
    /// Write [`Capture::view`]'s manifest to the logdir and answer with [`Event::Published`].
    Publish,
}

impl Capture {
    /// A capture that has been accepted. [`Self::resume`] sets it going.
    pub fn new(request: Request, timing: Timing) -> Self {
        Self::restore(Record::new(request), Vec::new(), timing)
    }

    /// With the job's pace known, `--steps` needs no probe.
    pub fn with_pace(mut self, pace: Option<Duration>) -> Self {
        if let (Length::Steps { count, .. }, Some(pace)) = (self.record.request.spec.length, pace)
            && let window = steps::window_for(count, pace)
            && window <= self.timing.max_window
        {
            self.record.plan = Plan::Record(window);
        }
        self
    }

    pub fn restore(record: Record, targets: Vec<Target>, timing: Timing) -> Self {
        Self {
            record,
            targets: TargetSet::new(targets),
            timing,
            save_time: Duration::ZERO,
            postponements_left: 0,
            had_empty_window: false,
            has_assessed: false,
            save_at: None,
            listening_since: RefInstant::default(),
            unheard: HashSet::new(),
            last_submission: RefInstant::default(),
        }
    }

    pub fn record(&self) -> &Record {
        &self.record
    }

    pub fn targets(&self) -> &[Target] {
        self.targets.targets()
    }
}

/// A file in the session whose agent never reported it. A file gets its name only once it is whole and checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LateTrace {
    pub target: String,
    pub bytes: u64,
    pub sha256: String,
}

/// One process's offer of a trace.
#[derive(Clone, Debug)]
pub struct Submission {
    pub agent: String,
    pub rank: u32,
    pub address: Address,
    pub window: Window,
    /// Why the trace is not worth storing.
    pub failure: Option<TargetResult>,
}
