//! A capture's result: a table of hosts, what went wrong, the skew, and how to look at it.

use std::collections::BTreeMap;
use std::time::Duration;

use console::{StyledObject, style};
use indicatif::HumanBytes;
use serde::Serialize;
use sliceprof_core::artifact::Format;
use sliceprof_core::capture::View;
use sliceprof_core::spec::Backend;
use sliceprof_core::time::human;
use sliceprof_core::{Manifest, Outcome, Reason, State, TargetResult};

use super::{json, out, plain, quoted, table};

/// Beyond this many hosts the table gives way to counts.
const MAX_TABLE: usize = 32;
const LISTED_PER_KIND: usize = 5;

#[derive(Clone, Copy)]
pub struct Audience<'a> {
    pub json: bool,
    /// The flags that reach the coordinator, if the session's path is on that machine and not on this one.
    pub remote: Option<&'a str>,
}

pub fn print_capture(view: &View, audience: Audience) {
    print_manifest(&view.manifest, view.path.as_deref(), audience);
}

pub fn print_manifest(manifest: &Manifest, path: Option<&str>, audience: Audience) {
    if audience.json {
        #[derive(Serialize)]
        struct WithPath<'a> {
            #[serde(flatten)]
            manifest: &'a Manifest,
            path: Option<&'a str>,
        }
        return json(&WithPath { manifest, path });
    }
    match manifest.targets.len() {
        0 => {}
        // A snapshot has no start to align.
        1..=MAX_TABLE if !manifest.backend.abilities().window => {
            table(&["HOST", ">RANK", "OUTCOME", ">SIZE"], &Vec::from_iter(manifest.targets.iter().map(row)))
        }
        1..=MAX_TABLE => table(
            &["HOST", ">RANK", "OUTCOME", ">SIZE", ">START", ">CLOCK"],
            &Vec::from_iter(manifest.targets.iter().map(row)),
        ),
        _ => print_counts(manifest),
    }
    print_problems(manifest);
    out("");
    out(&headline(manifest));
    if let Some(finding) = &manifest.finding {
        out(&style(plain(finding)).bold().to_string());
    }
    if let Some(path) = path {
        out("");
        print_directions(manifest, path, audience.remote);
    }
}

fn row(target: &TargetResult) -> Vec<String> {
    let clock = target.clock_offset_us.zip(target.clock_uncertainty_us);
    vec![
        plain(&target.name),
        target.rank.to_string(),
        outcome(target.outcome).to_string(),
        target.artifacts.bytes().map(|bytes| HumanBytes(bytes).to_string()).unwrap_or_default(),
        target.start_delay_us.map(signed).unwrap_or_default(),
        clock
            .map(|(offset, uncertainty)| format!("{} ± {}", signed(offset), micros(uncertainty)))
            .unwrap_or_default(),
    ]
}

fn print_counts(manifest: &Manifest) {
    let mut counts = BTreeMap::<_, usize>::new();
    manifest.targets.iter().for_each(|target| *counts.entry(target.outcome).or_default() += 1);
    let rows = counts.into_iter().map(|(kind, count)| vec![count.to_string(), outcome(kind).to_string()]);
    table(&[">HOSTS", "OUTCOME"], &Vec::from_iter(rows));
}

/// Causes and warnings. Hosts with the same one share a line, and a long list of one kind is cut.
fn print_problems(manifest: &Manifest) {
    let mut kinds = BTreeMap::<Option<Outcome>, Vec<(&str, Vec<&str>)>>::new();
    let mut indexes = BTreeMap::new();
    for target in &manifest.targets {
        let cause = target.message.iter().filter(|cause| Some(*cause) != manifest.message.as_ref());
        for (kind, text) in cause
            .map(|text| (Some(target.outcome), text))
            .chain(target.warnings.iter().map(|text| (None, text)))
        {
            let lines = kinds.entry(kind).or_default();
            let index = *indexes.entry((kind, text)).or_insert_with(|| {
                lines.push((text, Vec::new()));
                lines.len() - 1
            });
            lines[index].1.push(&target.name);
        }
    }
    if !kinds.is_empty() || !manifest.warnings.is_empty() {
        out("");
    }
    let warning = || style("warning".to_owned()).yellow();
    let most = if manifest.targets.len() > MAX_TABLE { LISTED_PER_KIND } else { usize::MAX };
    for (kind, lines) in kinds.iter().rev() {
        let label = kind.map_or_else(warning, outcome);
        for (text, hosts) in lines.iter().take(most) {
            out(&format!("{label} {}: {}", some_of(hosts), plain(text)));
        }
        let others: Vec<_> = lines.iter().skip(most).flat_map(|(_, hosts)| hosts.clone()).collect();
        if !others.is_empty() {
            out(&format!("{label} {}: --json has the details", some_of(&others)));
        }
    }
    manifest.warnings.iter().for_each(|text| out(&format!("{} {}", warning(), plain(text))));
}

fn some_of(hosts: &[&str]) -> String {
    let (named, rest) = hosts.split_at(hosts.len().min(LISTED_PER_KIND));
    let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
    plain(&named.join(", ")) + &more
}

fn headline(manifest: &Manifest) -> String {
    let state = style(manifest.state).bold();
    let state = match manifest.state {
        State::Succeeded => state.green(),
        State::Running | State::Partial => state.yellow(),
        State::Failed | State::Cancelled => state.red(),
    };
    let (captured, expected) = (manifest.captured().count(), manifest.targets.len());
    let ready = manifest.targets.iter().filter(|target| target.outcome == Outcome::Ready).count();
    let is_a_count = matches!(manifest.reason, None | Some(Reason::Partial | Reason::NothingCaptured))
        && manifest.state != State::Running;
    let mut parts = vec![match &manifest.message {
        Some(message) if !is_a_count => plain(message),
        _ if ready > 0 => format!("{ready} of {expected} hosts ready"),
        _ => format!("{captured} of {expected} hosts captured"),
    }];
    if let Some(window) = manifest.window.as_ref().filter(|_| captured > 0) {
        let bytes =
            manifest.captured().filter_map(|target| target.artifacts.bytes()).fold(0, u64::saturating_add);
        let length = human(Duration::from_millis(window.duration_ms));
        parts.push(match manifest.backend.abilities().window {
            true => format!("{length} window, {}", HumanBytes(bytes)),
            false => HumanBytes(bytes).to_string(),
        });
    }
    if let Some((skew, uncertainty)) =
        manifest.start_skew_us.zip(manifest.start_skew_uncertainty_us).filter(|_| captured > 1)
    {
        parts.push(format!("start skew {} ± {}", micros(skew), micros(uncertainty)));
    }
    if let [first, .., last] = manifest.common_steps[..] {
        parts.push(format!("steps {first} to {last}"));
    }
    format!("{state}: {}", parts.join(", "))
}

fn print_directions(manifest: &Manifest, path: &str, remote: Option<&str>) {
    let line = |label: &str, text: &str| out(&format!("{} {text}", style(format!("{label:<8}")).dim()));
    let logdir = quoted(path.rsplit_once("/plugins/profile/").map_or(path, |(logdir, _)| logdir));
    line("session", &plain(path));
    let artifacts = manifest.targets.iter().flat_map(|target| target.artifacts.iter());
    let is_nsys = artifacts.map(|artifact| artifact.format).any(|format| format == Format::NsysReport);
    let fetch = match remote {
        // XProf reads Cloud Storage itself.
        _ if path.starts_with("gs://") && !is_nsys && manifest.backend != Backend::Kineto => None,
        // The job's own coordinator, whose logdir may well be on this host.
        Some("") if std::path::Path::new(path).exists() => None,
        Some(flags) => Some(format!("{} {flags}", quoted(&manifest.id)).trim_end().into()),
        None => path.contains("://").then(|| quoted(path)),
    };
    if let Some(what) = &fetch {
        line("fetch", &format!("sliceprof fetch {what} --logdir logs"));
    }
    let logdir = if fetch.is_some() { "logs" } else { &logdir };
    if matches!(manifest.backend, Backend::Stacks | Backend::Kineto) {
        let copy = format!("logs/plugins/profile/{}", manifest.session);
        return line(
            "view",
            &format!("sliceprof report {}", quoted(if fetch.is_some() { &copy } else { path })),
        );
    }
    if is_nsys {
        let session = quoted(&manifest.session);
        return line("view", &format!("nsys-ui {logdir}/plugins/profile/{session}/HOST.nsys-rep"));
    }
    line("view", &format!("xprof --logdir {logdir}    # or: tensorboard --logdir {logdir}"));
}

fn outcome(outcome: Outcome) -> StyledObject<String> {
    let text = style(outcome.to_string());
    match outcome {
        _ if outcome.is_good() => text.green(),
        _ if outcome.is_failure() => text.red(),
        _ => text.dim(),
    }
}

fn micros(value: i64) -> String {
    human(Duration::from_micros(value.unsigned_abs()))
}

fn signed(value: i64) -> String {
    format!("{}{}", ["-", "", "+"][(value.signum() + 1) as usize], micros(value))
}
