//! A file or folder, on disk or in a bucket.
//!
//! A disk is read directly, because the store's listing fails on a name that is not UTF-8 and takes
//! a FIFO for a file.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;
use std::{fmt, fs, io};

use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};

use crate::{Error, Location, Logdir};

#[derive(Clone, Debug)]
pub(super) enum StorePath {
    Disk(PathBuf),
    Bucket { store: Arc<dyn ObjectStore>, url: Arc<str>, key: Path },
}

#[derive(Debug)]
pub(super) struct Entry {
    pub path: StorePath,
    pub kind: EntryKind,
}

#[derive(Debug)]
pub(super) enum EntryKind {
    File {
        bytes: u64,
        modified: SystemTime,
    },
    Folder {
        is_link: bool,
    },
    /// Something that must not be opened, and why.
    Other(String),
}

impl StorePath {
    pub fn parse(text: &str) -> Result<Self, Error> {
        match Location::parse(text).map_err(|cause| Error::store("open", "the session", &cause))? {
            Location::Disk(path) => Ok(Self::Disk(path)),
            ref location @ Location::Bucket { scheme, ref bucket, .. } => {
                let logdir = Logdir::open(location.clone())?;
                Ok(Self::Bucket {
                    store: logdir.store,
                    url: format!("{scheme}://{bucket}").into(),
                    key: logdir.root,
                })
            }
        }
    }

    /// The last part of the path, safe to print.
    pub fn name(&self) -> String {
        let name = match self {
            Self::Disk(path) => path.file_name().unwrap_or_default().to_string_lossy(),
            Self::Bucket { key, .. } => key.filename().unwrap_or_default().into(),
        };
        name.replace(char::is_control, "\u{fffd}")
    }

    pub fn join(&self, name: &str) -> Self {
        match self {
            Self::Disk(path) => Self::Disk(path.join(name)),
            Self::Bucket { key, .. } => self.with_key(key.parts().chain([name.into()]).collect()),
        }
    }

    pub fn parent(&self) -> Option<Self> {
        match self {
            Self::Disk(path) => path.parent().map(|parent| Self::Disk(parent.into())),
            Self::Bucket { key, .. } => {
                Some(self.with_key(key.parts().take(key.parts().count().checked_sub(1)?).collect()))
            }
        }
    }

    pub fn is_bucket(&self) -> bool {
        matches!(self, Self::Bucket { .. })
    }

    /// What is at this path. In a bucket it must be an object.
    pub async fn entry(&self) -> Result<Entry, Error> {
        match self {
            Self::Disk(path) => match tokio::fs::metadata(path).await {
                Ok(metadata) => Ok(Entry { path: self.clone(), kind: kind(&metadata, false) }),
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                    Err(Error::NotFound(self.to_string()))
                }
                Err(cause) => Err(self.failed(&cause)),
            },
            Self::Bucket { store, key, .. } => match store.head(key).await {
                Ok(object) => Ok(self.object(object)),
                Err(object_store::Error::NotFound { .. }) => Err(Error::NotFound(self.to_string())),
                Err(cause) => Err(self.failed(&cause)),
            },
        }
    }

    /// What a folder holds, in order of name. A folder that does not exist holds nothing.
    pub async fn list(&self) -> Result<Vec<Entry>, Error> {
        let mut entries = match self {
            Self::Disk(path) => {
                let path = path.clone();
                let listed = tokio::task::spawn_blocking(move || list_disk(&path)).await;
                listed.map_err(io::Error::other).flatten().map_err(|cause| self.failed(&cause))?
            }
            Self::Bucket { store, key, .. } => {
                let listed =
                    store.list_with_delimiter(Some(key)).await.map_err(|cause| self.failed(&cause))?;
                let folder =
                    |key| Entry { path: self.with_key(key), kind: EntryKind::Folder { is_link: false } };
                let files = listed.objects.into_iter().map(|object| self.object(object));
                files.chain(listed.common_prefixes.into_iter().map(folder)).collect()
            }
        };
        entries.sort_by_cached_key(|entry| entry.path.name());
        Ok(entries)
    }

    pub async fn subfolders(&self) -> Result<Vec<Self>, Error> {
        let folders =
            self.list().await?.into_iter().filter(|entry| matches!(entry.kind, EntryKind::Folder { .. }));
        Ok(folders.map(|entry| entry.path).collect())
    }

    /// The whole of a file that is known to be small.
    pub async fn read(&self) -> Result<Vec<u8>, Error> {
        match self {
            Self::Disk(path) => tokio::fs::read(path).await.map_err(|cause| self.failed(&cause)),
            Self::Bucket { store, key, .. } => {
                let bytes = async { store.get(key).await?.bytes().await };
                bytes.await.map(Vec::from).map_err(|cause| self.failed(&cause))
            }
        }
    }

    pub fn failed(&self, cause: &(dyn std::error::Error + 'static)) -> Error {
        Error::store("read", self, cause)
    }

    fn object(&self, object: ObjectMeta) -> Entry {
        let kind = EntryKind::File { bytes: object.size, modified: object.last_modified.into() };
        Entry { path: self.with_key(object.location), kind }
    }

    fn with_key(&self, new: Path) -> Self {
        let mut path = self.clone();
        if let Self::Bucket { key, .. } = &mut path {
            *key = new;
        }
        path
    }
}

fn list_disk(folder: &std::path::Path) -> io::Result<Vec<Entry>> {
    let entries = match fs::read_dir(folder) {
        Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            return Ok(Vec::new());
        }
        other => other?,
    };
    let describe = |entry: fs::DirEntry| {
        let is_link = entry.file_type().is_ok_and(|kind| kind.is_symlink());
        let kind = match fs::metadata(entry.path()) {
            Ok(metadata) => kind(&metadata, is_link),
            Err(cause) if is_link => EntryKind::Other(format!("it is a link that leads nowhere: {cause}")),
            Err(cause) => EntryKind::Other(cause.to_string()),
        };
        Entry { path: StorePath::Disk(entry.path()), kind }
    };
    entries.map(|entry| entry.map(describe)).collect()
}

fn kind(metadata: &fs::Metadata, is_link: bool) -> EntryKind {
    if metadata.is_file() {
        EntryKind::File {
            bytes: metadata.len(),
            modified: metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH),
        }
    } else if metadata.is_dir() {
        EntryKind::Folder { is_link }
    } else {
        EntryKind::Other("it is a pipe, a socket or a device; copy its content to a regular file".into())
    }
}

impl PartialEq for StorePath {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Disk(a), Self::Disk(b)) => a == b,
            (Self::Bucket { url: a, key: x, .. }, Self::Bucket { url: b, key: y, .. }) => (a, x) == (b, y),
            _ => false,
        }
    }
}

impl fmt::Display for StorePath {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Disk(path) => out.write_str(&path.to_string_lossy().replace(char::is_control, "\u{fffd}")),
            Self::Bucket { url, key, .. } if key.as_ref().is_empty() => out.write_str(url),
            Self::Bucket { url, key, .. } => write!(out, "{url}/{key}"),
        }
    }
}
