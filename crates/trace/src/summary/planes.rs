//! What a plane shows, by its name.

use super::Device;
use crate::events::Plane;

/// The accelerator that a plane shows. A SparseCore only repeats what its TensorCore offloaded.
pub fn accelerator(plane: &Plane) -> Option<Device> {
    match &plane.name {
        name if plane.lines.is_empty() || name.contains("SparseCore") => None,
        name if name.starts_with("/device:TPU:") => Some(Device::Tpu),
        name if name.starts_with("/device:GPU:") => Some(Device::Gpu),
        _ => None,
    }
}

pub fn is_host(plane: &Plane) -> bool {
    plane.name.starts_with("/host:") && !plane.lines.is_empty()
}
