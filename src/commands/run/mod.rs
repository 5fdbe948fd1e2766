//! `sliceprof run`: becomes the job's command, with a hook in its Python and an agent beside it.
//!
//! This runs before the process has changed a limit, caught a signal or started a thread, so the job inherits none.

mod abort;
mod args;
mod coordinator;
mod exec;
mod file_limit;
mod folder;
mod leftovers;
mod log;
mod processes;
mod sidecar;
mod undelivered;
mod unwatched;

pub use self::args::{Args, is_launcher, is_sidecar};
pub use self::exec::run;
pub use self::folder::{job_folders, of_jobs as run_folders};
pub use self::leftovers::state_dirs;
pub use self::sidecar::{launch, run as run_sidecar};
