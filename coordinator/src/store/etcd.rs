//! State in etcd, and the election that decides which replica may write it.
//!
//! Every write is a transaction that holds only while the leader's election key still has the revision it won with.
//! A leader that was paused, and wakes after its lease has gone, therefore changes nothing.

use std::path::Path;
use std::time::Duration;

use etcd_client::{
    Certificate, Client, Compare, CompareOp, ConnectOptions, DeleteOptions, GetOptions, Identity, LeaderKey,
    TlsOptions, Txn, TxnOp,
};
use sliceprof_core::ApiError;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::{Change, Store, check_limits};
use crate::Etcd;

const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const PAGE: i64 = 100;
const MAX_PAGE: usize = 256 << 20;

/// One replica's lease. Dropping it lets the lease run out; [`Self::resign`] ends it at once.
pub struct Candidate {
    client: Client,
    settings: Etcd,
    lease: i64,
    /// Cancelled when the lease can no longer be counted on.
    pub lapsed: CancellationToken,
    _renewal: AbortOnDropHandle<()>,
}

impl Candidate {
    pub async fn enter(settings: &Etcd) -> Result<Self, ApiError> {
        let mut client = call(Client::connect(&settings.endpoints, Some(options(settings)?))).await?;
        let asked = Instant::now();
        let granted =
            call(client.lease_grant(settings.lease.as_secs().try_into().unwrap_or(i64::MAX), None)).await?;
        let lifetime = Duration::from_secs(granted.ttl().unsigned_abs());
        let lapsed = CancellationToken::new();
        let renewal = tokio::spawn(renew(client.clone(), granted.id(), asked, lifetime, lapsed.clone()));
        Ok(Self {
            client,
            settings: settings.clone(),
            lease: granted.id(),
            lapsed,
            _renewal: AbortOnDropHandle::new(renewal),
        })
    }

    /// Waits for as long as another replica leads.
    pub async fn campaign(&self) -> Result<Fenced, ApiError> {
        let mut client = self.client.clone();
        let won = client
            .campaign(self.election(), self.settings.advertise.as_str(), self.lease)
            .await
            .map_err(failed)?;
        let fence = won
            .leader()
            .cloned()
            .ok_or_else(|| ApiError::unavailable("etcd named no winner of the election"))?;
        Ok(Fenced {
            client,
            prefix: format!("{}/state/", self.settings.prefix),
            fence,
            deposed: self.lapsed.clone(),
        })
    }

    /// The address that the leader advertises.
    pub async fn leader(&self) -> Option<String> {
        Some(call(self.client.clone().leader(self.election())).await.ok()?.kv()?.value_str().ok()?.into())
    }

    pub async fn resign(mut self) {
        let _ = call(self.client.lease_revoke(self.lease)).await;
    }

    fn election(&self) -> String {
        format!("{}/leader", self.settings.prefix)
    }
}

async fn renew(
    mut client: Client,
    lease: i64,
    mut renewed: Instant,
    lifetime: Duration,
    lapsed: CancellationToken,
) {
    let _on_exit = lapsed.drop_guard();
    while renewed.elapsed() < lifetime {
        sleep(lifetime / 5).await;
        let asked = Instant::now();
        // A new stream each time, so that one member's failure costs one renewal and not the lease.
        let renewal = async {
            let (mut keeper, mut answers) = client.lease_keep_alive(lease).await?;
            keeper.keep_alive().await?;
            answers.message().await
        };
        match timeout_at((asked + lifetime / 4).min(renewed + lifetime), renewal).await {
            Ok(Ok(Some(answer))) if answer.ttl() > 0 => renewed = asked,
            Ok(Ok(Some(_))) => return,
            _ => {}
        }
    }
}

/// The store, for as long as this replica leads.
pub struct Fenced {
    client: Client,
    prefix: String,
    fence: LeaderKey,
    deposed: CancellationToken,
}

impl Fenced {
    fn key(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }
}

#[async_trait::async_trait]
impl Store for Fenced {
    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, ApiError> {
        let found = call(self.client.kv_client().get(self.key(key), None)).await?;
        Ok(found.kvs().first().map(|entry| entry.value().into()))
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(String, Vec<u8>)>, ApiError> {
        let mut client = self.client.kv_client().max_decoding_message_size(MAX_PAGE);
        let (mut from, end) = (self.key(prefix), format!("{}{}", self.key(prefix), char::MAX));
        let mut entries = Vec::new();
        loop {
            let page = call(
                client.get(from.as_str(), Some(GetOptions::new().with_range(end.as_str()).with_limit(PAGE))),
            )
            .await?;
            for entry in page.kvs() {
                let key = entry.key_str().map_err(failed)?;
                from = format!("{key}\0");
                entries.push((key.strip_prefix(&self.prefix).unwrap_or(key).into(), entry.value().into()));
            }
            if !page.more() {
                return Ok(entries);
            }
        }
    }

    async fn commit(&self, changes: Vec<Change>) -> Result<(), ApiError> {
        check_limits(&changes)?;
        let operation = |change| match change {
            Change::Put(key, value) => TxnOp::put(self.key(&key), value, None),
            Change::Delete(key) => TxnOp::delete(self.key(&key), None),
            Change::DeletePrefix(prefix) => {
                TxnOp::delete(self.key(&prefix), Some(DeleteOptions::new().with_prefix()))
            }
        };
        let still_leader = Compare::create_revision(self.fence.key(), CompareOp::Equal, self.fence.rev());
        let transaction =
            Txn::new().when([still_leader]).and_then(changes.into_iter().map(operation).collect::<Vec<_>>());
        if call(self.client.kv_client().txn(transaction)).await?.succeeded() {
            return Ok(());
        }
        self.deposed.cancel();
        Err(ApiError::unavailable("this coordinator no longer leads"))
    }
}

fn options(settings: &Etcd) -> Result<ConnectOptions, ApiError> {
    let read = |file: &Path| {
        std::fs::read_to_string(file)
            .map_err(|cause| ApiError::precondition(format!("cannot read {}: {cause}", file.display())))
    };
    let mut options = ConnectOptions::new()
        .with_connect_timeout(CALL_TIMEOUT)
        .with_keep_alive(Duration::from_secs(10), CALL_TIMEOUT)
        .with_keep_alive_while_idle(false);
    if settings.ca_file.is_some() || settings.endpoints.iter().any(|url| url.starts_with("https://")) {
        let mut tls = match &settings.ca_file {
            Some(ca) => TlsOptions::new().ca_certificate(Certificate::from_pem(read(ca)?)),
            None => TlsOptions::new().with_native_roots(),
        };
        if let Some((certificate, key)) = &settings.identity_files {
            tls = tls.identity(Identity::from_pem(read(certificate)?, read(key)?));
        }
        options = options.with_tls(tls);
    }
    if let Some((user, password_file)) = &settings.user {
        options = options
            .with_user(user, read(password_file)?.trim_end_matches(['\r', '\n']))
            .with_auto_token_refresh(true);
    }
    Ok(options)
}

async fn call<T>(request: impl Future<Output = Result<T, etcd_client::Error>>) -> Result<T, ApiError> {
    timeout(CALL_TIMEOUT, request)
        .await
        .map_err(|_| ApiError::unavailable("etcd does not answer"))?
        .map_err(failed)
}

fn failed(error: etcd_client::Error) -> ApiError {
    let text = match &error {
        etcd_client::Error::GRpcStatus(status) => {
            let root =
                std::iter::successors(std::error::Error::source(status), |cause| (*cause).source()).last();
            root.map_or_else(|| status.message().to_owned(), ToString::to_string)
        }
        etcd_client::Error::InvalidArgs(_) | etcd_client::Error::InvalidUri(_) => {
            return ApiError::precondition(format!("--etcd is not usable: {error}"));
        }
        _ => error.to_string(),
    };
    let is_refusal =
        ["authentication", "permission denied", "user name is empty", "certificate", "fatal alert"];
    if is_refusal.iter().any(|sign| text.to_ascii_lowercase().contains(sign)) {
        return ApiError::precondition(format!("etcd refused us: {text}; check the --etcd-* credentials"));
    }
    ApiError::unavailable(format!("etcd failed: {text}"))
}
