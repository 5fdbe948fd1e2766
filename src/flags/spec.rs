//! What to record.

use std::time::Duration;

use sliceprof_core::spec::{Backend, HostChoice, JobRef, Length, MinHosts, Setting, Tracer};
use sliceprof_core::time::parse_duration;
use sliceprof_core::{ApiError, Spec};
use strum::VariantNames;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Window")]
pub struct SpecFlags {
    /// How long to record, as in 500ms or 2s [default: 10s]
    #[arg(long, value_parser = parse_duration, allow_hyphen_values = true, value_name = "TIME")]
    pub duration: Option<Duration>,
    /// How long to record, in milliseconds
    #[arg(long, conflicts_with = "duration", allow_negative_numbers = true, value_name = "N")]
    pub duration_ms: Option<i64>,
    /// Record the same N whole steps on every host, in place of a duration
    #[arg(long, allow_negative_numbers = true, value_name = "N")]
    pub steps: Option<u32>,
    /// With --steps: the longest step to look for [default: 60s]
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    max_step_time: Option<Duration>,
    /// Record until `sliceprof stop` or Ctrl-C, and at most for --duration [default: 5m]
    #[arg(long)]
    open_ended: bool,
    /// How many times to record if every trace is empty, or has too few or too many steps [default: 1; 3 with
    /// --steps]
    #[arg(long, visible_alias = "num-tracing-attempts", value_name = "N")]
    pub attempts: Option<u32>,
    /// How long a profiler may take to export its trace [default: 5m plus ten windows]
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    export_timeout: Option<Duration>,

    /// all, first, first-per-slice, sample:N, or ranks such as 0,4-7
    #[arg(long, default_value = "all", value_name = "CHOICE", help_heading = "Hosts")]
    hosts: HostChoice,
    /// Succeed once this many hosts are captured: a count, or a share such as 90% [default: all]
    #[arg(long, value_name = "N|P%", help_heading = "Hosts")]
    min_hosts: Option<MinHosts>,
    /// Wait up to this long for all of the job's hosts to start
    #[arg(long, value_parser = parse_duration, value_name = "TIME", help_heading = "Hosts")]
    wait_for_job: Option<Duration>,
    /// The profiler ports on each pod of a workload, each worker of a TPU, or each host that is listed without one
    #[arg(long, value_delimiter = ',', value_name = "PORT,…", help_heading = "Hosts")]
    pub ports: Vec<u16>,

    #[arg(long, default_value = "xla", value_parser = parse_backend, help = format!("One of {}; xla drives JAX, PyTorch/XLA and TensorFlow, and turns into kineto for PyTorch under `run`", Backend::VARIANTS.join(", ")), value_name = "NAME", help_heading = "Profiler")]
    pub backend: Backend,
    /// 0 off, 1 the job's own annotations, 2 also ops, 3 also cheap ops [default: 2]
    #[arg(long, value_name = "LEVEL", help_heading = "Profiler")]
    host_tracer_level: Option<u32>,
    /// 0 off, 1 on [default: 1]
    #[arg(long, value_name = "LEVEL", help_heading = "Profiler")]
    device_tracer_level: Option<u32>,
    /// 0 off, 1 on, which can slow the job threefold [default: 0]
    #[arg(long, value_name = "LEVEL", help_heading = "Profiler")]
    python_tracer_level: Option<u32>,
    /// Include the compiled programs, which XProf's op and memory views need [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", value_parser = truth(), hide_possible_values = true, help_heading = "Profiler")]
    hlo_protos: Option<bool>,
    /// Store the programs' constants over 1 KiB too, such as the arrays that a jitted function closes over
    #[arg(long, help_heading = "Profiler")]
    keep_constants: bool,
    /// Include input pipeline ops [default: true]
    #[arg(long, alias = "include-dataset-ops", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", value_parser = truth(), hide_possible_values = true, help_heading = "Profiler")]
    pub dataset_ops: Option<bool>,
    /// One of XLA's advanced settings; true, false and whole numbers get their type unless in "quotes"
    #[arg(long, value_parser = Setting::parse_pair, value_name = "KEY=VALUE", help_heading = "Profiler")]
    advanced: Vec<(String, Setting)>,
    /// Keep the host tracer on for JAX 0.5 to 0.8. This freezes the job for good, unless it runs under `sliceprof
    /// run`, has TensorFlow installed or has traced itself
    #[arg(long, help_heading = "Profiler")]
    freeze_immune: bool,
}

pub fn truth() -> clap::builder::BoolishValueParser {
    clap::builder::BoolishValueParser::new()
}

fn parse_backend(text: &str) -> Result<Backend, ApiError> {
    text.trim().parse().map_err(|_| ApiError::invalid(format!("use one of {}", Backend::VARIANTS.join(", "))))
}

impl SpecFlags {
    pub fn has_length(&self) -> bool {
        self.duration.is_some() || self.duration_ms.is_some() || self.steps.is_some() || self.open_ended
    }

    pub fn spec(&self, job: JobRef) -> Result<Spec, ApiError> {
        let from_millis = |millis: i64| {
            let negative = |_| {
                ApiError::invalid(format!(
                    "--duration_ms is {millis}; give a positive number of milliseconds"
                ))
            };
            millis.try_into().map(Duration::from_millis).map_err(negative)
        };
        let duration = self.duration.or(self.duration_ms.map(from_millis).transpose()?);
        Ok(Spec {
            job,
            length: Length::from_fields(duration, self.steps, self.max_step_time, self.open_ended)?,
            logdir: None,
            min_hosts: self.min_hosts,
            hosts: self.hosts.clone(),
            backend: self.backend,
            tracer: Tracer {
                host_level: self.host_tracer_level,
                device_level: self.device_tracer_level,
                python_level: self.python_tracer_level,
                hlo_protos: self.hlo_protos,
                dataset_ops: self.dataset_ops,
                advanced: self.advanced.iter().cloned().collect(),
                freeze_immune: self.freeze_immune,
                keep_constants: self.keep_constants,
            },
            ports: self.ports.clone(),
            wait_for_job: self.wait_for_job,
            attempts: self.attempts,
            export_timeout: self.export_timeout,
        })
    }
}
