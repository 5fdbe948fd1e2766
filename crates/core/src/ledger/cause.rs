//! What a second of a job's life went to.
//!
//! The order of the causes matters: a rank measures those before `Restart`, and the ledger works out the rest.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumIter,
    strum::EnumString,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    #[default]
    Training,
    /// The time until the first step, apart from compilation.
    Startup,
    Compilation,
    Input,
    Checkpoint,
    Evaluation,
    /// The devices' other waits for Python.
    Host,
    Stalled,
    /// From the end of one attempt to the beginning of the next.
    Restart,
    /// Steps that an earlier attempt had taken.
    Redone,
}

/// Seconds by cause.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Seconds(BTreeMap<Cause, f64>);

impl Seconds {
    pub fn of(&self, cause: Cause) -> f64 {
        self.0.get(&cause).copied().unwrap_or(0.0)
    }

    /// Every cause, in its order.
    pub fn iter(&self) -> impl Iterator<Item = (Cause, f64)> {
        Cause::iter().map(|cause| (cause, self.of(cause)))
    }

    pub fn total(&self) -> f64 {
        self.0.values().fold(0.0, |total, seconds| total + seconds)
    }

    /// The share that went to training: the goodput.
    pub fn share(&self) -> f64 {
        if self.total() > 0.0 { self.of(Cause::Training) / self.total() } else { 0.0 }
    }

    /// What did not go to training, the largest loss first.
    pub fn losses(&self) -> Vec<(Cause, f64)> {
        let mut losses = Vec::from_iter(self.iter().skip(1).filter(|(_, seconds)| *seconds > 0.0));
        losses.sort_by(|a, b| b.1.total_cmp(&a.1));
        losses
    }

    /// A sum never falls below zero.
    pub fn add(&mut self, cause: Cause, seconds: f64) {
        self.0.insert(cause, (self.of(cause) + seconds).clamp(0.0, MAX_SECONDS));
    }

    pub(super) fn add_all(&mut self, other: &Self) {
        other.0.iter().for_each(|(cause, seconds)| self.add(*cause, *seconds));
    }

    pub(super) fn raise(&mut self, cause: Cause, seconds: f64) {
        self.add(cause, (seconds - self.of(cause)).max(0.0));
    }

    /// Moves so many seconds, or as many as there are.
    pub(super) fn shift(&mut self, from: Cause, to: Cause, seconds: f64) {
        let seconds = seconds.min(self.of(from));
        self.add(from, -seconds);
        self.add(to, seconds);
    }
}

/// Thirty years. With it no report can make a sum overflow.
pub(super) const MAX_SECONDS: f64 = 1e9;

impl FromIterator<(Cause, f64)> for Seconds {
    fn from_iter<I: IntoIterator<Item = (Cause, f64)>>(parts: I) -> Self {
        let mut sum = Self::default();
        parts.into_iter().for_each(|(cause, seconds)| sum.add(cause, seconds));
        sum
    }
}
