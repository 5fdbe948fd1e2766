//! Under `ulimit -f`, a write past the limit must fail, and not end the process.

use procfs::process::Process;
use rustix::process::{Resource, Signal, getrlimit};
use tokio::signal::unix::{SignalKind, signal};

/// `exec` puts a caught signal back to its default, so the job inherits nothing of this.
pub fn catch_signal() {
    let number = Signal::XFSZ.as_raw();
    let is_ignored = || {
        let status = Process::myself().and_then(|process| process.status());
        status.is_ok_and(|status| status.sigign & (1 << (number - 1)) != 0)
    };
    if getrlimit(Resource::Fsize).current.is_some()
        && !is_ignored()
        && let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_io().build()
    {
        let entered = runtime.enter();
        // The handler outlives both the stream and the runtime.
        let _ = signal(SignalKind::from_raw(number));
        drop(entered);
        runtime.shutdown_background();
    }
}
