//! The access file: who may call, who may be an agent, and for which jobs.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use aws_lc_rs::digest::{SHA256, digest};
use serde::Deserialize;
use sliceprof_core::ApiError;
use sliceprof_core::spec::JobRef;
use wildmatch::WildMatch;

use super::{Authority, Presented, Principal, Rights};
use crate::reloading::Reloading;

const MIN_TOKEN: usize = 16;

/// Unset once the token's file is gone or unusable. Comparing digests takes no longer for a near miss than a wild one.
type TokenDigest = Option<Vec<u8>>;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct AccessRules {
    #[serde(default)]
    caller: Vec<AccessRule>,
    #[serde(default)]
    agent: Vec<AccessRule>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AccessRule {
    name: String,
    token_file: Option<PathBuf>,
    certificate: Option<String>,
    jobs: Vec<String>,
    #[serde(skip)]
    token: Option<Reloading<TokenDigest>>,
}

/// None quotes the file: a token may have been pasted into any field.
#[derive(Debug, thiserror::Error)]
enum FileError {
    #[error(transparent)]
    Unreadable(#[from] std::io::Error),
    #[error("line {line}: {message}")]
    Syntax { line: usize, message: String },
    #[error("{0} needs a token_file or a certificate")]
    NoCredential(String),
    #[error("the token has under {MIN_TOKEN} characters; try `openssl rand -hex 32`")]
    ShortToken,
    #[error("the token is also the rule's name, which is logged; rename it")]
    TokenIsName,
    #[error(transparent)]
    TokenFile(ApiError),
}

pub(crate) struct AccessFile(Reloading<AccessRules>);

impl AccessFile {
    /// At the start every file must be usable. Later, removing one takes away the rights that it gave.
    pub fn open(file: PathBuf) -> Result<Self, ApiError> {
        let is_running = Arc::new(AtomicBool::new(false));
        let has_started = is_running.clone();
        let rules = Reloading::new(vec![file.clone()], move || {
            if is_running.load(Ordering::Relaxed) && !file.exists() {
                tracing::error!("the access file {} is gone, so it admits nobody", file.display());
                return Ok(AccessRules::default());
            }
            load(&file, &is_running).map_err(|cause| {
                ApiError::precondition(format!("cannot use the access file {}: {cause}", file.display()))
            })
        })?;
        has_started.store(true, Ordering::Relaxed);
        Ok(Self(rules))
    }
}

fn load(file: &Path, is_running: &Arc<AtomicBool>) -> Result<AccessRules, FileError> {
    let text = read(file)?;
    let mut rules: AccessRules = toml::from_str(&text).map_err(|cause| {
        let before = cause.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        FileError::Syntax { line: before.matches('\n').count() + 1, message: without_quotes(cause.message()) }
    })?;

    for (table, rules) in [("caller", &mut rules.caller), ("agent", &mut rules.agent)] {
        for (number, rule) in (1..).zip(rules) {
            let label = format!("[[{table}]] number {number}");
            let Some(token_file) = &rule.token_file else {
                rule.certificate.as_ref().ok_or(FileError::NoCredential(label))?;
                continue;
            };
            let (path, name, is_running) =
                (file.with_file_name("").join(token_file), rule.name.clone(), is_running.clone());
            let token = Reloading::new(vec![path.clone()], move || match read_token(&path, &name) {
                Ok(digest) => Ok(Some(digest)),
                Err(cause) if is_running.load(Ordering::Relaxed) => {
                    tracing::error!(
                        "the token_file of {label}: {cause}; that rule admits nobody until this is mended"
                    );
                    Ok(None)
                }
                Err(cause) => Err(ApiError::precondition(format!("the token_file of {label}: {cause}"))),
            });
            rule.token = Some(token.map_err(FileError::TokenFile)?);
        }
    }
    Ok(rules)
}

fn read(path: &Path) -> std::io::Result<String> {
    Ok(std::fs::read_to_string(path)?.trim_start_matches('\u{feff}').into())
}

fn read_token(path: &Path, name: &str) -> Result<Vec<u8>, FileError> {
    match read(path)?.trim() {
        token if token.len() < MIN_TOKEN => Err(FileError::ShortToken),
        token if token == name => Err(FileError::TokenIsName),
        token => Ok(digest_of(token)),
    }
}

/// A parser's message without the key or value that it found. What it expected comes from our own types.
fn without_quotes(message: &str) -> String {
    let kind = message.split(['"', '`']).next().unwrap_or_default();
    match message.rfind(", expected ") {
        _ if kind == message || kind == "missing field " => message.into(),
        Some(expected) if expected >= kind.len() => format!("{}{}", kind.trim_end(), &message[expected..]),
        Some(_) => message.into(),
        None => kind.trim_end().into(),
    }
}

fn digest_of(token: &str) -> Vec<u8> {
    digest(&SHA256, token.as_bytes()).as_ref().into()
}

impl AccessRule {
    /// Every proof that the rule names must hold. `{name}` in its certificate stands for the name claimed.
    fn is_proved_by(&self, presented: &Presented, claimed: &str) -> bool {
        let has_token = |wanted: &Reloading<TokenDigest>| {
            presented.token.as_deref().is_some_and(|token| Some(digest_of(token)) == *wanted.get())
        };
        let has_certificate = |pattern: &String| {
            let pattern = WildMatch::new(&pattern.replace("{name}", claimed));
            presented.certificate_names.iter().any(|name| pattern.matches(name))
        };
        self.token.as_ref().is_none_or(has_token) && self.certificate.as_ref().is_none_or(has_certificate)
    }

    fn principal(&self, name: &str) -> Principal {
        Principal { name: name.into(), rights: Some(Arc::new(Jobs(self.jobs.clone()))) }
    }
}

#[async_trait::async_trait]
impl Authority for AccessFile {
    async fn caller(&self, presented: &Presented) -> Result<Option<Principal>, ApiError> {
        let rules = self.0.get();
        Ok(rules
            .caller
            .iter()
            .find(|rule| rule.is_proved_by(presented, &rule.name))
            .map(|rule| rule.principal(&rule.name)))
    }

    async fn agent(&self, presented: &Presented, name: &str) -> Result<Option<Principal>, ApiError> {
        let rules = self.0.get();
        let is_for_name = |rule: &&AccessRule| {
            WildMatch::new(&rule.name).matches(name) && rule.is_proved_by(presented, name)
        };
        match rules.agent.iter().find(is_for_name) {
            Some(rule) => Ok(Some(rule.principal(name))),
            None if rules.agent.iter().any(|rule| rule.is_proved_by(presented, "*")) => {
                Err(ApiError::forbidden(format!(
                    "these credentials are another agent's, not those of {name}; check --name and the access file"
                )))
            }
            None => Ok(None),
        }
    }
}

struct Jobs(Vec<String>);

#[async_trait::async_trait]
impl Rights for Jobs {
    async fn cover(&self, job: &JobRef) -> Result<bool, ApiError> {
        Ok(self.0.iter().any(|pattern| WildMatch::new(pattern).matches(&job.to_string())))
    }

    fn remedy(&self, _: &JobRef) -> String {
        "have the operator add it to `jobs` in the access file".into()
    }
}
