//! The profilers we can drive, and what each can honour. An option that one cannot is refused, never ignored.

use serde::{Deserialize, Serialize};

use crate::ApiError;
use crate::artifact::Format;

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Backend {
    #[default]
    Xla,
    Pathways,
    Nsys,
    /// Every process's Python stacks, from the hook of `sliceprof run`.
    Stacks,
    /// PyTorch's profiler, through that hook. `Xla` turns into it for processes that have no other.
    Kineto,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Abilities {
    /// It records a window, and needs the profiler's lock for that. Otherwise it takes a snapshot of the present.
    pub window: bool,
    /// It can end the window early and keep the data.
    pub early_stop: bool,
    pub tracer_options: bool,
    /// Its traces pass through the agent, so their steps can be read.
    pub steps: bool,
}

impl Backend {
    pub fn abilities(self) -> Abilities {
        let window = Abilities { window: true, early_stop: false, tracer_options: false, steps: false };
        match self {
            Self::Xla | Self::Kineto => {
                Abilities { early_stop: true, tracer_options: true, steps: true, ..window }
            }
            Self::Nsys => Abilities { early_stop: true, ..window },
            Self::Pathways => window,
            Self::Stacks => Abilities { window: false, ..window },
        }
    }

    /// What its profilers record. It names a target's file before the agent has said anything of it.
    pub fn format(self) -> Format {
        match self {
            Self::Xla | Self::Pathways => Format::XSpace,
            Self::Nsys => Format::NsysReport,
            Self::Stacks => Format::Stacks,
            Self::Kineto => Format::Kineto,
        }
    }

    /// XProf lists every session's folder and opens the last by name, so one that it cannot show must sort first.
    pub fn session_prefix(self) -> &'static str {
        match self {
            Self::Xla | Self::Pathways | Self::Nsys | Self::Kineto => "",
            Self::Stacks => "0_stacks_",
        }
    }

    /// Pathways writes its own files, and only to Cloud Storage.
    pub fn check_logdir(self, logdir: &str) -> Result<(), ApiError> {
        if self == Self::Pathways && !logdir.starts_with("gs://") {
            return Err(ApiError::invalid(format!(
                "the pathways backend writes only to Cloud Storage, not to {logdir}; give a gs:// logdir"
            )));
        }
        Ok(())
    }

    /// What the manifest must say so that nobody takes this backend's window for a synchronized one.
    pub fn caveat(self) -> Option<&'static str> {
        match self {
            Self::Xla | Self::Stacks | Self::Kineto => None,
            Self::Pathways => Some(
                "Pathways takes no start time, so no skew is measured. Outside `sliceprof run` it traces one worker host",
            ),
            Self::Nsys => {
                Some("nsys takes no start time and its reports are not read, so no skew is measured")
            }
        }
    }
}
