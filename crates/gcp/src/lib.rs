//! Google Cloud: credentials, and a TPU's workers. Nothing here runs without `gs://`, `--tpu` or `--tpu-vm`.

mod credentials;
mod http;
mod metadata;
mod tpu_api;

pub use self::credentials::{TokenError, storage_builder};
pub use self::metadata::{Metadata, MetadataError, Topology};
pub use self::tpu_api::TpuApi;
