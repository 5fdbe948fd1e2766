//! The request for one profiler session.

use sliceprof_proto::xla::profile_options::DeviceType;
use sliceprof_proto::xla::{ProfileOptions, ProfileRequest};

use super::rpc::NOWHERE;
use super::transfer::{self, Transfer};

pub(super) fn request(options: ProfileOptions, transfer: Option<&Transfer>) -> ProfileRequest {
    ProfileRequest {
        duration_ms: options.duration_ms,
        opts: Some(options),
        emit_xspace: transfer.is_none(),
        repository_root: transfer.map_or(NOWHERE, |transfer| &transfer.root).into(),
        session_id: transfer.map_or_else(session_id, |transfer| transfer.session_id.clone()),
        host_name: transfer::HOST_NAME.into(),
    }
}

/// A zero-length session with every tracer off.
pub(super) fn probe_options() -> ProfileOptions {
    ProfileOptions { version: 1, device_type: DeviceType::Cpu.into(), ..ProfileOptions::default() }
}

pub fn probe_request() -> ProfileRequest {
    request(probe_options(), None)
}

/// Fresh for each window: a Terminate that comes too late would empty the next session with the same one.
pub(super) fn session_id() -> String {
    format!("sliceprof-{:016x}", rand::random::<u64>())
}
