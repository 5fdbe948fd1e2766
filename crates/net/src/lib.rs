//! Connections: dialling a coordinator, and accepting callers within bounds.

mod accept;
mod dial;
mod user;

pub use self::accept::{Accepted, BoundedListener, Standing, connections_that_fit};
pub use self::dial::{Connection, Credentials, Dialer, Locator, Pipe, Tunnel, is_plain_text_to_another_host};
pub use self::user::User;
