//! Why a session gives no report, export or comparison.

use std::io;

use sliceprof_trace::summary::Device;

use crate::report::Unreadable;
use crate::words::{cell, clip, count};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no trace in {session} can be read. {}", first_few(.files))]
    NothingReadable { session: String, files: Vec<Unreadable> },
    #[error("{session} has no trace of a host named {host:?}; `sliceprof report` lists its hosts")]
    NoSuchHost { session: String, host: String },
    #[error("--step-name: no loop named {name:?} has a whole step in {session}. {others}")]
    NoSuchLoop { session: String, name: String, others: String },
    #[error("--peers names rank {rank}, which {session} does not have; its ranks go from {first} to {last}")]
    NoSuchRank { session: String, rank: u32, first: u32, last: u32 },
    #[error("--baseline: {0}")]
    Baseline(Mismatch),
    #[error("the two cannot be compared: {0}")]
    Incomparable(Mismatch),
    #[error(transparent)]
    Write(io::Error),
}

/// Why one report cannot be held against another.
#[derive(Debug, thiserror::Error)]
pub enum Mismatch {
    #[error("in {session}, the job stopped. {}", clip(.finding, 300))]
    Stalled { session: String, finding: String },
    #[error(
        "{session} holds {}, and it takes {needed}; capture for longer, while the job is stepping",
        count(*.steps, "whole step")
    )]
    TooFewSteps { session: String, steps: usize, needed: usize },
    #[error(
        "the report of {} was saved by an older sliceprof, whose step was a dispatch or a part of a step (median {}, \
         mean {}); record a new baseline, or save the report of that session again",
        clip(.session, 120), cell(*.median_ms), cell(*.mean_ms)
    )]
    DispatchSteps { session: String, median_ms: Option<f64>, mean_ms: Option<f64> },
    #[error("{session} has no steps of {}; give a run with every host", clip(.host, 64))]
    MissingHost { session: String, host: String },
    #[error("the base ran on {base} and the new one on {new}; record a new baseline")]
    Device { base: Device, new: Device },
    #[error("the base has {} and the new one {new}; record a new baseline", count(*.base, "host"))]
    HostCount { base: usize, new: usize },
    #[error(
        "one was saved by an older sliceprof, whose step meant something else: a step of the base runs {0:.2} times \
         the ops; record a new baseline"
    )]
    OpsPerStep(f64),
    #[error("their steps were found in different ways; record a new baseline")]
    StepSource,
    #[error("the base steps by {base} and the new one by {new} (--step-name chooses); record a new baseline")]
    Loop { base: String, new: String },
    #[error(
        "a step is {} in the base and {new} in the new one; record a new baseline",
        count(*.base as usize, "program run")
    )]
    RunsPerStep { base: u32, new: u32 },
}

fn first_few(files: &[Unreadable]) -> String {
    files.iter().take(5).map(ToString::to_string).collect::<Vec<_>>().join(". ")
}
