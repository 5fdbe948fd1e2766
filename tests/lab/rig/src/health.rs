//! How a store, a bucket or a link is doing.

use std::sync::Arc;

use tokio::sync::watch;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Health {
    #[default]
    Up,
    /// Everything fails at once. A link's connections are reset.
    Failing,
    /// Nothing is answered. What was sent arrives when it ends, even if the sender has given up.
    Stalled,
    /// Reads work and writes fail.
    Full,
    /// Writes take effect, and are answered with an error.
    Unanswered,
}

#[derive(Clone, Default)]
pub struct Switch(Arc<watch::Sender<Health>>);

impl Switch {
    pub fn set(&self, health: Health) {
        self.0.send_replace(health);
    }

    pub async fn until(&self, wanted: impl Fn(Health) -> bool) -> Health {
        *self.0.subscribe().wait_for(|health| wanted(*health)).await.unwrap()
    }

    pub async fn not_stalled(&self) -> Health {
        self.until(|health| health != Health::Stalled).await
    }
}
