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
