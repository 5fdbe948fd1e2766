//! Under the name `capture_tpu_profile` the binary is `sliceprof capture`, with that tool's syntax and defaults.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::time::Duration;

use sliceprof_core::ApiError;

use crate::flags::spec::SpecFlags;

const DURATION: Duration = Duration::from_secs(2);
const ATTEMPTS: u32 = 3;
/// Flag files may name others. This ends a loop of them.
const MAX_FLAG_FILES: usize = 32;

pub fn is_our_name(program: &OsStr) -> bool {
    Path::new(program).file_stem().is_some_and(|name| name == "capture_tpu_profile")
}

/// Rewrites what only absl reads: one dash for two, `--flagfile`, and the flags that it adds to every program.
pub fn from_absl(args: impl IntoIterator<Item = OsString>) -> Result<Vec<OsString>, ApiError> {
    let mut unread: Vec<_> = args.into_iter().collect();
    unread.reverse();
    let (mut read, mut flag_files) = (vec!["sliceprof".into(), "capture".into()], 0);
    while let Some(arg) = unread.pop() {
        let flag = arg.to_str().and_then(|text| text.strip_prefix("--").or(text.strip_prefix('-')));
        let Some(flag) = flag.filter(|flag| flag.starts_with(char::is_alphabetic)) else {
            read.push(arg);
            continue;
        };
        match flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value))) {
            ("flagfile", path) => {
                flag_files += 1;
                let path = path.map(OsString::from).or_else(|| unread.pop()).unwrap_or_default();
                unread.extend(read_flag_file(path.as_ref(), flag_files)?.into_iter().rev());
            }
            // Logs go to stderr as it is.
            ("logtostderr" | "alsologtostderr" | "nologtostderr" | "noalsologtostderr", _) => {}
            ("h" | "helpshort" | "helpfull", _) => read.push("--help".into()),
            _ => read.push(format!("--{flag}").into()),
        }
    }
    Ok(read)
}

fn read_flag_file(path: &Path, number: usize) -> Result<Vec<OsString>, ApiError> {
    let refuse =
        |cause: &str| ApiError::invalid(format!("cannot use --flagfile {}: {cause}", path.display()));
    if number > MAX_FLAG_FILES {
        return Err(refuse("the flag files name each other in a loop"));
    }
    let text = std::fs::read_to_string(path).map_err(|cause| refuse(&cause.to_string()))?;
    let is_flag = |line: &&str| !(line.is_empty() || line.starts_with('#') || line.starts_with("//"));
    Ok(text.lines().map(str::trim).filter(is_flag).map(OsString::from).collect())
}

pub fn apply_defaults(flags: &mut SpecFlags) {
    // To that tool, zero or less means "not given".
    flags.duration_ms = flags.duration_ms.filter(|millis| *millis > 0);
    if !flags.has_length() {
        flags.duration = Some(DURATION);
    }
    flags.attempts.get_or_insert(ATTEMPTS);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_dash_becomes_two_but_negative_numbers_stay() {
        let args = ["-tpu=a", "-duration_ms", "-1", "--alsologtostderr", "--logdir", "-", "-helpfull"];
        assert_eq!(
            from_absl(args.map(OsString::from)).unwrap(),
            ["sliceprof", "capture", "--tpu=a", "--duration_ms", "-1", "--logdir", "-", "--help"]
        );
    }
}
