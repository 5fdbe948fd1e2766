//! One event of a trace in Chrome's JSON. Writers differ in the types of its fields, so those stay text until used.

use std::borrow::Cow;

use super::tokens::{Failure, Members, text};
use crate::events::{EncodedStats, Store, Value};
use crate::{Error, names};

#[derive(Default)]
pub(super) struct Event<'a> {
    pub ph: Cow<'a, str>,
    pub cat: Cow<'a, str>,
    pub name: Cow<'a, str>,
    pid: &'a str,
    tid: &'a str,
    ts: &'a str,
    dur: Option<&'a str>,
    args: &'a str,
}

impl<'a> Event<'a> {
    /// The event that `json` begins with, and its length.
    pub fn parse(json: &'a str) -> Result<(Self, usize), Failure> {
        let (mut event, mut members) = (Self::default(), Members::of(json)?);
        while let Some((name, value)) = members.read()? {
            match name.as_bytes() {
                b"ph" => event.ph = text(value),
                b"cat" => event.cat = text(value),
                b"name" => event.name = text(value),
                b"pid" => event.pid = value,
                b"tid" => event.tid = value,
                b"ts" => event.ts = value,
                b"dur" => event.dur = Some(value),
                b"args" => event.args = value,
                _ => {}
            }
        }
        Ok((event, members.length()))
    }

    pub fn pid(&self) -> i64 {
        id(self.pid)
    }

    pub fn tid(&self) -> i64 {
        id(self.tid)
    }

    /// Its start in nanoseconds, and its length in picoseconds.
    pub fn times(&self) -> Option<[i64; 2]> {
        Some([scaled(self.ts, 3)?, self.dur.map_or(Some(0), |dur| scaled(dur, 6))?])
    }

    /// Each name with its undecoded value.
    pub fn args(&self) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
        Members::of(self.args).into_iter().flatten()
    }

    pub fn arg(&self, name: &str) -> Option<Cow<'a, str>> {
        Members::of(self.args).ok()?.find(|(known, _)| *known == name).map(|(_, value)| text(value))
    }
}

/// Traces of 2021 have `"1234"` and `"stream 7"`, where later ones have numbers.
fn id(value: &str) -> i64 {
    value.parse().unwrap_or_else(|_| {
        let text = value.trim_matches('"');
        let number = text.strip_prefix("stream ").unwrap_or(text).parse();
        number.unwrap_or_else(|_| names::hash(text.as_bytes()).cast_signed())
    })
}

/// A decimal number times ten to the `power`. A float would lose the nanoseconds of a Unix time.
fn scaled(number: &str, power: u32) -> Option<i64> {
    let exact = || {
        let (mut value, mut decimals) = (0_i64, None);
        for byte in number.bytes() {
            match (byte, decimals) {
                (b'.', None) => decimals = Some(0),
                (b'0'..=b'9', Some(seen)) if seen == power => {}
                (b'0'..=b'9', _) => {
                    value = value.checked_mul(10)?.checked_add((byte - b'0').into())?;
                    decimals = decimals.map(|seen| seen + 1);
                }
                _ => return None,
            }
        }
        value.checked_mul(10_i64.pow(power - decimals.unwrap_or(0))).filter(|_| !number.is_empty())
    };
    exact().or_else(|| {
        let value = number.trim_matches('"').parse::<f64>().ok()? * 10_f64.powi(power.cast_signed());
        (value.abs() < i64::MAX as f64).then(|| value.round() as i64)
    })
}

/// XLA writes its numbers as strings.
pub(super) fn add_stat(
    store: &mut Store,
    plane: usize,
    (name, raw): (&str, &str),
    stats: &mut EncodedStats,
) -> Result<(), Error> {
    let text = text(raw);
    let whole = text.parse().map(Value::Signed).or_else(|_| text.parse().map(Value::Unsigned));
    let value = whole.ok().or_else(|| raw.parse().ok().map(Value::Double));
    stats.push(store.stat(plane, name)?, value.unwrap_or(Value::Text(text.as_bytes())));
    Ok(())
}
