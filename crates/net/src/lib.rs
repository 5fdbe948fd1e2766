//! Connections: dialling a coordinator, and accepting callers within bounds.

mod accept;
mod dial;
mod user;

pub use self::accept::{Accepted, BoundedListener, Standing, connections_that_fit};
pub use self::dial::{Connection, Credentials, Dialer, Locator, Pipe, Tunnel, is_plain_text_to_another_host};
pub use self::user::User;

/// This machine's own name, as `uname -n` gives it.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
