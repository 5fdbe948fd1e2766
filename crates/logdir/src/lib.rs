//! XProf's session layout, and the stores that hold sessions.
//!
//! A session is `<logdir>/plugins/profile/<session>/`, with one `<host>.xplane.pb` for each host and a
//! `manifest.json`. Nothing here holds a trace in memory.

mod backdate;
mod bucket;
mod cache;
mod error;
mod hasher;
mod location;
mod logdir;
mod manifest;
mod private;
mod session;
mod upload;

pub use bucket::open_bucket;
pub use cache::Logdirs;
pub use error::{Error, StoreFault};
pub use hasher::{Hasher, Stored, sha256_of};
pub use location::Location;
pub use logdir::Logdir;
pub use private::{make_private, private_dir, private_temp_dir};
pub use session::{Session, TraceFile, Unread, holds_trace, is_trace_file};
pub use upload::Upload;
