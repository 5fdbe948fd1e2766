//! What /proc says of the job's processes.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::DIR_VARIABLE;

/// One process. A later one with the same id is another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Process {
    pub pid: u32,
    started: u64,
}

impl Process {
    /// `None` if it has ended, even if its parent has not yet waited for it.
    pub fn find(pid: u32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
        fields.next().filter(|state| !matches!(*state, "Z" | "X"))?;
        Some(Self { pid, started: fields.nth(18)?.parse().ok()? })
    }

    pub fn is_alive(self) -> bool {
        Self::find(self.pid) == Some(self)
    }

    /// Those that have inherited the environment of the `run` with this folder.
    pub fn all_of_job(folder: &Path) -> Vec<Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let is_of_job =
            |process: &Self| process.variable(DIR_VARIABLE).as_deref() == Some(folder.as_os_str().as_bytes());
        pids.filter_map(Self::find).filter(is_of_job).collect()
    }

    /// Why a process that has loaded JAX cannot have found the hook at `python_path`, if so.
    pub fn why_unhooked(self, python_path: &Path) -> Option<&'static str> {
        let command = fs::read(format!("/proc/{}/cmdline", self.pid)).ok()?;
        let flags = command.split(|byte| *byte == 0).skip(1).map_while(|word| word.strip_prefix(b"-"));
        let mut letters = flags.flat_map(|flag| flag.iter().take_while(|letter| !b"-cmWX".contains(letter)));
        let is_ours = |entry: &[u8]| entry == python_path.as_os_str().as_bytes();
        let cause = if letters.any(|letter| b"IES".contains(letter)) {
            "Python runs with -I, -E or -S; leave that out"
        } else if !self.variable("PYTHONPATH").unwrap_or_default().split(|byte| *byte == b':').any(is_ours) {
            "its PYTHONPATH was overwritten; add to it, as in PYTHONPATH=$PYTHONPATH:DIR"
        } else {
            return None;
        };
        let maps = fs::read(format!("/proc/{}/maps", self.pid)).ok()?;
        String::from_utf8_lossy(&maps).contains("/jaxlib/").then_some(cause)
    }

    /// As it was when the process started.
    fn variable(self, name: &str) -> Option<Vec<u8>> {
        let environment = fs::read(format!("/proc/{}/environ", self.pid)).ok()?;
        let mut entries = environment.split(|byte| *byte == 0);
        entries.find_map(|entry| Some(entry.strip_prefix(name.as_bytes())?.strip_prefix(b"=")?.to_vec()))
    }
}
