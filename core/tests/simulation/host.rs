//! One host: a profiler, and an agent that follows orders as the real one does, down to [`Pickup`].

use std::collections::BTreeMap;
use std::time::Duration;

use sliceprof_core::link::{Evidence, Order, Pickup, Readiness, Recording, Stage, Status};
use sliceprof_core::{ClockOffset, Outcome, RefInstant, TargetResult, Window};

pub const STEP: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Profiler {
    Healthy,
    Idle,
    Busy,
    Dead,
    Hung,
}

#[derive(Clone, Debug)]
pub struct Trace {
    pub round: u32,
    /// In true time.
    pub window: Window,
    pub probe: bool,
    result: TargetResult,
}

/// What the agent's process knows, and loses in a crash.
struct Duty {
    order: Order,
    status: Status,
    /// The coordinator's clock minus true time, as measured when preparing.
    offset: i64,
}

pub struct Host {
    pub name: String,
    pub profiler: Profiler,
    pub is_up: bool,
    /// The session that holds the profiler's lock.
    pub session: Option<Trace>,
    pub armed: Vec<Trace>,
    pub spool: BTreeMap<u32, Trace>,
    pub ever_spooled: Vec<u32>,
    duty: Option<Duty>,
}

impl Host {
    pub fn new(name: String, profiler: Profiler) -> Self {
        let (armed, ever_spooled) = (Vec::new(), Vec::new());
        Self {
            name,
            profiler,
            is_up: true,
            session: None,
            armed,
            spool: BTreeMap::new(),
            ever_spooled,
            duty: None,
        }
    }

    pub fn crash(&mut self) {
        (self.is_up, self.duty, self.session) = (false, None, None);
    }

    pub fn report(&self) -> Option<(u32, Status)> {
        self.duty.as_ref().map(|duty| (duty.order.round, duty.status.clone()))
    }

    pub fn obey(&mut self, order: Option<Order>, offset: i64) {
        if let Some(old) =
            self.duty.take_if(|duty| order.as_ref().is_none_or(|order| order.round != duty.order.round))
        {
            self.session = None;
            if order.is_some()
                || old.status.result().is_some_and(|result| result.outcome == Outcome::Captured)
            {
                self.spool.remove(&old.order.round);
            }
        }
        let Some(order) = order else { return };
        if let Some(duty) = &mut self.duty {
            return duty.order = order;
        }
        let status = match Pickup::decide(&order.stage, self.spool.contains_key(&order.round)) {
            Pickup::Prepare => self.prepare(),
            Pickup::Resume => spooled(&self.spool[&order.round]),
            Pickup::ReportLost => failure(Outcome::Lost),
            Pickup::ReportCancelled => failure(Outcome::Cancelled),
        };
        self.duty = Some(Duty { order, status, offset });
    }

    fn prepare(&self) -> Status {
        match self.profiler {
            Profiler::Busy => failure(Outcome::Busy),
            Profiler::Dead => failure(Outcome::Unreachable),
            _ => Status::Ready(Readiness {
                freeze_risk: Default::default(),
                address: "localhost:9012".parse().unwrap(),
                clock: ClockOffset::default(),
                round_trip: Duration::from_millis(60),
            }),
        }
    }

    /// `store` says whether a delivery got through.
    pub fn work(&mut self, now: RefInstant, mut store: impl FnMut(&Trace) -> bool) {
        let Some(duty) = self.duty.as_mut().filter(|duty| duty.status.result().is_none()) else { return };
        let (round, offset) = (duty.order.round, duty.offset);
        let truly = |at: RefInstant| RefInstant(at.0 - offset);
        let Recording { window, export_deadline, delivery_deadline, hold, probe } = match duty.order.stage {
            Stage::Prepare { .. } => return,
            Stage::Record(recording) => recording,
            Stage::Cancel => {
                self.spool.remove(&round);
                return (self.session, duty.status) = (None, failure(Outcome::Cancelled));
            }
        };
        let (start, end) = (truly(window.start), truly(window.end()));
        duty.status = match &duty.status {
            Status::Ready(_) if now >= end => failure(Outcome::Late),
            Status::Ready(_) if now + STEP >= start => {
                let began = start.max(now);
                let start_delay_us = Some((began.0 - start.0) / 1000);
                let result =
                    TargetResult { outcome: Outcome::Captured, start_delay_us, ..TargetResult::default() };
                self.session = Some(Trace {
                    round,
                    window: Window { start: began, duration: end.since(began) },
                    probe,
                    result,
                });
                self.armed.extend(self.session.clone());
                Status::Armed { bytes: 0 }
            }
            Status::Armed { .. } if self.profiler == Profiler::Hung && now < truly(export_deadline) => return,
            Status::Armed { .. } if now >= end => match (self.session.take().unwrap(), self.profiler) {
                (_, Profiler::Hung) => failure(Outcome::TimedOut),
                (_, Profiler::Idle) => failure(Outcome::Empty),
                (mut trace, _) => {
                    trace.window.duration = end.since(trace.window.start);
                    self.ever_spooled.extend((!probe).then_some(round));
                    self.spool.extend((!probe).then(|| (round, trace.clone())));
                    spooled(&trace)
                }
            },
            Status::Spooled { .. } if !hold && now >= truly(delivery_deadline) => {
                failure(Outcome::Undelivered)
            }
            Status::Spooled { evidence, .. } if !hold && store(&self.spool[&round]) => Status::Settled {
                result: Box::new(self.spool[&round].result.clone()),
                evidence: evidence.clone(),
            },
            _ => return,
        };
    }
}

fn failure(outcome: Outcome) -> Status {
    Status::settled(TargetResult::failure(outcome, "as the simulation chose"))
}

fn spooled(trace: &Trace) -> Status {
    let step = STEP.as_nanos() as i64;
    let steps = trace.window.start.0 / step + 1..=trace.window.end().0 / step - 1;
    let step_period = (!steps.is_empty()).then_some(STEP);
    let evidence = Evidence {
        events: 1,
        device_planes: 0,
        whole_steps: Vec::from_iter(step_period.map(|_| steps)),
        step_period,
        ..Evidence::default()
    };
    Status::Spooled { bytes: 1, evidence, problem: None }
}
