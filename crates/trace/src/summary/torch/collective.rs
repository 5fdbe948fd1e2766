//! What PyTorch states of one call of a collective. Traces from before 2024 state nothing.

use super::kinds::{SEND_RECEIVE, collective_kind};
use crate::events::{Event, IdMap, Value};
use crate::names;

const SHOWN_MEMBERS: usize = 8;

pub(in crate::summary) struct Collective {
    pub kind: &'static str,
    /// The same on every member of its group.
    pub group_key: Option<u64>,
    /// Its size, and its first members.
    pub group: Option<(u32, String)>,
    pub number: Option<i64>,
    /// Of its larger side.
    pub bytes: Option<u64>,
}

pub(super) struct StatIds([Option<i64>; 8]);

impl StatIds {
    pub fn new(stats: &IdMap<String>) -> Self {
        let names = [
            "Collective name",
            "Process Group Name",
            "Process Group Ranks",
            "Group size",
            "Seq",
            "In msg nelems",
            "Out msg nelems",
            "dtype",
        ];
        Self(names.map(|name| stats.id_of(name)))
    }

    pub fn read(
        &self,
        name: &str,
        event: &Event,
        stats: &IdMap<String>,
        has_point_to_point: bool,
    ) -> Collective {
        let [stated, group, members, size, number, inputs, outputs, dtype] = event.stats.pick(self.0);
        let [stated, members, dtype] = [stated, members, dtype].map(|value| value?.text(stats));
        let [size, number, inputs, outputs] = [size, number, inputs, outputs].map(|value| value?.integer());
        let kind = match stated.and_then(collective_kind).or_else(|| collective_kind(name)) {
            Some(SEND_RECEIVE) if stated.is_none() && !has_point_to_point => "all-to-all",
            kind => kind.unwrap_or("collective"),
        };
        let group_name = group.map(|name| match name {
            Value::Text(text) => names::hash(text),
            number => number.integer().unwrap_or(0).cast_unsigned(),
        });
        let elements = inputs.max(outputs).and_then(|count| u64::try_from(count).ok());
        Collective {
            kind,
            // Groups that were split from one may share a name.
            group_key: group_name.map(|name| name ^ names::hash(members.unwrap_or("").as_bytes())),
            group: size.and_then(|size| size.try_into().ok()).zip(members.map(show)),
            number,
            bytes: elements.zip(dtype.and_then(width)).map(|(count, width)| count.saturating_mul(width)),
        }
    }
}

/// `[0, 1]` as `{0,1}`.
fn show(members: &str) -> String {
    let mut members = members.trim_matches(['[', ']']).split(',').map(str::trim);
    let shown = members.by_ref().take(SHOWN_MEMBERS).collect::<Vec<_>>().join(",");
    names::shorten(&format!("{{{shown}{}}}", if members.next().is_some() { ",…" } else { "" }))
}

fn width(dtype: &str) -> Option<u64> {
    match dtype {
        "Byte" | "Char" | "Bool" => Some(1),
        "Half" | "BFloat16" | "Short" => Some(2),
        "Float" | "Int" => Some(4),
        "Double" | "Long" | "ComplexFloat" => Some(8),
        _ => dtype.starts_with("Float8").then_some(1),
    }
}
