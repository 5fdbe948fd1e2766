//! What an event's metadata says about it, worked out once for all events that share it.

use std::cell::{Cell, RefCell};

use super::handoffs::Tally;
use super::{Device, OpFacts};
use crate::events::{EventMetadata, IdMap, Value};
use crate::names::{self, shorten};

#[derive(Default)]
pub(super) struct EventType {
    pub name: String,
    pub program: u64,
    pub category: String,
    pub collective: bool,
    pub callback: bool,
    pub barrier: bool,
    pub noise: bool,
    pub program_run: bool,
    pub from_hook: bool,
    pub allocator: bool,
    pub ends_op: bool,
    /// What a TPU states of the op. The first event takes it.
    pub stated: Cell<Option<Box<OpFacts>>>,
    pub tally: Cell<Tally>,
    /// Cleared once an event of this kind has had stats and named no op in them.
    pub may_be_op: Cell<bool>,
    pub plain: Cell<Option<usize>>,
    /// The op that the last event of this kind ran, and whether it is a collective.
    pub last_op: Cell<Option<(usize, bool)>>,
    /// The stats that named it.
    pub last_stats: RefCell<Vec<u8>>,
}

impl EventType {
    pub fn named(name: String) -> Self {
        Self {
            collective: names::is_collective_event(&name),
            allocator: matches!(name.as_str(), "MemoryAllocation" | "MemoryDeallocation"),
            ends_op: names::ended_op(&name).is_some(),
            noise: names::is_noise(&name),
            program_run: names::is_program_run(&name),
            may_be_op: Cell::new(true),
            name,
            ..Self::default()
        }
    }

    pub fn elsewhere(metadata: &EventMetadata, device: Option<Device>) -> Self {
        if let Some(name) = names::from_hook(&metadata.name) {
            return Self { name: shorten(name), from_hook: true, ..Self::default() };
        }
        let mut event_type = Self::named(shorten(&metadata.name));
        event_type.collective |= device.is_some() && names::is_collective_kernel(&event_type.name);
        event_type.barrier = device.is_none() && names::is_barrier(&event_type.name);
        event_type
    }

    pub fn on_tpu(
        metadata: &EventMetadata,
        shared: [Option<i64>; 2],
        stats: &IdMap<String>,
        is_multislice: bool,
    ) -> Self {
        let [category, program] = metadata.stats.pick(shared);
        let mut event_type = Self::named(shorten(names::instruction(&metadata.name)));
        event_type.program = program.and_then(Value::integer).unwrap_or(0).cast_unsigned();
        let category = category.and_then(|category| category.text(stats)).unwrap_or("");
        event_type.category = shorten(category);
        event_type.callback = names::waits_for_host(&metadata.name, category, is_multislice);
        event_type.collective |= names::is_collective_op(&event_type.name)
            || names::is_collective_op(category.trim_start_matches("host "));
        event_type
    }
}
