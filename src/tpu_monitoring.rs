//! `sliceprof capture --monitoring-level`: capture_tpu_profile's samples of a TPU's use, in place of a trace.

use std::time::Duration;

use futures::future::join_all;
use serde_json::json;
use sliceprof_agent::backend::monitor;
use sliceprof_core::spec::{JobRef, Length, Limits};
use sliceprof_core::{Address, ApiError, Spec};

use crate::exit::Exit;
use crate::flags::spec::truth;
use crate::flags::target::TargetFlags;
use crate::{direct, terminal};

const DEFAULT_SAMPLE: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Monitoring (TensorFlow's Cloud TPU runtime only)")]
pub struct MonitorFlags {
    /// Print samples of the TPU's use, each --duration long (1s), and record no trace: 1 brief, 2 detailed
    #[arg(
        long,
        default_value_t = 0,
        hide_default_value = true,
        allow_negative_numbers = true,
        value_name = "LEVEL"
    )]
    monitoring_level: i32,
    /// How many samples to print
    #[arg(long, default_value_t = 100, value_name = "N")]
    num_queries: u32,
    #[arg(long, hide = true, num_args = 0..=1, default_missing_value = "true", value_parser = truth())]
    display_timestamp: Option<bool>,
}

pub struct Monitor<'a> {
    flags: &'a MonitorFlags,
    addresses: Vec<Address>,
    sample: Duration,
}

impl MonitorFlags {
    pub fn is_wanted(&self) -> bool {
        self.monitoring_level > 0
    }

    pub async fn checked(&self, target: &TargetFlags) -> Result<Monitor<'_>, ApiError> {
        let (level, job) = (self.monitoring_level, JobRef::Named(direct::JOB.into()));
        let spec = Spec { ports: Vec::new(), ..target.spec.spec(job.clone())? };
        // Old scripts pass these whether they trace or monitor.
        let Spec { length, attempts, tracer, .. } = spec.clone();
        let is_plain = spec == Spec { length, attempts, tracer, ..Spec::new(job) };
        let sample = match length {
            _ if level > 2 => Err(format!("--monitoring_level is {level}; give 1 or 2")),
            _ if self.num_queries == 0 => Err("--num_queries is 0; give at least 1".into()),
            _ if !target.is_direct() => Err("monitoring needs --service_addr or --tpu, not --job".into()),
            Length::Duration(_) if is_plain && !target.spec.has_length() => Ok(DEFAULT_SAMPLE),
            Length::Duration(sample) if is_plain => Ok(sample),
            _ => {
                Err("monitoring takes addresses and a duration; leave out the other options of a capture"
                    .into())
            }
        };
        let sample = sample.map_err(ApiError::invalid)?;
        spec.validate(&Limits::default())?;
        target.backends.check_used(Some(spec.backend))?;
        if target.logdir.is_some() {
            terminal::note("monitoring records no trace, so nothing is written to --logdir");
        }
        Ok(Monitor { flags: self, addresses: target.addresses().await?, sample })
    }
}

impl Monitor<'_> {
    /// A server that fails once is named and not asked again.
    pub async fn run(&self, as_json: bool) -> Exit {
        let MonitorFlags { monitoring_level, num_queries, display_timestamp } = *self.flags;
        let ask = async |address| {
            (
                address,
                monitor(address, self.sample, monitoring_level, display_timestamp.unwrap_or(true)).await,
            )
        };
        let mut answering: Vec<_> = self.addresses.iter().collect();
        for sample in 0..num_queries {
            for (address, answer) in join_all(std::mem::take(&mut answering).into_iter().map(ask)).await {
                let Ok(text) = answer.inspect_err(|cause| terminal::error(&cause.message)) else { continue };
                answering.push(address);
                if as_json {
                    terminal::json(&json!({"address": address, "sample": sample, "text": text}));
                } else {
                    terminal::out(&format!("{address}, sample {sample}:"));
                    text.lines().chain([""]).for_each(|line| terminal::out(&terminal::plain(line)));
                }
            }
            if answering.is_empty() {
                return Exit::Failed;
            }
        }
        if answering.len() < self.addresses.len() { Exit::Partial } else { Exit::Success }
    }
}
