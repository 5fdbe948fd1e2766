//! XSpace files, XProf's session layout, and the stores that hold them.
//!
//! A session is `<logdir>/plugins/profile/<session>/`, with one `<host>.xplane.pb` for each host and a
//! `manifest.json`. Nothing here holds a trace in memory.

mod backdate;
mod error;
pub mod events;
mod hasher;
mod location;
mod logdir;
mod session;
mod upload;
mod wire;
pub mod xspace;

pub use error::Error;
pub use hasher::{Hasher, Stored, sha256_of};
pub use location::Location;
pub use logdir::Logdir;
pub use session::{Session, Trace, TraceReader, Unread};
pub use upload::Upload;
