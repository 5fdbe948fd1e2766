//! What the backends need to know of this host.

use sliceprof_logdir::Location;

use super::Locality;
use super::nsys::Settings as NsysSettings;
use super::pathways::Token as PathwaysToken;

/// What the backends need to know of this host.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub locality: Locality,
    /// How many profilers may be recorded at once, if that is known.
    pub target_count: usize,
    /// Where an XLA server that cannot return its trace writes it. Unset means `TMPDIR`, for one on this host.
    pub shared_dir: Option<Location>,
    /// A direct capture's logdir, where such a server writes if no other folder works.
    pub logdir: Option<Location>,
    pub pathways_token: PathwaysToken,
    pub nsys: NsysSettings,
}
