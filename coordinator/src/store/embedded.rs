//! The store that needs no set-up: one redb file.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use redb::{Database, DatabaseError, ReadableDatabase, ReadableTable, TableDefinition};
use sliceprof_core::ApiError;
use sliceprof_logdir::{make_private, private_dir};

use super::{Change, Store, check_limits};

const FILE: &str = "state.redb";
const TABLE: TableDefinition<&str, &[u8]> = TableDefinition::new("state");
const HEADER_BYTES: u64 = 4096;
const CACHE_BYTES: usize = 4 << 20;

pub struct Embedded(Arc<Database>);

impl Embedded {
    pub async fn open(state_dir: &Path) -> Result<Self, ApiError> {
        let file = state_dir.join(FILE);
        let (dir, path) = (state_dir.to_owned(), file.clone());
        let open = move || -> Result<Database, DatabaseError> {
            private_dir(&dir, |name| name == FILE || name.starts_with("state.") && name.ends_with(".tmp"))?;
            create_whole(&path);
            let mut guard = HeaderGuard::new(&path);
            let opened = Database::builder().set_cache_size(CACHE_BYTES).create(&path);
            make_private(&path)?;
            let checked = opened.and_then(|mut database| database.check_integrity().map(|_| database));
            guard.header.take_if(|_| matches!(checked, Ok(_) | Err(DatabaseError::DatabaseAlreadyOpen)));
            checked
        };
        let cause = match tokio::task::spawn_blocking(open).await {
            Ok(Ok(database)) => return Ok(Self(Arc::new(database))),
            Ok(Err(DatabaseError::DatabaseAlreadyOpen)) => {
                "another coordinator is using it; replicas need --etcd".into()
            }
            Ok(Err(cause)) if !file.is_file() => format!("{cause}; give a --state-dir that can be written"),
            Ok(Err(cause)) => {
                format!("it is damaged or unreadable ({cause}); restore it, or move it away to start afresh")
            }
            Err(_) => "it is damaged; restore it, or move it away to start afresh".into(),
        };
        Err(ApiError::precondition(format!("cannot open the state file {}: {cause}", file.display())))
    }

    /// State that ends with the process, for direct mode.
    pub fn in_memory() -> Result<Self, ApiError> {
        let database = Database::builder()
            .set_cache_size(CACHE_BYTES)
            .create_with_backend(redb::backends::InMemoryBackend::new());
        database.map(|database| Self(Arc::new(database))).map_err(failed)
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Database) -> Result<T, redb::Error> + Send + 'static,
    ) -> Result<T, ApiError> {
        let database = self.0.clone();
        tokio::task::spawn_blocking(move || work(&database)).await.map_err(failed)?.map_err(failed)
    }
}

/// A file whose creation was cut short would pass for a damaged one, so it gets its name afterwards. Any failure is
/// left for the opening that follows to explain.
fn create_whole(path: &Path) {
    if !path.exists() {
        let draft = path.with_extension(format!("{:016x}.tmp", rand::random::<u64>()));
        let file = File::options().write(true).create_new(true).mode(0o600).open(&draft);
        if file.is_ok() && Database::create(&draft).is_ok() {
            let _ = std::fs::hard_link(&draft, path);
        }
        let _ = std::fs::remove_file(draft);
    }
}

/// redb marks a file's header before it finds the file damaged. This puts the header back, unless it is taken.
struct HeaderGuard<'a> {
    path: &'a Path,
    header: Option<Vec<u8>>,
}

impl<'a> HeaderGuard<'a> {
    fn new(path: &'a Path) -> Self {
        let mut header = Vec::new();
        let read = File::open(path).and_then(|file| file.take(HEADER_BYTES).read_to_end(&mut header));
        Self { path, header: read.ok().map(|_| header) }
    }
}

impl Drop for HeaderGuard<'_> {
    fn drop(&mut self) {
        if let Some(header) = &self.header {
            let _ = File::options().write(true).open(self.path).and_then(|mut file| file.write_all(header));
        }
    }
}

fn failed(cause: impl std::fmt::Display) -> ApiError {
    ApiError::unavailable(format!("the coordinator's state file failed: {cause}; check its disk"))
}

/// The keys that start with `prefix`.
fn under(prefix: &str) -> std::ops::Range<String> {
    prefix.into()..format!("{prefix}{}", char::MAX)
}

fn read(database: &Database, keys: std::ops::Range<String>) -> Result<Vec<(String, Vec<u8>)>, redb::Error> {
    let table = match database.begin_read()?.open_table(TABLE) {
        Err(redb::TableError::TableDoesNotExist(_)) => return Ok(Vec::new()),
        opened => opened?,
    };
    let entries = table.range(keys.start.as_str()..keys.end.as_str())?;
    entries.map(|entry| Ok(entry.map(|(key, value)| (key.value().into(), value.value().into()))?)).collect()
}

#[async_trait::async_trait]
impl Store for Embedded {
    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, ApiError> {
        let just_it = key.into()..format!("{key}\0");
        Ok(self.blocking(|database| read(database, just_it)).await?.pop().map(|(_, value)| value))
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(String, Vec<u8>)>, ApiError> {
        let keys = under(prefix);
        self.blocking(|database| read(database, keys)).await
    }

    async fn commit(&self, changes: Vec<Change>) -> Result<(), ApiError> {
        check_limits(&changes)?;
        self.blocking(|database| {
            let transaction = database.begin_write()?;
            let mut table = transaction.open_table(TABLE)?;
            for change in changes {
                match change {
                    Change::Put(key, value) => drop(table.insert(key.as_str(), value.as_slice())?),
                    Change::Delete(key) => drop(table.remove(key.as_str())?),
                    Change::DeletePrefix(prefix) => {
                        let keys = under(&prefix);
                        table.retain_in(keys.start.as_str()..keys.end.as_str(), |_, _| false)?;
                    }
                }
            }
            drop(table);
            Ok(transaction.commit()?)
        })
        .await
    }
}
