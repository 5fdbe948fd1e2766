//! Google credentials, from the places where Google's own tools look.
//!
//! `object_store` reads keys, gcloud's login and the metadata server. The keyless kinds come from Google's library.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use google_cloud_auth::credentials::{
    AccessTokenCredentials, external_account, external_account_authorized_user, impersonated,
};
use object_store::CredentialProvider;
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder, GoogleConfigKey};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::http::{root_cause, variable};

const SCOPES: [&str; 1] = ["https://www.googleapis.com/auth/cloud-platform"];
const KEYLESS: [&str; 3] =
    ["external_account", "external_account_authorized_user", "impersonated_service_account"];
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
    let json = std::fs::read(&file).ok().and_then(|text| serde_json::from_slice::<Value>(&text).ok());
    let file = file.to_string_lossy().into_owned();
    match json.filter(|json| KEYLESS.iter().any(|kind| json["type"] == *kind)) {
        Some(json) => builder.with_credentials(Arc::new(Keyless { file, json, open: Mutex::default() })),
        None => builder.with_application_credentials(file),
    }
}

fn default_credentials_file() -> Option<PathBuf> {
    let gcloud = || {
        let folder = variable("CLOUDSDK_CONFIG").map(PathBuf::from);
        let folder = folder.or_else(|| Some(Path::new(&variable("HOME")?).join(".config/gcloud")))?;
        Some(folder.join("application_default_credentials.json")).filter(|file| file.exists())
    };
    variable("GOOGLE_APPLICATION_CREDENTIALS").map(PathBuf::from).or_else(gcloud)
}

/// Workload or workforce identity federation, or an impersonated service account.
struct Keyless {
    file: String,
    json: Value,
    /// Dropped after an error, which the library would otherwise repeat for good.
    open: Mutex<Option<AccessTokenCredentials>>,
}

impl Keyless {
    async fn token(&self) -> Result<String, TokenError> {
        let failed = |cause: String, may_pass| TokenError { file: self.file.clone(), cause, may_pass };
        let mut open = self.open.lock().await;
        let credentials = match open.take() {
            Some(credentials) => credentials,
            // The parser's own message could repeat a secret.
            None => self.build().ok_or_else(|| failed("a field is missing or malformed".into(), false))?,
        };
        let token = timeout(TOKEN_TIMEOUT, credentials.access_token()).await;
        let token = token.map_err(|_| failed("the token service does not answer".into(), true))?;
        let token = token.map_err(|cause| failed(root_cause(&cause), cause.is_transient()))?;
        *open = Some(credentials);
        Ok(token.token)
    }

    fn build(&self) -> Option<AccessTokenCredentials> {
        let json = self.json.clone();
        match self.json["type"].as_str()? {
            "external_account" => {
                external_account::Builder::new(json).with_scopes(SCOPES).build_access_token_credentials()
            }
            "impersonated_service_account" => {
                impersonated::Builder::new(json).with_scopes(SCOPES).build_access_token_credentials()
            }
            _ => external_account_authorized_user::Builder::new(json).build_access_token_credentials(),
        }
        .ok()
    }
}

#[async_trait::async_trait]
impl CredentialProvider for Keyless {
    type Credential = GcpCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<GcpCredential>> {
        match (|| self.token()).retry(BACKOFF).when(|error| error.may_pass).await {
            Ok(bearer) => Ok(Arc::new(GcpCredential { bearer })),
            Err(error) => Err(object_store::Error::Generic { store: "GCS", source: error.into() }),
        }
    }
}

/// Without the JSON, which may hold a refresh token.
impl std::fmt::Debug for Keyless {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.file)
    }
}
