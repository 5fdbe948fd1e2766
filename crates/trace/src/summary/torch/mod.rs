//! Reads PyTorch's vocabulary: markers, eager ops, kernels, and the collectives of NCCL and Gloo.

mod busy;
mod collective;
mod kinds;
mod outline;
mod spans;
mod steps;

pub(super) use self::kinds::is_point_to_point;
pub(super) use self::outline::{describe, outline};
