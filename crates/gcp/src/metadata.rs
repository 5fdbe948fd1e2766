//! What a TPU VM's metadata server says of its slice.

use backon::{ConstantBuilder, Retryable};
use reqwest::{Client, StatusCode};
use sliceprof_core::{ApiError, ErrorCode};

use crate::http::{HttpError, client, get, variable};

const DEFAULT_HOST: &str = "metadata.google.internal";

pub struct Metadata {
    http: Client,
    host: String,
}

#[derive(Debug, thiserror::Error)]
pub enum MetadataError {
    #[error("the metadata server at {host} does not answer ({cause}), as it would on Google Cloud")]
    Unreachable { host: String, cause: HttpError },
    #[error("this VM's metadata has no {0}, so this is not a TPU VM")]
    NotATpuVm(String),
    #[error("this VM's metadata refuses to give {0} (HTTP {1})")]
    Refused(String, StatusCode),
    #[error("this VM's metadata lists the worker {0:?}, which is neither a host nor NAME:ID:IP")]
    BadWorker(String),
    #[error("this VM's metadata gives {text:?} as {key}, which is not a whole number")]
    NotANumber { key: String, text: String },
    #[error("this VM's metadata names worker {} of {} in slice {} of {}", .0.worker, .0.workers, .0.slice, .0.slices)]
    OutOfRange(Topology),
}

impl From<MetadataError> for ApiError {
    fn from(error: MetadataError) -> Self {
        let may_pass = matches!(error, MetadataError::Unreachable { .. });
        Self::new(if may_pass { ErrorCode::Unavailable } else { ErrorCode::Precondition }, error.to_string())
    }
}

/// Where this VM is in its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Topology {
    pub worker: u32,
    /// In each slice.
    pub workers: u32,
    pub slice: u32,
    pub slices: u32,
}

impl Topology {
    /// The TPUs of a multislice job are named `NAME-0`, `NAME-1` and so on. They must all declare one job.
    fn job_name<'a>(&self, tpu_name: &'a str) -> &'a str {
        let is_number = |text: &str| text.parse::<u32>().is_ok();
        let split = tpu_name.rsplit_once('-').filter(|(_, number)| self.slices > 1 && is_number(number));
        split.map_or(tpu_name, |(shared, _)| shared)
    }
}

impl Metadata {
    pub fn new() -> Result<Self, MetadataError> {
        let host = variable("GCE_METADATA_HOST")
            .or_else(|| variable("GCE_METADATA_IP"))
            .unwrap_or(DEFAULT_HOST.into());
        match client(Client::builder().no_proxy().tls_certs_only([])) {
            Ok(http) => Ok(Self { http, host }),
            Err(cause) => Err(MetadataError::Unreachable { host, cause }),
        }
    }

    pub async fn project(&self) -> Result<String, MetadataError> {
        self.required("project/project-id").await
    }

    pub async fn zone(&self) -> Result<String, MetadataError> {
        Ok(self.required("instance/zone").await?.rsplit('/').next().unwrap_or_default().into())
    }

    async fn tpu_name(&self) -> Result<String, MetadataError> {
        self.required("instance/attributes/instance-id").await
    }

    /// Waits for a metadata server that is not up yet, as at boot. Also gives the job's name, unless `job` does.
    pub async fn wait_for_topology(&self, job: Option<&str>) -> Result<(Topology, String), MetadataError> {
        let read = || async {
            let topology = self.topology().await?;
            match job {
                Some(job) => Ok((topology, job.into())),
                None => Ok((topology, topology.job_name(&self.tpu_name().await?).into())),
            }
        };
        let mut is_logged = false;
        read.retry(ConstantBuilder::new().without_max_times())
            .when(|error| matches!(error, MetadataError::Unreachable { .. }))
            .notify(|error, _| {
                if !std::mem::replace(&mut is_logged, true) {
                    tracing::warn!("{error}; trying again until it works");
                }
            })
            .await
    }

    /// The hosts of this VM's slice, in worker order.
    pub async fn workers(&self) -> Result<Vec<String>, MetadataError> {
        parse_endpoints(&self.required("instance/attributes/worker-network-endpoints").await?)
    }

    async fn topology(&self) -> Result<Topology, MetadataError> {
        let workers = self.workers().await?.len() as u32;
        let worker = self.required("instance/attributes/agent-worker-number").await?;
        let worker = number("agent-worker-number", &worker)?;
        let tpu_env = self.optional("instance/attributes/tpu-env").await?.unwrap_or_default();
        let setting = |key, absent| {
            let text = variable(key).or_else(|| look_up(&tpu_env, key).map(String::from));
            text.map_or(Ok(absent), |text| number(key, &text))
        };
        let (slice, slices) = (setting("MEGASCALE_SLICE_ID", 0)?, setting("MEGASCALE_NUM_SLICES", 1)?);
        let topology = Topology { worker, workers, slice, slices };
        if worker >= workers || slice >= slices {
            return Err(MetadataError::OutOfRange(topology));
        }
        Ok(topology)
    }

    async fn required(&self, path: &str) -> Result<String, MetadataError> {
        self.optional(path).await?.ok_or_else(|| MetadataError::NotATpuVm(path.into()))
    }

    async fn optional(&self, path: &str) -> Result<Option<String>, MetadataError> {
        let url = format!("http://{}/computeMetadata/v1/{path}", self.host);
        let failed = |cause| MetadataError::Unreachable { host: self.host.clone(), cause };
        match get(|| self.http.get(&url).header("Metadata-Flavor", "Google")).await.map_err(failed)? {
            (StatusCode::OK, text) => Ok(Some(text.trim().into())),
            (StatusCode::NOT_FOUND, _) => Ok(None),
            (status, _) => Err(MetadataError::Refused(path.into(), status)),
        }
    }
}

/// Items are `NAME:ID:IP` on older runtimes and a bare host name on newer ones.
fn parse_endpoints(list: &str) -> Result<Vec<String>, MetadataError> {
    let host = |item: &str| match item.trim().split(':').collect::<Vec<_>>()[..] {
        [host] | [_, _, host] if !host.is_empty() => Ok(host.into()),
        _ => Err(MetadataError::BadWorker(item.into())),
    };
    list.trim_end_matches(',').split(',').map(host).collect()
}

/// `tpu-env` has lines of `KEY: 'value'`.
fn look_up<'a>(tpu_env: &'a str, key: &str) -> Option<&'a str> {
    let (_, value) =
        tpu_env.lines().filter_map(|line| line.split_once(':')).find(|(name, _)| name.trim() == key)?;
    Some(value.trim().trim_matches(['\'', '"'])).filter(|value| !value.is_empty())
}

fn number(key: &str, text: &str) -> Result<u32, MetadataError> {
    text.trim().parse().map_err(|_| MetadataError::NotANumber { key: key.into(), text: text.into() })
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
        let topology = |slices| Topology { worker: 0, workers: 1, slice: 0, slices };
        assert_eq!(topology(1).job_name("llama-0"), "llama-0");
        assert_eq!(topology(2).job_name("llama-0"), "llama");
        assert_eq!(topology(2).job_name("llama-big"), "llama-big");
    }
}
