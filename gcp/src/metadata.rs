//! What a TPU VM's metadata server says of its slice.

use reqwest::{Client, StatusCode};
use sliceprof_core::{ApiError, ErrorCode};

use super::{client, get, variable};

const USUAL_HOST: &str = "metadata.google.internal";

pub struct Metadata {
    http: Client,
    host: String,
}

/// One VM among the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub worker: u32,
    /// In each slice.
    pub workers: u32,
    pub slice: u32,
    pub slices: u32,
}

impl Place {
    /// The TPUs of a multislice job are named `NAME-0`, `NAME-1` and so on. They must all declare one job.
    pub fn job_name<'a>(&self, tpu_name: &'a str) -> &'a str {
        let is_number = |text: &str| text.parse::<u32>().is_ok();
        let split = tpu_name.rsplit_once('-').filter(|(_, number)| self.slices > 1 && is_number(number));
        split.map_or(tpu_name, |(shared, _)| shared)
    }
}

impl Metadata {
    pub fn new() -> Result<Self, ApiError> {
        let host = variable("GCE_METADATA_HOST").or_else(|| variable("GCE_METADATA_IP"));
        let http = client(Client::builder().no_proxy().tls_certs_only([]))?;
        Ok(Self { http, host: host.unwrap_or(USUAL_HOST.into()) })
    }

    pub async fn project(&self) -> Result<String, ApiError> {
        self.required("project/project-id").await
    }

    pub async fn zone(&self) -> Result<String, ApiError> {
        Ok(self.required("instance/zone").await?.rsplit('/').next().unwrap_or_default().into())
    }

    pub async fn tpu_name(&self) -> Result<String, ApiError> {
        self.required("instance/attributes/instance-id").await
    }

    /// The hosts of this VM's slice, in worker order.
    pub async fn workers(&self) -> Result<Vec<String>, ApiError> {
        parse_endpoints(&self.required("instance/attributes/worker-network-endpoints").await?)
    }

    pub async fn place(&self) -> Result<Place, ApiError> {
        let workers = self.workers().await?.len() as u32;
        let worker = self.required("instance/attributes/agent-worker-number").await?;
        let worker = number("agent-worker-number", &worker)?;
        let tpu_env = self.optional("instance/attributes/tpu-env").await?.unwrap_or_default();
        let setting = |key, absent| {
            let text = variable(key).or_else(|| look_up(&tpu_env, key).map(String::from));
            text.map_or(Ok(absent), |text| number(key, &text))
        };
        let (slice, slices) = (setting("MEGASCALE_SLICE_ID", 0)?, setting("MEGASCALE_NUM_SLICES", 1)?);
        if worker >= workers || slice >= slices {
            return Err(unusable(format!("names worker {worker} of {workers} in slice {slice} of {slices}")));
        }
        Ok(Place { worker, workers, slice, slices })
    }

    async fn required(&self, path: &str) -> Result<String, ApiError> {
        self.optional(path).await?.ok_or_else(|| unusable(format!("has no {path}, so this is not a TPU VM")))
    }

    async fn optional(&self, path: &str) -> Result<Option<String>, ApiError> {
        let url = format!("http://{}/computeMetadata/v1/{path}", self.host);
        let failed = |cause| {
            ApiError::unavailable(format!(
                "the metadata server at {} does not answer ({cause}), as it would on Google Cloud",
                self.host
            ))
        };
        match get(|| self.http.get(&url).header("Metadata-Flavor", "Google")).await.map_err(failed)? {
            (StatusCode::OK, text) => Ok(Some(text.trim().into())),
            (StatusCode::NOT_FOUND, _) => Ok(None),
            (status, _) => Err(unusable(format!("refuses to give {path} (HTTP {status})"))),
        }
    }
}

/// Items are `NAME:ID:IP` on older runtimes and a bare host name on newer ones.
fn parse_endpoints(list: &str) -> Result<Vec<String>, ApiError> {
    let host = |item: &str| match item.trim().split(':').collect::<Vec<_>>()[..] {
        [host] | [_, _, host] if !host.is_empty() => Ok(host.into()),
        _ => Err(unusable(format!("lists the worker {item:?}, which is neither a host nor NAME:ID:IP"))),
    };
    list.trim_end_matches(',').split(',').map(host).collect()
}

/// `tpu-env` has lines of `KEY: 'value'`.
fn look_up<'a>(tpu_env: &'a str, key: &str) -> Option<&'a str> {
    let (_, value) =
        tpu_env.lines().filter_map(|line| line.split_once(':')).find(|(name, _)| name.trim() == key)?;
    Some(value.trim().trim_matches(['\'', '"'])).filter(|value| !value.is_empty())
}

fn number(key: &str, text: &str) -> Result<u32, ApiError> {
    text.trim().parse().map_err(|_| unusable(format!("gives {text:?} as {key}, which is not a whole number")))
}

fn unusable(what: String) -> ApiError {
    ApiError::new(ErrorCode::Precondition, format!("this VM's metadata {what}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_of_the_worker_list_keep_their_order() {
        assert_eq!(parse_endpoints("w-0:11:10.0.0.9,w-1:12:10.0.0.2").unwrap(), ["10.0.0.9", "10.0.0.2"]);
        assert_eq!(parse_endpoints("b.internal, a.internal,").unwrap(), ["b.internal", "a.internal"]);
        for list in ["", "a,,b", "a:1", "a:1:", "a:1:b:2"] {
            assert!(parse_endpoints(list).is_err(), "{list}");
        }
    }

    #[test]
    fn only_the_slices_of_a_multislice_job_drop_their_number() {
        let place = |slices| Place { worker: 0, workers: 1, slice: 0, slices };
        assert_eq!(place(1).job_name("llama-0"), "llama-0");
        assert_eq!(place(2).job_name("llama-0"), "llama");
        assert_eq!(place(2).job_name("llama-big"), "llama-big");
    }
}
