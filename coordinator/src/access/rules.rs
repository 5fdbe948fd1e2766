//! The access file: who may call, who may be an agent, and for which jobs.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use serde::Deserialize;
use sliceprof_core::spec::JobRef;
use sliceprof_core::{Refusal, RefusalKind};
use wildmatch::WildMatch;

use super::{Authority, Presented, Principal, Rights};
use crate::misconfigured;
use crate::reloading::{Loaded, Reloading};

const SHORTEST_TOKEN: usize = 16;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rules {
    #[serde(default)]
    caller: Vec<Rule>,
    #[serde(default)]
    agent: Vec<Rule>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    name: String,
    token_file: Option<PathBuf>,
    certificate: Option<String>,
    jobs: Vec<String>,
    /// Comparing digests takes no longer for a near miss than for a wild one.
    #[serde(skip)]
    token_digest: Option<Vec<u8>>,
}

pub(crate) struct RulesFile(Reloading<Rules>);

impl RulesFile {
    pub fn open(file: PathBuf) -> Result<Self, Refusal> {
        Reloading::new(move || load(&file)).map(Self)
    }
}

fn load(file: &Path) -> Loaded<Rules> {
    let unusable =
        |cause: String| misconfigured(format!("cannot use the access file {}: {cause}", file.display()));
    let read = |path: &Path| {
        std::fs::read_to_string(path).map(|text| text.trim_start_matches('\u{feff}').to_owned())
    };
    let text = read(file).map_err(|cause| unusable(cause.to_string()))?;
    let mut rules: Rules = toml::from_str(&text).map_err(|cause| {
        // The error's full form quotes the line, where somebody may have pasted a token.
        let line = cause
            .span()
            .and_then(|span| text.get(..span.start))
            .map_or(1, |before| before.matches('\n').count() + 1);
        unusable(format!("line {line}: {}", cause.message()))
    })?;

    let mut files = vec![file.to_owned()];
    for rule in rules.caller.iter_mut().chain(&mut rules.agent) {
        let Some(token_file) = &rule.token_file else {
            rule.certificate
                .as_ref()
                .ok_or_else(|| unusable(format!("{} needs a token_file or a certificate", rule.name)))?;
            continue;
        };
        let path = file.with_file_name("").join(token_file);
        let token =
            read(&path).map_err(|cause| unusable(format!("the token_file of {}: {cause}", rule.name)))?;
        if token.trim().len() < SHORTEST_TOKEN {
            let name = &rule.name;
            return Err(unusable(format!(
                "the token of {name} has under {SHORTEST_TOKEN} characters; try `openssl rand -hex 32`"
            )));
        }
        rule.token_digest = Some(digest_of(token.trim()));
        files.push(path);
    }
    Ok((rules, files))
}

fn digest_of(token: &str) -> Vec<u8> {
    digest(&SHA256, token.as_bytes()).as_ref().into()
}

impl Rule {
    /// Every proof that the rule names must hold. `{name}` in its certificate stands for the name claimed.
    fn is_proved_by(&self, presented: &Presented, claimed: &str) -> bool {
        let has_token =
            |wanted: &Vec<u8>| presented.token.as_deref().is_some_and(|token| digest_of(token) == *wanted);
        let has_certificate = |pattern: &String| {
            let pattern = WildMatch::new(&pattern.replace("{name}", claimed));
            presented.certificate_names.iter().any(|name| pattern.matches(name))
        };
        self.token_digest.as_ref().is_none_or(has_token)
            && self.certificate.as_ref().is_none_or(has_certificate)
    }

    fn principal(&self, name: &str) -> Principal {
        Principal { name: name.into(), rights: Some(Arc::new(Jobs(self.jobs.clone()))) }
    }
}

#[async_trait::async_trait]
impl Authority for RulesFile {
    async fn caller(&self, presented: &Presented) -> Result<Option<Principal>, Refusal> {
        let rules = self.0.get();
        Ok(rules
            .caller
            .iter()
            .find(|rule| rule.is_proved_by(presented, &rule.name))
            .map(|rule| rule.principal(&rule.name)))
    }

    async fn agent(&self, presented: &Presented, name: &str) -> Result<Option<Principal>, Refusal> {
        let rules = self.0.get();
        let is_for_name =
            |rule: &&Rule| WildMatch::new(&rule.name).matches(name) && rule.is_proved_by(presented, name);
        match rules.agent.iter().find(is_for_name) {
            Some(rule) => Ok(Some(rule.principal(name))),
            None if rules.agent.iter().any(|rule| rule.is_proved_by(presented, "*")) => Err(Refusal::new(
                RefusalKind::Forbidden,
                format!(
                    "these credentials are another agent's, not those of {name}; check --name and the access file"
                ),
            )),
            None => Ok(None),
        }
    }
}

struct Jobs(Vec<String>);

#[async_trait::async_trait]
impl Rights for Jobs {
    async fn cover(&self, job: &JobRef) -> Result<bool, Refusal> {
        Ok(self.0.iter().any(|pattern| WildMatch::new(pattern).matches(&job.to_string())))
    }

    fn remedy(&self, _: &JobRef) -> String {
        "have the operator add it to `jobs` in the access file".into()
    }
}
