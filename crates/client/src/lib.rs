//! A coordinator's client: calls that outlast its restarts, and fetching a capture.

mod calls;
mod fetch;
mod progress;

pub use self::calls::{Client, Stub, request_id_or_new};
pub use self::fetch::{copy_session, fetch, writable_logdir};
pub use self::progress::{Progress, Quiet};
