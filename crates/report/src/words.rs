//! Numbers and names as people read them.

/// Three significant figures, in the unit that suits.
pub(crate) fn time(ns: f64) -> String {
    let (value, unit) = match ns.abs() {
        ..0.5 => return "0 ms".into(),
        ..999.5e3 => (ns / 1e3, "µs"),
        ..999.5e6 => (ns / 1e6, "ms"),
        _ => (ns / 1e9, "s"),
    };
    let decimals = usize::from(value.abs() < 99.95) + usize::from(value.abs() < 9.995);
    format!("{value:.decimals$} {unit}")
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
    let fits = text.chars().nth(most).is_none();
    let kept = text.chars().take(if fits { most } else { most.saturating_sub(1) });
    kept.map(|c| if c.is_control() { ' ' } else { c }).chain((!fits).then_some('…')).collect()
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
