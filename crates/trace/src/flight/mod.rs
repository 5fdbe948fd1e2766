//! Reads what PyTorch's Flight Recorder dumps: one rank's last collectives, as a pickle or as JSON.

mod error;
mod pickle;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::Read;

use serde::Deserialize;

pub use self::error::Error;
use crate::names::shorten;

const MAX_BYTES: u64 = 128 << 20;
/// The first byte of a pickle of protocol 2 or later.
const PICKLE: u8 = 0x80;

#[derive(Debug, Default)]
pub struct Dump {
    /// By name, those that have entries, and the default one.
    pub groups: BTreeMap<String, Group>,
    /// In the order in which they were enqueued.
    pub entries: Vec<Entry>,
    /// The last number enqueued and the last completed, in each group that has no entry, and so no name.
    pub other_counters: Vec<(i64, i64)>,
}

#[derive(Debug, Default)]
pub struct Group {
    pub description: String,
    /// Empty where the dump does not say.
    pub ranks: Vec<u32>,
}

#[derive(Debug, Clone)]
pub struct Entry {
    pub group: String,
    /// Its number among the group's collectives, which is the same on every member.
    pub number: i64,
    /// As in `all_reduce` and `send 0->3`.
    pub operation: String,
    pub is_point_to_point: bool,
    pub input_sizes: Vec<Vec<i64>>,
    pub state: State,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// Enqueued. Only with `TORCH_NCCL_ENABLE_TIMING` is a start seen.
    Scheduled,
    Started,
    /// Given up or finished: before PyTorch 2.16, Gloo does not say which.
    Retired,
    Completed,
}

/// Whether a file that begins so is a dump.
pub fn is_dump(beginning: &[u8]) -> bool {
    let text = String::from_utf8_lossy(beginning);
    (beginning.first() == Some(&PICKLE) || text.trim_start().starts_with('{'))
        && ["pg_config", "pg_status", "collective_seq_id", "profiling_name"]
            .iter()
            .any(|key| text.contains(key))
}

#[derive(Deserialize)]
struct Written {
    pg_config: Option<BTreeMap<String, WrittenGroup>>,
    #[serde(default)]
    pg_status: BTreeMap<String, Counters>,
    entries: Option<Vec<WrittenEntry>>,
}

#[derive(Deserialize)]
struct WrittenGroup {
    #[serde(default)]
    desc: String,
    ranks: Ranks,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Ranks {
    Text(String),
    List(Vec<u32>),
}

#[derive(Deserialize)]
struct Counters {
    last_enqueued_collective: Number,
    last_completed_collective: Number,
}

/// JSON has some as strings.
#[derive(Deserialize)]
#[serde(untagged)]
enum Number {
    Whole(i64),
    Text(String),
}

#[derive(Deserialize)]
struct WrittenEntry {
    pg_id: Option<Number>,
    /// Its name and its description.
    #[serde(default)]
    process_group: Vec<String>,
    #[serde(alias = "seq_id")]
    collective_seq_id: Number,
    #[serde(default)]
    p2p_seq_id: i64,
    profiling_name: String,
    #[serde(default)]
    is_p2p: bool,
    #[serde(default)]
    input_sizes: Vec<Vec<i64>>,
    #[serde(default)]
    state: String,
    #[serde(default)]
    retired: bool,
}

impl Number {
    fn get(&self) -> i64 {
        match self {
            Self::Whole(number) => *number,
            Self::Text(text) => text.parse().unwrap_or(-1),
        }
    }
}

impl WrittenEntry {
    fn local_id(&self) -> i64 {
        self.pg_id.as_ref().map_or(0, Number::get)
    }

    /// As `pg_status` counts it.
    fn counter(&self) -> (bool, i64) {
        (self.is_p2p, if self.is_p2p { self.p2p_seq_id } else { self.collective_seq_id.get() })
    }
}

/// NCCL never updates the entries within a batch. They are done if the `coalesced` entry after them is. A dump of
/// unfinished entries lacks that one, and then the group's counter tells.
fn complete_batches(entries: &mut [WrittenEntry], counters: &BTreeMap<String, Counters>) {
    // By group: whether a later batch is done, and the last counter that is known to be.
    let mut groups = BTreeMap::<i64, (bool, Option<(bool, i64)>)>::new();
    for entry in entries.iter_mut().rev().filter(|entry| entry.profiling_name.starts_with("nccl")) {
        let (is_p2p, number) = entry.counter();
        let (is_batch_done, completed) = groups.entry(entry.local_id()).or_insert_with_key(|id| {
            // Sends and collectives are numbered apart, and a counter holds whichever came last.
            let own =
                counters.get(&id.to_string()).filter(|own| own.last_enqueued_collective.get() == number);
            let completed = own.map(|own| own.last_completed_collective.get()).filter(|last| *last <= number);
            (false, completed.map(|last| (is_p2p, last)))
        });
        *is_batch_done |= entry.profiling_name.ends_with(":coalesced") && entry.state == "completed";
        if *is_batch_done || is_p2p && completed.is_some_and(|(of_p2p, last)| of_p2p && number <= last) {
            entry.state = "completed".into();
        }
    }
}

impl Ranks {
    fn into_list(self) -> Vec<u32> {
        match self {
            Self::Text(text) => serde_json::from_str(&text).unwrap_or_default(),
            Self::List(ranks) => ranks,
        }
    }
}

impl Dump {
    /// The name of the group of all ranks.
    pub const DEFAULT_GROUP: &str = "0";

    pub fn read(file: impl Read) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        if file.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
            return Err(Error::TooLarge("128 MiB"));
        }
        let corrupt = |cause: &dyn ToString| Error::Corrupt(shorten(&cause.to_string()));
        let written: Written = match bytes.trim_ascii_start().first() {
            None => return Err(corrupt(&"it is empty")),
            Some(b'{') => {
                serde_json::from_str(&String::from_utf8_lossy(&bytes)).map_err(|cause| corrupt(&cause))?
            }
            Some(_) => {
                let options = serde_pickle::DeOptions::new().decode_strings();
                serde_pickle::from_slice(&pickle::flatten(&bytes)?, options)
                    .map_err(|cause| corrupt(&cause))?
            }
        };
        if written.entries.is_none() && written.pg_config.is_none() {
            return Err(corrupt(&"it has neither entries nor groups"));
        }
        Ok(Self::of(written))
    }

    fn of(Written { pg_config, mut pg_status, entries }: Written) -> Self {
        let (mut dump, mut known) = (Self::default(), pg_config.unwrap_or_default());
        let mut add_group = |name: &str, description: Option<&String>| {
            dump.groups.entry(shorten(name)).or_insert_with(|| match known.remove(name) {
                Some(group) => Group { description: shorten(&group.desc), ranks: group.ranks.into_list() },
                None => Group {
                    description: description.map_or(String::new(), |it| shorten(it)),
                    ranks: Vec::new(),
                },
            });
        };
        add_group(Self::DEFAULT_GROUP, None);
        let mut entries = entries.unwrap_or_default();
        complete_batches(&mut entries, &pg_status);
        for entry in entries {
            let id = entry.local_id().to_string();
            let group = entry.process_group.first().filter(|name| !name.is_empty()).unwrap_or(&id);
            add_group(group, entry.process_group.get(1));
            pg_status.remove(&id);
            let operation = entry.profiling_name.split_once(':').map_or(&*entry.profiling_name, |(_, it)| it);
            dump.entries.push(Entry {
                group: shorten(group),
                number: entry.collective_seq_id.get(),
                is_point_to_point: entry.is_p2p
                    || operation.starts_with("send")
                    || operation.starts_with("recv"),
                operation: shorten(operation),
                input_sizes: entry.input_sizes,
                state: match &*entry.state {
                    "completed" => State::Completed,
                    _ if entry.retired => State::Retired,
                    "started" => State::Started,
                    _ => State::Scheduled,
                },
            });
        }
        let counters =
            |of: &Counters| (of.last_enqueued_collective.get(), of.last_completed_collective.get());
        Self { other_counters: pg_status.values().map(counters).collect(), ..dump }
    }
}
