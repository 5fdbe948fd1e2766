//! `status --json`, as docs/api.md describes it.

use std::time::Duration;

use serde_json::{Map, Value, json};

use super::{Incident, JobStatus, Seconds};
use crate::RefInstant;
use crate::spec::JobRef;

impl JobStatus {
    pub fn to_json(&self, job: &JobRef) -> Value {
        let ranks = self.ranks.iter().map(|rank| {
            json!({
                "rank": rank.rank,
                "host": rank.host,
                "step": rank.step,
                "step_time_ms": rank.step_time.map(ms),
                "idle_ms": rank.idle.as_millis(),
                "gone": rank.is_gone,
                "host_share": rounded(rank.host_share),
            })
        });
        let history = self
            .history
            .iter()
            .map(|at| json!({"time": time(at.time), "step": at.step, "step_time_ms": ms(at.step_time)}));
        let attempts = self.attempts.iter().map(|attempt| {
            json!({
                "number": attempt.number,
                "began": time(attempt.began),
                "ended": attempt.ended.map(time),
                "phase": attempt.phase,
                "last_step": attempt.last_step,
                "goodput": goodput(&attempt.seconds),
            })
        });
        json!({
            "job": job,
            "state": self.state,
            "phase": self.phase,
            "ranks": Value::from_iter(ranks),
            "history": Value::from_iter(history),
            "incidents": Value::from_iter(self.incidents.iter().map(Incident::to_json)),
            "attempts": Value::from_iter(attempts),
            "goodput": goodput(&self.goodput),
            "findings": self.findings,
        })
    }
}

impl Incident {
    pub fn to_json(&self) -> Value {
        json!({
            "time": time(self.time),
            "kind": self.kind,
            "ranks": self.ranks,
            "hosts": self.hosts,
            "duration_ms": self.duration.as_millis(),
            "ongoing": self.is_ongoing,
            "cause": self.cause,
            "capture_id": self.capture_id,
        })
    }
}

fn goodput(seconds: &Seconds) -> Value {
    let parts =
        Map::from_iter(seconds.iter().map(|(cause, seconds)| (cause.to_string(), rounded(seconds).into())));
    json!({"share": rounded(seconds.share()), "seconds": parts})
}

fn rounded(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}

fn ms(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e3
}

fn time(time: RefInstant) -> String {
    format!("{:.0}", time.timestamp())
}
