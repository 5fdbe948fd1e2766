//! Store errors, in words that are safe to log.

use std::fmt::Write;

use sliceprof_core::ApiError;
use sliceprof_gcp::TokenError;

use crate::bucket::Rejection;

/// Variables whose values a store or a parser might echo back.
const SECRET_VARIABLES: [&str; 4] =
    ["AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "GOOGLE_SERVICE_ACCOUNT_KEY", "GOOGLE_BEARER_TOKEN"];

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {verb} {path}: {cause}")]
    Store { verb: &'static str, path: String, cause: String, fault: StoreFault },
    #[error(
        "{0} already exists with other content, and nothing in a logdir is overwritten; use another logdir"
    )]
    Taken(String),
    #[error("{0} changed on its way to the store, and was not kept")]
    Checksum(String),
    #[error(
        "{0} holds no *.xplane.pb, JSON trace or Flight Recorder dump; give a session folder, or a logdir with plugins/profile/<session>/ in it"
    )]
    NoSession(String),
    #[error("{0} does not exist; check the path")]
    NotFound(String),
    #[error(
        "{0} is a file, but not a *.xplane.pb, a JSON trace or a Flight Recorder dump; give a trace, a session folder or a logdir"
    )]
    NotATrace(String),
    #[error("{0} has too many folders to search, and no session was among the first; give the logdir itself")]
    TooWide(String),
    #[error(
        "{0} holds stacks, which have no steps and no timeline; `sliceprof report` with no other option reads them, \
         and a capture without --backend stacks records traces"
    )]
    OnlyStacks(String),
    #[error(
        "{0} holds Flight Recorder dumps, which have no steps and no timeline; `sliceprof report` with no other \
         option reads them"
    )]
    OnlyDumps(String),
    #[error("{stacks} holds stacks and {traces} holds traces; give one at a time")]
    StacksAndTraces { stacks: String, traces: String },
    #[error("no trace in {session} can be read. {causes}")]
    NoTrace { session: String, causes: String },
    #[error(
        "{first} and {second} are not one capture: {cause}. Use `sliceprof compare` for two captures, \
         or copy the traces into one folder if they do belong together"
    )]
    DifferentCaptures { first: String, second: String, cause: String },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreFault {
    /// This process has no credentials, or they lack the right.
    Denied,
    /// The bucket has asked for minutes that we slow down.
    Overloaded,
    Other,
}

type Cause<'a> = &'a (dyn std::error::Error + 'static);

impl StoreFault {
    fn of(error: Cause) -> Self {
        if let Some(rejection) = error.downcast_ref::<Rejection>() {
            return if let Rejection::Overloaded(_) = rejection { Self::Overloaded } else { Self::Denied };
        } else if error.downcast_ref::<TokenError>().is_some_and(|error| !error.may_pass) {
            return Self::Denied;
        }
        error.source().map_or(Self::Other, Self::of)
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        Self::unavailable(error.to_string())
    }
}

impl Error {
    pub(crate) fn store(verb: &'static str, path: impl ToString, cause: Cause) -> Self {
        Self::Store { verb, path: path.to_string(), cause: describe(cause), fault: StoreFault::of(cause) }
    }
}

fn describe(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    let mut source = error.source();
    while let Some(cause) = source {
        if !text.contains(&cause.to_string()) {
            let _ = write!(text, ": {cause}");
        }
        source = cause.source();
    }
    let secrets =
        SECRET_VARIABLES.iter().filter_map(|name| std::env::var(name).ok()).filter(|secret| secret.len() > 7);
    secrets.fold(shorten_xml(&text), |text, secret| text.replace(&secret, "…"))
}

/// Keeps a refusal's code and message. The rest of S3's answer repeats the signed request, tokens included.
fn shorten_xml(text: &str) -> String {
    let Some((before, xml)) = text.split_once("<?xml").or_else(|| text.split_once("<Error>")) else {
        return text.into();
    };
    let element = |name: &str| Some(xml.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    format!("{before}{}", ["Code", "Message"].into_iter().filter_map(element).collect::<Vec<_>>().join(": "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_signed_request_is_cut_from_a_refusal() {
        let answer = "403: <?xml version=\"1.0\"?><Error><Code>Denied</Code><Message>No.</Message>\
                      <CanonicalRequest>x-amz-security-token:hush</CanonicalRequest></Error>";
        assert_eq!(shorten_xml(answer), "403: Denied: No.");
    }
}
