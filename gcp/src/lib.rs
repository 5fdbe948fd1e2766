//! Finds a TPU's workers on Google Cloud. Nothing here runs unless `--tpu` or `--tpu-vm` asks for it.

mod http;
mod metadata;
mod tpu_api;

pub use self::metadata::{Metadata, MetadataError, Topology};
pub use self::tpu_api::TpuApi;
