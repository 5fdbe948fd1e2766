//! The files that a capture collects. Each states its format, so nothing is guessed from a backend or a name.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString)]
pub enum Format {
    /// XLA's trace, which XProf opens.
    #[serde(rename = "xspace")]
    #[strum(serialize = "xspace")]
    XSpace,
    /// PyTorch's trace, as JSON, which HTA and Perfetto open.
    #[serde(rename = "kineto")]
    #[strum(serialize = "kineto")]
    Kineto,
    /// Another trace in Chrome's JSON, such as the copy of an XSpace that JAX writes.
    #[serde(rename = "trace-json")]
    #[strum(serialize = "trace-json")]
    TraceJson,
    /// One rank's last collectives, as PyTorch dumps them: a pickle, or JSON.
    #[serde(rename = "flight-recorder")]
    #[strum(serialize = "flight-recorder")]
    FlightRecorder,
    /// Nsight Systems' report. It is stored as it is, and not read.
    #[serde(rename = "nsys-rep")]
    #[strum(serialize = "nsys-rep")]
    NsysReport,
    /// One process's Python stacks, as JSON.
    #[serde(rename = "stacks")]
    #[strum(serialize = "stacks")]
    Stacks,
    /// Any other file that a profiler left, or a format that a later release added.
    #[serde(rename = "other", other)]
    #[strum(serialize = "other")]
    Other,
}

impl Format {
    /// What follows a target's name in its file's name.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::XSpace => ".xplane.pb",
            Self::Kineto => ".pt.trace.json",
            Self::TraceJson => ".trace.json",
            Self::FlightRecorder => ".flight-recorder",
            Self::NsysReport => ".nsys-rep",
            Self::Stacks => ".stacks.json",
            Self::Other => ".bin",
        }
    }

    pub fn file_name(self, target: &str) -> String {
        format!("{target}{}", self.suffix())
    }

    /// Only for a file that nothing describes: one of another tool's, or one in a manifest that lists no artifacts.
    pub fn from_file_name(name: &str) -> Self {
        let known = [Self::XSpace, Self::Kineto, Self::TraceJson, Self::NsysReport, Self::Stacks];
        known.into_iter().find(|format| name.ends_with(format.suffix())).unwrap_or(Self::Other)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Artifact {
    pub format: Format,
    #[serde(flatten)]
    pub path: ArtifactPath,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ArtifactPath {
    /// A file's name in the session's folder.
    File(String),
    /// Outside the session, where the profiler itself wrote it.
    Url(String),
}

impl Artifact {
    pub fn file(&self) -> Option<&str> {
        match &self.path {
            ArtifactPath::File(name) => Some(name),
            ArtifactPath::Url(_) => None,
        }
    }

    fn url(&self) -> Option<&str> {
        match &self.path {
            ArtifactPath::File(_) => None,
            ArtifactPath::Url(url) => Some(url),
        }
    }
}

/// One target's artifacts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "ArtifactFields", into = "ArtifactFields")]
pub struct Artifacts {
    list: Vec<Artifact>,
    /// Of them all. A manifest without the list gives only this.
    bytes: Option<u64>,
    /// The list was made from the older fields. It is not written, so that an old record reads as its manifest does.
    is_inferred: bool,
}

impl Artifacts {
    /// `target`'s file in the session. Its size and checksum are known once it is [stored](Self::stored).
    pub fn of_target(target: &str, format: Format) -> Self {
        let path = ArtifactPath::File(format.file_name(target));
        Self::from_iter([Artifact { format, path, bytes: None, sha256: None }])
    }

    pub fn stored(self, bytes: u64, sha256: String) -> Self {
        let stored = |artifact: Artifact| match artifact.file() {
            Some(_) => Artifact { bytes: Some(bytes), sha256: Some(sha256.clone()), ..artifact },
            None => artifact,
        };
        self.list.into_iter().map(stored).collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Artifact> {
        self.list.iter()
    }

    /// The one that lies in the session's folder.
    pub fn in_session(&self) -> Option<&Artifact> {
        self.iter().find(|artifact| artifact.file().is_some())
    }

    pub fn file(&self) -> Option<&str> {
        self.in_session()?.file()
    }

    pub fn sha256(&self) -> Option<&str> {
        self.in_session()?.sha256.as_deref()
    }

    pub fn bytes(&self) -> Option<u64> {
        self.bytes
    }
}

impl FromIterator<Artifact> for Artifacts {
    fn from_iter<I: IntoIterator<Item = Artifact>>(artifacts: I) -> Self {
        let mut list = Vec::from_iter(artifacts);
        list.shrink_to_fit();
        Self {
            bytes: list.iter().filter_map(|artifact| artifact.bytes).reduce(u64::saturating_add),
            list,
            is_inferred: false,
        }
    }
}

/// [`Artifacts`] as manifests and the API give them: the list, and the fields that came before it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ArtifactFields {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub artifacts: Vec<Artifact>,
}

impl From<Artifacts> for ArtifactFields {
    fn from(all: Artifacts) -> Self {
        Self {
            file: all.file().map(String::from),
            bytes: all.bytes,
            sha256: all.sha256().map(String::from),
            files: all.iter().filter_map(Artifact::url).map(String::from).collect(),
            artifacts: if all.is_inferred { Vec::new() } else { all.list },
        }
    }
}

impl From<ArtifactFields> for Artifacts {
    fn from(ArtifactFields { file, bytes, sha256, files, mut artifacts }: ArtifactFields) -> Self {
        let is_inferred = artifacts.is_empty() && (file.is_some() || !files.is_empty());
        if is_inferred {
            let untyped = |name: String, path: fn(String) -> ArtifactPath| Artifact {
                format: Format::from_file_name(&name),
                path: path(name),
                bytes: None,
                sha256: None,
            };
            artifacts.extend(file.map(|name| Artifact {
                bytes,
                sha256,
                ..untyped(name, ArtifactPath::File)
            }));
            artifacts.extend(files.into_iter().map(|url| untyped(url, ArtifactPath::Url)));
        }
        Self { bytes, is_inferred, ..Self::from_iter(artifacts) }
    }
}
