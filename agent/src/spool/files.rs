//! The small JSON files of the state directory, each written whole and marked with its format.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::thread;

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

pub const FORMAT: u32 = 1;
pub const DRAFT_PREFIX: &str = ".draft-";
pub const IDENTITY: &str = "agent.json";

#[derive(Serialize, Deserialize)]
struct Identity {
    format: u32,
    instance: String,
}

pub fn read_or_make_identity(state_dir: &Path) -> io::Result<String> {
    let path = state_dir.join(IDENTITY);
    if path.exists() {
        return read_versioned(&path).map(|Identity { instance, .. }| instance);
    }
    let identity = Identity { format: FORMAT, instance: format!("{:016x}", rand::random::<u64>()) };
    let file = write_whole(&path, &identity)?;
    // A busy disk must not keep the agent from a job that is starting.
    thread::Builder::new().spawn(move || file.sync_all())?;
    Ok(identity.instance)
}

pub fn read_versioned<T: serde::de::DeserializeOwned>(path: &Path) -> io::Result<T> {
    let damaged = |cause| io::Error::other(format!("{} is damaged ({cause}); move it away", path.display()));
    let json: serde_json::Value = serde_json::from_slice(&fs::read(path)?).map_err(damaged)?;
    match json.get("format").and_then(serde_json::Value::as_u64) {
        Some(format) if format > FORMAT.into() => Err(io::Error::other(format!(
            "{} was written by a newer sliceprof (format {format}; this one reads {FORMAT}); upgrade",
            path.display()
        ))),
        _ => serde_json::from_value(json).map_err(damaged),
    }
}

pub fn write_whole(path: &Path, value: &impl Serialize) -> io::Result<File> {
    let mut file = NamedTempFile::with_prefix_in(DRAFT_PREFIX, path.with_file_name(""))?;
    file.write_all(&serde_json::to_vec(value)?)?;
    Ok(file.persist(path)?)
}
