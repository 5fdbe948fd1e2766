//! The XLA profiler's options.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::ApiError;

const MAX_SETTINGS: usize = 64;
const MAX_SETTING_BYTES: usize = 2048;

/// Unset fields take the defaults that the accessors give, which are those of PyTorch/XLA's own client.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tracer {
    pub host_level: Option<u32>,
    pub device_level: Option<u32>,
    pub python_level: Option<u32>,
    pub hlo_protos: Option<bool>,
    pub dataset_ops: Option<bool>,
    pub advanced: BTreeMap<String, Setting>,
    /// The caller's word that the host tracer cannot freeze the job, whatever its server [looks like](super::freeze).
    pub freeze_immune: bool,
    /// Store the programs' constants over 1 KiB too. They can be a model's weights or data.
    pub keep_constants: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Setting {
    Bool(bool),
    Int(i64),
    Text(String),
}

impl Tracer {
    /// The cheapest trace that shows a job's step time: its devices' programs, which on a CPU are host events.
    pub fn steps_only(&self) -> Self {
        Self {
            host_level: Some(self.host_level().min(1)),
            device_level: Some(self.device_level().min(1)),
            python_level: None,
            hlo_protos: Some(false),
            dataset_ops: Some(false),
            ..self.clone()
        }
    }

    /// Whether the profiler takes the job's GIL to start and to stop.
    pub fn needs_gil(&self) -> bool {
        self.host_level() > 0 || self.python_level() > 0
    }

    pub fn host_level(&self) -> u32 {
        self.host_level.unwrap_or(2)
    }

    pub fn device_level(&self) -> u32 {
        self.device_level.unwrap_or(1)
    }

    /// Off by default: the Python tracer can slow a job threefold.
    pub fn python_level(&self) -> u32 {
        self.python_level.unwrap_or(0)
    }

    pub fn hlo_protos(&self) -> bool {
        self.hlo_protos.unwrap_or(true)
    }

    pub fn dataset_ops(&self) -> bool {
        self.dataset_ops.unwrap_or(true)
    }

    pub(super) fn validate(&self) -> Result<(), ApiError> {
        let levels = [
            ("host", self.host_level(), 3),
            ("device", self.device_level(), 3),
            ("Python", self.python_level(), 1),
        ];
        if let Some((tracer, level, most)) = levels.iter().find(|(_, level, most)| level > most) {
            return Err(ApiError::invalid(format!(
                "the {tracer} tracer level is {level}; give one from 0 to {most}"
            )));
        }
        let fits = |(key, value): (&String, &Setting)| {
            let text = if let Setting::Text(text) = value { text.len() } else { 0 };
            !key.is_empty() && key.len() + text <= MAX_SETTING_BYTES
        };
        if self.advanced.len() > MAX_SETTINGS || !self.advanced.iter().all(fits) {
            return Err(ApiError::invalid(format!(
                "the advanced configuration takes at most {MAX_SETTINGS} settings, \
                 each with a key and under {MAX_SETTING_BYTES} bytes"
            )));
        }
        Ok(())
    }
}

impl Setting {
    /// Reads `KEY=VALUE`. `true`, `false` and whole numbers get their type; double quotes force text.
    pub fn parse_pair(text: &str) -> Result<(String, Self), ApiError> {
        let (key, value) = text.split_once('=').ok_or_else(|| {
            ApiError::invalid(format!("{text:?} is not KEY=VALUE, as in tpu_trace_mode=TRACE_COMPUTE"))
        })?;
        let value = value.trim();
        let quoted = value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
        let setting = match (quoted, value.to_ascii_lowercase().parse(), value.parse()) {
            (Some(text), ..) => Self::Text(text.into()),
            (_, Ok(flag), _) => Self::Bool(flag),
            (_, _, Ok(number)) => Self::Int(number),
            _ => Self::Text(value.into()),
        };
        Ok((key.trim().into(), setting))
    }
}
