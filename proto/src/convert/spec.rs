use sliceprof_core::spec::{Backend, Length, Setting, Tracer};
use sliceprof_core::{ApiError, Spec};

use super::{duration, given, same_variants, wire_duration};
use crate::v1;
use crate::v1::setting::Value;

same_variants!(Backend, v1::Backend, Xla, [Xla, Pathways, Nsys, Stacks, Kineto]);

pub(super) fn backend(number: i32) -> Result<Backend, ApiError> {
    let known = v1::Backend::try_from(number).map(Backend::from);
    known.map_err(|_| {
        ApiError::invalid(format!("backend {number} is not known to this sliceprof; upgrade it"))
    })
}

impl TryFrom<v1::CaptureSpec> for Spec {
    type Error = ApiError;

    fn try_from(wire: v1::CaptureSpec) -> Result<Self, ApiError> {
        let port =
            |port: u32| port.try_into().map_err(|_| ApiError::invalid(format!("port {port} is over 65535")));
        Ok(Self {
            job: wire.job.parse()?,
            length: Length::from_fields(
                duration("duration", wire.duration)?,
                wire.steps,
                duration("max_step_time", wire.max_step_time)?,
                wire.open_ended,
            )?,
            logdir: given(wire.logdir),
            min_hosts: given(wire.min_hosts).map(|text| text.parse()).transpose()?,
            hosts: given(wire.hosts).map(|text| text.parse()).transpose()?.unwrap_or_default(),
            backend: backend(wire.backend)?,
            tracer: wire.tracer.unwrap_or_default().try_into()?,
            ports: wire.ports.into_iter().map(port).collect::<Result<_, _>>()?,
            wait_for_job: duration("wait_for_job", wire.wait_for_job)?,
            attempts: wire.attempts,
            export_timeout: duration("export_timeout", wire.export_timeout)?,
        })
    }
}

impl From<Spec> for v1::CaptureSpec {
    fn from(spec: Spec) -> Self {
        let (duration, steps, max_step_time) = match spec.length {
            Length::Duration(window) | Length::OpenEnded(window) => (Some(window), None, None),
            Length::Steps { count, max_step_time } => (None, Some(count), max_step_time),
        };
        Self {
            job: spec.job.to_string(),
            duration: wire_duration(duration),
            steps,
            max_step_time: wire_duration(max_step_time),
            open_ended: matches!(spec.length, Length::OpenEnded(_)),
            logdir: spec.logdir.unwrap_or_default(),
            min_hosts: spec.min_hosts.map(|least| least.to_string()).unwrap_or_default(),
            hosts: spec.hosts.to_string(),
            backend: v1::Backend::from(spec.backend).into(),
            tracer: Some(spec.tracer.into()),
            ports: spec.ports.into_iter().map(u32::from).collect(),
            wait_for_job: wire_duration(spec.wait_for_job),
            attempts: spec.attempts,
            export_timeout: wire_duration(spec.export_timeout),
        }
    }
}

impl TryFrom<v1::TracerOptions> for Tracer {
    type Error = ApiError;

    fn try_from(wire: v1::TracerOptions) -> Result<Self, ApiError> {
        let v1::TracerOptions {
            host_level,
            device_level,
            python_level,
            hlo_protos,
            dataset_ops,
            advanced,
            freeze_immune,
            keep_constants,
        } = wire;
        let setting = |(key, setting): (String, v1::Setting)| match setting.value {
            Some(Value::StringValue(text)) => Ok((key, Setting::Text(text))),
            Some(Value::BoolValue(flag)) => Ok((key, Setting::Bool(flag))),
            Some(Value::IntValue(number)) => Ok((key, Setting::Int(number))),
            None => Err(ApiError::invalid(format!(
                "setting {key:?} has no value; give a string, a bool or an int"
            ))),
        };
        let advanced = advanced.into_iter().map(setting).collect::<Result<_, _>>()?;
        Ok(Self {
            host_level,
            device_level,
            python_level,
            hlo_protos,
            dataset_ops,
            advanced,
            freeze_immune,
            keep_constants,
        })
    }
}

impl From<Tracer> for v1::TracerOptions {
    fn from(tracer: Tracer) -> Self {
        let Tracer {
            host_level,
            device_level,
            python_level,
            hlo_protos,
            dataset_ops,
            advanced,
            freeze_immune,
            keep_constants,
        } = tracer;
        let setting = |(key, setting)| {
            let value = match setting {
                Setting::Text(text) => Value::StringValue(text),
                Setting::Bool(flag) => Value::BoolValue(flag),
                Setting::Int(number) => Value::IntValue(number),
            };
            (key, v1::Setting { value: Some(value) })
        };
        let advanced = advanced.into_iter().map(setting).collect();
        Self {
            host_level,
            device_level,
            python_level,
            hlo_protos,
            dataset_ops,
            advanced,
            freeze_immune,
            keep_constants,
        }
    }
}
