//! The wire: gRPC messages, their conversions to and from the core's types.

mod codec;
mod convert;
mod errors;
pub mod link_version;

/// Between agent and coordinator.
pub use generated::link::v1 as link;
/// The public API.
pub use generated::v1;

pub use self::errors::{error_from_status, status_from, transport_failure};

#[allow(clippy::large_enum_variant, reason = "generated code")]
mod generated {
    pub mod v1 {
        tonic::include_proto!("sliceprof.v1");
    }
    pub mod link {
        pub mod v1 {
            tonic::include_proto!("sliceprof.link.v1");
        }
    }
}

/// XLA's profiler server.
pub mod xla {
    tonic::include_proto!("tensorflow");
}

/// The public API's descriptors, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/public.bin"));
