//! Numbers and names as people read them.

use sliceprof_core::printable;
pub(crate) use sliceprof_core::time::measured as time;
use sliceprof_core::time::three_figures;
use sliceprof_trace::names::innermost;

/// In powers of 1,024, as memory is sold.
pub(crate) fn bytes(bytes: u64) -> String {
    if bytes < 1000 {
        format!("{bytes} B")
    } else {
        scaled(bytes as f64, 1024.0, &["", "Ki", "Mi", "Gi", "Ti"]) + "B"
    }
}

/// `12.5 GB/s`, `918 TFLOP/s`
pub(crate) fn rate(per_second: f64, unit: &str) -> String {
    format!("{}{unit}/s", scaled(per_second, 1000.0, &["", "k", "M", "G", "T", "P"]))
}

fn scaled(value: f64, step: f64, prefixes: &[&str]) -> String {
    match prefixes {
        [_, larger @ ..] if value >= 999.5 && !larger.is_empty() => scaled(value / step, step, larger),
        _ => format!("{} {}", three_figures(value), prefixes.first().unwrap_or(&"")),
    }
}

/// Where an op comes from, in short: `mlp/wi/dot_general (linears.py:97)`.
pub(crate) fn place(scope: Option<&str>, source: Option<&str>) -> Option<String> {
    match (scope.map(|scope| innermost(scope, 3)), source.map(|source| innermost(source, 1))) {
        (Some(scope), Some(line)) => Some(format!("{scope} ({line})")),
        (scope, line) => scope.or(line).map(String::from),
    }
}

/// The last part of a session's path, for a page's title.
pub(crate) fn session_name(path: &str) -> &str {
    path.trim_end_matches('/').rsplit('/').next().unwrap_or_default()
}

/// `+12.0 ms`
pub(crate) fn signed(ms: f64) -> String {
    format!("{}{}", if ms > 0.0 { "+" } else { "" }, time(ms * 1e6))
}

/// Rounded to the nanosecond, so that JSON shows no digits that were not measured.
pub(crate) fn milliseconds(ns: f64) -> f64 {
    ns.round() / 1e6
}

pub(crate) fn count(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}

/// At most `most` characters, none of which a terminal would act on.
pub(crate) fn clip(text: &str, most: usize) -> String {
    let text = printable(&text[..text.floor_char_boundary(4 * (most + 1))]);
    let fits = text.chars().nth(most).is_none();
    let kept = text.chars().take(if fits { most } else { most.saturating_sub(1) });
    kept.chain((!fits).then_some('…')).collect()
}

/// `worker-0, worker-1, worker-2 and 5 more`
pub(crate) fn some_of(names: &[impl AsRef<str>]) -> String {
    let shown: Vec<_> = names.iter().take(3).map(|name| clip(name.as_ref(), 64)).collect();
    let more = names.len() - shown.len();
    shown.join(", ") + &if more > 0 { format!(" and {more} more") } else { String::new() }
}

/// A key that sorts `worker-2` before `worker-10`.
pub(crate) fn natural_order(name: &str) -> Vec<(usize, Vec<u8>)> {
    let parts = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    parts
        .map(|part| (if part[0].is_ascii_digit() { part.len() } else { usize::MAX }, part.to_vec()))
        .collect()
}

/// Milliseconds that may be unknown, for a table.
pub(crate) fn cell(ms: Option<f64>) -> String {
    ms.map_or("-".into(), |ms| time(ms * 1e6))
}

/// A share between 0 and 1.
pub(crate) fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share.clamp(0.0, 1.0))
}
