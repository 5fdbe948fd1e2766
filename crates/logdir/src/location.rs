//! Where a logdir is, in a form that can be compared.

use std::path::{Component, Path, PathBuf};
use std::{fmt, io};

use sliceprof_core::ApiError;

pub(crate) const SESSIONS: &str = "plugins/profile";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Location {
    /// Absolute, with every symlink and `..` resolved.
    Disk(PathBuf),
    Bucket {
        scheme: &'static str,
        bucket: String,
        prefix: object_store::path::Path,
    },
}

impl Location {
    /// Whether `text` names something other than a folder on this machine.
    pub fn is_url(text: &str) -> bool {
        text.contains("://") && !text.starts_with("file://")
    }

    /// Reads a folder, `s3://BUCKET/PREFIX` or `gs://BUCKET/PREFIX`. The folder need not exist yet.
    pub fn parse(text: &str) -> Result<Self, ApiError> {
        if text.trim().is_empty() || text.len() > 1024 || text.contains(char::is_control) {
            return Err(ApiError::invalid("a logdir is 1 to 1024 characters, with no control characters"));
        }
        match text.split_once("://") {
            None => Self::disk(text),
            Some(("file", path)) => Self::disk(path),
            Some(("s3", rest)) => Self::bucket("s3", rest),
            Some(("gs", rest)) => Self::bucket("gs", rest),
            Some((scheme, _)) => Err(ApiError::invalid(format!(
                "a logdir cannot be on {scheme}://; give a folder, gs://… or s3://…"
            ))),
        }
    }

    fn disk(path: &str) -> Result<Self, ApiError> {
        let resolved = resolve(Path::new(path));
        resolved
            .map(Self::Disk)
            .map_err(|cause| ApiError::invalid(format!("logdir {path} is not usable: {cause}")))
    }

    fn bucket(scheme: &'static str, rest: &str) -> Result<Self, ApiError> {
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        // The text is not repeated: it may hold `key:secret@`.
        if bucket.is_empty() || !bucket.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-".contains(&b)) {
            return Err(ApiError::invalid(format!(
                "the logdir has no valid bucket name; write {scheme}://BUCKET/PREFIX, and put credentials in the environment"
            )));
        }
        let prefix = object_store::path::Path::parse(prefix).map_err(|_| {
            ApiError::invalid(format!(
                "logdir {scheme}://{rest} has an empty, '.' or '..' part; write its path plainly"
            ))
        })?;
        Ok(Self::Bucket { scheme, bucket: bucket.into(), prefix })
    }

    /// Whether all that is written to this logdir stays under `root`, part by part and through any symlink.
    pub fn is_under(&self, root: &Self) -> bool {
        match (self, root) {
            (Self::Disk(path), Self::Disk(root)) => {
                path.starts_with(root)
                    && resolve(&path.join(SESSIONS)).is_ok_and(|real| real.starts_with(root))
            }
            (
                Self::Bucket { scheme, bucket, prefix },
                Self::Bucket { scheme: s, bucket: b, prefix: root },
            ) => (scheme, bucket) == (s, b) && prefix.prefix_matches(root),
            _ => false,
        }
    }

    /// Refuses a place inside another logdir's `plugins/profile`, where XProf takes every folder for a session.
    pub fn as_logdir(self) -> Result<Self, ApiError> {
        match format!("{self}/").split_once(&format!("/{SESSIONS}/")) {
            Some((outer, _)) => Err(ApiError::invalid(format!(
                "logdir {self} is inside {SESSIONS}, where XProf takes every folder for a session; give {outer}/"
            ))),
            None => Ok(self),
        }
    }

    pub fn is_bucket(&self) -> bool {
        matches!(self, Self::Bucket { .. })
    }
}

/// Like `canonicalize`, for a path whose end may not exist.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    let mut real = PathBuf::new();
    for part in std::path::absolute(path)?.components() {
        if part == Component::ParentDir {
            real.pop();
        } else {
            real.push(part);
        }
        if real.is_symlink() {
            real = real.canonicalize()?;
        }
    }
    Ok(real)
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Disk(path) => path.display().fmt(f),
            Self::Bucket { scheme, bucket, prefix } if prefix.as_ref().is_empty() => {
                write!(f, "{scheme}://{bucket}")
            }
            Self::Bucket { scheme, bucket, prefix } => write!(f, "{scheme}://{bucket}/{prefix}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn under(path: &str, root: &str) -> bool {
        Location::parse(path).is_ok_and(|path| path.is_under(&Location::parse(root).unwrap()))
    }

    #[test]
    fn dots_symlinks_and_look_alikes_do_not_escape_a_root() {
        let dir = tempfile::tempdir().unwrap();
        let root = format!("{}/logs", dir.path().display());
        std::fs::create_dir_all(format!("{root}/run")).unwrap();
        std::os::unix::fs::symlink(dir.path(), format!("{root}/out")).unwrap();
        std::os::unix::fs::symlink(dir.path(), format!("{root}/run/plugins")).unwrap();

        for inside in ["", "/new/deep", "/a/../b"] {
            assert!(under(&format!("{root}{inside}"), &root), "{inside}");
        }
        for outside in ["-old", "/..", "/new/../../x", "/out/x", "/new/../out/x", "/run"] {
            assert!(!under(&format!("{root}{outside}"), &root), "{outside}");
        }
    }

    #[test]
    fn bucket_prefixes_match_part_by_part() {
        assert!(under("gs://b/team/run/", "gs://b/team") && under("gs://b/x", "gs://b"));
        for outside in ["gs://b/team2", "gs://b/team/../x", "s3://b/team", "gs://b2/team", "/b/team"] {
            assert!(!under(outside, "gs://b/team"), "{outside}");
        }
    }

    #[test]
    fn credentials_in_a_url_are_not_echoed() {
        assert!(!Location::parse("s3://key:hush@bucket/x").unwrap_err().message.contains("hush"));
    }
}
