//! A job's record: its coordinator's whole state, in one file that is replaced at each save.
//!
//! So a command can read it with no lock, and another host can keep a copy. A line of JSON comes first. Each entry is
//! then a line with its length and key, its bytes, and a newline.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;
use std::time::SystemTime;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    format: u32,
    /// The host of the agent that wrote it, and that agent's public key.
    pub host: String,
    pub writer: String,
    pub logdir: String,
    pub saved: SystemTime,
}

impl Header {
    pub fn new(host: &str, writer: &str, logdir: &str) -> Self {
        let (host, writer, logdir) = (host.into(), writer.into(), logdir.into());
        Self { format: FORMAT, host, writer, logdir, saved: SystemTime::now() }
    }

    pub fn of(file: &Path) -> io::Result<Self> {
        Self::read(&mut BufReader::new(File::open(file)?))
    }

    fn read(source: &mut impl BufRead) -> io::Result<Self> {
        let mut line = String::new();
        source.read_line(&mut line)?;
        let header: serde_json::Value = serde_json::from_str(&line)?;
        match header["format"].as_u64() {
            Some(format) if format > FORMAT.into() => {
                Err(io::Error::other(format!("a newer sliceprof wrote it, in format {format}")))
            }
            _ => Ok(serde_json::from_value(header)?),
        }
    }
}

#[derive(Clone)]
pub struct Record {
    pub header: Header,
    pub entries: BTreeMap<String, Bytes>,
}

impl Record {
    pub fn open(file: &Path) -> io::Result<Self> {
        Self::read(BufReader::new(File::open(file)?))
    }

    fn read(mut source: impl BufRead) -> io::Result<Self> {
        let (header, mut entries, mut line) = (Header::read(&mut source)?, BTreeMap::new(), String::new());
        let damaged = || io::Error::new(io::ErrorKind::InvalidData, "it is damaged");
        while source.read_line(&mut line)? > 0 {
            let (length, key) = line.trim_end().split_once(' ').ok_or_else(damaged)?;
            let (length, mut value) = (length.parse::<u32>().map_err(|_| damaged())?, Vec::new());
            source.by_ref().take(u64::from(length) + 1).read_to_end(&mut value)?;
            if value.pop() != Some(b'\n') || value.len() != length as usize {
                return Err(damaged());
            }
            entries.insert(key.into(), value.into());
            line.clear();
        }
        Ok(Self { header, entries })
    }

    pub fn write(&self, sink: &mut dyn Write) -> io::Result<()> {
        writeln!(sink, "{}", serde_json::to_string(&self.header)?)?;
        for (key, value) in &self.entries {
            writeln!(sink, "{} {key}", value.len())?;
            sink.write_all(value)?;
            writeln!(sink)?;
        }
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.entries.values().map(Bytes::len).sum()
    }

    /// Leaves out the part that grows with the job's size.
    pub fn without_captures(mut self) -> Self {
        self.entries.retain(|key, _| !key.starts_with("captures/") && !key.starts_with("targets/"));
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &[u8] = include_bytes!("../fixtures/record-1");

    #[test]
    fn a_record_of_format_1_opens_whole() {
        let mut written = Vec::new();
        Record::read(STORED).unwrap().write(&mut written).unwrap();
        assert_eq!(written, STORED);
    }

    #[test]
    fn a_record_that_is_cut_short_or_newer_is_refused() {
        let refusal = |bytes: &[u8]| Record::read(bytes).err().unwrap().to_string();
        assert_eq!(refusal(&STORED[..STORED.len() - 9]), "it is damaged");
        assert_eq!(refusal(b"{\"format\": 2}\n"), "a newer sliceprof wrote it, in format 2");
    }
}
