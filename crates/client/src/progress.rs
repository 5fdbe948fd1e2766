//! What a long call tells its caller while it runs.

use sliceprof_core::capture::View;

pub trait Progress {
    /// A remark that should stay on the screen.
    fn say(&self, _text: &str) {}
    /// The capture's latest state.
    fn show(&self, _view: &View) {}
    /// So many more bytes have been downloaded.
    fn fetched(&self, _bytes: usize) {}
}

/// Shows nothing.
pub struct Quiet;

impl Progress for Quiet {}
