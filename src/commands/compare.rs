//! `sliceprof compare`.

use std::fs::File;
use std::path::Path;

use anyhow::Context;
use clap::builder::BoolishValueParser;
use sliceprof_logdir::{Session, holds_trace, is_trace_file};
use sliceprof_report::{Report, SessionSummary};

use crate::exit::Exit;
use crate::terminal;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The baseline: a session, a logdir (its newest session), or a file saved from `report --json`
    base: String,
    /// The session to check, in any of the same forms
    new: String,
    /// Exit 4 when steps are slower by more than this, and by more than their noise
    #[arg(long, value_name = "P%", default_value = "5%", value_parser = percentage)]
    max_regression: f64,
    /// The loop to compare, by the name of its step marker or its program [default: the one that takes most time]
    #[arg(long, value_name = "NAME")]
    step_name: Option<String>,
    /// Exit 1 when the steps are too noisy to rule out a regression; --strict=false lets such a run pass
    #[arg(long, value_name = "BOOL", action = clap::ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_value_t = true, default_missing_value = "true", value_parser = BoolishValueParser::new())]
    strict: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Print Markdown, for a pull request or a job summary
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
}

pub async fn run(args: Args) -> anyhow::Result<Exit> {
    let step_name = args.step_name.as_deref();
    let (base, new) = (load(&args.base, step_name).await?, load(&args.new, step_name).await?);
    let comparison = sliceprof_report::compare(&base, &new, args.max_regression)?;
    match args {
        Args { json: true, .. } => terminal::json(&comparison),
        Args { markdown: true, .. } => terminal::out(comparison.markdown().trim_end()),
        _ => terminal::out(comparison.to_string().trim_end()),
    }
    if args.strict && !comparison.conclusive {
        let limit = args.max_regression;
        anyhow::bail!(
            "the noise could hide a regression of {limit}%; capture more steps on both sides, or give \
             --strict=false to let such a run pass"
        );
    }
    Ok(match comparison.is_regression() {
        true => Exit::Regression,
        false if comparison.unreadable.is_empty() => Exit::Success,
        false => Exit::Partial,
    })
}

pub(super) async fn load(source: &str, step_name: Option<&str>) -> anyhow::Result<Report> {
    let path = Path::new(source);

    if path.exists() && !path.is_dir() && !is_trace_file(source) && !holds_trace(path) {
        let file = File::open(path).with_context(|| format!("cannot read {source}"))?;
        let advice = || format!("{source} is not a report of steps; save one with `sliceprof report --json`");
        return Report::read(file).with_context(advice);
    }
    Ok(SessionSummary::read(Session::find_traces(&[source]).await?, step_name).await?.report())
}

/// The sign is required, since a bare 0.05 could mean either 5% or a twentieth of one.
fn percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().strip_suffix('%').and_then(|number| number.parse::<f64>().ok());
    number.filter(|number| number.is_finite() && *number >= 0.0).ok_or("give a percentage, such as 5%")
}
