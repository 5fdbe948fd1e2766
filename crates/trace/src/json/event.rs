//! One event of a trace in Chrome's JSON. Writers differ in the types of its fields, so those stay text until used.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::events::{EncodedStats, Store, Value};
use crate::{Error, names};

#[derive(Deserialize)]
pub(super) struct Event<'a> {
    #[serde(borrow, default)]
    pub ph: Cow<'a, str>,
    #[serde(borrow, default)]
    pub cat: Cow<'a, str>,
    #[serde(borrow, default)]
    pub name: Cow<'a, str>,
    #[serde(borrow)]
    pid: Option<&'a RawValue>,
    #[serde(borrow)]
    tid: Option<&'a RawValue>,
    #[serde(borrow)]
    ts: Option<&'a RawValue>,
    #[serde(borrow)]
    dur: Option<&'a RawValue>,
    #[serde(borrow)]
    args: Option<&'a RawValue>,
}

pub(super) type ArgMap<'a> = BTreeMap<&'a str, &'a RawValue>;

impl<'a> Event<'a> {
    pub fn pid(&self) -> i64 {
        self.pid.map_or(0, id)
    }

    pub fn tid(&self) -> i64 {
        self.tid.map_or(0, id)
    }

    /// Its start in nanoseconds, and its length in picoseconds.
    pub fn times(&self) -> Option<[i64; 2]> {
        Some([scaled(self.ts?.get(), 3)?, self.dur.map_or(Some(0), |dur| scaled(dur.get(), 6))?])
    }

    pub fn args<T: Deserialize<'a> + Default>(&self) -> T {
        self.args.and_then(|args| serde_json::from_str(args.get()).ok()).unwrap_or_default()
    }

    /// The name that a metadata event gives to a process or a thread.
    pub fn given_name(&self) -> Option<Cow<'a, str>> {
        Some(text(self.args::<ArgMap>().get("name")?))
    }
}

/// Traces of 2021 have `"1234"` and `"stream 7"`, where later ones have numbers.
fn id(raw: &RawValue) -> i64 {
    let text = raw.get().trim_matches('"');
    let number = text.strip_prefix("stream ").unwrap_or(text).parse();
    number.unwrap_or_else(|_| names::hash(text.as_bytes()).cast_signed())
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
        value.checked_mul(10_i64.pow(power - decimals.unwrap_or(0)))
    };
    exact().or_else(|| {
        let value = number.trim_matches('"').parse::<f64>().ok()? * 10_f64.powi(power.cast_signed());
        (value.abs() < i64::MAX as f64).then(|| value.round() as i64)
    })
}

/// A string's content, and any other value as it is written.
pub(super) fn text(raw: &RawValue) -> Cow<'_, str> {
    let borrowed = serde_json::from_str(raw.get()).map(Cow::Borrowed);
    borrowed.or_else(|_| serde_json::from_str(raw.get()).map(Cow::Owned)).unwrap_or(raw.get().into())
}

/// XLA writes its numbers as strings.
pub(super) fn add_stat(
    store: &mut Store,
    plane: usize,
    (name, raw): (&str, &RawValue),
    stats: &mut EncodedStats,
) -> Result<(), Error> {
    let text = text(raw);
    let whole = text.parse().map(Value::Signed).or_else(|_| text.parse().map(Value::Unsigned));
    let value = whole.ok().or_else(|| raw.get().parse().ok().map(Value::Double));
    stats.push(store.stat(plane, name)?, value.unwrap_or(Value::Text(text.as_bytes())));
    Ok(())
}
