//! One spooled trace, and the checks that it is still what was recorded.

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Serialize};
use sliceprof_core::artifact::Format;
use sliceprof_core::link::Origin;
use sliceprof_core::{Outcome, TargetResult};
use sliceprof_logdir::sha256_of;
use sliceprof_trace::xspace::{self, Constants, Offsets, TraceInfo};

use super::files::{FORMAT, read_versioned, write_whole};
use crate::error::TargetError;

const READ_BUFFER: usize = 256 << 10;

/// The `.json` beside a trace. Earlier releases wrote only its first two fields.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Note {
    format: u32,
    result: TargetResult,
    pub origin: Option<Origin>,
    bytes: Option<u64>,
    /// Only once the entry has been flushed.
    sha256: Option<String>,
    #[serde(default)]
    keeps_constants: bool,
}

pub struct Spooled {
    pub path: PathBuf,
    pub bytes: u64,
    /// Complete but for the stored file's size and checksum.
    pub result: TargetResult,
    /// Only for an XSpace.
    pub scanned: Option<(TraceInfo, Offsets)>,
    pub(super) origin: Option<Origin>,
    is_flushed: AtomicBool,
}

impl Spooled {
    pub(super) fn new(
        path: PathBuf,
        bytes: u64,
        result: TargetResult,
        scanned: Option<(TraceInfo, Offsets)>,
        origin: Option<Origin>,
    ) -> Self {
        Self { path, bytes, result, scanned, origin, is_flushed: AtomicBool::new(false) }
    }

    pub(super) fn note(&self) -> Note {
        let (result, origin) = (self.result.clone(), self.origin.clone());
        let keeps_constants = self.constants() == Constants::Keep;
        Note { format: FORMAT, result, origin, bytes: Some(self.bytes), sha256: None, keeps_constants }
    }

    /// Reads an entry through. Damage is an error of kind `InvalidData`.
    pub(super) fn verified(path: PathBuf) -> io::Result<Self> {
        let Note { mut result, origin, bytes: recorded, sha256, keeps_constants, .. } =
            read_versioned(&path.with_extension("json"))?;
        let bytes = fs::metadata(&path)?.len();
        check_length(bytes, recorded.unwrap_or(bytes))?;
        let scanned = scan(&path, format_of(&result))?;
        if bytes == 0 || scanned.as_ref().is_some_and(|(facts, _)| facts.events == 0) {
            return Err(damage("it holds no events".into()));
        } else if sha256.is_some() && sha256 != Some(sha256_of(File::open(&path)?)?) {
            return Err(damage("its checksum has changed".into()));
        }
        result.blanked_constants = blanked_constants(&scanned, keeps_constants);
        Ok(Self { path, bytes, result, scanned, origin, is_flushed: AtomicBool::new(sha256.is_some()) })
    }

    pub fn format(&self) -> Format {
        format_of(&self.result)
    }

    /// The quick check, for a trace that this process has read through.
    pub fn check(&self) -> Result<(), TargetError> {
        let length = fs::metadata(&self.path).map(|file| file.len());
        length
            .and_then(|length| check_length(length, self.bytes))
            .map_err(|cause| unreadable(&self.path, &cause))
    }

    /// Makes the entry survive a loss of power during its upload, which does not wait for this.
    pub fn flush_in_background(&self) {
        let paths = [self.path.clone(), self.path.with_extension("json"), self.path.with_file_name("")];
        tokio::task::spawn_blocking(move || {
            warn_unless_flushed(&paths[0], paths.iter().try_for_each(|path| File::open(path)?.sync_all()));
        });
    }

    /// For an entry that has to wait: flushes it, and adds a checksum to prove it whole later.
    pub async fn flush(&self) {
        if self.is_flushed.swap(true, Ordering::Relaxed) {
            return;
        }
        let (path, note) = (self.path.clone(), self.note());
        let flush = move || {
            let file = File::open(&path)?;
            file.sync_all()?;
            let note = Note { sha256: Some(sha256_of(file)?), ..note };
            let note_path = path.with_extension("json");
            write_whole(&note_path, &note)?.sync_all()?;
            // The entry was deleted meanwhile.
            if !path.exists() {
                fs::remove_file(note_path)?;
            }
            File::open(path.with_file_name(""))?.sync_all()
        };
        if let Ok(flushed) = tokio::task::spawn_blocking(flush).await {
            warn_unless_flushed(&self.path, flushed);
        }
    }

    fn constants(&self) -> Constants {
        self.result.blanked_constants.map_or(Constants::Keep, |_| Constants::Blank)
    }

    /// The bytes to store: an XSpace edited as its result says and named for `host`, anything else as it is.
    pub fn open(&self, host: &str) -> io::Result<Box<dyn Read + Send>> {
        let file = File::open(&self.path)?;
        Ok(match &self.scanned {
            Some((_, layout)) => {
                Box::new(layout.edit(file, self.result.shift_ns.unwrap_or(0), host, self.constants()))
            }
            None => Box::new(file),
        })
    }
}

/// Reads an XSpace through, which proves it whole and finds what to edit. Other formats are stored as they are.
pub fn scan(path: &Path, format: Format) -> io::Result<Option<(TraceInfo, Offsets)>> {
    let file = File::open(path)?;
    let bytes = file.metadata()?.len();
    (format == Format::XSpace)
        .then(|| xspace::scan(BufReader::with_capacity(READ_BUFFER, file), bytes))
        .transpose()
}

/// For [`TargetResult::blanked_constants`], which decides what [`Spooled::open`] does with them.
pub(super) fn blanked_constants(scanned: &Option<(TraceInfo, Offsets)>, keep: bool) -> Option<u32> {
    scanned.as_ref().filter(|_| !keep).map(|(_, offsets)| offsets.large_constants())
}

/// An entry that has gone meanwhile needs no flush.
fn warn_unless_flushed(path: &Path, flushed: io::Result<()>) {
    if let Some(cause) = flushed.err().filter(|cause| cause.kind() != io::ErrorKind::NotFound) {
        tracing::warn!("could not flush {}: {cause}", path.display());
    }
}

fn format_of(result: &TargetResult) -> Format {
    result.artifacts.in_session().map_or(Format::Other, |artifact| artifact.format)
}

fn check_length(bytes: u64, recorded: u64) -> io::Result<()> {
    if bytes == recorded { Ok(()) } else { Err(damage(format!("it has {bytes} bytes, not {recorded}"))) }
}

fn damage(what: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

/// `lost`, for which the coordinator still looks in the logdir: the trace may have been stored before the damage.
pub(super) fn unreadable(path: &Path, cause: &io::Error) -> TargetError {
    let message = format!("the spooled trace {} is damaged or gone: {cause}; check its disk", path.display());
    TargetError::new(Outcome::Lost, message)
}
