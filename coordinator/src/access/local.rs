//! A coordinator on loopback needs no credentials, since the kernel says who is calling.

use sliceprof_core::ApiError;

use super::{Authority, Presented, Principal};

/// Gives every right to the coordinator's own user and root, and none to anyone else.
pub struct OwnUser;

#[async_trait::async_trait]
impl Authority for OwnUser {
    async fn caller(&self, presented: &Presented) -> Result<Option<Principal>, ApiError> {
        self.agent(presented, "anonymous").await
    }

    async fn agent(&self, presented: &Presented, name: &str) -> Result<Option<Principal>, ApiError> {
        let whom = match presented.user {
            Some(user) if user.is_trusted() => {
                return Ok(Some(Principal { name: name.into(), rights: None }));
            }
            Some(user) => user.to_string(),
            None => "a caller who has hung up".into(),
        };
        Err(ApiError::forbidden(format!(
            "this coordinator serves only its own user and root, not {whom}; start it with --access-file, or with \
             --insecure to let every local user in"
        )))
    }
}
