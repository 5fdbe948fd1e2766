//! The `.nsys-rep` file. Its content is NVIDIA's; only its first and last bytes are read, to tell that it is whole.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::backend::Result;
use crate::error::TargetError;
use crate::spool::{Draft, Spool};

const HEADER: &[u8] = b"NVIDIA Tegra Profiler Report";
const TRAILER: &[u8] = b"[END]";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Absent,
    Partial(u64),
    Whole(u64),
}

pub fn progress(path: &Path) -> Progress {
    let Ok((bytes, file)) = File::open(path).and_then(|file| Ok((file.metadata()?.len(), file))) else {
        return Progress::Absent;
    };
    let holds = |expected: &[u8], offset| {
        let mut found = vec![0; expected.len()];
        file.read_exact_at(&mut found, offset).is_ok() && found == expected
    };
    match holds(HEADER, 0) && holds(TRAILER, bytes.saturating_sub(TRAILER.len() as u64)) {
        true => Progress::Whole(bytes),
        false => Progress::Partial(bytes),
    }
}

/// Blocks. The report lies in the job's `TMPDIR`, which need not be on the spool's disk.
pub fn copy_to(spool: &Spool, path: &Path, bytes: u64) -> Result<Draft> {
    let mut draft = spool.draft(bytes)?;
    let copied = File::open(path).and_then(|mut file| io::copy(&mut file, draft.file.as_file_mut()));
    match copied.map_err(|cause| spool.unwritable(&cause))? == bytes {
        true => Ok(draft),
        false => Err(TargetError::failed("the report changed after nsys had finished it; capture again")),
    }
}
