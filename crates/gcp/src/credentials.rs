//! Google credentials, from the places where Google's own tools look.
//!
//! Google's library reads every kind of credentials file. Two sources stay with `object_store`: its own variables,
//! whose key may also name an endpoint, and the metadata server. The library cannot reach that one by address where a
//! pod has no DNS, and its requests would bypass our HTTP client, which waits for a new pod's token and says so.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use google_cloud_auth::credentials::{
    AccessTokenCredentials, external_account, external_account_authorized_user, impersonated,
    service_account, user_account,
};
use object_store::CredentialProvider;
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder, GoogleConfigKey};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::http::{root_cause, variable};

const SCOPES: [&str; 1] = ["https://www.googleapis.com/auth/cloud-platform"];
const TOKEN_TIMEOUT: Duration = Duration::from_secs(30);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new().with_jitter().with_max_times(3);

#[derive(Debug, thiserror::Error)]
#[error("the credentials in {file} give no token: {cause}")]
pub struct TokenError {
    file: String,
    cause: String,
    pub may_pass: bool,
}

/// A builder with the `GOOGLE_*` variables and this user's credentials.
pub fn storage_builder() -> GoogleCloudStorageBuilder {
    let settings = std::env::vars_os().filter_map(|(name, _)| {
        let name = name.into_string().ok().filter(|name| name.starts_with("GOOGLE_"))?;
        Some((name.to_ascii_lowercase().parse().ok()?, variable(&name)?))
    });
    let builder = settings
        .fold(GoogleCloudStorageBuilder::new(), |builder, (key, value)| builder.with_config(key, value));
    let explicit =
        [GoogleConfigKey::ServiceAccount, GoogleConfigKey::ServiceAccountKey, GoogleConfigKey::BearerToken];
    if explicit.iter().any(|key| builder.get_config_value(key).is_some()) {
        return builder;
    }
    // To object_store this is a key file. Google's TPU tutorial sets it to an e-mail address.
    if let Some(key_file) = variable("SERVICE_ACCOUNT").filter(|path| Path::new(path).is_file()) {
        return builder.with_service_account_path(key_file);
    }
    let Some(file) = default_credentials_file() else { return builder };
    builder.with_credentials(Arc::new(CredentialsFile { file, open: Mutex::default() }))
}

fn default_credentials_file() -> Option<PathBuf> {
    let gcloud = || {
        let folder = variable("CLOUDSDK_CONFIG").map(PathBuf::from);
        let folder = folder.or_else(|| Some(Path::new(&variable("HOME")?).join(".config/gcloud")))?;
        Some(folder.join("application_default_credentials.json")).filter(|file| file.exists())
    };
    variable("GOOGLE_APPLICATION_CREDENTIALS").map(PathBuf::from).or_else(gcloud)
}

/// A key, a login, workload or workforce identity federation, or an impersonated service account.
struct CredentialsFile {
    file: PathBuf,
    /// Dropped after an error, which the library would otherwise repeat for good.
    open: Mutex<Option<AccessTokenCredentials>>,
}

impl CredentialsFile {
    async fn token(&self) -> Result<String, TokenError> {
        let failed =
            |cause: String, may_pass| TokenError { file: self.file.display().to_string(), cause, may_pass };
        let mut open = self.open.lock().await;
        let credentials = match open.take() {
            Some(credentials) => credentials,
            None => {
                let text = std::fs::read(&self.file).map_err(|cause| failed(cause.to_string(), false))?;
                // The parser's own message could repeat a secret.
                build(&text).ok_or_else(|| failed("a field is missing or malformed".into(), false))?
            }
        };
        let token = timeout(TOKEN_TIMEOUT, credentials.access_token()).await;
        let token = token.map_err(|_| failed("the token service does not answer".into(), true))?;
        let token = token.map_err(|cause| failed(root_cause(&cause), cause.is_transient()))?;
        *open = Some(credentials);
        Ok(token.token)
    }
}

/// The library's own choice by type reads only its usual file, and not gcloud's under `CLOUDSDK_CONFIG`.
fn build(text: &[u8]) -> Option<AccessTokenCredentials> {
    let json: Value = serde_json::from_slice(text).ok()?;
    match json["type"].as_str()?.to_owned().as_str() {
        "service_account" => service_account::Builder::new(json).build_access_token_credentials(),
        "authorized_user" => user_account::Builder::new(json).build_access_token_credentials(),
        "external_account" => {
            external_account::Builder::new(json).with_scopes(SCOPES).build_access_token_credentials()
        }
        "impersonated_service_account" => {
            impersonated::Builder::new(json).with_scopes(SCOPES).build_access_token_credentials()
        }
        "external_account_authorized_user" => {
            external_account_authorized_user::Builder::new(json).build_access_token_credentials()
        }
        _ => return None,
    }
    .ok()
}

#[async_trait::async_trait]
impl CredentialProvider for CredentialsFile {
    type Credential = GcpCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<GcpCredential>> {
        match (|| self.token()).retry(BACKOFF).when(|error| error.may_pass).await {
            Ok(bearer) => Ok(Arc::new(GcpCredential { bearer })),
            Err(error) => Err(object_store::Error::Generic { store: "GCS", source: error.into() }),
        }
    }
}

/// Without the open credentials, which hold secrets.
impl std::fmt::Debug for CredentialsFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.file.fmt(f)
    }
}
