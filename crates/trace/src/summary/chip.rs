//! What a device could do at best, and how full its memory got.

use super::DeviceMemory;
use super::detail::Chip;
use super::planes::accelerator;
use crate::Error;
use crate::events::{Contents, Event, IdMap, Trace, Value};

/// Dense 16-bit FLOPs for each core and clock cycle, by vendor and compute capability.
const GPU_FLOPS: [(&str, [i64; 2], f64); 9] = [
    ("Nvidia", [7, 0], 1024.0),
    ("Nvidia", [7, 5], 1024.0),
    ("Nvidia", [8, 0], 2048.0),
    ("Nvidia", [8, 6], 1024.0),
    ("Nvidia", [8, 9], 1024.0),
    ("Nvidia", [9, 0], 4096.0),
    ("Nvidia", [10, 0], 8192.0),
    ("AMD", [9, 4], 2048.0),
    ("AMD", [9, 5], 4096.0),
];

/// A TPU states its peaks. A GPU gives its cores and their clock.
pub(super) fn read(trace: &mut Trace, contents: &Contents) -> Result<Chip, Error> {
    let Some(plane) = contents.planes.iter().find(|plane| accelerator(plane).is_some()) else {
        return Ok(Chip::default());
    };
    let names = trace.stat_names(plane)?;
    let stat = |name| plane.stat(names.id_of(name));
    let text = |name| stat(name)?.text(&names).map(crate::names::shorten);
    let number = |name| match stat(name)? {
        Value::Double(value) => Some(value),
        value => Some(value.integer()? as f64),
    };
    // Traces from before AMD's support name no vendor.
    let vendor = text("device_vendor").unwrap_or("Nvidia".into());
    let capability = stat("compute_cap_major")
        .and_then(Value::integer)
        .map(|major| [major, stat("compute_cap_minor").and_then(Value::integer).unwrap_or(0)]);
    let by_cores = || {
        let (.., flops) = GPU_FLOPS.iter().find(|known| (known.0, Some(known.1)) == (&vendor, capability))?;
        Some(flops * number("core_count")? * number("clock_rate")? * 1e3)
    };
    let is_rate = |rate: &f64| rate.is_normal() && *rate >= 1.0;
    let stated = |name, unit: f64| number(name).map(|rate| rate * unit).filter(is_rate);
    let described = || capability.map(|[major, minor]| format!("{vendor} GPU {major}.{minor}"));
    Ok(Chip {
        name: text("device_type_string").or_else(|| text("gpu_device_name")).or_else(described),
        flops_per_second: stated("peak_teraflops_per_second", 1e12).or_else(by_cores).filter(is_rate),
        bytes_per_second: stated("peak_hbm_bw_gigabytes_per_second", 1e9).or(stated("memory_bandwidth", 1.0)),
    })
}

/// Reads the events of the allocators, each of which gives its state.
pub(super) struct Allocations([Option<i64>; 4]);

impl Allocations {
    pub fn new(stats: &IdMap<String>) -> Self {
        Self(
            ["allocator_name", "bytes_reserved", "bytes_allocated", "bytes_available"]
                .map(|name| stats.id_of(name)),
        )
    }

    /// Unset for the host's own memory.
    pub fn state(&self, event: &Event, stats: &IdMap<String>) -> Option<DeviceMemory> {
        let [allocator, sizes @ ..] = event.stats.pick(self.0);
        let allocator = allocator.and_then(|name| name.text(stats)).unwrap_or("");
        let [reserved, allocated, available] = sizes.map(|size| u64::try_from(size?.integer()?).ok());
        let peak_bytes = allocated?.saturating_add(reserved.unwrap_or(0));
        let capacity_bytes = available.map(|available| peak_bytes.saturating_add(available));
        (!allocator.contains("host") && !allocator.contains("cpu"))
            .then_some(DeviceMemory { peak_bytes, capacity_bytes })
    }
}
