//! Coordinator, store, network, logdir and hosts, moved on in small steps of true time.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use sliceprof_core::capture::{Action, Capture, Event, Expected, Phase, Record, Request, Target, Timing};
use sliceprof_core::link::{Order, Report, Status};
use sliceprof_core::spec::Length;
use sliceprof_core::steps::Assessment;
use sliceprof_core::{Manifest, RefInstant, Spec};

use crate::host::{Host, Profiler, Trace};

const TICK: Duration = Duration::from_millis(40);
const BEGINNING: RefInstant = RefInstant(1_800_000_000_000_000_000);
/// Every outage ends by then. All deadlines together are far shorter than what is left.
const CALM: Duration = Duration::from_secs(60);
const END: Duration = Duration::from_secs(400);

/// One agent's connection. Orders keep their sequence; reports do not even do that.
#[derive(Default)]
struct Link {
    is_up: bool,
    orders: VecDeque<Option<Order>>,
    reports: Vec<(u32, Status)>,
    last_order: Option<Option<Order>>,
    last_report: Option<(u32, Status)>,
}

pub struct World {
    random: SmallRng,
    /// How likely each kind of fault is to begin, and to end, in one tick.
    fault_rate: f64,
    recovery_rate: f64,
    now: RefInstant,
    /// The coordinator's clock minus true time.
    clock_error: i64,
    timing: Timing,
    capture: Option<Capture>,
    announced: BTreeMap<String, Order>,
    links: Vec<Link>,
    logdir_is_up: bool,
    pub saved: (Record, Vec<Target>),
    pub hosts: Vec<Host>,
    pub files: BTreeMap<String, Trace>,
    pub manifest: Option<Manifest>,
    pub overwritten: Vec<String>,
}

impl World {
    pub fn new(seed: u64, with_faults: bool) -> Self {
        let mut random = SmallRng::seed_from_u64(seed);
        let odd = [Profiler::Idle, Profiler::Idle, Profiler::Busy, Profiler::Dead, Profiler::Hung];
        let host = |rank| {
            let is_odd = with_faults && random.random_bool(0.15);
            Host::new(
                format!("host-{rank}"),
                if is_odd { *odd.choose(&mut random).unwrap() } else { Profiler::Healthy },
            )
        };
        let hosts: Vec<_> = (0..=seed % 5).map(host).collect();
        let lengths = [
            Length::Duration(Duration::from_millis(600)),
            Length::OpenEnded(Duration::from_secs(3)),
            Length::Steps { count: 4, max_step_time: Some(Duration::from_secs(1)) },
        ];
        let spec = Spec {
            length: *lengths.choose(&mut random).unwrap(),
            attempts: random.random_bool(0.3).then_some(2),
            export_timeout: Some(Duration::from_secs(4)),
            ..Spec::new("train".parse().unwrap())
        };
        let request = Request::new("id".into(), spec, BEGINNING);
        let timing = Timing {
            agent_grace: Duration::from_secs(3),
            delivery_timeout: Duration::from_secs(6),
            ..Timing::default()
        };
        Self {
            fault_rate: if with_faults { random.random_range(0.0..0.03) } else { 0.0 },
            recovery_rate: 0.5_f64.powf(random.random_range(1.0..9.0)),
            random,
            now: BEGINNING,
            clock_error: 0,
            timing,
            capture: None,
            announced: BTreeMap::new(),
            links: hosts.iter().map(|_| Link::default()).collect(),
            logdir_is_up: true,
            saved: (Capture::new(request, timing).record().clone(), Vec::new()),
            hosts,
            files: BTreeMap::new(),
            manifest: None,
            overwritten: Vec::new(),
        }
    }

    /// Runs until the capture has ended and every host has heard so.
    pub fn run(&mut self) {
        self.links.iter_mut().for_each(|link| link.is_up = true);
        self.start_coordinator();
        while self.now < BEGINNING + END {
            if self.saved.0.phase == Phase::Done && self.hosts.iter().all(|host| host.report().is_none()) {
                return;
            }
            self.now = self.now + TICK;
            self.disturb();
            for place in 0..self.hosts.len() {
                self.exchange(place);
                self.work(place);
            }
            if self.capture.as_ref().and_then(Capture::next_deadline).is_some_and(|due| self.clock() >= due) {
                self.tell(Event::Tick);
            }
        }
    }

    fn clock(&self) -> RefInstant {
        RefInstant(self.now.0 + self.clock_error)
    }

    fn fault(&mut self, weight: f64) -> bool {
        self.now < BEGINNING + CALM && self.random.random_bool((self.fault_rate * weight).min(1.0))
    }

    fn recovers(&mut self) -> bool {
        self.now >= BEGINNING + CALM || self.random.random_bool(self.recovery_rate)
    }

    fn disturb(&mut self) {
        if self.capture.is_none() && self.recovers() {
            self.start_coordinator();
        } else if self.fault(0.5) {
            self.crash_coordinator();
        }
        if self.fault(0.2) {
            self.clock_error += self.random.random_range(-3_000_000_000..3_000_000_000_i64);
        }
        self.logdir_is_up = if self.logdir_is_up { !self.fault(1.0) } else { self.recovers() };
        for event in [Event::Stop, Event::Cancel] {
            if self.fault(0.1) {
                self.tell(event);
            }
        }
        for place in 0..self.hosts.len() {
            if self.fault(0.3) {
                self.hosts[place].crash();
            } else if self.recovers() {
                self.hosts[place].is_up = true;
            }
            let can_link = self.hosts[place].is_up && self.capture.is_some();
            let was_up = self.links[place].is_up;
            let is_up = can_link && if was_up { !self.fault(0.5) } else { self.recovers() };
            if is_up != was_up {
                self.links[place] = Link { is_up, ..Link::default() };
                let agent = self.hosts[place].name.clone();
                self.tell(if is_up { Event::AgentUp(agent) } else { Event::AgentDown(agent) });
            }
        }
    }

    fn start_coordinator(&mut self) {
        let (record, targets) = self.saved.clone();
        let now = self.clock();
        let actions = self.capture.insert(Capture::restore(record, targets, self.timing)).resume(now);
        self.act(actions);
    }

    fn crash_coordinator(&mut self) {
        (self.capture, self.announced) = (None, BTreeMap::new());
        self.links.fill_with(Link::default);
    }

    fn tell(&mut self, event: Event) {
        let now = self.clock();
        let actions = self.capture.as_mut().map(|capture| capture.step(now, event));
        self.act(actions.unwrap_or_default());
    }

    /// The coordinator may die before any action, or between one and its answer.
    fn act(&mut self, actions: Vec<Action>) {
        for action in actions {
            if self.fault(3.0) {
                self.crash_coordinator();
            }
            let Some(capture) = &self.capture else { return };
            match action {
                Action::Save => self.saved = (capture.record().clone(), capture.targets().into()),
                Action::Announce => {
                    self.announced =
                        capture.orders().into_iter().map(|(agent, order)| (agent.into(), order)).collect()
                }
                Action::Resolve => {
                    let expected = self.hosts.iter().zip(0..).map(|(host, rank)| Expected {
                        name: host.name.clone(),
                        rank,
                        agent: host.name.clone(),
                        missing: (!host.is_up).then(|| "its agent is down".into()),
                        ..Expected::default()
                    });
                    self.tell(Event::Resolved(expected.collect()));
                }
                Action::Assess => {
                    let traces = capture.targets().iter().filter(|target| target.has_trace());
                    let runs = traces.filter_map(|target| Some(&target.status.evidence()?.whole_steps));
                    let common_steps = sliceprof_core::steps::common(runs);
                    self.tell(Event::Assessed(Assessment { common_steps, ..Assessment::default() }));
                }
                Action::Publish => {
                    let manifest = capture.view().manifest;
                    if self.manifest.replace(manifest.clone()).is_some_and(|earlier| earlier != manifest) {
                        self.overwritten.push("manifest.json".into());
                    }
                    self.tell(Event::Published(Ok(())));
                }
            }
        }
    }

    fn exchange(&mut self, place: usize) {
        let is_delayed = self.fault(10.0);
        let (host, link) = (&mut self.hosts[place], &mut self.links[place]);
        if !link.is_up {
            return;
        }
        let order = self.announced.get(&host.name).cloned();
        if link.last_order.replace(order.clone()).as_ref() != Some(&order) {
            link.orders.push_back(order);
        }
        if link.last_report != host.report() {
            link.last_report = host.report();
            link.reports.extend(host.report());
        }
        if is_delayed {
            return;
        }
        link.orders.drain(..).for_each(|order| host.obey(order, self.clock_error));
        link.reports.shuffle(&mut self.random);
        let name = host.name.clone();
        for (round, status) in std::mem::take(&mut link.reports) {
            let report = Report { capture: "id".into(), round, target: name.clone(), status };
            self.tell(Event::Reported { agent: name.clone(), report });
        }
    }

    fn work(&mut self, place: usize) {
        let name = self.hosts[place].name.clone();
        self.hosts[place].work(self.now, |trace| {
            if self.logdir_is_up
                && self.files.entry(name.clone()).or_insert_with(|| trace.clone()).round != trace.round
            {
                self.overwritten.push(name.clone());
            }
            self.logdir_is_up
        });
    }
}
